"""This module counts the room that jobs take in the journal, and drops their secrets in time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from msgspec.msgpack import encode

from slacktide.spec import JobSpec, JobState, StageSpec, TaskState
from slacktide_jobmanager.records import JobChanges, JobRecord, StoredJob
from slacktide_jobmanager.stage import from_runs

# What the records of each take beside their text.
_JOB_BYTES = 500
_STAGE_BYTES = 200
_TASK_BYTES = 500
# The journal pads a secret, so that it can erase it.
_SECRET_BYTES = 4000


def spec_bytes(spec: JobSpec, stages: Iterable[StageSpec]) -> int:
    own = _JOB_BYTES + len(encode(spec)) + _SECRET_BYTES * bool(spec.env)
    return own + sum(map(_stage_bytes, stages))


def count_afresh(job: StoredJob) -> None:
    """Size a job that was stored without a size. The ends of its tasks' output are left out."""
    record = job.record
    ended = sum(count for state, count in record.counts.items() if state.ended)
    unstarted = sum(len(from_runs(b.runs)) for _, stage in job.stages for b in stage.unstarted)
    record.task_bytes = _TASK_BYTES * (ended - unstarted)
    record.stored_bytes = record.task_bytes + spec_bytes(job.spec, (s for s, _ in job.stages))


def count_growth(changes: JobChanges) -> defaultdict[str, int]:
    """Bring the sizes of the changed jobs up to date, and return what each user's have gained."""
    growth: defaultdict[str, int] = defaultdict(int)

    def grow(record: JobRecord, size: int) -> None:
        record.stored_bytes += size
        growth[record.user] += size

    new = {job for job in changes.job_specs if changes.jobs[job].retried_at is None}
    for job in new:
        growth[changes.jobs[job].user] += changes.jobs[job].stored_bytes
    for (job, _), spec in changes.stage_specs.items():
        # A retry's are counted twice, until the job ends.
        if job not in new:
            grow(changes.jobs[job], _stage_bytes(spec))
    for move in changes.moves:
        if (attempt := move.attempt) and (sign := move.state.ended - move.before.ended):
            size = _TASK_BYTES + len(attempt.stdout_tail) + len(attempt.stderr_tail)
            move.job.task_bytes += sign * size
            grow(move.job, sign * size)
    for task in changes.tasks.values():
        if task.command and task.state.ended and (record := changes.jobs.get(task.job)):
            record.task_bytes += (size := sum(map(len, task.command)))
            grow(record, size)
    return growth


def put_to_rest(job: StoredJob, changes: JobChanges) -> int:
    """Keep of an ended job only what a retry or a listing can need. Returns the bytes gained."""
    record, spec, stages = job.record, job.spec, [spec for spec, _ in job.stages]
    if not may_run_again(record):
        if spec.env:
            spec = changes.job_specs[record.id] = replace(spec, env={})
        for number, stage in enumerate(stages):
            if may_hold_secrets(stage):
                stage = replace(stage, env={}, inputs=())
                # A task that never ran has no record, and takes its name from these. Rows stay
                # until the job is deleted, since they say what each task did.
                if record.counts.keys() <= {TaskState.SUCCEEDED}:
                    stage = replace(stage, each_input=())
                stages[number] = changes.stage_specs[record.id, number] = stage
    before, record.stored_bytes = record.stored_bytes, record.task_bytes + spec_bytes(spec, stages)
    return record.stored_bytes - before


def may_run_again(record: JobRecord) -> bool:
    return not (record.state is JobState.SUCCEEDED or (record.managed and record.state.ended))


def may_hold_secrets(stage: StageSpec) -> bool:
    """A URL may hold a password, and a sheet anything."""
    return bool(stage.env or stage.inputs or stage.each_input) or stage.each_row is not None


def _stage_bytes(spec: StageSpec) -> int:
    return _STAGE_BYTES + len(encode(spec)) + _SECRET_BYTES * may_hold_secrets(spec)
