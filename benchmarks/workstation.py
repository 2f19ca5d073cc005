"""How soon a workstation's owner gets its cores back from tasks that saturate all of them.

    python -m benchmarks.workstation [--rounds 5]

It needs a machine that is otherwise idle, since any other work is the owner's too.
"""

import contextlib
import os
import random
import subprocess
import time
from statistics import median

import click
import psutil

from benchmarks.markdown import table
from benchmarks.speed.rig import scratch_cluster
from tests.cgroups import is_frozen
from tests.harness import eventually
from tests.nodeagent.probes import recorded

SPIN = "while :; do :; done"


def seconds_to_give_back(tasks: list[psutil.Process], wanted: int) -> float:
    """From starting the owner's busy processes until as many tasks are frozen."""

    def frozen() -> int:
        return sum(map(is_frozen, tasks))

    def settled() -> bool:
        before = frozen()
        # A random wait, so that the rounds do not keep step with the agent's samples.
        time.sleep(1 + random.random())
        return before == frozen() == 0

    eventually(settled, 300)
    with contextlib.ExitStack() as stack:
        began = time.monotonic()
        for _ in range(wanted):
            stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", SPIN])).kill)
        eventually(lambda: frozen() >= wanted)
        return time.monotonic() - began


@click.command()
@click.option("--rounds", default=5, show_default=True)
def main(rounds: int) -> None:
    cores = len(os.sched_getaffinity(0))
    rows = []
    with scratch_cluster() as cluster:
        cluster.start('[agent]\nidle_after = "1s"')
        cluster.start_agent("desk", cores, "--idle-only")
        cluster.submit(["sh", "-c", f"echo $$ >> pids; {SPIN}"], array=f"1-{cores}")
        tasks = recorded(cluster.folder, cores)
        for wanted in sorted({1, cores}):
            times = [seconds_to_give_back(tasks, wanted) for _ in range(rounds)]
            rows.append([f"{wanted} of {cores}", f"{median(times):.2f} s", f"{max(times):.2f} s"])
    table("Workstation", ["Cores that the owner wants", "Median", "Worst"], rows)


if __name__ == "__main__":
    main()
