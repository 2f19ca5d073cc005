"""Whether anything grows with the number of tasks that a real cluster has run.

    python -m benchmarks.soak [--tasks 200000] [-- AGENT FLAGS]

It exits 1 if the server's memory grows by more than 5% after the first fifth of the tasks.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from slacktide.errors import NotFound
from tests.harness import LiveCluster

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


def sizes(cluster: LiveCluster) -> dict[str, float]:
    server = psutil.Process(cluster.server.pid)
    agent = psutil.Process(cluster.agents[NODES[0]].pid)
    keeper = next(child for child in agent.children() if "nodeagent.keeper" in child.cmdline())
    journal = sum(path.stat().st_size for path in (cluster.home / "state").glob("journal*"))
    return {
        "RM MiB": server.memory_info().rss / 2**20,
        "Agent MiB": agent.memory_info().rss / 2**20,
        "Keeper MiB": keeper.memory_info().rss / 2**20,
        "Journal MiB": journal / 2**20,
        "Open files": sum(process.num_fds() for process in (server, agent, keeper)),
        "Node's files": sum(len(d + f) for _, d, f in os.walk(cluster.folder / NODES[0])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=200_000)
    parser.add_argument("flags", nargs="*", help="for each agent")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LiveCluster(Path(folder))) as cluster,
    ):
        cluster.start(CONFIG)
        for name in NODES:
            cluster.start_agent(name, CORES, *options.flags)
        print(*(f"{title:>13}" for title in ("Tasks", "Seconds", *sizes(cluster))))
        rounds, ran, memory, began = itertools.count(), 0, [], time.monotonic()
        for row in range(1, ROWS + 1):
            while ran < options.tasks * row / ROWS:
                ran += one_round(cluster, next(rounds))
            now = sizes(cluster)
            memory.append(now["RM MiB"])
            figures = (time.monotonic() - began, *now.values())
            print(f"{ran:13,}", *(f"{figure:13.1f}" for figure in figures), flush=True)
    growth = max(memory) / memory[ROWS // 5 - 1]
    print(f"The RM's largest size is {growth:.3f} of its size after a fifth of the tasks.")
    sys.exit(growth > FLAT)


if __name__ == "__main__":
    main()
