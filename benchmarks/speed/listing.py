"""Slurm's commands on a long queue: `squeue`, and `scancel -u`. Each is a new process."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.speed.rig import cpu_seconds, scratch_cluster
from benchmarks.speed.table import AtMost, Row, ratios
from tests.harness import LiveCluster

# No two jobs have the same command, as in a real queue.
_SUBMIT = "import slacktide; slacktide.Client().submit_many(['echo', str(n)] for n in range({}))"
_PROBE_EVERY_SECONDS = 0.02


def rows(
    rounds: int, queued: Sequence[int] = (10_000, 40_000, 100_000), cancelled: int = 9_000
) -> Iterator[Row]:
    """With no node, so that every job waits."""
    yield from _squeue_rows(rounds, queued)
    yield from _scancel_rows(rounds, cancelled)


def _squeue_rows(rounds: int, sizes: Sequence[int]) -> Iterator[Row]:
    cpu = {}
    with scratch_cluster() as cluster:
        squeue = _slurm(cluster.start(), "squeue")
        for before, jobs in zip([0, *sizes], sizes, strict=False):
            _run(cluster, sys.executable, "-c", _SUBMIT.format(jobs - before))
            cpu[jobs], took = zip(
                *(_listing(cluster, squeue, jobs) for _ in range(rounds)), strict=True
            )
            bounds = (AtMost(2), AtMost(1.2)) if jobs == sizes[-1] else ()
            yield Row(f"**`squeue` of {jobs:,} jobs**: CPU of the RM", cpu[jobs], "s", *bounds)
            yield Row("the command, on the clock", took, "s")
        waits = [_longest_wait(cluster, squeue) for _ in range(rounds)]
    first, last = sizes[0], sizes[-1]
    growth = [ratio * first / last for ratio in ratios(cpu[last], cpu[first])]
    yield Row(f"the RM's CPU for each job, over that at {first:,}", growth, "times", AtMost(1.5))
    yield Row("longest wait of another client meanwhile", waits, "ms")


def _listing(cluster: LiveCluster, squeue: str, jobs: int) -> tuple[float, float]:
    before = cpu_seconds(cluster.server.pid)
    took, output = _run(cluster, squeue)
    used = cpu_seconds(cluster.server.pid) - before
    if [int(line.split()[0]) for line in output.splitlines()[1:]] != list(range(1, jobs + 1)):
        raise RuntimeError(f"squeue did not list the {jobs:,} jobs in order")
    return used, took


def _longest_wait(cluster: LiveCluster, squeue: str) -> float:
    job, done, waits = cluster.client.job(1), threading.Event(), [0.0]
    job.status()
    with ThreadPoolExecutor(1) as pool:
        listing = pool.submit(_run, cluster, squeue)
        listing.add_done_callback(lambda _: done.set())
        while not done.wait(_PROBE_EVERY_SECONDS):
            began = time.perf_counter()
            job.status()
            waits.append(time.perf_counter() - began)
        listing.result()
    return 1000 * max(waits)


def _scancel_rows(rounds: int, jobs: int) -> Iterator[Row]:
    submits, cancels = [], []
    with scratch_cluster() as cluster:
        scancel, client = _slurm(cluster.start(), "scancel"), cluster.client
        for _ in range(rounds):
            submits.append(_run(cluster, sys.executable, "-c", _SUBMIT.format(jobs))[0])
            cancels.append(_run(cluster, scancel, "-u", next(client.jobs()).user)[0])
        if [job.state for job in client.jobs()] != ["cancelled"] * (rounds * jobs):
            raise RuntimeError("scancel did not cancel all the jobs")
    yield Row(f"**`scancel -u` of {jobs:,} jobs**", cancels, "s")
    yield Row("over submitting them in a batch", ratios(cancels, submits), "times", AtMost(1))


def _slurm(cluster: LiveCluster, command: str) -> str:
    return f"{cluster.cli('slurm-path').stdout.strip()}/{command}"


def _run(cluster: LiveCluster, *command: str) -> tuple[float, str]:
    """Its seconds on the clock, and its output."""
    began = time.perf_counter()
    output = subprocess.check_output(command, env=cluster.env, cwd=cluster.folder, text=True)
    return time.perf_counter() - began, output
