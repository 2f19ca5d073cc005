"""This module reads SWIM's MapReduce traces, and derives tasks from their bytes."""

import math
from collections.abc import Sequence

from slacktide._formats.located import located
from slacktide._formats.table_rows import lines
from slacktide.errors import InvalidInput
from slacktide_simulator.readers.text import check_count, check_seconds, number
from slacktide_simulator.traces import MAX_TASKS, TraceJob, TraceStage, Workload

FIELDS = ("job", "submit time", "gap", "input size", "shuffle size", "output size")
BYTES_PER_TASK = 2**30
MAX_TASKS_PER_STAGE = 32
BYTES_PER_SECOND = 64 * 2**20
START_SECONDS = 10


def parse_swim(text: str, source: object) -> Workload:
    jobs = []
    tasks = 0
    for line, content in enumerate(lines(text), 1):
        if cells := content.split():
            with located(source, line):
                jobs.append(_job(cells))
                tasks += jobs[-1].tasks
                check_count(tasks, MAX_TASKS, "tasks")
    note = (
        "SWIM has no run times, so tasks were derived from bytes: one for each GiB, at most "
        f"{MAX_TASKS_PER_STAGE} in a stage, each taking {START_SECONDS} s "
        f"plus its bytes at {BYTES_PER_SECOND // 2**20} MiB/s."
    )
    return Workload(jobs, [note])


def _job(cells: Sequence[str]) -> TraceJob:
    if len(cells) < len(FIELDS):
        raise InvalidInput(f"a SWIM record has 6 fields, and this one has {len(cells)}")
    submit, _, read, shuffled, written = map(number, cells[1:], FIELDS[1:])
    if min(read, shuffled, written) < 0:
        raise InvalidInput("a size cannot be negative")
    if shuffled:
        stages = [_stage("map", read, shuffled), _stage("reduce", shuffled, written, "map")]
    else:
        stages = [_stage("map", read, written)]
    return TraceJob(id=cells[0], submit=check_seconds(submit, "submit time"), stages=stages)


def _stage(name: str, read: float, written: float, *after: str) -> TraceStage:
    tasks = min(max(math.ceil(max(read, written) / BYTES_PER_TASK), 1), MAX_TASKS_PER_STAGE)
    seconds = check_seconds(START_SECONDS + (read + written) / tasks / BYTES_PER_SECOND, "run time")
    return TraceStage(
        name=name,
        millicores=1000,
        estimate_seconds=seconds,
        durations=[seconds] * tasks,
        after=after,
    )
