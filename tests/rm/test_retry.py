"""A retry through the real runtime and journal, on a node where every task fails."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from slacktide import JobSpec, StageSpec
from slacktide._protocol.messages import AttemptReport, Capacity, Ending, EndKind, Hello, Report
from slacktide.api.v1.jobs_pb2 import RetryRequest
from slacktide.errors import Refused
from slacktide_rm import config
from slacktide_rm.journal import Journal
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import changes
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.settings import Policy, QueueSettings

ANN = Submitter("ann")


@contextlib.asynccontextmanager
async def after_failure(folder, tasks, *dependants):
    """Job 1 has failed, and the node is gone. Each dependant is a submitter and a queue."""
    policy = Policy(queues=(QueueSettings(name="a"), QueueSettings(name="b")), default_queue="a")
    with (
        contextlib.closing(Journal(folder / "journal")) as journal,
        contextlib.closing(Runtime(journal, replace(config.load(None), policy=policy))) as runtime,
    ):
        running, cluster, now = asyncio.create_task(runtime.run()), runtime.cluster, runtime.now
        node = cluster.members.join(Hello(name="n", capacity=Capacity(64_000, 2**40)), now())
        stage = StageSpec(command=["false"], array=f"1-{tasks}")
        cluster.jobs.submit(JobSpec(stages=[stage]), ANN, now())
        for submitter, queue in dependants:
            cluster.jobs.submit(JobSpec(stages=[stage], after=[1], queue=queue), submitter, now())
        await runtime.durable()
        failed = Ending(EndKind.EXITED, 1)
        endings = [AttemptReport(attempt, ending=failed) for attempt in cluster.attempts.by_id]
        cluster.members.report("n", node, Report(attempts=endings, leaving=True), now())
        await runtime.durable()
        yield runtime
        running.cancel()


def test_a_retry_stops_at_its_limit_and_says_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "MAX_RETRIED", 3)

    async def scenario():
        async with after_failure(tmp_path, 5) as runtime:
            reply = await changes.retry(runtime, RetryRequest(job=1), ANN)
            assert reply.tasks == 3
            assert "`slacktide retry 1` again for the rest" in reply.warnings[0]
            with pytest.raises(Refused, match="3 tasks waiting to run again"):
                await changes.retry(runtime, RetryRequest(job=1), ANN)

    asyncio.run(scenario())


def test_a_dependant_stays_cancelled_if_its_queue_would_not_take_it(tmp_path):
    async def scenario():
        bob = Submitter("bob")
        async with after_failure(tmp_path, 1, (bob, "b"), (bob, "a")) as runtime:
            queues = QueueSettings(name="a"), QueueSettings(name="b", stopped=True)
            policy = replace(runtime.config.policy, queues=queues)
            runtime.cluster.reconfigure(policy, 300, runtime.now())
            reply = await changes.retry(runtime, RetryRequest(job=1), ANN)
            assert reply.revived_jobs == [3]
            assert reply.warnings[0].startswith("job 2 was not revived: ")

    asyncio.run(scenario())
