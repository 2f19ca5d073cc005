"""A program that manages its own job over the gRPC stream."""

import contextlib
import queue
import threading

import grpc
import pytest

from slacktide.api.v1 import jobs_pb2, spec_pb2
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.api.v1.managers_pb2_grpc import ManagersStub
from tests.harness import eventually

OPEN = {"open": jobs_pb2.SubmitRequest(spec=spec_pb2.JobSpec(env={"PATH": "/usr/bin:/bin"}))}


class Manager:
    def __init__(self, channel, first):
        self._outgoing = queue.SimpleQueue()
        self.events = ManagersStub(channel).Manage(
            iter(self._outgoing.get, None), wait_for_ready=True
        )
        self.say(**first)
        self.job = next(self.events).opened

    def say(self, **body):
        self._outgoing.put(pb.ManagerMessage(**body) if body else None)

    def ask(self, name, tasks=1):
        self.say(ask=spec_pb2.StageSpec(name=name, array=f"1-{tasks}"))
        return [next(self.events).grant for _ in range(tasks)]

    def run(self, grant, *command):
        self.say(launch=pb.GrantLaunch(grant=grant.id, command=command))
        return self.hear("ended")

    def hear(self, kind):
        return next(getattr(event, kind) for event in self.events if event.HasField(kind))


@contextlib.contextmanager
def managing(cluster, first=OPEN):
    with cluster.channel() as channel:
        manager = Manager(channel, first)
        try:
            yield manager
        finally:
            manager.say()


def test_a_program_asks_launches_releases_and_adds_work_as_results_arrive(shared_cluster):
    with managing(shared_cluster) as manager:
        used, spare = manager.ask("first", 2)
        assert sum(node.used.cores for node in shared_cluster.client.nodes()) == 2
        assert manager.run(used, "sh", "-c", "exit 7").exit_code == 7
        manager.say(release=spare.id)
        assert next(manager.events).ended.state == jobs_pb2.TASK_STATE_CANCELLED
        [later] = manager.ask("second")
        assert manager.run(later, "echo", "hello").state == jobs_pb2.TASK_STATE_SUCCEEDED
        manager.say(finish=pb.Finish(succeeded=True))
        assert list(manager.events) == []

    job = shared_cluster.client.job(manager.job)
    assert job.status().state == "succeeded"
    assert [chunk.stdout for chunk in job.logs()] == [b"hello\n"]


def test_a_bad_ask_ends_the_stream_and_leaves_the_job_open(shared_cluster):
    with managing(shared_cluster) as manager:
        manager.say(ask=spec_pb2.StageSpec(array="9-1"))
        with pytest.raises(grpc.RpcError, match="runs backwards"):
            next(manager.events)

    with managing(shared_cluster, {"attach": manager.job}) as again:
        again.say(finish=pb.Finish(succeeded=False))
        assert list(again.events) == []
    assert shared_cluster.client.job(manager.job).status().state == "failed"


def test_a_grant_survives_a_restart_of_the_server(cluster):
    cluster.start(n1=1)
    with managing(cluster) as manager:
        [grant] = manager.ask("work")
    cluster.server.kill()
    cluster.server.wait()
    cluster.start_server()

    with managing(cluster, {"attach": manager.job}) as again:
        assert next(again.events).grant == grant
        assert again.run(grant, "true").state == jobs_pb2.TASK_STATE_SUCCEEDED


def test_the_grants_of_a_program_that_stays_away_are_freed(cluster):
    cluster.start('node_lease = "3s"', n1=1)
    with managing(cluster) as manager:
        manager.ask("work")

    job = cluster.client.job(manager.job)
    assert job.wait().state == "cancelled"
    assert [task.reason for task in job.tasks()] == ["manager_lost"]
    assert cluster.submit(["true"]).wait().state == "succeeded"


@contextlib.contextmanager
def task_of_a_managed_job(cluster):
    """Its manager, who it is, and its token."""
    with managing(cluster) as manager:
        [grant] = manager.ask("work")
        path = cluster.folder / f"token-{manager.job}"
        script = f"echo $SLACKTIDE_JOB.$SLACKTIDE_JOB_TOKEN > {path}; exec sleep 600"
        manager.say(launch=pb.GrantLaunch(grant=grant.id, command=["sh", "-c", script]))
        token = eventually(lambda: path.exists() and path.read_text().strip())
        yield manager, pb.Caller(job=manager.job, stage="work", index=1, attempt=1), token
        manager.say(finish=pb.Finish(succeeded=True))
        list(manager.events)


def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        list(call())
    return raised.value.code().name


def test_a_jobs_token_reaches_its_own_program_and_nothing_else(shared_cluster):
    with (
        task_of_a_managed_job(shared_cluster) as (_, caller, token),
        task_of_a_managed_job(shared_cluster) as (_, other, _),
        shared_cluster.channel(token) as channel,
        shared_cluster.channel(f"{other.job}.{token.partition('.')[2]}") as borrowed,
    ):
        stub = ManagersStub(channel)

        def dial(who, stub=stub):
            return lambda: stub.Dial(iter([pb.Piece(caller=who)]))

        assert list(dial(caller)()) == []
        assert refusal(dial(other)) == "PERMISSION_DENIED"
        assert refusal(dial(other, ManagersStub(borrowed))) == "UNAUTHENTICATED"
        assert refusal(dial(pb.Caller(job=caller.job, stage="work"))) == "INVALID_ARGUMENT"
        assert refusal(lambda: stub.Answer(iter([pb.Piece(caller=caller)]))) == "UNAUTHENTICATED"
        assert refusal(lambda: stub.Manage(iter([]))) == "UNAUTHENTICATED"
    with shared_cluster.channel(token) as channel:
        assert refusal(dial(caller, ManagersStub(channel))) == "UNAUTHENTICATED"
    assert token.partition(".")[2] not in shared_cluster.log("server")


def test_a_line_holds_back_its_sender_until_the_other_end_reads(shared_cluster):
    total, sent, all_read = 600, [], threading.Event()

    def flood(caller):
        yield pb.Piece(caller=caller)
        for number in range(total):
            sent.append(number)
            yield pb.Piece(data=number.to_bytes(2) * 2**17)
        all_read.wait()

    def listen(caller):
        yield pb.Piece(caller=caller)
        all_read.wait()

    with (
        task_of_a_managed_job(shared_cluster) as (manager, caller, token),
        shared_cluster.channel(token) as of_task,
        shared_cluster.channel() as of_program,
    ):
        dialled = ManagersStub(of_task).Dial(flood(caller))
        assert manager.hear("calling") == caller
        pieces, leads = ManagersStub(of_program).Answer(listen(caller)), []
        try:
            for number in range(total):
                assert next(pieces).data == number.to_bytes(2) * 2**17
                # The reader is the slower: it makes a call of its own for each piece.
                shared_cluster.client.queues()
                leads.append(len(sent) - number)
        finally:
            all_read.set()
        assert list(dialled) == []
    assert max(leads) < total / 2


def test_each_of_many_tiny_tasks_gets_a_grant_on_a_full_node(cluster):
    with managing(cluster.start(n1=1)) as manager:
        manager.say(ask=spec_pb2.StageSpec(array="1-30"))
        for _ in range(30):
            manager.say(launch=pb.GrantLaunch(grant=manager.hear("grant").id, command=["true"]))
        job = cluster.client.job(manager.job)
        eventually(lambda: job.status().counts == {"succeeded": 30})
