"""What a small call costs on a warm Executor, beside a local pool and a task of its own.

    python -m benchmarks.executor [--rounds 5]

Each round measures all three, with two workers or cores, and a ratio is taken within a round.
"""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor

import click

import slacktide
from benchmarks.markdown import table
from benchmarks.speed.rig import finish, scratch_cluster
from tests.harness import MARK, LiveCluster

WORKERS = 2
CALLS = 1_000
TASKS = 20
SAME_CALL = [sys.executable, "-c", "abs(-1)"]


def seconds_each(work: Callable[[], object], count: int) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) / count


def of_calls(pool: Executor) -> tuple[float, float]:
    """Seconds for each, when they come one at a time and all at once."""
    return (
        seconds_each(lambda: [pool.submit(abs, -1).result() for _ in range(CALLS)], CALLS),
        seconds_each(lambda: list(pool.map(abs, range(CALLS))), CALLS),
    )


def of_tasks(cluster: LiveCluster) -> tuple[float, float]:
    def run(tasks: int) -> None:
        finish(cluster.submit(SAME_CALL, array=f"1-{tasks}"))

    return (
        seconds_each(lambda: [run(1) for _ in range(TASKS)], TASKS),
        seconds_each(lambda: run(TASKS * WORKERS), TASKS * WORKERS),
    )


def warmed(pool: Executor) -> Executor:
    seen: set[int] = set()
    while len(seen) < WORKERS:
        seen |= {future.result() for future in [pool.submit(os.getpid) for _ in range(100)]}
    return pool


def one_round(cluster: LiveCluster) -> list[tuple[float, float]]:
    mark = {MARK: cluster.env[MARK]}
    with slacktide.Executor(WORKERS, home=cluster.home, env=mark) as pool:
        ours = of_calls(warmed(pool))
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as local:
        theirs = of_calls(warmed(local))
    return [ours, theirs, of_tasks(cluster)]


@click.command()
@click.option("--rounds", default=5, show_default=True)
def main(rounds: int) -> None:
    with scratch_cluster() as cluster:
        cluster.start(n1=WORKERS)
        measured = [one_round(cluster) for _ in range(rounds)]
    rows = []
    for row, title in enumerate(("One at a time", "All at once")):
        cells = [title]
        for column in range(3):
            seconds = statistics.median(each[column][row] for each in measured)
            ratio = statistics.median(each[column][row] / each[0][row] for each in measured)
            cells.append(f"{seconds * 1000:.2f} ms" + f" ({ratio:.2f} times)" * bool(column))
        rows.append(cells)
    table("Executor", ["Calls", "Executor", "`ProcessPoolExecutor`", "A task of its own"], rows)


if __name__ == "__main__":
    main()
