"""This module reads a workload as CSV, with one row for each task."""

from dataclasses import dataclass, field
from typing import NamedTuple

from slacktide._formats.job_rules import MAX_STAGES
from slacktide._formats.located import located
from slacktide._formats.table import Table
from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint
from slacktide_simulator.readers.records import TraceRow, records
from slacktide_simulator.readers.text import check_count
from slacktide_simulator.traces import TraceJob, TraceStage, Workload

COLUMNS = ("job", "submit", "cores", "estimate", "duration")
OPTIONAL_COLUMNS = ("user", "priority", "memory", "queue", "name", "stage", "after", "checkpoint")
MAX_LINKS = 1_000_000
_NO_ESTIMATE = frozenset({"", "-", "-1", "na", "n/a", "nan", "null", "none"})


class _Submission(NamedTuple):
    """This is what all the rows of a job must agree on."""

    submit: float
    user: str
    priority: int
    queue: str
    name: str


class _Kind(NamedTuple):
    """This is what the tasks of one array have in common."""

    stage: str
    after: tuple[str, ...]
    millicores: int
    memory_bytes: int | None
    estimate_seconds: float | None
    checkpoint: Checkpoint | None


@dataclass(slots=True)
class _JobRows:
    line: int
    submission: _Submission
    durations: dict[_Kind, list[float]] = field(default_factory=dict)


def parse_tasks(table: Table, source: object) -> Workload:
    by_job: dict[str, _JobRows] = {}
    for row in records(table, source, COLUMNS):
        with located(source, row.line):
            job, submission = row.required("job"), _submission(row)
            rows = by_job.setdefault(job, _JobRows(row.line, submission))
            _check_agreement(job, rows, submission)
            rows.durations.setdefault(_kind(row), []).append(row.seconds("duration"))
            check_count(len(rows.durations), MAX_STAGES, "kinds of task in this job")
    jobs = []
    for job, rows in by_job.items():
        with located(source, rows.line):
            jobs.append(_job(job, rows))
    unused = [n for n in table.header.names if n and n not in COLUMNS + OPTIONAL_COLUMNS]
    note = f"Ignored the workload's unknown columns: {', '.join(map(quoted, unused[:20]))}."
    return Workload(jobs, [note] if unused else [])


def _submission(row: TraceRow) -> _Submission:
    priority = row.number("priority") if row.text("priority") else 3
    if priority not in (1, 2, 3, 4, 5):
        raise InvalidInput(f"the priority must be from 1 (lowest) to 5, not {priority:g}")
    user = row.text("user") or "user"
    return _Submission(
        row.seconds("submit"), user, int(priority), row.text("queue"), row.text("name")
    )


def _check_agreement(job: str, rows: _JobRows, submission: _Submission) -> None:
    for column, first, this in zip(_Submission._fields, rows.submission, submission, strict=True):
        if first != this:
            raise InvalidInput(
                f"job {job[:40]!r} has another {column} here than on line {rows.line}: "
                "make them equal, or give these tasks a job of their own"
            )


def _kind(row: TraceRow) -> _Kind:
    if not (millicores := row.millicores()):
        raise InvalidInput("a task needs at least 0.001 cores")
    known = row.text("estimate").lower() not in _NO_ESTIMATE
    return _Kind(
        row.text("stage"),
        tuple(row.text("after").split()),
        millicores,
        row.memory_bytes() or None,
        (row.seconds("estimate") or None) if known else None,
        _checkpoint(row.text("checkpoint")),
    )


def _checkpoint(text: str) -> Checkpoint | None:
    try:
        return Checkpoint(text.lower()) if text else None
    except ValueError:
        raise InvalidInput(
            f"the checkpoint must be process, self, none or empty, not {quoted(text)}"
        ) from None


def _job(job: str, rows: _JobRows) -> TraceJob:
    arrays: dict[str, list[str]] = {}
    for position, kind in enumerate(rows.durations):
        arrays.setdefault(kind.stage, []).append(f"s{position}")
    links = sum(len(arrays.get(name, ())) for kind in rows.durations for name in kind.after)
    check_count(links, MAX_LINKS, "links between kinds of task in this job")
    stages = []
    for position, (kind, durations) in enumerate(rows.durations.items()):
        if unknown := [name for name in kind.after if name not in arrays]:
            raise InvalidInput(f"job {job[:40]!r} has no stage {unknown[0][:40]!r} to come after")
        stages.append(
            TraceStage(
                name=f"s{position}",
                millicores=kind.millicores,
                memory_bytes=kind.memory_bytes,
                estimate_seconds=kind.estimate_seconds,
                durations=durations,
                checkpoint=kind.checkpoint,
                after=[array for name in kind.after for array in arrays[name]],
            )
        )
    submit, user, priority, queue, name = rows.submission
    return TraceJob(
        id=job,
        submit=submit,
        stages=stages,
        name=name,
        user=user,
        priority=priority,
        queue=queue or None,
    )
