"""Arrays over inputs, over rows and by sbatch, each beside the plainest array of its kind."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.rig import TRUE, Cost, costed, finish, one_node, plain_array
from benchmarks.speed.table import AtLeast, Row, ratios
from slacktide import Job
from tests.harness import LiveCluster

_SLACKTIDE = Path(sys.executable).with_name("slacktide")


def rows(rounds: int, tasks: int = 3_000, scripts: int = 2_000) -> Iterator[Row]:
    plain, inputs, table, shell, sbatch = zip(
        *([1 / cost.wall for cost in _round(tasks, scripts)] for _ in range(rounds)), strict=True
    )
    for flag, rates in (("--each-input", inputs), ("--each-row", table)):
        yield Row(f"**An array of {tasks:,} by `{flag}`**", rates, "tasks/s")
        yield Row("over the plain array", ratios(rates, plain), "times", AtLeast(0.7))
    yield Row(f"**An array of {scripts:,} by `sbatch`**", sbatch, "tasks/s")
    yield Row("over the same by `submit --shell`", ratios(sbatch, shell), "times", AtLeast(0.5))


def _round(tasks: int, scripts: int) -> list[Cost]:
    with one_node() as cluster:
        return [
            plain_array(cluster, tasks),
            each_input(cluster, tasks),
            each_row(cluster, tasks),
            by_shell(cluster, scripts),
            by_sbatch(cluster, scripts),
        ]


def each_input(cluster: LiveCluster, tasks: int) -> Cost:
    """Arguments make it a command that the server has not seen, as the plain array's is.

    Given only one, /bin/true would load a locale in case that was --help.
    """
    (folder := cluster.folder / "inputs").mkdir()
    for number in range(tasks):
        (folder / f"{number}.txt").write_text(str(number))
    with costed(cluster, tasks) as cost:
        finish(job := cluster.client.submit([TRUE, "each", "input"], each_input=f"{folder}/*.txt"))
    _check(job, tasks)
    return cost


def each_row(cluster: LiveCluster, tasks: int) -> Cost:
    lines = (f"s{number},{number / 7:.3f},/data/s{number}.fastq\n" for number in range(tasks))
    (sheet := cluster.folder / "samples.csv").write_text("sample,dose,reads\n" + "".join(lines))
    with costed(cluster, tasks) as cost:
        finish(job := cluster.client.submit([TRUE, "each", "row"], each_row=sheet))
    _check(job, tasks)
    return cost


def by_shell(cluster: LiveCluster, tasks: int) -> Cost:
    command = [_SLACKTIDE, "submit", "--array", f"1-{tasks}", "--shell", TRUE]
    return _by_command(cluster, command, cluster.folder, tasks)


def by_sbatch(cluster: LiveCluster, tasks: int) -> Cost:
    sbatch = Path(cluster.cli("slurm-path").stdout.strip(), "sbatch")
    (folder := cluster.folder / "outputs").mkdir()
    (script := cluster.folder / "job.sh").write_text(f"#!/bin/sh\n{TRUE}\n")
    cost = _by_command(cluster, [sbatch, "--array", f"1-{tasks}", script], folder, tasks)
    if (files := len(os.listdir(folder))) != tasks:
        raise RuntimeError(f"{tasks} tasks left {files} output files")
    return cost


def _by_command(cluster: LiveCluster, command: list[str | Path], cwd: Path, tasks: int) -> Cost:
    """From before the command's process starts until the job has ended."""
    with costed(cluster, tasks) as cost:
        said = subprocess.run(command, env=cluster.env, cwd=cwd, check=True, capture_output=True)
        finish(job := cluster.client.job(int(said.stdout.split()[-1])))
    _check(job, tasks)
    return cost


def _check(job: Job, tasks: int) -> None:
    if (done := sum(1 for _ in job.tasks(state="succeeded"))) != tasks:
        raise RuntimeError(f"job {job.id} ran {done} tasks of {tasks}")
