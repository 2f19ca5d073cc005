"""Lays an overview of the cluster out in a window of a given size."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from slacktide._cli.columns import JOB_DONE, JOB_STATE, NODE_MEMORY, NODE_REASON
from slacktide._cli.output import STATE_COLOURS, Column, cell_text
from slacktide._formats.units import format_cores, format_duration
from slacktide.results import JobStatus, NodeState, NodeStatus
from slacktide.spec import TaskState

_GAP = "  "
_WIDEST_CELL = 24
_BAR = 10
# A blank line, and the titles.
_HEAD_LINES = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueLoad:
    name: str
    guaranteed_millicores: int
    used_millicores: int
    jobs: int
    running_tasks: int
    suspended_tasks: int
    waiting_tasks: int
    longest_wait_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Overview:
    node_counts: Mapping[str, int]
    job_counts: Mapping[str, int]
    task_counts: Mapping[str, int]
    millicores: int
    used_millicores: int
    # Those that most need a look come first, and a large cluster has more.
    nodes: Sequence[NodeStatus]
    jobs: Sequence[JobStatus]
    queues: Sequence[QueueLoad]


class _Table(NamedTuple):
    noun: str
    columns: Sequence[Column[Any]]
    rows: Sequence[object]
    total: int


def _bar(used: float, whole: float) -> str:
    filled = min(round(_BAR * used / whole), _BAR) if whole else 0
    return "[" + "|" * filled + " " * (_BAR - filled) + "]"


def _wait(queue: QueueLoad) -> str | None:
    return format_duration(queue.longest_wait_seconds) if queue.waiting_tasks else None


def _tasks_in(state: TaskState, title: str) -> Column[JobStatus]:
    return Column(title, lambda job: job.counts.get(state, 0), right=True)


# A narrow window loses the columns on the right.
_QUEUES: list[Column[QueueLoad]] = [
    Column("QUEUE", lambda queue: queue.name),
    Column("USED", lambda queue: format_cores(queue.used_millicores), right=True),
    Column("GUARANTEE", lambda queue: format_cores(queue.guaranteed_millicores), right=True),
    Column("JOBS", lambda queue: queue.jobs, right=True),
    Column("RUNNING", lambda queue: queue.running_tasks, right=True),
    Column("SUSPENDED", lambda queue: queue.suspended_tasks, right=True),
    Column("WAITING", lambda queue: queue.waiting_tasks, right=True),
    Column("LONGEST", _wait, right=True),
]
_NODES: list[Column[NodeStatus]] = [
    Column("NODE", lambda node: node.name),
    Column("STATE", lambda node: node.state),
    Column("CORES", lambda node: f"{node.used.cores}/{node.cores}", right=True),
    Column("", lambda node: _bar(node.used.cores, node.cores)),
    Column("PEAK", lambda node: node.peak_cores, right=True),
    Column("RUNNING", lambda node: node.running_tasks, right=True),
    Column("SUSPENDED", lambda node: node.suspended_tasks, right=True),
    NODE_MEMORY,
    NODE_REASON,
]
_JOBS: list[Column[JobStatus]] = [
    Column("JOB", lambda job: job.id, right=True),
    Column("NAME", lambda job: job.name),
    Column("USER", lambda job: job.user),
    JOB_STATE,
    JOB_DONE,
    _tasks_in(TaskState.RUNNING, "RUNNING"),
    _tasks_in(TaskState.SUSPENDED, "SUSPENDED"),
    Column("QUEUE", lambda job: job.queue),
    _tasks_in(TaskState.FAILED, "FAILED"),
]


def frame(overview: Overview, width: int, height: int) -> list[Text]:
    """At most `height` lines of at most `width` cells."""
    used, whole = overview.used_millicores, overview.millicores
    queues = sorted(overview.queues, key=lambda queue: not queue.jobs)
    tables = [
        _Table("queues", _QUEUES, queues, len(queues)),
        _Table("nodes", _NODES, overview.nodes, sum(overview.node_counts.values())),
        _Table("jobs", _JOBS, overview.jobs, sum(overview.job_counts.values())),
    ]
    lines = [
        Text(f"Cores  {_bar(used, whole)} {format_cores(used)} of {format_cores(whole)} in use"),
        _counts("Nodes", overview.node_counts, NodeState),
        _counts("Jobs", overview.job_counts, ("running", "pending", "held")),
        _counts("Tasks", overview.task_counts, (s for s in TaskState if not s.ended)),
    ]
    tables = [table for table in tables if table.rows]
    # A low window loses the first tables.
    while len(tables) * (_HEAD_LINES + 1) > max(height - len(lines), 0):
        del tables[0]
    for table, room in zip(tables, _share_out(tables, height - len(lines)), strict=True):
        lines += _lines(table, width, room)
    for line in lines:
        line.truncate(width)
    return lines[:height]


def _counts(title: str, counts: Mapping[str, int], states: Iterable[str]) -> Text:
    parts = [
        Text(f"{counts[state]:,} {state}", STATE_COLOURS.get(state, ""))
        for state in states
        if counts.get(state)
    ]
    return Text(f"{title:7}") + Text(", ").join(parts or [Text("none")])


def _share_out(tables: list[_Table], lines: int) -> list[int]:
    """Equal shares, and what a short table leaves goes to the others."""
    wanted = [_HEAD_LINES + len(table.rows) + (table.total > len(table.rows)) for table in tables]
    shares = [0] * len(tables)
    for done, place in enumerate(sorted(range(len(tables)), key=wanted.__getitem__)):
        shares[place] = min(wanted[place], (lines - sum(shares)) // (len(tables) - done))
    return shares


def _lines(table: _Table, width: int, room: int) -> list[Text]:
    room -= _HEAD_LINES
    rows = table.rows[: room if table.total <= room else max(room - 1, 1)]
    lines = [Text() for _ in range(len(rows) + 1)]
    for column in table.columns:
        cells = [column.title, *(cell_text(column.cell(row))[: 4 * _WIDEST_CELL] for row in rows)]
        size = min(max(map(cell_len, cells)), _WIDEST_CELL)
        if column.optional and set(cells[1:]) == {"-"}:
            continue
        # Half a number would read as another number.
        if lines[0].cell_len + size > width and (column.right or lines[0]):
            break
        for line, cell in zip(lines, cells, strict=True):
            colour = STATE_COLOURS.get(cell, "") if column.title == "STATE" else ""
            line.append(_fitted(cell, size, right=column.right), colour).append(_GAP)
    for line in lines:
        line.rstrip()
    lines[0].stylize("bold")
    if table.total > len(rows) < room:
        lines.append(Text(f"... {table.total:,} {table.noun} in all", "dim"))
    return [Text(), *lines]


def _fitted(cell: str, size: int, *, right: bool) -> str:
    if cell_len(cell) > size:
        return set_cell_size(cell, size - 1) + "~"
    padding = " " * (size - cell_len(cell))
    return padding + cell if right else cell + padding
