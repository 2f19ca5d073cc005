"""Shows what runs where: redrawn in place on a terminal, and otherwise a line for each change."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from slacktide._cli.output import STATE_COLOURS, remark
from slacktide._cli.progress import bars, terminal
from slacktide._formats.text import printable
from slacktide._formats.units import format_duration
from slacktide.results import JobStatus, NodeState, NodeStatus, TaskStatus
from slacktide.spec import TaskState

_ON_A_NODE = (TaskState.ASSIGNED, TaskState.RUNNING, TaskState.SUSPENDED)


@dataclass(frozen=True, slots=True)
class Scene:
    """A scene is the job, its tasks and the nodes at one moment."""

    job: JobStatus
    nodes: Sequence[NodeStatus]
    tasks: Sequence[TaskStatus]

    def in_state(self, state: TaskState) -> list[TaskStatus]:
        return [task for task in self.tasks if task.state is state]

    def on_node(self, name: str) -> list[TaskStatus]:
        return [task for task in self.tasks if task.node == name and task.state in _ON_A_NODE]


class DemoView:
    def __init__(self, cabs: Sequence[str], live: Live | None) -> None:
        self._cabs = cabs
        self._live = live
        self._began = time.monotonic()
        self._seen: dict[tuple[str, int], TaskStatus] = {}

    def tell(self, event: str) -> None:
        line = f"{time.monotonic() - self._began:5.1f}s  {event}"
        if self._live:
            self._live.console.print(printable(line))
        else:
            remark(line)

    def show(self, scene: Scene) -> None:
        for task in scene.tasks:
            if task.state is not TaskState.ASSIGNED:
                self._tell_change(task, self._seen.get((task.stage, task.index)))
                self._seen[task.stage, task.index] = task
        if self._live:
            self._live.update(self._picture(scene), refresh=True)

    def _tell_change(self, task: TaskStatus, before: TaskStatus | None) -> None:
        if task.node is None or (
            before and (before.state, before.moves) == (task.state, task.moves)
        ):
            return
        if before and task.moves > before.moves:
            kept = format_duration(task.kept_seconds)
            self.tell(f"{self._label(task)} has moved to {task.node}, with its {kept} of progress")
        elif task.state is TaskState.SUSPENDED:
            self.tell(f"{self._label(task)} is suspended on {task.node}")
        elif task.state is TaskState.PENDING:
            self.tell(f"{self._label(task)} has left {task.node}")
        elif before and before.state is TaskState.SUSPENDED and before.attempts == task.attempts:
            self.tell(f"{self._label(task)} is resumed on {task.node}, where it left off")
        elif not self._live:
            self.tell(f"{self._label(task)} {task.state} on {task.node}")

    def _label(self, task: TaskStatus) -> str:
        return f"map {self._cabs[task.index - 1]}" if task.stage == "map" else task.stage

    def _picture(self, scene: Scene) -> RenderableType:
        nodes = Table("NODE", "CORES", "TASKS", box=None, pad_edge=False)
        for node in scene.nodes:
            cores = "#" * int(node.cores) + "." * int(node.peak_cores - node.cores)
            tasks = Text("  ").join(map(self._badge, scene.on_node(node.name)))
            is_gone = node.state is NodeState.LOST
            nodes.add_row(node.name, "gone" if is_gone else f"{node.cores} {cores}", tasks)
        stages = bars([(stage.name, stage.counts, "") for stage in scene.job.stages])
        return Group("", nodes, "", stages)

    def _badge(self, task: TaskStatus) -> Text:
        doing = f"{task.run_seconds:.0f}s" if task.state is TaskState.RUNNING else task.state
        return Text(printable(f"[{self._label(task)} {doing}]"), STATE_COLOURS[task.state])


@contextlib.contextmanager
def open_view(cabs: Sequence[str]) -> Iterator[DemoView]:
    console = terminal()
    if console.file.isatty() and console.is_interactive:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield DemoView(cabs, live)
    else:
        yield DemoView(cabs, None)
