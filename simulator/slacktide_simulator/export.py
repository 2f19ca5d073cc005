"""This module writes a live cluster's history in the forms that the simulator reads."""

import csv
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from slacktide._cli.output import remark
from slacktide._formats.dates import parse_span
from slacktide._formats.units import counted, format_cores
from slacktide._rpc.connection import Connection
from slacktide._rpc.specs import JOB_STATES
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import InvalidInput, NotFound
from slacktide.spec import JobState
from slacktide_scheduler.settings import LONG_QUEUE, SHORT_QUEUE
from slacktide_simulator.progress import progress
from slacktide_simulator.readers import capacity, tasks
from slacktide_simulator.readers.records import FORMULA

_CAPACITY_COLUMNS = (*capacity.COLUMNS, "memory")
_WORKLOAD_COLUMNS = (*tasks.COLUMNS, *tasks.OPTIONAL_COLUMNS)
_JOBS_AT_ONCE = 1_000

Cells = Sequence[object]


def export(connection: Connection, folder: Path, since: str | None) -> None:
    capacity_file, workload_file = folder / "capacity.csv", folder / "workload.csv"
    for path in (capacity_file, workload_file):
        if path.exists():
            raise InvalidInput(f"{path} exists already: remove it, or name another folder")
    changes, now = _capacity_changes(connection)
    cutoff = -math.inf if since is None else parse_span(since, now).start
    jobs, moves = [], 0
    sole_seconds: dict[int, float] = {}
    for job in _ended_jobs(connection):
        if job.submitted_at >= cutoff and job.HasField("started_at"):
            jobs.append(job.id)
            moves += job.moves
            if job.sole_task.HasField("started_at"):
                sole_seconds[job.id] = job.sole_task.run_seconds
    folder.mkdir(parents=True, exist_ok=True)
    rows = _workload_rows(connection, jobs[::-1], sole_seconds)
    task_count = _write(workload_file, _WORKLOAD_COLUMNS, rows)
    _write(capacity_file, _CAPACITY_COLUMNS, map(_capacity_row, changes))
    remark(
        f"Wrote {counted(len(changes), 'capacity change')}, and {counted(task_count, 'task')} "
        f"of {counted(len(jobs), 'finished job')}."
    )
    if moves:
        remark(f"Those tasks made {counted(moves, 'move')}, which a simulation decides afresh.")
    if task_count:
        remark(f"Try: slacktide compare --capacity {capacity_file} --workload {workload_file}")


def _write(path: Path, columns: Cells, rows: Iterable[Cells]) -> int:
    """A file that was cut short must not pass for a whole one."""
    partial, count = path.with_suffix(".partial"), 0
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            for row in rows:
                writer.writerow(map(_inert, row))
                count += 1
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _ended_jobs(connection: Connection) -> Iterator[jobs_pb2.Job]:
    ended = [JOB_STATES[state] for state in JobState if state.ended]
    request = jobs_pb2.ListJobsRequest(states=ended, sole_tasks=True)
    for page in connection.pages(JobsStub, lambda stub: stub.ListJobs, request):
        yield from page.jobs


def _capacity_changes(connection: Connection) -> tuple[list[cluster_pb2.CapacityChange], float]:
    """All that the server has, since placement learns from what came before the first job."""
    changes: list[cluster_pb2.CapacityChange] = []
    while True:
        request = cluster_pb2.ListCapacityChangesRequest(
            after=changes[-1].sequence if changes else 0
        )
        page = connection.call(ClusterStub, lambda stub: stub.ListCapacityChanges, request)
        if not page.changes:
            return changes, page.now
        changes += page.changes


def _capacity_row(change: cluster_pb2.CapacityChange) -> Cells:
    return round(change.at, 3), change.node, format_cores(change.millicores), change.memory_bytes


def _workload_rows(
    connection: Connection, ids: Sequence[int], sole_seconds: Mapping[int, float]
) -> Iterator[Cells]:
    done, size = 0, _JOBS_AT_ONCE
    with progress(len(ids), "job") as advance:
        while batch := ids[done : done + size]:
            request = jobs_pb2.GetJobsRequest(jobs=batch)
            try:
                for job in connection.call(JobsStub, lambda stub: stub.GetJobs, request).jobs:
                    yield from _task_rows(job, _durations(connection, job, sole_seconds))
                    done, size = done + 1, min(size + 1, _JOBS_AT_ONCE)
                    advance()
            except NotFound:
                if size == 1:
                    remark(f"Job {batch[0]} was pruned meanwhile, and is left out.")
                    done += 1
                    advance()
                size = 1


def _durations(
    connection: Connection, job: jobs_pb2.Job, sole_seconds: Mapping[int, float]
) -> dict[str, list[float]]:
    """By stage, of every task that ran, however it ended, since it took cores all the same."""
    if job.id in sole_seconds and len(job.stages) == 1:
        return {job.stages[0].name: [sole_seconds[job.id]]}
    durations: dict[str, list[float]] = {}
    request = jobs_pb2.ListTasksRequest(job=job.id, attempted=True)
    for page in connection.pages(JobsStub, lambda stub: stub.ListTasks, request):
        for task in page.tasks:
            if task.HasField("started_at"):
                durations.setdefault(task.stage, []).append(task.run_seconds)
    return durations


def _task_rows(job: jobs_pb2.Job, durations: Mapping[str, Sequence[float]]) -> Iterator[Cells]:
    # Those two are the filter's choice, which a simulation should make afresh.
    queue = "" if job.queue in (SHORT_QUEUE, LONG_QUEUE) else job.queue
    for stage in job.stages:
        after = " ".join(name for name in stage.after if name in durations)
        for seconds in durations.get(stage.name, ()):
            yield (
                *(job.id, round(job.submitted_at, 3), format_cores(stage.millicores)),
                *(stage.estimate_seconds or "", round(seconds, 3), job.user, job.priority),
                *(stage.memory_bytes or "", queue, job.name, stage.name, after, stage.checkpoint),
            )
