"""Requests that no client of ours would send, and jobs near the limits."""

import contextlib
import math
import random
import sqlite3
import time
from itertools import islice

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor as Field

import slacktide_rm.server  # noqa: F401  (loads the descriptors of every service)
from slacktide import __version__
from slacktide._host.home import load_credentials
from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide.spec import JobSpec, StageSpec
from slacktide_rm.access.guard import ROLES
from tests.harness import LiveCluster

ROUNDS = 60
TEXTS = ["", " ", "\0", "\n\x1b[2J", "é" * 150, "x" * 70_000, "1-2147483647", "1:1", "%s{0}", "/"]
BRIEF_SECONDS = 0.01
NUMBERS = {
    Field.CPPTYPE_DOUBLE: [0.0, -1.0, 1e-320, BRIEF_SECONDS, 1e308, math.inf, -math.inf, math.nan],
    Field.CPPTYPE_FLOAT: [0.0, -1.0, math.inf, math.nan],
    Field.CPPTYPE_UINT64: [0, 1, 2, 3, 1000, 2**32, 2**63 - 1, 2**63, 2**64 - 1],
    Field.CPPTYPE_INT64: [0, 1, -1, 2**63 - 1, -(2**63)],
    Field.CPPTYPE_UINT32: [0, 1, 5, 2**31, 2**32 - 1],
    Field.CPPTYPE_INT32: [0, 1, -1, 2**31 - 1, -(2**31)],
    Field.CPPTYPE_ENUM: [0, 1, 2, 3, 4, 99, -1],
    Field.CPPTYPE_BOOL: [False, True],
}
STAGE = {"command": ["true"], "array": "1-3"}
CAPACITY = {"millicores": 4000, "memory_bytes": 2**33}
# Sound requests to start from, so that an odd value gets past the checks of the other fields.
SOUND = {
    "SubmitRequest": {"spec": {"stages": [STAGE]}},
    "InviteRequest": {"role": "ROLE_USER", "name": "ana"},
    "ReadLogRequest": {"index": 1},
}
REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With no agent, so that no odd command is ever run."""
    live = LiveCluster(tmp_path_factory.mktemp("server"))
    try:
        yield live.start()
    finally:
        live.close()


def odd_value(chance, field):
    if field.cpp_type != Field.CPPTYPE_STRING:
        return chance.choice(NUMBERS[field.cpp_type])
    text = chance.choice([*TEXTS, "main", "n1"])
    return text.encode() if field.type == Field.TYPE_BYTES else text


def spoil(chance, message):
    """Give one field, at any depth, an odd value."""
    if not (fields := list(message.DESCRIPTOR.fields)):
        return
    filled = [field for field, _ in message.ListFields() if field.message_type]
    field = chance.choice(filled if filled and chance.random() < 0.7 else fields)
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, item = field.message_type.fields
        value[
            chance.choice(["gpu", odd_value(chance, key)]) if key.type == Field.TYPE_STRING else 1
        ] = odd_value(chance, item)
    elif field.message_type:
        spoil(chance, (value[-1] if value else value.add()) if field.is_repeated else value)
    elif field.is_repeated:
        value.append(odd_value(chance, field))
    else:
        setattr(message, field.name, odd_value(chance, field))


def odd_requests(chance, kind, job):
    name = kind.DESCRIPTOR.name
    if name == "AgentMessage":
        hello = {"name": "n1", "node_id": "a", "keeper_id": "b", "capacity": CAPACITY}
        hello["version"] = __version__
        attempts = [{"attempt": chance.randrange(1, 40), "started": True, "ending": {"kind": 1}}]
        requests = [kind(hello=hello), kind(report={"capacity": CAPACITY, "attempts": attempts})]
    elif name == "ManagerMessage":
        requests = [kind(open={}), kind(ask={"array": "1-2"}), kind(launch={"command": ["true"]})]
    elif name == "DryRunRequest":
        requests = [kind(job=SOUND["SubmitRequest"])]
    else:
        known = {"job": job, "node": "n1"}
        named = {key: known[key] for key in known if key in kind.DESCRIPTOR.fields_by_name}
        requests = [kind(**SOUND.get(name, {}), **named)]
    for _ in range(chance.randint(1, 2)):
        spoil(chance, chance.choice(requests))
    if "wait_seconds" in kind.DESCRIPTOR.fields_by_name:
        requests[0].wait_seconds = min(requests[0].wait_seconds, 0.01)
    return [request.SerializeToString() for request in requests]


def error_of(channel, path, requests):
    call = channel.stream_stream(path)(iter(requests), timeout=60)
    try:
        list(islice(call, 1 if "Watch" in path else None))
    except grpc.RpcError as error:
        return error
    finally:
        call.cancel()


def test_every_call_answers_or_refuses_an_odd_request_and_the_server_takes_no_harm(server):
    chance = random.Random(1)
    pool = descriptor_pool.Default()
    paths = sorted(path for path in ROLES if path.startswith("/slacktide"))
    node_token = load_credentials(server.home / "node.json").token
    with server.channel() as admin, server.channel(node_token) as node:
        for _ in range(ROUNDS):
            job = server.submit(["true"], array="1-3")
            for path in chance.sample(paths, len(paths)) + [p for p in paths if "Submit" in p] * 3:
                method = pool.FindMethodByName(path[1:].replace("/", "."))
                kind = message_factory.GetMessageClass(method.input_type)
                requests = odd_requests(chance, kind, job.id)
                error = error_of(node if "Agents" in path else admin, path, requests)
                # A node of that name may still hold tasks.
                if error and not ("Agents" in path and "n1" in error.details()):
                    assert error.code() in REFUSALS, (path, *map(kind.FromString, requests))
            job.cancel()
    assert "Traceback" not in server.log("server")
    server.server.kill()
    server.server.wait()
    server.start_server()
    assert len(list(server.client.jobs())) > ROUNDS


def stored_state(server, ended_job):
    """Every row of the journal, once all that the server holds in memory has reached it."""
    ended_job.cancel()
    with contextlib.closing(sqlite3.connect(server.home / "state/journal.sqlite3")) as journal:
        journal.execute("BEGIN")
        tables = journal.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = {name: journal.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables}
        # Its other columns have the time of the last commit.
        rows["cluster"] = journal.execute("SELECT next_job, next_attempt FROM cluster").fetchall()
    # The dashboard's samples come by the clock, and so do the figures of past use.
    del rows["used_cores"], rows["past_use"]
    return rows


def test_a_refused_request_changes_nothing_whichever_call_it_is(cluster):
    chance, pool, refused = random.Random(2), descriptor_pool.Default(), set()
    paths = sorted(path for path in ROLES if path.startswith("/slacktide"))
    ended = cluster.start().submit(["true"])
    node_token = load_credentials(cluster.home / "node.json").token
    with cluster.channel() as admin, cluster.channel(node_token) as node:
        for _ in range(8):
            job = cluster.submit(["true"], array="1-3")
            before = stored_state(cluster, ended)
            for path in paths:
                method = pool.FindMethodByName(path[1:].replace("/", "."))
                kind = message_factory.GetMessageClass(method.input_type)
                # A stream's earlier messages may be sound, and take effect.
                odd = odd_requests(chance, kind, job.id)[:1]
                for requests in (odd, [b"\xff" + chance.randbytes(20)]):
                    error = error_of(node if "Agents" in path else admin, path, requests)
                    if not error:
                        # A deadline that it set must pass now, and not during the next request.
                        time.sleep(BRIEF_SECONDS)
                    if not error and "/Delete" in path:
                        ended = cluster.submit(["true"])
                    after = stored_state(cluster, ended)
                    assert not error or after == before, (path, requests)
                    refused.update([path] if error else [])
                    before = after
    assert sorted(refused) == paths
    assert cluster.server.poll() is None
    assert "Traceback" not in cluster.log("server")


def wide(stages, **options):
    """A job that no node can take."""
    stage = {"command": ["true"], "require": {"planet": "mars"}, **options}
    return JobSpec(stages=[StageSpec(name=f"s{number}", **stage) for number in range(stages)])


def test_many_ranges_in_many_stages_are_refused_unless_a_stage_is_named(server):
    job, picked = server.client.submit(wide(20)), "2-20000:2"
    for call in (job.why, job.cancel, lambda **picks: list(job.tasks(**picks))):
        with pytest.raises(InvalidInput, match="name a stage"):
            call(task=picked)
        call(task=picked, stage="s7")
    assert [task.stage for task in job.tasks(stage="s19")] == ["s19"]
    assert job.cancel() == 20


def test_arrays_that_stand_for_too_many_ranges_are_refused(server):
    with pytest.raises(InvalidInput, match="separate ranges of tasks is above the limit"):
        server.client.submit(wide(1000, array="1-39995:4,3"))


def test_the_status_of_a_job_with_dense_dependencies_fits_in_a_reply(server):
    names = [f"{number:0100}" for number in range(400)]
    stages = [
        StageSpec(command=["true"], name=name, after=names[:place], require={"planet": "mars"})
        for place, name in enumerate(names)
    ]
    job = server.client.submit(JobSpec(stages=stages))
    assert len(job.status().stages) == job.cancel() == 400


def test_a_retry_enters_its_queue_as_a_new_job_does(cluster):
    cluster.start("[queue.a]\n")
    with cluster.login("ana") as ana:
        job = ana.submit(["true"], queue="a")
        job.cancel()
        for config, error in (
            ("[queue.a]\nstopped = true\n", pytest.raises(Refused, match="a is stopped")),
            ("[queue.b]\nsubmitters = ['bo']\n", pytest.raises(AccessDenied, match="queue b")),
        ):
            cluster.config.write_text(config)
            cluster.client.reload()
            with error:
                job.retry()
        assert cluster.client.job(job.id).retry().tasks == 1


def test_a_fault_of_the_server_is_one_sentence_that_points_to_its_log(cluster):
    job = cluster.start().submit(["true"])
    job.cancel()
    with contextlib.closing(sqlite3.connect(cluster.home / "state/journal.sqlite3")) as journal:
        journal.execute("DELETE FROM stages")
        journal.commit()
    refusal = cluster.cli("status", job.id, status=1).stderr
    assert refusal.endswith("failed (an internal error): see its log\n")
