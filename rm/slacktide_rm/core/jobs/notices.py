"""This module finds what users have asked to be told about their jobs."""

from collections.abc import Iterator

from slacktide.spec import JobSpec, JobState
from slacktide_jobmanager.records import JobNotice, JobRecord


def take_due(record: JobRecord, spec: JobSpec) -> Iterator[JobNotice]:
    """The record remembers what was due, so each comes once. A retried job ends anew."""
    if "begin" in spec.notify and record.started_at is not None and not record.told_of_start:
        record.told_of_start = True
        yield _notice(record, spec, JobState.RUNNING, record.started_at)
    wanted = "end" in spec.notify or (
        "fail" in spec.notify and record.state is not JobState.SUCCEEDED
    )
    if wanted and record.ended_at is not None and record.ended_at != record.told_of_end:
        record.told_of_end = record.ended_at
        yield _notice(record, spec, record.state, record.ended_at)


def _notice(record: JobRecord, spec: JobSpec, state: JobState, at: float) -> JobNotice:
    return JobNotice(
        job=record.id,
        user=record.user,
        name=record.name,
        queue=record.queue,
        state=state,
        at=at,
        started_at=record.started_at,
        counts=dict(record.counts),
        to=tuple(spec.notify_to),
    )
