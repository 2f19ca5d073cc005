"""Pages of listings, on a real runtime and each kind of journal."""

import asyncio
import contextlib

import pytest

from slacktide._rpc.specs import job_to_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.spec import JobSpec, JobState, StageSpec
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_jobmanager.records import JobChanges, JobRecord
from slacktide_rm import config
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.core.instructions import Changes
from slacktide_rm.journal import Journal, reader
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import job_pages, job_search, submission
from slacktide_scheduler.model.routing import Submitter

ANA = Identity(Role.USER, "ana")


class Server:
    def __init__(self, runtime):
        self.runtime, self.search = runtime, job_search.JobSearch(runtime)

    async def submit(self, *stages, **job):
        request = pb.SubmitRequest(spec=job_to_wire(JobSpec(stages=stages, **job)))
        await submission.submit(self.runtime, request, Submitter("ana"))

    async def pages(self, states=(), caller=ANA, **fields):
        request, pages = pb.ListJobsRequest(**fields), []
        while not pages or request.page_token:
            pages.append(await self.search.page(request, states, caller))
            request.page_token = pages[-1].next_page_token
        return pages

    async def jobs(self, *arguments, **fields):
        return [job for page in await self.pages(*arguments, **fields) for job in page.jobs]


@pytest.fixture
def serve(location):
    async def run(story, records):
        with (
            contextlib.closing(Journal(location)) as journal,
            contextlib.closing(Runtime(journal, config.load(None))) as runtime,
        ):
            changes = Changes(JobChanges({record.id: record for record in records}), {}, [], 1, 1)
            journal.commit(journal.encode(changes, 0))
            running = asyncio.create_task(runtime.run())
            await story(Server(runtime))
            running.cancel()

    return lambda story, records=(): asyncio.run(run(story, records))


def test_a_job_comes_with_its_only_stage_and_its_only_task(serve):
    async def story(server):
        sized = StageSpec(
            command=["a", "b", "c", "d", "e"],
            millicores=2500,
            memory_bytes=2**30,
            resources={"gpu": 2},
            time_limit_seconds=60,
            cwd="/work",
        )
        await server.submit(sized)
        await server.submit(StageSpec(command=["true"], array="7"), after=[1])
        await server.submit(StageSpec(command=["true"], array="1-9:2,20"))
        await server.submit(*(StageSpec(command=["true"], name=name) for name in "ab"))
        await server.submit(StageSpec(command=["true"], array="3"))
        with server.runtime.event() as cluster:
            now = server.runtime.now()
            cluster.jobs.cancel(cluster.jobs.managers[5], "", ALL_TASKS, "ana", now)
        await server.runtime.durable()
        ended, two, array, blocked, one = await server.jobs(sole_stages=True, sole_tasks=True)
        assert list(one.stages) == [
            pb.Stage(
                name="main",
                command=["a", "b", "c", "d"],
                millicores=2500,
                nodes=1,
                memory_bytes=2**30,
                resources={"gpu": 2},
                time_limit_seconds=60,
                cwd="/work",
            )
        ]
        assert one.sole_task.state == pb.TASK_STATE_PENDING
        assert blocked.sole_task == pb.Task(stage="main", index=7, state=pb.TASK_STATE_BLOCKED)
        assert (array.stages[0].waiting_tasks, array.HasField("sole_task")) == ("1-9:2,20", False)
        assert not two.stages
        task = ended.sole_task
        assert (task.index, task.reason, task.ended_at, task.detail) == (3, "cancelled", now, "")

    serve(story)


@pytest.mark.parametrize("other", [Identity(Role.USER, "bo"), Identity(Role.VIEWER, "ana")])
def test_a_listing_shows_a_command_and_its_folder_only_to_the_owner(serve, other):
    async def story(server):
        await server.submit(StageSpec(command=["secret"], cwd="/secret"))
        [job] = await server.jobs((), other, sole_stages=True, sole_tasks=True)
        assert job.stages[0].millicores == 1000
        assert b"secret" not in job.SerializeToString()

    serve(story)


@pytest.mark.parametrize("search", [{}, {"name": "long"}])
def test_long_commands_make_short_pages_and_no_job_is_lost(serve, monkeypatch, search):
    monkeypatch.setattr(job_pages, "_PAGE_BYTES", 6_000)

    async def story(server):
        for _ in range(5):
            await server.submit(StageSpec(command=["x" * 50_000]), name="long")
        pages = await server.pages(sole_stages=True, **search)
        assert [[job.id for job in page.jobs] for page in pages] == [[5, 4], [3, 2], [1]]

    serve(story)


@pytest.mark.parametrize("few", [0, 100])
@pytest.mark.parametrize("search", [{}, {"name": "a"}])
def test_pages_hold_each_live_or_lately_ended_job_once(serve, monkeypatch, few, search):
    monkeypatch.setattr(reader, "_FEW_JOBS", few)
    monkeypatch.setattr(job_search, "_PIECE", 2)
    ends = {job: (None, 10.0, 20.0)[job % 3] for job in range(1, 21)}
    records = [
        JobRecord(job, "ana", "a", "", 3, 0.0, JobState("failed" if at else "pending"), ended_at=at)
        for job, at in ends.items()
    ]

    async def story(server):
        lately = await server.jobs(ended_after=20, page_size=3, **search)
        assert [job.id for job in lately] == [job for job in range(20, 0, -1) if job % 3 != 1]
        live = await server.jobs([JobState.PENDING], page_size=3, **search)
        assert [job.id for job in live] == [18, 15, 12, 9, 6, 3]
        named = await server.jobs(
            jobs=[2, 2**64 - 1, 4, 9, 5], ended_after=20, page_size=2, **search
        )
        assert [job.id for job in named] == [9, 5, 2]

    serve(story, records)
