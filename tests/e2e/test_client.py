import json
import math
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from slacktide import Client, JobState, TaskState
from slacktide.api.v1.jobs_pb2 import GetJobRequest
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import AccessDenied, InvalidInput, NotFound, SlacktideError, Unreachable
from tests.harness import eventually


def output_of(job, **options):
    return b"".join(chunk.stdout for chunk in job.logs(**options))


def test_a_job_is_submitted_awaited_and_read(shared_cluster):
    job = shared_cluster.submit(["printf", "%s", "$HOME *"], cores=0.5, estimate="2h")
    status = job.wait()
    assert (status.state, status.name) == (JobState.SUCCEEDED, "printf")
    assert status.counts == {TaskState.SUCCEEDED: 1}
    assert status.stages[0].cores == 0.5
    assert output_of(job) == b"$HOME *"
    assert job.wait(timeout=0) == shared_cluster.client.job(job.id).status() == status


def test_waiting_can_time_out_and_leaves_the_job_alone(shared_cluster):
    job = shared_cluster.submit(["sleep", "600"])
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.05)
    assert job.cancel() == 1
    assert job.wait().state is JobState.CANCELLED


def test_tasks_are_listed_across_pages_and_picked_by_range(shared_cluster):
    job = shared_cluster.submit(["true"], array=range(1, 2501), require={"planet": "mars"})
    assert [task.index for task in job.tasks()] == list(range(1, 2501))
    assert job.cancel(task="2-2499") == 2498
    assert [task.index for task in job.tasks(state="pending")] == [1, 2500]
    job.cancel()


def test_a_job_may_come_after_another(shared_cluster):
    first = shared_cluster.submit(["false"])
    second = shared_cluster.submit(["true"], after=first)
    assert second.wait().state is JobState.CANCELLED
    assert [task.reason for task in second.tasks()] == ["dependency"]


def test_threads_may_share_a_client(shared_cluster):
    def echo(number):
        return output_of(shared_cluster.submit(["echo", number]), follow=True)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(16))) == [b"%d\n" % number for number in range(16)]


def test_refusals_are_the_errors_of_the_package(shared_cluster):
    for unknown in (0, 10**6, 10**30):
        with pytest.raises(NotFound, match=str(unknown)):
            shared_cluster.client.job(unknown).wait()
    with pytest.raises(InvalidInput, match="not one of pending, running"):
        list(shared_cluster.client.jobs(state="done"))
    with Client(home=shared_cluster.home) as client:
        job = client.job(1)
    with pytest.raises(SlacktideError, match="closed"):
        job.status()


def test_a_wrong_token_and_a_wrong_certificate_are_told_apart(shared_cluster, cluster, tmp_path):
    cluster.start()
    credentials = json.loads((cluster.home / "client.json").read_text())
    for changes, cause in (
        ({"token": "guess"}, "refused the token"),
        ({"server": shared_cluster.address}, "certificate differs"),
    ):
        (tmp_path / "client.json").write_text(json.dumps({**credentials, **changes}))
        with Client(home=tmp_path) as client, pytest.raises(AccessDenied, match=cause):
            client.nodes()


def test_of_several_addresses_the_one_that_answers_is_used(shared_cluster, cluster, monkeypatch):
    cluster.start()
    cluster.server.kill()
    cluster.server.wait()
    monkeypatch.setenv("SLACKTIDE_SERVER", f"{cluster.address},{shared_cluster.address}")
    with Client(home=shared_cluster.home) as client:
        assert [node.name for node in client.nodes()] == ["n1", "n2"]


def test_a_frozen_server_does_not_hang_first_contact(cluster):
    cluster.start()
    cluster.server.send_signal(signal.SIGSTOP)
    with pytest.raises(Unreachable, match=f"no server answers at {cluster.address}"):
        cluster.client.nodes()


def test_a_frozen_server_does_not_stretch_a_timeout(cluster):
    job = cluster.start().submit(["true"])
    cluster.server.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(cluster.client.wait_all, [job], 0.5), pool.submit(job.wait, 0.5)]
        try:
            assert [type(wait.exception(20)) for wait in waits] == [TimeoutError] * 2
        finally:
            cluster.server.kill()


def test_waiting_and_following_ride_out_a_restart_of_the_server(cluster):
    cluster.start(n1=1)
    job = cluster.submit(
        None, shell="echo before; until [ -e go ]; do sleep 0.05; done; echo after"
    )
    chunks, statuses = job.logs(follow=True), job.watch()
    assert next(chunks).stdout == b"before\n"
    next(statuses)
    with ThreadPoolExecutor() as pool:
        rest, end = pool.submit(list, chunks), pool.submit(list, statuses)
        waited = pool.submit(job.wait)
        cluster.server.kill()
        cluster.server.wait()
        (cluster.folder / "go").touch()
        cluster.start_server()
        assert b"".join(chunk.stdout for chunk in rest.result()) == b"after\n"
        assert end.result()[-1].state is waited.result().state is JobState.SUCCEEDED


def test_a_submit_that_is_sent_again_makes_one_job(cluster):
    cluster.start()
    cluster.client.nodes()
    cluster.server.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        # Each try times out with its request waiting in the frozen server's socket.
        patch.setattr("slacktide._rpc.connection._CALL_SECONDS", 0.2)
        outages = []
        cluster.client._connection.on_outage = outages.append
        submitted = pool.submit(cluster.submit, ["true"])
        eventually(lambda: outages)
        patch.undo()
        cluster.server.send_signal(signal.SIGCONT)
        assert [status.id for status in [submitted.result(), *cluster.client.jobs()]] == [1, 1]


def test_a_job_is_answered_for_when_it_ends_or_the_wait_is_up(shared_cluster):
    job = shared_cluster.submit(["true"], require={"planet": "mars"})
    with shared_cluster.channel() as channel:
        get = JobsStub(channel).GetJob
        patient = get.future(GetJobRequest(job=job.id, wait_seconds=math.inf))
        for seconds in (0.01, -1, math.nan):
            assert not get(GetJobRequest(job=job.id, wait_seconds=seconds)).HasField("ended_at")
        job.cancel()
        assert patient.result().HasField("ended_at")
