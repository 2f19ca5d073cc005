"""Which commits the runtime makes on its event loop, and which it hands to a thread."""

import asyncio
import contextlib
import math
import threading

import pytest

from slacktide import JobSpec, StageSpec
from slacktide_rm import config, runtime
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.routing import Submitter


class WatchedJournal(Journal):
    was_on_loop = None

    def commit(self, batch):
        self.was_on_loop = threading.current_thread() is threading.main_thread()
        super().commit(batch)


@contextlib.asynccontextmanager
async def running(folder):
    with (
        contextlib.closing(WatchedJournal(folder / "journal")) as journal,
        contextlib.closing(runtime.Runtime(journal, config.load(None))) as server,
    ):
        task = asyncio.create_task(server.run())
        await submit(server)
        yield server, journal
        task.cancel()


async def submit(server, jobs=1, argument=""):
    with server.event() as cluster:
        for _ in range(jobs):
            spec = JobSpec(stages=[StageSpec(command=["true", argument])])
            cluster.jobs.submit(spec, Submitter("ann"), server.now())
    await server.durable()


@pytest.mark.parametrize(
    ("quick", "jobs", "argument", "on_loop"),
    [
        (math.inf, 1, 0, True),
        (0, 1, 0, False),
        (math.inf, 5, 0, False),
        (math.inf, 1, 2**17, False),
    ],
)
def test_only_a_small_commit_to_a_quick_disk_is_made_on_the_loop(
    tmp_path, monkeypatch, quick, jobs, argument, on_loop
):
    monkeypatch.setattr(runtime, "_QUICK_COMMIT_SECONDS", quick)

    async def scenario():
        async with running(tmp_path) as (server, journal):
            await submit(server, jobs, "a" * argument)
            assert journal.was_on_loop is on_loop

    asyncio.run(scenario())


def test_a_small_commit_waits_in_the_thread_for_a_write_that_is_under_way(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_QUICK_COMMIT_SECONDS", math.inf)
    begun, may_end = threading.Event(), threading.Event()

    async def scenario():
        async with running(tmp_path) as (server, journal):
            writing = asyncio.create_task(server.write(lambda _: (begun.set(), may_end.wait(60))))
            await asyncio.to_thread(begun.wait)
            submitting = asyncio.create_task(submit(server))
            await asyncio.wait([submitting], timeout=0.05)
            assert not submitting.done()
            may_end.set()
            await asyncio.gather(writing, submitting)
            assert not journal.was_on_loop

    asyncio.run(scenario())
