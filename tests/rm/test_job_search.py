"""Searches of jobs, on a real runtime and each kind of journal."""

import asyncio
import contextlib

import pytest

from slacktide._rpc.specs import job_to_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, JobState, StageSpec
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_rm import config
from slacktide_rm.journal import Journal
from slacktide_rm.runtime import PRUNED, Runtime
from slacktide_rm.services import changes, job_search, lookup, submission
from slacktide_scheduler.model.routing import Submitter


class Server:
    def __init__(self, runtime):
        self.runtime, self.search = runtime, job_search.JobSearch(runtime)

    async def submit(self, name, user="ana", queue="dry"):
        spec = JobSpec(stages=[StageSpec(name="main", command=["true"])], name=name, queue=queue)
        request = pb.SubmitRequest(spec=job_to_wire(spec))
        await submission.submit(self.runtime, request, Submitter(user))

    async def page(self, states=(), **fields):
        return await self.search.page(pb.ListJobsRequest(count=True, **fields), states)

    async def ids(self, states=(), **fields):
        page = await self.page(states, **fields)
        assert page.total == len(page.jobs)
        return [job.id for job in page.jobs]


@pytest.fixture
def serve(location, tmp_path, monkeypatch):
    monkeypatch.setattr(job_search, "_PIECE", 2)
    (file := tmp_path / "queues.toml").write_text("[queue.dry]\n[queue.wet.a]\n[queue.wetter]\n")

    async def run(story):
        with (
            contextlib.closing(Journal(location)) as journal,
            contextlib.closing(Runtime(journal, config.load(file))) as runtime,
        ):
            running = asyncio.create_task(runtime.run())
            await story(Server(runtime))
            running.cancel()

    return lambda story: asyncio.run(run(story))


def test_each_filter_finds_just_its_jobs(serve):
    async def story(server):
        await server.submit("Straße 100%", "ana", "wet.a")
        await server.submit("align_1", "bo", "wetter")
        await server.submit("align", "ana")
        for words, found in {
            "STRASSE": [1],
            "%": [1],
            "_": [2],
            "lig": [3, 2],
            " an  lig ": [3],
            "1": [2, 1],
            "#1": [1],
            "\0": [],
        }.items():
            assert await server.ids(search=words) == found, words
        assert await server.ids(name="align") == [3]
        assert await server.ids(queue="wet") == await server.ids(queue="wet.a") == [1]
        assert await server.ids(user="bo") == [2]
        assert await server.ids(node="n1") == []
        with pytest.raises(InvalidInput, match="200 characters"):
            await server.ids(search="a" * 201)

    serve(story)


def test_a_search_follows_submits_changes_ends_and_deletions(serve):
    async def story(server):
        runtime = server.runtime
        await asyncio.gather(*map(server.submit, "abc"), server.page(), server.submit("d"))
        assert await server.ids() == [4, 3, 2, 1]
        update = pb.UpdateRequest(job=2, name="renamed", queue="wetter")
        await changes.update(runtime, update, Submitter("ana"))
        assert await server.ids(search="renamed", queue="wetter") == [2]
        with runtime.event() as cluster:
            cluster.jobs.cancel(cluster.jobs.managers[3], "", ALL_TASKS, "ana", runtime.now())
        await runtime.durable()
        assert await server.ids([JobState.CANCELLED]) == [3]
        assert await server.ids(ended_after=runtime.now() + 1) == [4, 2, 1]
        await runtime.delete(lookup.current_record(runtime, 3))
        await server.submit("e")
        assert await server.ids() == [5, 4, 2, 1]

    serve(story)


def test_jobs_that_are_deleted_in_a_row_share_a_round_of_pruning(serve, monkeypatch):
    monkeypatch.setattr("slacktide_rm.runtime._REST_AFTER_PRUNING_SECONDS", 3600)
    rounds = []
    monkeypatch.setattr(Journal, "prune_history", lambda _, before: rounds.append(before))

    async def story(server):
        runtime = server.runtime
        await asyncio.gather(*map(server.submit, "abcdefghijklmnopqrst"))
        with runtime.event() as cluster:
            for manager in list(cluster.jobs.managers.values()):
                cluster.jobs.cancel(manager, "", ALL_TASKS, "ana", runtime.now())
        await runtime.durable()
        with runtime.watch(PRUNED) as pruned:
            pruning = asyncio.create_task(runtime.prune_for_ever())
            await pruned.wait()
        for job in await server.ids():
            async with runtime.archive_lock:
                await runtime.delete(lookup.current_record(runtime, job))
        pruning.cancel()
        assert len(rounds) == 1

    serve(story)


def test_pages_turn_both_ways(serve):
    async def story(server):
        await asyncio.gather(*map(server.submit, "abcdefg"))
        page, seen = await server.page(page_size=3), []
        for way in ("next", "next", "previous", "previous"):
            page = await server.page(page_size=3, page_token=getattr(page, f"{way}_page_token"))
            seen.append((page.newer, [job.id for job in page.jobs], bool(page.next_page_token)))
        middle = (3, [4, 3, 2], True)
        assert seen == [middle, (6, [1], False), middle, (0, [7, 6, 5], True)]

    serve(story)
