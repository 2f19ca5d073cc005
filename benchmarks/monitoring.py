"""What watching a cluster costs its server: `python -m benchmarks.monitoring`. All in CPU time."""

import asyncio
import contextlib
import gc
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.markdown import table
from slacktide import JobSpec, StageSpec
from slacktide._host.log_options import chosen
from slacktide._host.logging import configure_logging
from slacktide._protocol.messages import AttemptReport, Capacity, Ending, EndKind, Hello, Report
from slacktide_jobmanager.records import JobRecord
from slacktide_rm import config
from slacktide_rm.command import GC_THRESHOLDS
from slacktide_rm.core.usage import DAY, UsageTally
from slacktide_rm.journal import Journal, usage
from slacktide_rm.monitoring.monitor import Monitor
from slacktide_rm.runtime import Runtime
from slacktide_scheduler.model.routing import Submitter

_NODES, _JOBS, _TINY_TASKS = 10_000, 100_000, 15_000
_ENDED_JOBS, _USERS = 1_000_000, 50


@contextlib.contextmanager
def _runtime() -> Iterator[tuple[Runtime, Journal]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Journal(Path(folder, "journal"))) as journal,
        contextlib.closing(Runtime(journal, config.load(None))) as runtime,
    ):
        yield runtime, journal


def _join(runtime: Runtime, name: str, cores: int) -> int:
    hello = Hello(name=name, node_id=name, capacity=Capacity(cores * 1000, 2**40))
    return runtime.cluster.members.join(hello, runtime.now())


def _submit(runtime: Runtime, user: str, array: str | None = None) -> None:
    spec = JobSpec(stages=(StageSpec(command=("true",), array=array),))
    runtime.cluster.jobs.submit(spec, Submitter(user), runtime.now())


def tiny_tasks(level: str) -> str:
    chosen.log_format, chosen.log_level = "json", level
    with (
        _runtime() as (runtime, _),
        tempfile.TemporaryFile("w") as log,
        contextlib.redirect_stderr(log),
    ):
        configure_logging()
        monitor, connection = Monitor(runtime), _join(runtime, "n1", 50)
        _submit(runtime, "ana", f"1-{_TINY_TASKS}")
        cluster, done = runtime.cluster, Ending(EndKind.EXITED, 0)
        watching = 0.0
        while cluster.jobs.managers:
            instructions = cluster.step(runtime.now())
            before = time.process_time()
            monitor.prepare(instructions)()
            monitor.log_moves()
            watching += time.process_time() - before
            ended = [
                AttemptReport(attempt=attempt, started=True, run_seconds=0.001, ending=done)
                for attempt in cluster.attempts.by_id
            ]
            cluster.members.report("n1", connection, Report(attempts=ended), runtime.now())
        return (
            f"{watching / _TINY_TASKS * 1e6:.0f} µs a task, and {log.tell() / 1000:,.0f} kB of log"
        )


async def scrape() -> str:
    with _runtime() as (runtime, _):
        for number in range(_NODES):
            _join(runtime, f"n{number}", 4)
        for number in range(_JOBS):
            _submit(runtime, f"user{number % _USERS}")
        runtime.cluster.step(runtime.now())
        monitor = Monitor(runtime)
        await monitor.scrape()
        monitor.reset()
        marks, scraping = [time.process_time()], asyncio.ensure_future(monitor.scrape())
        while not scraping.done():
            await asyncio.sleep(0)
            marks.append(time.process_time())
        longest = max(map(float.__sub__, marks[1:], marks))
        return f"{(marks[-1] - marks[0]) * 1e3:.0f} ms, in slices of {longest * 1e3:.0f} ms or less"


async def usage_of_a_month() -> str:
    with _runtime() as (runtime, journal):
        now, tally = runtime.now(), UsageTally()
        users = [JobRecord(0, f"user{number}", "", "short", 3, 0) for number in range(_USERS)]
        for job in range(_ENDED_JOBS):
            at = now - 30 * DAY * job / _ENDED_JOBS
            tally.charge(users[job % _USERS], 10, at - 10, at)
        journal.commit(usage.charges(tally) + usage.ageing(now))
        began = time.process_time()
        await runtime.read(lambda reader: usage.core_seconds(reader.database, 0, 2**40, now))
        return f"{(time.process_time() - began) * 1e3:.0f} ms"


def rows() -> Iterator[tuple[str, str]]:
    yield f"Log and counters for {_TINY_TASKS:,} brief tasks", tiny_tasks("info")
    yield "The same with `--log-level debug`", tiny_tasks("debug")
    yield f"A scrape or `top` at {_NODES:,} nodes and {_JOBS:,} jobs", asyncio.run(scrape())
    yield f"`usage` over {_ENDED_JOBS:,} jobs of {_USERS} users", asyncio.run(usage_of_a_month())


def main() -> None:
    # As the server sets it.
    gc.set_threshold(*GC_THRESHOLDS)
    table("Monitoring", ["Work", "Cost"], rows())


if __name__ == "__main__":
    main()
