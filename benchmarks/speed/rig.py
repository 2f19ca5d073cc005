"""A real cluster to measure, and the gauges for its processes."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from slacktide import Job, JobState
from tests.harness import LiveCluster, eventually

TRUE = "/bin/true"
CORES = 2
MIB = 2**20
_WARM_UP = 200
_KEEPER = "slacktide_nodeagent.keeper"


class NoAgent(Exception):
    pass


@dataclass
class Cost:
    """Seconds for each task: on the clock, and of each process's CPU."""

    wall: float = 0.0
    cpu: dict[str, float] = field(default_factory=dict)


@contextlib.contextmanager
def scratch_cluster() -> Iterator[LiveCluster]:
    """Not yet started. /tmp may be in memory, where a commit would cost nothing."""
    with (
        tempfile.TemporaryDirectory(prefix="slacktide-", dir="/var/tmp") as folder,
        contextlib.closing(LiveCluster(Path(folder))) as cluster,
    ):
        yield cluster


@contextlib.contextmanager
def one_node(isolation: str = "none") -> Iterator[LiveCluster]:
    with scratch_cluster() as cluster:
        cluster.start(f'[agent]\nisolation = "{isolation}"')
        agent = cluster.start_agent("n1", CORES, wait=False)
        try:
            eventually(lambda: cluster.client.nodes() or agent.poll() is not None)
            if agent.poll() is not None:
                raise NoAgent(cluster.log("n1").strip())
            yield cluster
        finally:
            # A node that leaves removes its cgroups, and one that is killed cannot.
            agent.send_signal(signal.SIGQUIT)
            agent.wait(60)


def daemons(cluster: LiveCluster) -> dict[str, int]:
    """The process ids of a cluster of one node."""
    keeper = cluster.process(_KEEPER).pid
    return {"RM": cluster.server.pid, "agent": cluster.agents["n1"].pid, "keeper": keeper}


def finish(job: Job) -> None:
    if (state := job.wait().state) is not JobState.SUCCEEDED:
        raise RuntimeError(f"job {job.id} is {state}")


def plain_array(cluster: LiveCluster, tasks: int) -> Cost:
    """The warm-up runs another program, so the server knows nothing of the one that is timed."""
    finish(cluster.client.submit(["/bin/sleep", "0"], array=f"1-{min(tasks, _WARM_UP)}"))
    with costed(cluster, tasks) as cost:
        finish(cluster.client.submit([TRUE], array=f"1-{tasks}"))
    return cost


@contextlib.contextmanager
def costed(cluster: LiveCluster, tasks: int) -> Iterator[Cost]:
    pids = {"client": os.getpid(), **daemons(cluster)}
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    began = time.perf_counter()
    yield (cost := Cost())
    cost.wall = (time.perf_counter() - began) / tasks
    cost.cpu = {name: (cpu_seconds(pid) - before[name]) / tasks for name, pid in pids.items()}


def cpu_seconds(pid: int) -> float:
    """Of all its threads, to the nanosecond. The clock is that of clock_getcpuclockid(3).

    A keeper's includes its guard and its living starters. A stand-in's time is its task's.
    """
    seconds = 0.0
    for process in _with_helpers(pid):
        with contextlib.suppress(OSError):
            seconds += time.clock_gettime(~process.pid << 3 | 2)
    return seconds


def resident_mib(pid: int) -> float:
    """A keeper's includes what its helpers do not share with it."""
    own, *helpers = _with_helpers(pid)
    size = own.memory_info().rss
    for helper in helpers:
        with contextlib.suppress(psutil.NoSuchProcess):
            size += helper.memory_full_info().uss
    return size / MIB


def _with_helpers(pid: int) -> list[psutil.Process]:
    found = [process := psutil.Process(pid)]
    for child in process.children() if _KEEPER in process.cmdline() else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline()[:1] in (["slacktide-guard"], ["slacktide-starter"]):
                found.append(child)
    return found
