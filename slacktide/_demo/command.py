"""Defines `demo`, which starts the cluster, submits the job and takes cores and a node away."""

import contextlib
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from slacktide._cli.follow import FAILURES, describe_task
from slacktide._cli.local import exit_on_termination
from slacktide._cli.output import remark
from slacktide._client.client import Client
from slacktide._client.job import Job
from slacktide._client.local_cluster import LocalCluster, ignore_other_clusters
from slacktide._demo import paced, trips
from slacktide._demo.janitor import temporary_folder
from slacktide._demo.view import DemoView, Scene, open_view
from slacktide._formats.text import is_utf8
from slacktide._formats.units import counted, format_duration
from slacktide.errors import IncompleteOutput, InvalidInput, Refused, SlacktideError
from slacktide.results import JobStatus, LogChunk, TaskStatus
from slacktide.spec import Checkpoint, JobSpec, JobState, StageSpec, TaskState

_NODES = ("n1", "n2", "n3")
_MOST_CORES = 6
_LOG_SUFFIXES = (".txt", ".csv", ".tsv")
_FRAME_SECONDS = 0.1
_BEAT_SECONDS = 2.5
_STEP_SECONDS = 90
_WHO_SAVES = {
    Checkpoint.PROCESS: "CRIU saves their processes, with no help from them",
    Checkpoint.SELF: "they save themselves, since CRIU does not work here",
}


@click.command()
@click.option(
    "--input",
    "folder",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="GPS logs, a file for each cab, in lines of `latitude longitude occupied unix_seconds`. "
    "By default the demo makes up its own.",
)
def demo(folder: Path | None) -> None:
    """Start three nodes, shrink one and take it away under a running job, and show the cost.

    The job works out how far and how fast some cabs drove. The cluster is a real one, in a
    temporary folder, and is gone afterwards.

    \b
    Examples:
      slacktide demo
      slacktide demo --input cabspotting/ > speeds.txt
    """
    logs = _find_logs(folder) if folder else []
    exit_on_termination()
    ignore_other_clusters()
    with temporary_folder() as workplace:
        if not logs:
            trips.generate(workplace / "gps")
            logs = _find_logs(workplace / "gps")
        remark("Starting a server and three agents...")
        table, status = _run(workplace, logs)
        remark("")
        click.echo(table, nl=False)
        remark("")
        _report_cost(status)
    remark("Next: slacktide up && slacktide run -- hostname")


def _find_logs(folder: Path) -> list[Path]:
    logs = sorted(
        path.absolute()
        for path in folder.iterdir()
        if path.suffix.lower() in _LOG_SUFFIXES
        and path.is_file()
        and not path.name.lower().startswith((".", "_", "readme", "license"))
    )
    if not logs:
        raise InvalidInput(f"{folder} holds no GPS log: they end in {', '.join(_LOG_SUFFIXES)}")
    try:
        for log in logs:
            next(trips.read_fixes(log))
    except (trips.BadLog, OSError) as error:
        raise InvalidInput(str(error)) from None
    return logs


def _run(workplace: Path, logs: Sequence[Path]) -> tuple[bytes, JobStatus]:
    # No core is spare, so a suspended task has nowhere better to go than where it is.
    slots = min(len(logs), _MOST_CORES)
    cores = {node: len(range(place, slots, len(_NODES))) for place, node in enumerate(_NODES)}
    cluster = LocalCluster(workplace / "home")
    with cluster.locked():
        cluster.start({node: count * 1000 for node, count in cores.items()}, temporary=True)
    brake = workplace / "brake"
    brake.touch()
    cabs = [trips.cab_name(log) for log in logs]
    with Client(home=cluster.home) as client, open_view(cabs) as view:
        checkpoint = _way_to_move(client)
        job = client.submit(_taxi_job(workplace, logs, brake, checkpoint))
        view.tell(f"job {job.id}: a map task for each of {counted(len(logs), 'cab')}, then reduce")
        view.tell("map tasks are slowed down while cores change, so that you can watch")
        view.tell(f"they have --checkpoint {checkpoint}: {_WHO_SAVES[checkpoint]}")
        show = _Show(cluster, client, job, view, cores)
        show.play()
        brake.unlink()
        status = show.until(lambda scene: scene.job.state.ended, patience=float("inf")).job
        view.tell(f"job {job.id} {status.state}")
        if status.state is not JobState.SUCCEEDED:
            raise Refused(f"the demo's job ended {status.state}")
        return b"".join(chunk.stdout for chunk in job.logs(stage="reduce")), status


