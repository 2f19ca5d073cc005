"""A real cluster to measure, and the gauges for its processes."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from slacktide import Job, JobState
from tests.harness import LiveCluster, eventually

TRUE = "/bin/true"
CORES = 2
MIB = 2**20


class NoAgent(Exception):
    pass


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
    [keeper] = (p.pid for p in cluster.processes() if "slacktide_nodeagent.keeper" in p.cmdline())
    return {"RM": cluster.server.pid, "agent": cluster.agents["n1"].pid, "keeper": keeper}


def finish(job: Job) -> None:
    if (state := job.wait().state) is not JobState.SUCCEEDED:
        raise RuntimeError(f"job {job.id} is {state}")


def cpu_seconds(pid: int) -> float:
    """Of all its threads, to the nanosecond. The clock is that of clock_getcpuclockid(3)."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_mib(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / MIB
