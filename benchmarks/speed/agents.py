"""One server with thousands of simulated agents, tasks flowing, and a user who submits."""

import contextlib
import resource
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed import swarm
from benchmarks.speed.rig import TRUE, cpu_seconds, resident_mib, scratch_cluster
from benchmarks.speed.table import AtMost, Row
from slacktide import Job, TaskState
from tests.harness import LiveCluster, eventually

_TASKS_PER_SECOND = 200
_SUBMITS_PER_SECOND = 25
_ARRAY = 1_000_000
_WINDOWS = 3
_JOIN_SECONDS = 240
# Nodes' clocks are wrong by up to this much, which NTP betters on a local network.
_CLOCK_ERROR_SECONDS = 0.002
# Each reading of a node's network is anywhere from nothing to this share of its link.
_NETWORK_LOAD = 0.4
# For the reports of the first tasks, which all start at once, to pass.
_SETTLING_SECONDS = 3.0
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Window:
    server_cores: float
    swarm_cores: float
    tasks_per_second: float
    submit_seconds: list[float]


def rows(nodes: int, seconds: float, *, is_aim: bool = False) -> Iterator[Row]:
    def bound(limit: float) -> dict[str, AtMost]:
        return {"aim" if is_aim else "target": AtMost(limit)}

    with _busy_cluster(nodes, seconds, _CLOCK_ERROR_SECONDS) as (cluster, windows):
        cut_off = cluster.log("server").count("node disconnected")
        absent = nodes - sum(node.state == "ready" for node in cluster.client.nodes())
        memory = resident_mib(cluster.server.pid)
    submits = [1000 * took for window in windows for took in window.submit_seconds]
    percentiles = statistics.quantiles(submits, n=100, method="inclusive")
    cores = [window.server_cores for window in windows]
    yield Row(f"**{nodes:,} simulated agents**: CPU of the RM", cores, "cores", **bound(0.5))
    yield Row("nodes wrongly lost", [max(cut_off, absent)], "", **bound(0))
    yield Row(f"p99 of {len(submits):,} submits", [percentiles[98]], "ms", **bound(50))
    yield Row("their median", [percentiles[49]], "ms")
    yield Row("tasks that ended", [window.tasks_per_second for window in windows], "/s")
    yield Row("memory of the RM", [memory], "MiB")
    yield Row("CPU of the simulated agents", [window.swarm_cores for window in windows], "cores")
    with _busy_cluster(nodes, seconds, clock_error=1.0) as (_, windows):
        cores = [window.server_cores for window in windows]
    yield Row("CPU of the RM if nothing sets the nodes' clocks", cores, "cores")


@contextlib.contextmanager
def _busy_cluster(
    nodes: int, seconds: float, clock_error: float
) -> Iterator[tuple[LiveCluster, list[Window]]]:
    allow_many_files()
    with (
        scratch_cluster() as cluster,
        joined_swarm(cluster.start(), nodes, clock_error) as agents,
    ):
        array = cluster.client.submit([TRUE], array=f"1-{_ARRAY}")
        left_when_full = _ARRAY - nodes * swarm.CORES
        eventually(lambda: array.status().counts[TaskState.PENDING] <= left_when_full, 120)
        time.sleep(min(_SETTLING_SECONDS, seconds / 7))
        windows = [_window(cluster, agents, array, seconds / _WINDOWS) for _ in range(_WINDOWS)]
        yield cluster, windows


def allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextlib.contextmanager
def joined_swarm(
    cluster: LiveCluster, nodes: int, clock_error: float = _CLOCK_ERROR_SECONDS
) -> Iterator[int]:
    """Gives its process id, once all have joined."""
    mean_task_seconds = nodes * swarm.CORES / _TASKS_PER_SECOND
    arguments = map(str, (cluster.home, nodes, mean_task_seconds, clock_error, _NETWORK_LOAD))
    command = [sys.executable, "-m", swarm.__name__, *arguments]
    with subprocess.Popen(command, cwd=_ROOT, stdout=subprocess.PIPE) as process:
        try:
            if not select.select([process.stdout], [], [], _JOIN_SECONDS)[0]:
                raise RuntimeError(f"the simulated agents had not joined after {_JOIN_SECONDS} s")
            if (line := process.stdout.readline()) != b"joined\n":
                raise RuntimeError(f"the simulated agents could not join: {line!r}")
            yield process.pid
        finally:
            process.kill()


def _window(cluster: LiveCluster, agents: int, array: Job, seconds: float) -> Window:
    def gauges() -> tuple[float, ...]:
        ended = array.status().counts.get(TaskState.SUCCEEDED, 0)
        return time.perf_counter(), cpu_seconds(cluster.server.pid), cpu_seconds(agents), ended

    before, took = gauges(), []
    while (began := time.perf_counter()) < before[0] + seconds:
        cluster.client.submit([TRUE])
        took.append(time.perf_counter() - began)
        time.sleep(max(1 / _SUBMITS_PER_SECOND - took[-1], 0))
    eventually(lambda: gauges()[3] > before[3])
    lasted, *amounts = (after - first for after, first in zip(gauges(), before, strict=True))
    return Window(*(amount / lasted for amount in amounts), took)