def _way_to_move(client: Client) -> Checkpoint:
    """A node that has just joined is still trying its CRIU, and speaks up only if that fails."""
    deadline = time.monotonic() + _BEAT_SECONDS
    while time.monotonic() < deadline:
        if any(node.checkpoint_obstacle for node in client.nodes()):
            return Checkpoint.SELF
        time.sleep(_FRAME_SECONDS)
    return Checkpoint.PROCESS


def _taxi_job(
    workplace: Path, logs: Sequence[Path], brake: Path, checkpoint: Checkpoint
) -> JobSpec:
    python = [sys.executable, "-P", "-m"]
    map_stage = StageSpec(
        name="map",
        command=[*python, paced.__name__, "parts", str(brake)],
        each_input=list(map(str, logs)),
        estimate_seconds=15,
        checkpoint=checkpoint,
        cwd=str(workplace),
    )
    reduce_stage = StageSpec(
        name="reduce",
        command=[*python, trips.__name__, "reduce", "parts"],
        after=["map"],
        estimate_seconds=1,
        cwd=str(workplace),
    )
    env = {name: value for name, value in os.environ.items() if is_utf8(name + value)}
    return JobSpec(name="taxi-speeds", stages=[map_stage, reduce_stage], env=env)


class _Show:
    """The show changes cores as a cloud provider would, and waits for each change to tell."""

    def __init__(
        self, cluster: LocalCluster, client: Client, job: Job, view: DemoView, cores: dict[str, int]
    ) -> None:
        self._cluster, self._client, self._job, self._view = cluster, client, job, view
        self._cores = cores

    def play(self) -> None:
        first = self._cores["n1"]
        self._settle()
        self._resize("n1", 0)
        self._settle()
        self._resize("n1", first)
        self._settle()
        self._take_away("n1")
        self._resize("n3", self._cores["n3"] + first)
        self._settle()

    def until(self, done: Callable[[Scene], bool], patience: float = _STEP_SECONDS) -> Scene:
        deadline = time.monotonic() + patience
        while True:
            scene = Scene(self._job.status(), self._client.nodes(), list(self._job.tasks()))
            self._view.show(scene)
            if failed := next((task for task in scene.tasks if task.state in FAILURES), None):
                raise self._failure(failed)
            if done(scene):
                return scene
            if time.monotonic() > deadline:
                waits = (each.summary for each in self._job.why().explanations if each.remedy)
                raise Refused(f"the demo is stuck: {next(waits, 'its nodes do not respond')}")
            time.sleep(_FRAME_SECONDS)

    def _resize(self, node: str, cores: int) -> None:
        verb = "grows" if cores > self._cores[node] else "shrinks"
        self._view.tell(f"{node} {verb} from {self._cores[node]} to {counted(cores, 'core')}")
        self._cores[node] = cores
        self._cluster.set_cores(node, cores * 1000)

    def _take_away(self, node: str) -> None:
        self._view.tell(f"{node} is taken away")
        self._cores[node] = 0
        self._cluster.daemons()[node].process.signal(signal.SIGQUIT)
        self.until(lambda scene: not scene.on_node(node))

    def _settle(self) -> None:
        """Wait until every core runs a task and no task runs without one, and then for a beat."""
        wanted = +Counter(self._cores)
        self.until(
            lambda scene: Counter(t.node for t in scene.in_state(TaskState.RUNNING)) == wanted
        )
        later = time.monotonic() + _BEAT_SECONDS
        self.until(lambda _: time.monotonic() > later)

    def _failure(self, task: TaskStatus) -> SlacktideError:
        chunks: list[LogChunk] = []
        with contextlib.suppress(IncompleteOutput):
            chunks.extend(self._job.logs(stage=task.stage, task=task.index))
        lines = b"".join(chunk.stderr for chunk in chunks).decode(errors="replace").splitlines()
        if task.stage == "map" and len(lines) == 1:
            return InvalidInput(lines[0])
        return Refused(" ".join([f"task {describe_task(task)}", *lines[-1:]]))


def _report_cost(job: JobStatus) -> None:
    remark(
        f"That cost {counted(job.suspensions, 'suspension')}, {counted(job.moves, 'move')}, "
        f"{counted(job.requeues, 'requeue')} and "
        f"{format_duration(job.wasted_core_seconds)} of wasted core time."
    )
    remark(
        f"Stopping those tasks instead would have thrown away "
        f"{format_duration(job.saved_core_seconds + job.moved_core_seconds)}, of "
        f"{format_duration(job.useful_core_seconds)} in all."
    )
