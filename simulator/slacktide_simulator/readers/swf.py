"""This module reads the Standard Workload Format of the Parallel Workloads Archive."""

from collections import Counter
from typing import NamedTuple

from slacktide._formats.located import located
from slacktide._formats.table_rows import lines
from slacktide._formats.units import counted
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.text import check_count, check_seconds, number
from slacktide_simulator.traces import MAX_TASKS, TraceJob, TraceStage, Workload

# These lines repeat, in parts, a job that was checkpointed or swapped out.
_PARTIAL_STATUSES = (2, 3, 4)


class SwfRow(NamedTuple):
    """A row is one line. Unknown values are -1, and memory is in kilobytes for each processor."""

    job: float
    submit_time: float
    wait_time: float
    run_time: float
    processors: float
    cpu_time: float
    used_memory: float
    requested_processors: float
    requested_time: float
    requested_memory: float
    status: float
    user: float
    group: float
    executable: float
    queue: float
    partition: float
    preceding_job: float
    think_time: float


_FIELD_NAMES = [name.replace("_", " ") for name in SwfRow._fields]


def parse_swf(text: str, source: object) -> Workload:
    jobs: list[TraceJob] = []
    skipped = Counter[str]()
    for line, content in enumerate(lines(text), 1):
        if cells := content.partition(";")[0].split():
            with located(source, line):
                record = _record(cells)
                if reason := _reason_to_skip(record):
                    skipped[reason] += 1
                else:
                    jobs.append(_job(cells[0], record))
    notes = [f"Skipped {counted(count, 'record')} {why}." for why, count in skipped.items()]
    return Workload(jobs, notes)


def _record(cells: list[str]) -> SwfRow:
    if len(cells) < len(SwfRow._fields):
        raise InvalidInput(f"an SWF record has 18 fields, and this one has {len(cells)}")
    return SwfRow(*map(number, cells, _FIELD_NAMES))


def _reason_to_skip(record: SwfRow) -> str | None:
    if record.status in _PARTIAL_STATUSES:
        return "for part of a job that has its own record"
    if record.run_time <= 0:
        return "with no run time"
    if max(record.processors, record.requested_processors) < 1:
        return "with no processor count"
    if record.submit_time < 0:
        return "with no submit time"
    return None


def _job(name: str, record: SwfRow) -> TraceJob:
    processors = round(record.processors if record.processors >= 1 else record.requested_processors)
    check_count(processors, MAX_TASKS, "processors")
    kilobytes = record.requested_memory if record.requested_memory > 0 else record.used_memory
    stage = TraceStage(
        name="main",
        millicores=processors * 1000,
        memory_bytes=round(min(kilobytes, 2**32) * 1024 * processors) if kilobytes >= 1 else None,
        estimate_seconds=(
            check_seconds(record.requested_time, "requested time")
            if record.requested_time > 0
            else None
        ),
        durations=[check_seconds(record.run_time, "run time")],
        divisible=True,
    )
    return TraceJob(
        id=name,
        submit=check_seconds(record.submit_time, "submit time"),
        stages=[stage],
        name=f"program-{record.executable:.0f}" if record.executable >= 0 else "",
        user=f"user-{record.user:.0f}" if record.user >= 0 else "user",
    )
