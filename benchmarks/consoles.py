"""`slacktide exec`: how soon a key is echoed, and how fast a pipe is, beside local ones.

    python -m benchmarks.consoles [--mebibytes 1024]

It exits 1 unless every byte arrives. A pipe's time includes the start of its command. Meanwhile
another client asks the server for a job's status, to show whether the server's loop is held up.
"""

import os
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

import click
import psutil

from benchmarks.markdown import table
from benchmarks.speed.rig import MIB, cpu_seconds, daemons, scratch_cluster
from slacktide import Job
from tests.harness import SLACKTIDE, LiveCluster, eventually

_KEYS = 500
_KEY_GAP_SECONDS = 0.005
_PROBE_GAP_SECONDS = 0.05


def echo_seconds(command: Sequence[str], env: dict[str, str]) -> list[float]:
    """The echo comes from a program that reads each key, as a shell's does."""
    ours, device = os.openpty()
    with subprocess.Popen(command, env=env, stdin=device, stdout=device) as process:
        seen, times = b"", []
        while b"ready" not in seen:
            seen += os.read(ours, 100)
        for _ in range(_KEYS):
            time.sleep(_KEY_GAP_SECONDS)
            began = time.perf_counter()
            os.write(ours, b"k")
            assert os.read(ours, 100) == b"k"
            times.append(time.perf_counter() - began)
        process.terminate()
    os.close(ours)
    os.close(device)
    return times


def quantiles(seconds: Sequence[float]) -> list[str]:
    high = statistics.quantiles(seconds, n=100, method="inclusive")[98]
    return [f"{value * 1000:.2f} ms" for value in (statistics.median(seconds), high)]


def status_seconds(job: Job) -> float:
    time.sleep(_PROBE_GAP_SECONDS)
    began = time.perf_counter()
    job.status()
    return time.perf_counter() - began


def pipe_row(cluster: LiveCluster, job: Job, line: str, size: int) -> list[str]:
    pids = daemons(cluster)
    watched = [psutil.Process(pid) for pid in pids.values()]
    resting = sum(process.memory_info().rss for process in watched)
    finished, waits, peaks = threading.Event(), list[float](), [resting]

    def probe() -> None:
        while len(waits) < 2 or not finished.is_set():
            waits.append(status_seconds(job))
            peaks.append(sum(process.memory_info().rss for process in watched))

    def used() -> list[float]:
        return [
            *map(cpu_seconds, pids.values()),
            sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]),
        ]

    (prober := threading.Thread(target=probe)).start()
    before, began = used(), time.perf_counter()
    counted = subprocess.check_output(
        ["bash", "-c", line], env=cluster.env, stdin=subprocess.DEVNULL
    )
    seconds = time.perf_counter() - began
    finished.set()
    prober.join()
    if int(counted) != size:
        sys.exit(f"{int(counted):,} bytes of {size:,} arrived")
    costs = (f"{(now - then) / size * 1e9:.2f}" for now, then in zip(used(), before, strict=True))
    grown = f"{(max(peaks) - resting) / MIB:.0f} MiB"
    return [f"{size / seconds / 1e6:.0f} MB/s", " / ".join(costs), grown, *quantiles(waits)]


@click.command()
@click.option("--mebibytes", default=1024, show_default=True)
def main(mebibytes: int) -> None:
    size = mebibytes * MIB
    with scratch_cluster() as cluster:
        cluster.start(n1=2)
        job = cluster.submit(["sleep", "600"])
        eventually(lambda: "running" in job.status().counts)
        enter = [*SLACKTIDE, "exec", str(job.id)]
        echoing = ["sh", "-c", "stty raw -echo; printf ready; exec cat"]
        echoes = [
            [name, *quantiles(echo_seconds(command, cluster.env))]
            for name, command in (("Local", echoing), ("`exec -t`", [*enter, "-t", "--", *echoing]))
        ]
        source, inside = f"head -c {size} /dev/zero", " ".join([*enter, "-i", "--"])
        run = " ".join([*SLACKTIDE, "run", "-i", "--"])
        pipes = [
            [name, *pipe_row(cluster, job, line, size)]
            for name, line in (
                ("Local", f"{source} | cat | wc -c"),
                ("Into `exec -i`", f"{source} | {inside} wc -c"),
                ("Out of `exec`", f"{inside} {source} | wc -c"),
                ("Both ways at once", f"{source} | {inside} cat | wc -c"),
                ("Into `run -i`", f"{source} | {run} wc -c"),
            )
        ]
    table("A key's echo", ["", "Median", "99th percentile"], echoes)
    header = ["", "Speed", "CPU s a GB: RM / agent / keeper / client", "Daemons grew by"]
    table(f"A pipe of {mebibytes:,} MiB", [*header, "Status, median", "99th percentile"], pipes)


if __name__ == "__main__":
    main()
