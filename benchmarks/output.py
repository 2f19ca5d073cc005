"""`slacktide run -- cat FILE > copy`: how fast it is, and what the daemons hold meanwhile.

    python -m benchmarks.output [--gibibytes 2]

It exits 1 unless the copy equals the file. Memory is resident, and sampled ten times a second.
"""

import filecmp
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import click
import psutil

from benchmarks.markdown import table
from benchmarks.speed.rig import MIB, daemons, scratch_cluster
from tests.harness import SLACKTIDE, LiveCluster


def log_bytes(cluster: LiveCluster) -> int:
    said = subprocess.run(["du", "-sb", cluster.folder / "n1/task-logs"], capture_output=True)
    return int(said.stdout.split()[0])


def copy_by_run(cluster: LiveCluster, source: Path, copy: Path) -> dict[str, list[tuple[int, int]]]:
    """For each thing that is watched, its size in bytes whenever the copy had some size."""
    pids = daemons(cluster)
    samples = defaultdict(list)
    with open(copy, "wb") as file:
        command = [*SLACKTIDE, "run", "--", "cat", source]
        run = subprocess.Popen(command, env=cluster.env, stdout=file)
    watched = {name: psutil.Process(pid) for name, pid in {**pids, "`run`": run.pid}.items()}
    while run.poll() is None:
        copied = copy.stat().st_size
        for name, process in watched.items():
            samples[f"Memory of {name}"].append((copied, process.memory_info().rss))
        samples["Log on the node's disk"].append((copied, log_bytes(cluster)))
        time.sleep(0.1)
    assert run.returncode == 0
    return samples


@click.command()
@click.option("--gibibytes", default=2.0, show_default=True)
def main(gibibytes: float) -> None:
    with scratch_cluster() as cluster:
        cluster.start(n1=1)
        source, copy = cluster.folder / "source", cluster.folder / "copy"
        with open(source, "wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(round(gibibytes * 1024)))
        size, began = source.stat().st_size, time.perf_counter()
        subprocess.run(["sh", "-c", 'cat "$0" | cat > "$1"', source, copy], check=True)
        pipe_seconds = time.perf_counter() - began
        copy.unlink()
        began = time.perf_counter()
        samples = copy_by_run(cluster, source, copy)
        seconds = time.perf_counter() - began
        same = filecmp.cmp(source, copy, shallow=False)
    rows = []
    for name, sampled in samples.items():
        early = max(value for copied, value in sampled if copied <= size // 10)
        peak = max(value for _, value in sampled)
        rows.append([name, f"{early / MIB:.1f} MiB", f"{peak / MIB:.1f} MiB"])
    table(
        "Streaming output",
        ["", "Peak in the first tenth", "Peak in all"],
        rows,
        f"{gibibytes:g} GiB came back {'byte for byte' if same else 'DAMAGED'} at "
        f"{size / seconds / 1e6:.0f} MB/s, in {seconds / pipe_seconds:.1f} times a pipe's time.",
    )
    sys.exit(not same)


if __name__ == "__main__":
    main()
