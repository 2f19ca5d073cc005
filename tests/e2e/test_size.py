"""Crowds of nodes, long backlogs, and clients that stop reading."""

import asyncio
import contextlib
import threading

import grpc
import pytest

from slacktide._formats.job_rules import MAX_JOB_BYTES
from slacktide._host.home import load_credentials
from slacktide._version import __version__
from slacktide.api.v1 import agents_pb2, agents_pb2_grpc, jobs_pb2, jobs_pb2_grpc
from slacktide.errors import Unreachable
from slacktide_rm.services import streams
from tests.harness import eventually


@contextlib.contextmanager
def pretend_nodes(cluster, **cores_by_name):
    """Streams of agents that say Hello, all at once, and run nothing."""
    over = threading.Event()

    def messages(name, cores):
        capacity = {"millicores": cores * 1000, "memory_bytes": 2**44}
        hello = {"name": name, "node_id": name, "keeper_id": name, "capacity": capacity}
        yield agents_pb2.AgentMessage(hello=hello | {"version": __version__})
        while not over.wait(1):
            yield agents_pb2.AgentMessage(report={})

    with cluster.channel(load_credentials(cluster.home / "node.json").token) as channel:
        connect = agents_pb2_grpc.AgentsStub(channel).Connect
        try:
            yield [connect(messages(*node), timeout=60) for node in cores_by_name.items()]
        finally:
            over.set()


def test_a_large_node_and_a_crowd_join_a_long_backlog_in_bounded_batches(cluster):
    cluster.start(real=0)
    cluster.submit(["true"], array="1-1000000", env={"LARGE": "x" * 100_000})
    crowd = {f"n{number}": 2 for number in range(100)}
    with pretend_nodes(cluster, large=5000, **crowd) as calls:
        for call, cores in zip(calls, (5000, *crowd.values()), strict=True):
            launched = 0
            while launched < cores:
                message = next(call)
                assert message.ByteSize() < 2 * 2**20
                launched += len(message.welcome.orders.launches) + len(message.orders.launches)
            assert launched == cores
        cluster.set_cores("real", 1)
        eventually(lambda: cluster.client.why_node("real").node.cores == 1)
    assert cluster.log("server").count('"node joined" node=real') == 1
    assert '"node disconnected" node=real' not in cluster.log("server")


def test_a_watcher_that_stops_reading_holds_nobody_up_and_later_hears_the_end(shared_cluster):
    job = shared_cluster.submit(["true"], array="1-200")
    with shared_cluster.channel() as channel:
        unread = jobs_pb2_grpc.JobsStub(channel).WatchJob(jobs_pb2.GetJobRequest(job=job.id))
        assert job.wait(120).state == "succeeded"
        assert list(unread)[-1].counts == {"succeeded": 200}


def test_a_stream_that_is_not_read_is_ended_at_its_limit():
    async def flood_then_read():
        outbox, read = streams.Outbox(), 0
        for number in range(2 * streams.MAX_UNSENT):
            outbox.send(number)
        with pytest.raises(Unreachable, match="100,000 messages were left unread"):  # noqa: PT012
            async for _ in outbox.serve(asyncio.Event().wait()):
                read += 1
        return read

    assert asyncio.run(flood_then_read()) == streams.MAX_UNSENT


def test_a_request_above_the_limit_of_size_is_refused_with_the_limit(shared_cluster):
    request = jobs_pb2.SubmitRequest(spec={"name": "x" * (MAX_JOB_BYTES + 2**20)})
    with shared_cluster.channel() as channel, pytest.raises(grpc.RpcError) as refusal:
        jobs_pb2_grpc.JobsStub(channel).Submit(request, timeout=60)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "larger than max" in refusal.value.details()
    assert len(shared_cluster.client.nodes()) == 2
