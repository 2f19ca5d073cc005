"""This module reads a Slurm cluster's history, as sacct prints it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from slacktide._formats.job_rules import MAX_STAGES
from slacktide._formats.located import located
from slacktide._formats.table import Table
from slacktide._formats.text import quoted
from slacktide._formats.units import MAX_BYTES, counted
from slacktide.errors import InvalidInput
from slacktide_simulator.readers import sacct_cells as cells
from slacktide_simulator.readers.records import TraceRow, records
from slacktide_simulator.readers.text import check_count, check_seconds
from slacktide_simulator.traces import TraceJob, TraceStage, Workload

ADVICE = (
    "run sacct --allusers --parsable2 --starttime DATE "
    "--format JobID,User,Partition,Submit,Start,Elapsed,Timelimit,NNodes,AllocCPUS,ReqMem,State"
)
# Of each group, the first column that has a value counts.
_ARRIVAL = ("eligible", "submit")
_CORES = ("alloccpus", "ncpus", "alloctres", "reqcpus", "reqtres")
_NODES = ("nnodes", "allocnodes", "alloctres", "reqnodes", "reqtres")
_MEMORY = ("alloctres", "reqmem", "reqtres")
_ELAPSED = ("elapsed", "elapsedraw")
COLUMNS = (*cells.IDS, *_CORES, *_ELAPSED, "timelimit", "jobname", "partition")

# A job, its array's index or its heterogeneous part, and its step.
_ID = re.compile(r"([0-9]+)(_[0-9]+|_\[[^.]*\.*\]?|\+[0-9]+)?(\..+)?")
_UNFINISHED = ("RUNNING", "SUSPENDED", "COMPLETING")


class _Size(NamedTuple):
    """This is what the tasks of one stage share. Cores and memory are of all nodes together."""

    cores: int
    # None if the file does not say.
    nodes: int | None
    memory_bytes: int
    limit_seconds: float | None


class _Run(NamedTuple):
    """A run is a job, or a task of an array, that had its cores."""

    job: str
    user: str
    name: str
    partition: str
    arrival: float
    seconds: float
    size: _Size
    unfinished: bool


def is_sacct(names: Collection[str]) -> bool:
    return len(set(COLUMNS).intersection(names)) > 1 and "duration" not in names


def parse_sacct(table: Table, source: object) -> Workload:
    with located(source):
        _check_columns(table.header.names)
    runs: dict[tuple[str, str], _Run] = {}
    skipped = Counter[str]()
    for row in records(table, source, ()):
        with located(source, row.line):
            name = _first(row, cells.IDS)[0]
            if not (found := _ID.fullmatch(name)):
                raise InvalidInput(
                    f"{quoted(name)} is not a Slurm job's id, like 7, 7_1 or 7.batch"
                )
            if found[3]:
                continue
            job = name if "+" in name else found[1]
            if "[" in name or not (run := _run(row, job)):
                skipped["of work that never ran"] += 1
                continue
            # A requeued job has a record for each start, and files that were joined may overlap.
            if (key := (row.text("cluster"), name)) in runs:
                skipped["that a later one of the same job replaces"] += 1
            runs[key] = run
    notes = [f"Skipped {counted(count, 'record')} {why}." for why, count in skipped.items()]
    if not runs:
        return Workload([], notes)
    if unfinished := sum(run.unfinished for run in runs.values()):
        notes.append(f"Took the time so far for {counted(unfinished, 'job')} that had not ended.")
    start = min(run.arrival for run in runs.values())
    notes.append(
        f"Time 0 is when the first job arrived, {datetime.fromtimestamp(start, UTC):%F %T}."
    )
    arrays = defaultdict(list)
    for (cluster, _), run in runs.items():
        arrays[cluster, run.job].append(run)
    with located(source):
        return Workload([_job(array, start) for array in arrays.values()], notes)


def _check_columns(names: Collection[str]) -> None:
    needs = {
        "JobID": cells.IDS,
        "Submit": _ARRIVAL,
        "Elapsed": (*_ELAPSED, *(["end"] if "start" in names else [])),
        "AllocCPUS": _CORES,
    }
    if missing := [name for name, any_of in needs.items() if set(any_of).isdisjoint(names)]:
        raise InvalidInput(f"this output of Slurm's sacct lacks {', '.join(missing)}: {ADVICE}")


def _first(row: TraceRow, columns: Sequence[str], resource: str = "") -> tuple[str, str]:
    """A value and its column. A column of TRES is like `cpu=4,mem=8G,node=1`."""
    for column in columns:
        cell = row.text(column)
        if column.endswith("tres"):
            pairs = (pair.strip().partition("=") for pair in cell.split(","))
            cell = next((value for key, _, value in pairs if key.lower() == resource), "")
        if cells.has_value(cell):
            return cell, column
    return "", columns[0]


def _run(row: TraceRow, job: str) -> _Run | None:
    state = row.text("state").upper()
    if state == "PENDING" or ("start" in row.cells and not cells.has_value(row.text("start"))):
        return None
    cores, column = _first(row, _CORES, "cpu")
    seconds = _seconds(row)
    # Slurm counts whole seconds, and some releases give a job that never ran a start.
    if seconds == 0 and state.startswith(("COMPLETED", "FAILED", "OUT_OF_ME")):
        seconds = 1
    if not (seconds and cores and (count := cells.count(cores, column))):
        return None
    return _Run(
        job=job,
        user=row.text("user") or row.text("uid") or "user",
        name=row.text("jobname"),
        partition=row.text("partition"),
        arrival=cells.moment(*_first(row, _ARRIVAL)),
        seconds=seconds,
        size=_size(row, count),
        unfinished=state in _UNFINISHED or row.text("end").lower() == "unknown",
    )


def _seconds(row: TraceRow) -> float:
    cell, column = _first(row, _ELAPSED)
    if cell:
        return cells.span(cell, column) if column == "elapsed" else row.seconds(column)
    if not (cells.has_value(row.text("end")) and row.text("start")):
        return 0
    ran = cells.moment(row.text("end"), "end") - cells.moment(row.text("start"), "start")
    # It is negative if the clocks were put back meanwhile.
    return check_seconds(ran + 3600 * (ran < 0), "time from start to end")


def _size(row: TraceRow, cores: int) -> _Size:
    cell, column = _first(row, _NODES, "node")
    nodes = min(cells.count(cell, column), cores) if cell else 0
    cell, _ = _first(row, _MEMORY, "mem")
    memory_bytes = min(cells.memory_bytes(cell, cores, nodes), MAX_BYTES) if cell else 0
    cell, column = _first(row, ("timelimit", "timelimitraw"))
    limit = 0.0
    if cell:
        limit = cells.span(cell, column) if column == "timelimit" else 60 * row.number(column)
    return _Size(cores, nodes or None, memory_bytes, check_seconds(limit, column) or None)


def _job(runs: Sequence[_Run], start: float) -> TraceJob:
    durations = defaultdict(list)
    for run in runs:
        durations[run.size].append(run.seconds)
    check_count(len(durations), MAX_STAGES, "sizes of task in one array")
    first = min(runs, key=lambda run: run.arrival)
    stages = [
        TraceStage(
            name=f"s{place}",
            nodes=size.nodes or 1,
            millicores=size.cores * 1000 // (size.nodes or 1),
            memory_bytes=size.memory_bytes // (size.nodes or 1) or None,
            estimate_seconds=size.limit_seconds,
            durations=seconds,
            divisible=size.nodes is None,
        )
        for place, (size, seconds) in enumerate(durations.items())
    ]
    return TraceJob(
        id=first.job,
        submit=check_seconds(first.arrival - start, "time since the first job"),
        stages=stages,
        name=first.name,
        user=first.user,
        queue=first.partition or None,
    )
