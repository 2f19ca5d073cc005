"""This module writes a live cluster's history in the forms that the simulator reads."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from slacktide._cli.output import remark
from slacktide._client.job import Job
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

Cells = Sequence[object]


def export(connection: Connection, folder: Path, since: str | None) -> None:
    capacity_file, workload_file = folder / "capacity.csv", folder / "workload.csv"
    for path in (capacity_file, workload_file):
        if path.exists():
            raise InvalidInput(f"{path} exists already: remove it, or name another folder")
    changes, now = _capacity_changes(connection)
    cutoff = -math.inf if since is None else parse_span(since, now).start
    ended = [(j.id, j.moves) for j in _ended_jobs(connection) if j.submitted_at >= cutoff][::-1]
    jobs, moves = [job for job, _ in ended], sum(moves for _, moves in ended)
    folder.mkdir(parents=True, exist_ok=True)
    task_count = _write(workload_file, _WORKLOAD_COLUMNS, _workload_rows(connection, jobs))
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
    request = jobs_pb2.ListJobsRequest(states=ended)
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


def _workload_rows(connection: Connection, jobs: Sequence[int]) -> Iterator[Cells]:
    with progress(len(jobs), "job") as advance:
        for job in jobs:
            try:
                yield from _task_rows(connection, job)
            except NotFound:
                remark(f"Job {job} was pruned meanwhile, and is left out.")
            advance()


def _task_rows(connection: Connection, job_id: int) -> Iterator[Cells]:
    """Every task that ran, however it ended, since it took cores all the same."""
    durations: dict[str, list[float]] = {}
    for task in Job(connection, job_id).tasks():
        if task.started_at is not None:
            durations.setdefault(task.stage, []).append(task.run_seconds)
    request = jobs_pb2.GetJobRequest(job=job_id)
    job = connection.call(JobsStub, lambda stub: stub.GetJob, request)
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
