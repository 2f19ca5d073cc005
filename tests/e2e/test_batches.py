"""Many jobs in few calls."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from slacktide import Client, JobSpec, JobState, StageSpec
from slacktide._rpc.specs import job_to_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import InvalidInput, NotFound, PartlySubmitted, Unreachable
from tests.harness import eventually


def output_of(job):
    return b"".join(chunk.stdout for chunk in job.logs()).decode()


def held(name, **fields):
    return JobSpec(name=name, held=True, stages=[StageSpec(command=["true"])], **fields)


def names_after(client, job):
    newer = itertools.takewhile(lambda status: status.id > job.id, client.jobs())
    return [status.name for status in newer][::-1]


def test_each_command_is_a_job_of_its_own_with_the_options_and_environment(
    shared_cluster, monkeypatch
):
    monkeypatch.setenv("INHERITED", "mine")
    client = shared_cluster.client
    commands = (["sh", "-c", f"echo {code} $INHERITED $GIVEN; exit {code}"] for code in range(3))
    jobs = client.submit_many(commands, env={"GIVEN": "too"}, priority=2)
    ends = client.wait_all([*reversed(jobs), jobs[0]])
    assert ends == [job.status() for job in (*reversed(jobs), jobs[0])]
    assert [end.state for end in ends] == ["failed", "failed", "succeeded", "succeeded"]
    assert {end.priority for end in ends} == {2}
    assert list(map(output_of, jobs)) == [f"{code} mine too\n" for code in range(3)]
    assert client.submit_many([]) == client.wait_all([]) == []


def test_jobs_of_every_size_and_kind_keep_their_order_and_their_own_variables(
    shared_cluster, tmp_path
):
    def spec(word, padding=0, **stage):
        rest = ["x" * 1000] * padding
        stages = [
            StageSpec(command=["/bin/sh", "-c", "echo $WORD *", *rest], **stage),
            StageSpec(name="other", command=["/bin/true", *rest]),
        ]
        return JobSpec(env={"WORD": word}, stages=stages)

    (sent := tmp_path / "sent").touch()
    specs = [spec("a"), spec("a", 20), spec("a", 300), spec("a"), spec("b", files=[str(sent)])]
    jobs = shared_cluster.client.submit_many([*specs, spec("c")])
    shared_cluster.client.wait_all(jobs)
    assert [job.id for job in jobs] == sorted({job.id for job in jobs})
    assert list(map(output_of, jobs)) == ["a *\n"] * 4 + ["b sent\n", "c *\n"]


def test_each_job_is_named_for_its_own_program_unless_a_name_is_given(shared_cluster):
    client, commands = shared_cluster.client, [["true"], ["/bin/echo"]]
    jobs = client.submit_many(commands) + client.submit_many(commands, name="given")
    assert [end.name for end in client.wait_all(jobs)] == ["true", "echo", "given", "given"]


def test_each_job_has_its_own_warnings(shared_cluster):
    huge = JobSpec(stages=[StageSpec(command=["true"], millicores=900_000)])
    jobs = shared_cluster.client.submit_many([held("small"), huge])
    assert [len(job.warnings) for job in jobs] == [0, 1]


@pytest.mark.parametrize(
    ("commands", "options", "words"),
    [
        ([["true"], []], {}, r"commands\[1\]: the command is empty"),
        ([["true"], ["true", "a" * 2**19]], {}, r"commands\[1\]: .* above the limit"),
        ([["true"], ["true", None]], {}, r"commands\[1\]: in the command"),
        (["true", "false"], {}, "not one string"),
        ("true", {}, "a list of commands"),
        ([None], {"shell": "true"}, "shell is one command"),
        ([["true"]], {"request_id": "x" * 200}, "at most 193 characters"),
        ([["true"]], {"corse": 1}, "^unknown option 'corse'"),
        (itertools.repeat(["true"]), {}, "at most 100,000 jobs"),
    ],
)
def test_bad_input_anywhere_makes_no_job(shared_cluster, commands, options, words):
    client = shared_cluster.client
    before = client.submit(held("before"))
    with pytest.raises(InvalidInput, match=words):
        client.submit_many(commands, **options)
    assert names_after(client, before) == []


def test_a_refusal_part_way_names_the_jobs_that_exist_and_a_repeat_makes_only_the_rest(
    shared_cluster,
):
    client, names = shared_cluster.client, [str(number) for number in range(300)]
    before, specs = client.submit(held("before")), list(map(held, names))
    specs[250] = held("250", after=[10**9])
    with pytest.raises(PartlySubmitted, match=r"after 250 of 300 jobs: there is no job") as caught:
        client.submit_many(specs)
    stop = caught.value
    assert isinstance(stop.__cause__, NotFound)
    assert names_after(client, before) == names[:250]
    with pytest.raises(NotFound):
        client.submit_many(specs[250:])

    jobs = client.submit_many(map(held, names), request_id=stop.request_id)
    assert [job.id for job in jobs[:250]] == stop.job_ids
    assert names_after(client, before) == names


def test_waiting_for_many_can_time_out_and_tells_of_an_unknown_job_at_once(shared_cluster):
    client = shared_cluster.client
    done, stuck = client.submit_many([["true"], held("stuck")])
    done.wait()
    with pytest.raises(TimeoutError, match=f"job {stuck.id} "):
        client.wait_all([done, stuck], timeout=0.05)
    with pytest.raises(NotFound, match="1000000"):
        client.wait_all([stuck, client.job(10**6)])
    assert client.wait_all([done], timeout=0) == [done.status()]


def test_the_command_waits_for_more_jobs_than_one_call_holds(shared_cluster):
    jobs = shared_cluster.client.submit_many([["true"]] * 210 + [["false"]])
    done = shared_cluster.cli("wait", *(job.id for job in jobs), status=1)
    assert done.stderr.startswith(f"job {jobs[-1].id} failed")


def test_the_server_bounds_a_batch_and_takes_a_repeated_key_once(shared_cluster):
    job = pb.SubmitRequest(spec=job_to_wire(held("twin")), request_id="twin")
    with shared_cluster.channel() as channel:
        stub = JobsStub(channel)
        for call, request in (
            (stub.SubmitMany, pb.SubmitManyRequest()),
            (stub.SubmitMany, pb.SubmitManyRequest(jobs=[job] * 1001)),
            (stub.SubmitMany, pb.SubmitManyRequest(jobs=[job], env={"A": "a" * 2**20})),
            (stub.SubmitMany, pb.SubmitManyRequest(jobs=[job], env={"A=": ""})),
            (stub.GetJobs, pb.GetJobsRequest()),
            (stub.GetJobs, pb.GetJobsRequest(jobs=[1] * 1001)),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call(request)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        twins = stub.SubmitMany(pb.SubmitManyRequest(jobs=[job] * 5)).jobs
    assert len({twin.job for twin in twins}) == 1


def test_a_server_killed_in_mid_batch_loses_no_job_and_makes_none_twice(cluster, monkeypatch):
    client, names = cluster.start().client, [str(number) for number in range(3000)]

    def recorded():
        return cluster.journal_says("SELECT count(*) FROM jobs")

    def call_unless_too_far_ahead(*arguments, **options):
        """However fast the server is, some jobs are left when it dies."""
        eventually(lambda: victim.poll() is not None or recorded() < len(names) / 2)
        return call(*arguments, **options)

    # Only a server that has answered is waited for, and this one may die before its first reply.
    client.nodes()
    call, victim = client._connection.call, cluster.server
    monkeypatch.setattr(client._connection, "call", call_unless_too_far_ahead)
    with ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(client.submit_many, map(held, names))
        eventually(recorded)
        cluster.server.kill()
        cluster.server.wait()
        assert recorded() < len(names)
        cluster.start_server()
        jobs = submitting.result(120)
    listed = {status.id: status.name for status in client.jobs()}
    assert [listed[job.id] for job in jobs] == names
    assert len(listed) == len(names)


def test_a_server_that_stays_away_leaves_a_key_to_go_on_with(cluster, monkeypatch):
    client, specs = cluster.start().client, [held(str(number)) for number in range(300)]
    call = client._connection.call

    def call_and_kill(*arguments):
        reply = call(*arguments, patience=0)
        cluster.server.kill()
        cluster.server.wait()
        return reply

    monkeypatch.setattr(client._connection, "call", call_and_kill)
    with pytest.raises(PartlySubmitted) as caught:
        client.submit_many(specs)
    assert isinstance(caught.value.__cause__, Unreachable)
    cluster.start_server()
    with Client(home=cluster.home) as again:
        assert caught.value.job_ids == sorted(job.id for job in again.jobs())
        again.submit_many(specs, request_id=caught.value.request_id)
        assert [job.name for job in again.jobs()][::-1] == [spec.name for spec in specs]


def test_waiting_for_many_rides_out_a_restart(cluster):
    client = cluster.start().client
    jobs = client.submit_many([held("a"), held("b")])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.wait_all, jobs, 120)
        jobs[0].cancel()
        cluster.server.kill()
        cluster.server.wait()
        cluster.start_server()
        jobs[1].cancel()
        assert [end.state for end in waiting.result()] == [JobState.CANCELLED] * 2


def test_brief_jobs_of_one_call_follow_each_other_though_their_arguments_differ(cluster):
    client = cluster.start(n1=1).client

    def any_followed():
        jobs = client.submit_many(["echo", number] for number in range(60))
        client.wait_all(jobs)
        assert list(map(output_of, jobs)) == [f"{number}\n" for number in range(60)]
        steps = (step for job in jobs for step in job.why().explanations[0].story)
        return any("queued on n1" in step.cause for step in steps)

    # While the machine is busy, no task may be brief enough.
    eventually(any_followed)
