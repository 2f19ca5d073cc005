"""What the dashboard costs a server with 1,000 simulated nodes and two jobs of a million tasks.

    python -m benchmarks.dashboard [--seconds 5]

One job runs. The other has ended, with only its last task failed. It and a day's changes of cores
are written straight into the journal.
"""

import contextlib
import random
import sqlite3
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import click
from msgspec import msgpack

from benchmarks.markdown import table
from benchmarks.speed import swarm
from benchmarks.speed.agents import allow_many_files, joined_swarm
from benchmarks.speed.rig import TRUE, cpu_seconds, resident_mib, scratch_cluster
from slacktide import JobState, TaskState
from slacktide_jobmanager.records import JobRecord, StageRecord, StoryStep, Task
from tests.harness import LiveCluster, eventually
from tests.web.client import Visitor, new_link

NODES, TASKS, CHANGES, READERS = 1_000, 1_000_000, 100_000, 8
VIEWS = {
    "Overview": ("overview", {}),
    "Nodes, least stable first": ("nodes", {"order": "shrinks", "window": 86400}),
    "One node": ("node", {"name": "node-7"}),
    "Jobs": ("jobs", {}),
    "The running job": ("job", {"job": 2}),
    "An ended job, whose one failure is its last task": ("job", {"job": 1}),
}


@click.command()
@click.option("--seconds", default=5.0, show_default=True, help="For each rate.")
def main(seconds: float) -> None:
    allow_many_files()
    with scratch_cluster() as cluster:
        remark = idle_after_a_visit(cluster.start(), seconds)
        write_history(cluster)
        with joined_swarm(cluster, NODES):
            array = cluster.client.submit([TRUE], array=f"1-{TASKS}")
            full = 0.8 * NODES * swarm.CORES
            eventually(lambda: array.status().counts.get(TaskState.RUNNING, 0) >= full)
            visitor = Visitor(new_link(cluster)).sign_in()
            first = cost(cluster, visitor, VIEWS["Overview"], 1)
            rows = [[name, *cost(cluster, visitor, view, 5)] for name, view in VIEWS.items()]
            rows.append([f"The first view, which reads {CHANGES:,} changes of cores", *first])
            table("Dashboard", ["View", "Wait", "The RM's CPU time", "Size"], rows, remark)
            header = ["Readers", "Views a second", "The RM's cores", "Submit: median", "p99"]
            rows = [submits(cluster, visitor, n, seconds) for n in (0, READERS, 0, READERS)]
            table("Submits beside the dashboard", header, rows)


def idle_after_a_visit(cluster: LiveCluster, seconds: float) -> str:
    pid = cluster.server.pid
    unvisited = resident_mib(pid)
    fetch(Visitor(new_link(cluster)).sign_in(), "overview", {})
    before = cpu_seconds(pid)
    time.sleep(seconds)
    share = (cpu_seconds(pid) - before) / seconds
    added = resident_mib(pid) - unvisited
    return (
        f"A first visit adds {added:.0f} MiB to an idle RM, which then uses {share:.1%} of a core."
    )


def write_history(cluster: LiveCluster) -> None:
    job = cluster.client.submit([TRUE], array=f"1-{TASKS}")
    job.cancel()
    cluster.server.terminate()
    cluster.server.wait()
    now, chance = time.time(), random.Random(1)
    counts = {TaskState.SUCCEEDED: TASKS - 1, TaskState.FAILED: 1}
    record = JobRecord(1, "ana", "", "long", 3, now - 9, JobState.FAILED, counts, ended_at=now)

    def row(index: int) -> tuple[object, ...]:
        state = TaskState.FAILED if index == TASKS else TaskState.SUCCEEDED
        story = [StoryStep(now - 5, TaskState.RUNNING, "started"), StoryStep(now, state, "ended")]
        task = Task(1, 0, index, state, story, ended_at=now)
        return index, state.value, 2 if state is TaskState.FAILED else 1, msgpack.encode(task)

    changes = (
        (n + 1, now - 86000 * (1 - n / CHANGES), f"node-{n % NODES}", 1000 * chance.randint(1, 4))
        for n in range(CHANGES)
    )
    # Each node has left by the end, as the table of nodes says.
    leavings = ((CHANGES + n + 1, now, f"node-{n}", None) for n in range(NODES))
    with contextlib.closing(sqlite3.connect(cluster.home / "state/journal.sqlite3")) as db, db:
        db.executemany("INSERT INTO tasks VALUES (1, 0, ?, ?, ?, ?)", map(row, range(1, TASKS + 1)))
        db.executemany("INSERT INTO capacity VALUES (?, ?, ?, ?, 0)", [*changes, *leavings])
        db.execute("UPDATE cluster SET next_change = ?", [CHANGES + NODES + 1])
        db.execute("UPDATE jobs SET record = ?", [msgpack.encode(record)])
        stage = StageRecord(1, 0, "main", counts, [])
        db.execute("UPDATE stages SET record = ?", [msgpack.encode(stage)])
    cluster.start_server()


def fetch(visitor: Visitor, view: str, query: dict) -> int:
    reply = visitor.view(view, **query)
    if reply.status != 200:
        raise RuntimeError(reply.text)
    return len(reply.text)


def cost(cluster: LiveCluster, visitor: Visitor, view: tuple[str, dict], times: int) -> list[str]:
    """The server's CPU time includes all else that it does meanwhile, so the least is taken."""
    waits, spent = [], []
    for _ in range(times):
        # Past the rest that follows each view.
        time.sleep(0.6)
        began, before = time.perf_counter(), cpu_seconds(cluster.server.pid)
        size = fetch(visitor, *view)
        waits.append(1000 * (time.perf_counter() - began))
        spent.append(1000 * (cpu_seconds(cluster.server.pid) - before))
    return [f"{statistics.median(waits):,.0f} ms", f"{min(spent):,.0f} ms", f"{size / 1000:.0f} kB"]


@contextlib.contextmanager
def reading(visitor: Visitor, readers: int) -> Iterator[list[object]]:
    """Unlike a browser, each asks again as soon as it has its answer."""
    served: list[object] = []
    stop, views = threading.Event(), cycle(VIEWS.values())

    def read() -> None:
        while not stop.is_set():
            served.append(fetch(visitor, *next(views)))

    with ThreadPoolExecutor(READERS) as pool:
        started = [pool.submit(read) for _ in range(readers)]
        try:
            yield served
        finally:
            stop.set()
    for reader in started:
        reader.result()


def submits(cluster: LiveCluster, visitor: Visitor, readers: int, seconds: float) -> list[str]:
    """A submit crosses the server's loop twice, so it shows any stall."""
    with reading(visitor, readers) as served:
        start, before, waits = time.perf_counter(), cpu_seconds(cluster.server.pid), []
        while (began := time.perf_counter()) < start + seconds:
            cluster.client.submit([TRUE])
            waits.append(1000 * (time.perf_counter() - began))
            time.sleep(0.02)
        lasted, views = time.perf_counter() - start, len(served)
        cores = (cpu_seconds(cluster.server.pid) - before) / lasted
    percentiles = statistics.quantiles(waits, n=100, method="inclusive")
    return [
        *(str(readers), f"{views / lasted:.0f}", f"{cores:.2f}"),
        *(f"{percentiles[49]:.0f} ms", f"{percentiles[98]:.0f} ms"),
    ]


if __name__ == "__main__":
    main()
