"""Takeovers under load: `python -m benchmarks.failover`."""

import contextlib
import itertools
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.markdown import table
from benchmarks.network import Host
from benchmarks.trial import Broken, trial, verdict
from benchmarks.witness import Runs, Witness
from slacktide import Job
from slacktide.errors import NotFound
from tests.harness import LiveCluster, eventually
from tests.postgres import Heads, PostgresServer, why_impossible

SERVERS = ["a", "b"]
NODES = ["n1", "n2", "n3"]
DATABASE = "10.78.0.2"
TAKEOVER_SECONDS = 10
# Far below the default, so that a slow takeover would freeze tasks.
LEASE_SECONDS = 15
# A task writes a line ten times a second.
FROZEN_SECONDS = 1.0
TASKS_PER_JOB = 2
# One job in so many is still running after the next takeover.
LONG_EVERY, LONG_SECONDS = 8, 15


class Takeover(NamedTuple):
    """Seconds count from the fault."""

    fault: str
    submit_seconds: float
    agents_seconds: float


class Faults:
    """Each is a block, during which the named server is out of action."""

    def __init__(self, heads: Heads, hosts: dict[str, Host], database: PostgresServer) -> None:
        self._heads, self._hosts, self._database = heads, hosts, database
        self.kinds = [self.killed, self.paused, self.paused_in_a_commit, self.cut_off]
        self.kinds.append(self.cut_off_from_the_database)

    @contextlib.contextmanager
    def killed(self, name: str) -> Iterator[float]:
        began = time.monotonic()
        self._heads.processes[name].kill()
        yield began
        self._heads.processes[name].wait()
        self._heads.start(name)

    @contextlib.contextmanager
    def paused(self, name: str) -> Iterator[float]:
        began = time.monotonic()
        self._heads.processes[name].send_signal(signal.SIGSTOP)
        yield began
        self._heads.processes[name].send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def paused_in_a_commit(self, name: str) -> Iterator[float]:
        stalled = (
            "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND "
            f"state = 'idle in transaction' AND client_addr = '{self._hosts[name].address}'"
        )

        def is_stalled() -> bool:
            time.sleep(0.005)
            return bool(admin.execute(stalled).fetchone())

        with self._database.admin() as admin:
            caught = False
            while not caught:
                time.sleep(0.005)
                with self.paused(name) as began:
                    # A commit that it had already sent would be over by the second look.
                    if caught := is_stalled() and is_stalled():
                        yield began

    def cut_off(self, name: str) -> contextlib.AbstractContextManager[float]:
        return self._cut(name, "0.0.0.0/0")

    def cut_off_from_the_database(self, name: str) -> contextlib.AbstractContextManager[float]:
        return self._cut(name, DATABASE)

    @contextlib.contextmanager
    def _cut(self, name: str, peer: str) -> Iterator[float]:
        began = time.monotonic()
        self._hosts[name].cut(peer=peer)
        yield began
        self._hosts[name].mend()


@dataclass
class Load:
    """One client that submits about four jobs a second. It never repeats a submit itself."""

    cluster: LiveCluster
    witness: Witness
    jobs: list[Job] = field(default_factory=list)
    # When each was begun, and when it was acknowledged.
    submits: list[tuple[float, float]] = field(default_factory=list)
    # From each fault until the cluster was whole again, by the clock that the tasks write.
    outages: list[tuple[float, float]] = field(default_factory=list)
    over: threading.Event = field(default_factory=threading.Event)

    def flow(self, dice: random.Random) -> None:
        while not self.over.wait(dice.uniform(0, 0.4)):
            seconds = LONG_SECONDS if len(self.jobs) % LONG_EVERY == 0 else dice.uniform(0.1, 1)
            began = time.monotonic()
            command = self.witness.command(seconds)
            self.jobs.append(self.cluster.submit(command, array=f"1-{TASKS_PER_JOB}"))
            self.submits.append((began, time.monotonic()))

    def await_a_long_task(self) -> None:
        """One that has enough left to outlast the slowest takeover allowed."""

        def has_just_begun() -> bool:
            time.sleep(0.1)
            recent = range(0, len(self.submits), LONG_EVERY)[-1:]
            return any(
                time.monotonic() - self.submits[number][1] < 2
                and self.jobs[number].status().counts.get("running")
                for number in recent
            )

        eventually(has_just_begun)

    def first_acknowledged(self, begun_after: float) -> float | None:
        return next((ended for began, ended in self.submits if began > begun_after), None)


