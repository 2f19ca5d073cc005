"""Whether anything grows with the tasks that a cluster has run: `python -m benchmarks.soak`."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import click
import psutil

from benchmarks.markdown import table
from benchmarks.speed.rig import MIB, resident_mib, scratch_cluster
from slacktide.errors import NotFound
from tests.harness import LiveCluster, words_of

NODES = ["n1", "n2"]
CORES = 4
# Short, so that what the retentions bound reaches its level early in the run.
CONFIG = 'keep_jobs = "15s"\n[agent]\nlogs_total = "1M"'
ROWS = 10
FLAT = 1.05


def one_round(cluster: LiveCluster, number: int) -> int:
    """The ways in which jobs live and end. Returns how many tasks ran."""
    # Names and commands never repeat, so whatever is remembered by them would pile up.
    unique = {"name": f"round-{number}"}
    array = cluster.submit(["true", str(number)], array="1-1700", **unique)
    chatty = cluster.submit(["echo", str(number)], array="1-100", after=array, **unique)
    failing = cluster.submit(["false", str(number)], array="1-50", retries=1, **unique)
    singles = [cluster.submit(["true", str(number), str(n)]) for n in range(150)]
    cancelled = cluster.submit(["sleep", "600"], array="1-1000%2", **unique)
    cluster.set_cores(NODES[number % len(NODES)], 0)
    time.sleep(0.3)
    cluster.set_cores(NODES[number % len(NODES)], CORES)
    cancelled.why()
    cancelled.cancel()
    jobs = [cancelled, *singles, failing, array, chatty]
    ran = 0
    for job in jobs:
        # With so short a retention, a job that ended early may be gone by now.
        with contextlib.suppress(NotFound):
            counts = job.wait().counts
            ran += counts.get("succeeded", 0) + counts.get("failed", 0)
    assert sum(bool(chunk.stdout) for chunk in chatty.logs(task="1-5")) == 5
    return ran


@dataclass(frozen=True)
class Sample:
    tasks: int
    seconds: float
    server_mib: float
    agent_mib: float
    keeper_mib: float
    journal_mib: float
    open_files: int
    node_files: int

    def cells(self) -> list[str]:
        sizes = self.server_mib, self.agent_mib, self.keeper_mib, self.journal_mib
        return [
            *(f"{self.tasks:,}", f"{self.seconds:.0f}"),
            *(f"{size:.1f} MiB" for size in sizes),
            *(f"{self.open_files:,}", f"{self.node_files:,}"),
        ]


def sample(cluster: LiveCluster, tasks: int, seconds: float) -> Sample:
    agent = psutil.Process(cluster.agents[NODES[0]].pid)
    keeper = next(
        child for child in agent.children() if "slacktide_nodeagent.keeper" in words_of(child)
    )
    daemons = psutil.Process(cluster.server.pid), agent, keeper
    journal = sum(path.stat().st_size for path in (cluster.home / "state").glob("journal*"))
    return Sample(
        tasks,
        seconds,
        *(resident_mib(daemon.pid) for daemon in daemons),
        journal_mib=journal / MIB,
        open_files=sum(daemon.num_fds() for daemon in daemons),
        node_files=sum(len(d + f) for _, d, f in os.walk(cluster.folder / NODES[0])),
    )


def soak(cluster: LiveCluster, tasks: int) -> Iterator[Sample]:
    rounds, ran, began = itertools.count(), 0, time.monotonic()
    for row in range(1, ROWS + 1):
        while ran < tasks * row / ROWS:
            ran += one_round(cluster, next(rounds))
        yield sample(cluster, ran, time.monotonic() - began)


@click.command()
@click.option("--tasks", default=200_000, show_default=True)
@click.argument("flags", metavar="[-- AGENT FLAGS]", nargs=-1)
def main(tasks: int, flags: tuple[str, ...]) -> None:
    """Exit 1 if the server's memory grows by over 5% after the first fifth of the tasks."""
    header = ["After tasks", "Seconds", "RM", "Agent", "Keeper", "Journal"]
    with scratch_cluster() as cluster:
        cluster.start(CONFIG)
        for name in NODES:
            cluster.start_agent(name, CORES, *flags)
        shown, samples = itertools.tee(soak(cluster, tasks))
        table("Soak", [*header, "Open files", "Files on a node"], map(Sample.cells, shown))
    memory = [each.server_mib for each in samples]
    growth = max(memory) / memory[ROWS // 5 - 1]
    print(f"The RM's largest size is {growth:.3f} of its size after a fifth of the tasks.")
    sys.exit(growth > FLAT)


if __name__ == "__main__":
    main()
