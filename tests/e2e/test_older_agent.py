"""A server must serve the agents of the release before, whose schema is frozen beside this file."""

import queue
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from slacktide_nodeagent.keeper import protocol

from slacktide._rpc.invite import redeem
from slacktide.api.v1 import agents_pb2
from tests.nodeagent.probes import finished, output

FROZEN = Path(__file__).with_name("agents-0.1.proto")
OLDER_VERSION = "0.0.9"


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    compiled = tmp_path_factory.mktemp("frozen") / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{FROZEN.parent}"]
    subprocess.run([*protoc, f"--descriptor_set_out={compiled}", FROZEN.name], check=True)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file[0])
    return pool.FindFileByName(FROZEN.name)


def promises(scope, messages):
    """What each field and enum value is on the wire."""
    for enum in scope.enum_types_by_name.values():
        yield from ((enum.full_name, value.name, value.number) for value in enum.values)
    for message in messages:
        for field in message.fields:
            inner = field.message_type or field.enum_type
            form = field.type, field.is_repeated, field.has_presence, inner and inner.full_name
            yield field.full_name, field.number, form
        yield from promises(message, message.nested_types)


def test_no_field_of_the_last_release_has_changed_or_gone(frozen):
    then, now = (
        set(promises(file, file.message_types_by_name.values()))
        for file in (frozen, agents_pb2.DESCRIPTOR)
    )
    assert len(then) > 100
    assert then - now == set()


class OlderAgent:
    """It says the least that an agent can, and knows only the frozen schema."""

    def __init__(self, frozen, channel):
        self._ours, theirs = (
            message_factory.GetMessageClass(frozen.message_types_by_name[name])
            for name in ("AgentMessage", "ServerMessage")
        )
        self._outgoing = queue.SimpleQueue()
        connect = channel.stream_stream(
            "/slacktide.api.v1.Agents/Connect", self._ours.SerializeToString, theirs.FromString
        )
        self._call = connect(iter(self._outgoing.get, None), timeout=120)

    def say(self, **message):
        self._outgoing.put(json_format.ParseDict(message, self._ours()))

    def hear(self, wanted):
        """The first of the server's orders that has something in this field."""
        for message in self._call:
            orders = message.welcome.orders if message.HasField("welcome") else message.orders
            if getattr(orders, wanted):
                return orders
        pytest.fail(f"the stream ended with no {wanted}")

    def close(self):
        self._outgoing.put(None)


def test_an_older_agent_joins_runs_a_task_is_told_to_stop_one_and_leaves(cluster, frozen):
    invite = cluster.start().cli("invite", "node").stdout
    first, second = cluster.submit(["echo", "hi"]), cluster.submit(["sleep", "600"])
    with cluster.channel(redeem(invite, node="old").token) as channel:
        agent = OlderAgent(frozen, channel)
        hello = {"name": "old", "version": OLDER_VERSION, "node_id": "n", "keeper_id": "k"}
        agent.say(hello={**hello, "capacity": {"millicores": 1000, "memory_bytes": 2**32}})

        orders = agent.hear("launches")
        [launch] = orders.launches
        template = orders.templates[launch.template]
        assert (template.job, list(template.command)) == (first.id, ["echo", "hi"])
        assert (template.cwd, template.millicores) == (str(cluster.folder), 1000)
        ending = {"kind": "KIND_EXITED", "exit_code": 0, "stdout_bytes": 3, "stdout_tail": "aGkK"}
        ended = {"attempt": launch.attempt, "started": True, "ending": ending}
        agent.say(report={"sequence": 1, "attempts": [ended]})

        orders = agent.hear("launches")
        assert (orders.acknowledged, list(orders.forget)) == (1, [launch.attempt])
        attempt = orders.launches[0].attempt
        second.cancel()
        assert list(agent.hear("stop").stop) == [attempt]
        stopped = {"attempt": attempt, "ending": {"kind": "KIND_STOPPED"}}
        agent.say(report={"sequence": 2, "attempts": [stopped], "leaving": True})
        cluster.wait_for_node("old", "lost")
        agent.close()

    assert (finished(first).state, output(first)) == ("succeeded", "hi\n")
    assert finished(second).state == "cancelled"
    assert OLDER_VERSION in cluster.cli("nodes").stdout


# A keeper outlives its agent's upgrade, and their messages name no fields.
KEEPER_MESSAGES = {
    "Spawn": "key command env cwd uid gid groups inputs stdout stderr log log_limit_bytes "
    "time_limit_seconds memory_limit_bytes millicores grace_seconds behind channel container note",
    "Model": "spawn",
    "SpawnLike": "fields env",
    "Recall": "keys detail",
    "Isolate": "cgroups",
    "Update": "key frozen note",
    "Stop": "key kind detail",
    "Warn": "key signal stop_at detail",
    "Forget": "keys",
    "Renew": "until reconciled note",
    "Quit": "",
    "Started": "key",
    "Exited": "key kind detail exit_code started run_seconds stdout_bytes stderr_bytes "
    "stdout_tail stderr_tail stray cpu_seconds peak_memory_bytes successor",
    "Used": "key cpu_seconds peak_memory_bytes",
    "Isolation": "name obstacle",
    "LeaseEnded": "",
    "Kept": "key note run_seconds stopping",
    "Greeting": "keeper_id max_processes lease_until fenced note",
}


def test_every_field_of_the_last_releases_keeper_has_kept_its_place():
    for kind, fields in KEEPER_MESSAGES.items():
        then = tuple(fields.split())
        assert getattr(protocol, kind).__match_args__[: len(then)] == then


def test_an_agent_understands_a_keeper_that_says_less_or_more():
    said = (
        b'[["Kept", "1", {}, 2.0, false, "a later field"], ["Exited", "2", "exited", "", 3]]\n'
        b'[["ALaterKind"], ["Greeting", "k", 9, 5.0, false, {}]]\n'
    )
    kept, exited, greeting = protocol.Decoder().feed(said)
    assert (kept.run_seconds, exited.exit_code, greeting.max_processes) == (2.0, 3, 9)