def take_over(
    heads: Heads, load: Load, faults: Faults, number: int, dice: random.Random
) -> Takeover:
    cluster, old, kind = heads.cluster, heads.leader, faults.kinds[number % len(faults.kinds)]
    [new] = set(SERVERS) - {old}
    load.await_a_long_task()
    logged = {name: len(cluster.log(name)) for name in (old, *NODES)}

    def says(name: str, pattern: str) -> bool:
        return bool(re.search(pattern, cluster.log(name)[logged[name] :]))

    with kind(old) as began:
        in_force, welcome = time.monotonic(), f"event=connected .*server={heads.addresses[new]}"
        eventually(lambda: all(says(node, welcome) for node in NODES))
        reconnected = time.monotonic()
        acknowledged = eventually(lambda: load.first_acknowledged(in_force))
        now = time.time()
        load.outages.append((now - (time.monotonic() - began), now))
        time.sleep(dice.uniform(0, 1))
    eventually(lambda: says(old, "another server leads"))
    time.sleep(dice.uniform(1, 2))
    fault = kind.__name__.replace("_", " ").capitalize()
    return Takeover(fault, acknowledged - began, reconnected - began)


def judge(takeovers: list[Takeover], load: Load, runs: Runs) -> Broken:
    known = {job.id: job.state for job in load.cluster.client.jobs()}
    acknowledged = [job.id for job in load.jobs]
    tasks = list(itertools.product(acknowledged, range(1, TASKS_PER_JOB + 1)))
    every_run = [run for its_runs in runs.values() for run in its_runs]
    return {
        "Acknowledged jobs lost or failed": [
            j for j in acknowledged if known.get(j) != "succeeded"
        ],
        "Jobs made twice": sorted(known.keys() - acknowledged),
        "Ids given twice": [a for a, b in itertools.pairwise(acknowledged) if a >= b],
        "Tasks that never finished": [
            task for task in tasks if not any(run.finished for run in runs.get(task, ()))
        ],
        "Tasks started twice": [task for task, its_runs in runs.items() if len(its_runs) > 1],
        "Tasks frozen": [
            task for task, [first, *_] in runs.items() if first.longest_silence > FROZEN_SECONDS
        ],
        f"Takeovers of over {TAKEOVER_SECONDS} s": [
            each
            for each in takeovers
            if max(each.submit_seconds, each.agents_seconds) > TAKEOVER_SECONDS
        ],
        # Or "no task was disturbed" would say nothing of that takeover.
        "Takeovers that no task ran through": [
            number
            for number, (began, ended) in enumerate(load.outages)
            if not any(run.started_at < began and ended < run.last_at for run in every_run)
        ],
    }


def report(takeovers: list[Takeover], load: Load, runs: Runs, broken: Broken) -> None:
    def spread(seconds: tuple[float, ...]) -> str:
        return f"{statistics.median(seconds):.1f}, {max(seconds):.1f}"

    by_fault = defaultdict(list)
    for fault, *seconds in takeovers:
        by_fault[fault].append(seconds)
    rows = [
        [fault, str(len(times)), *map(spread, zip(*times, strict=True))]
        for fault, times in by_fault.items()
    ]
    header = ["The leader is", "Times", "A new submit is acknowledged", "All agents are back"]
    table("Failover", header, rows)
    silence = max(run.longest_silence for its_runs in runs.values() for run in its_runs)
    remark = (
        f"There were {len(load.jobs):,} jobs, of {len(runs):,} tasks. No task paused for more than "
        f"{silence:.2f} s. The load average was {os.getloadavg()[1]:.1f}."
    )
    table("Work during the takeovers", ["What", "Count"], verdict(broken), remark)


@trial
@click.option("--faults", "count", default=50, show_default=True)
def main(folder: Path, count: int, seed: int) -> Broken:
    """Kill, pause and partition the leader of two servers on PostgreSQL, while jobs flow.

    It needs root, PostgreSQL, iproute2 and nftables.
    """
    if reason := why_impossible():
        sys.exit(f"This benchmark {reason}")
    subprocess.run(["ip", "address", "add", f"{DATABASE}/24", "dev", "hub"], check=True)
    hosts = {name: Host(number) for number, name in enumerate([*SERVERS, *NODES])}
    cluster, dice = LiveCluster(folder), random.Random(seed)
    cluster.launchers = {name: host.launcher for name, host in hosts.items()}
    load = Load(cluster, Witness(folder))
    with (
        contextlib.closing(PostgresServer(DATABASE)) as database,
        contextlib.closing(cluster),
        ThreadPoolExecutor(1) as thread,
    ):
        addresses = {name: hosts[name].address for name in SERVERS}
        config = f'node_lease = "{LEASE_SECONDS}s"'
        heads = Heads(cluster, database.new_database(), config, **addresses).start_all()
        for name in NODES:
            cluster.start_agent(name, 12)
        faults, flowing = Faults(heads, hosts, database), thread.submit(load.flow, random.Random(0))
        try:
            takeovers = [take_over(heads, load, faults, number, dice) for number in range(count)]
        finally:
            load.over.set()
            flowing.result()
        for job in load.jobs:
            with contextlib.suppress(NotFound):
                job.wait(timeout="5m")
        runs = load.witness.runs()
        broken = judge(takeovers, load, runs)
    report(takeovers, load, runs, broken)
    return broken


if __name__ == "__main__":
    main()
