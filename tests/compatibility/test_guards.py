"""Each kind of break is caught, and what is only an addition is not taken for one."""

import dataclasses
import enum
import typing

import click
import msgspec
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, text_format

from slacktide._formats.toml import Duration
from tests.compatibility import areas, describe, record

PROTO = """
name: "a.proto" syntax: "proto3"
message_type {
  name: "Job" field { name: "id" number: 1 type: TYPE_UINT64 label: LABEL_OPTIONAL }
}
enum_type { name: "State" value { name: "NEW" number: 0 } value { name: "OLD" number: 1 } }
service { name: "Jobs" method { name: "Get" input_type: "Job" output_type: "Job" } }
"""
COMMANDS = """
@click.group()
def tool(): ...
@tool.command()
@click.argument("ids", nargs=-1)
@click.option("-o", "--order", type=click.Choice(["fair", "fifo"]), default="fair")
@click.option("--label", multiple=True)
@click.option("--wait", is_flag=True)
def submit(): ...
"""
PYTHON = """
class Options(typing.TypedDict, total=False):
    cores: int
class Client(ValueError):
    def __init__(self): self.id = 1
    def drain(self, node, why="", *, now=False, **options: typing.Unpack[Options]) -> list[int]: ...
"""
JSON = """
State = enum.StrEnum("State", ["ready", "lost"])
@dataclasses.dataclass
class Task:
    index: int
    state: State
shape = {"tasks": list[Task]}
"""
TABLE = """
class Tls(msgspec.Struct, kw_only=True):
    key: str
class File(msgspec.Struct, kw_only=True):
    lease: Duration | None = None
    rule: typing.Literal["a", "b"] = "a"
    tls: Tls | None = None
"""
METRICS = '# TYPE slacktide_nodes gauge\nslacktide_nodes{state="ready"} 1\n'
VARIABLES = 'env = {"SLACKTIDE_TASK": 1}\nenv.update(SLACKTIDE_JOB=1)'
ROUTES = 'if route == ("GET", "/metrics") or route == ("GET", "/page/log"): ...'


def run(source):
    names = {module.__name__: module for module in (click, dataclasses, enum, msgspec, typing)}
    names |= {"Duration": Duration, "__name__": __name__}
    exec(source, names)
    return names


def from_proto(text):
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return describe.proto_file(pool.FindFileByName("a.proto"))


DESCRIBERS = {
    PROTO: from_proto,
    COMMANDS: lambda text: describe.commands(run(text)["tool"]),
    PYTHON: lambda text: describe.python_class("C", run(text)["Client"], built_by_users=True),
    JSON: lambda text: describe.document("status ", run(text)["shape"]),
    TABLE: lambda text: describe.table("", run(text)["File"]),
    METRICS: areas.metrics_in,
    VARIABLES: lambda text: ((name,) for name in areas.variables_in(text)),
    ROUTES: areas.routes_in,
}
BREAKS = [
    (PROTO, '"id"', '"job"'),
    (PROTO, "number: 1 type", "number: 2 type"),
    (PROTO, "UINT64", "STRING"),
    (PROTO, "LABEL_OPTIONAL", "LABEL_REPEATED"),
    (PROTO, "LABEL_OPTIONAL }", 'LABEL_OPTIONAL oneof_index: 0 } oneof_decl { name: "body" }'),
    (PROTO, '"OLD" number: 1', '"OLD" number: 2'),
    (PROTO, '"Get"', '"Fetch"'),
    (PROTO, 'output_type: "Job"', 'output_type: "Job" server_streaming: true'),
    (COMMANDS, "def submit", "def queue"),
    (COMMANDS, '"-o", ', ""),
    (COMMANDS, ', "fifo"', ""),
    (COMMANDS, 'default="fair"', 'default="fifo"'),
    (COMMANDS, ", nargs=-1", ", required=False"),
    (COMMANDS, "multiple=True", "multiple=False"),
    (COMMANDS, "multiple=True", "multiple=True, required=True"),
    (COMMANDS, "multiple=True", "multiple=True, type=int"),
    (COMMANDS, "is_flag=True", "type=bool"),
    (COMMANDS, "def submit", '@click.option("--new", required=True)\ndef submit'),
    (PYTHON, "drain", "empty"),
    (PYTHON, "node,", "name,"),
    (PYTHON, 'why="", *', '*, why=""'),
    (PYTHON, 'why=""', 'first=0, why=""'),
    (PYTHON, "now=False", "now=True"),
    (PYTHON, "now=False", "now=False, new"),
    (PYTHON, "cores", "cpus"),
    (PYTHON, "list[int]", "int"),
    (PYTHON, "ValueError", "Exception"),
    (PYTHON, "self.id", "self.number"),
    (JSON, "index", "number"),
    (JSON, "index: int", "index: int | None"),
    (JSON, "list[Task]", "Task"),
    (JSON, ', "lost"', ""),
    (TABLE, "lease", "lease_time"),
    (TABLE, "Duration", "int"),
    (TABLE, '"a", "b"', '"a"'),
    (TABLE, "key: str", "key: str\n    new: str"),
    (METRICS, "nodes", "workers"),
    (METRICS, "gauge", "counter"),
    (METRICS, "state=", 'rack="r",state='),
    (METRICS, "ready", "up"),
    (VARIABLES, "_TASK", "_INDEX"),
    (VARIABLES, "env.update", "# env.update"),
    (ROUTES, "/metrics", "/stats"),
]
ADDITIONS = [
    (PROTO, "LABEL_OPTIONAL }", 'LABEL_OPTIONAL } field { name: "n" number: 2 type: TYPE_BOOL }'),
    (PROTO, "number: 0 }", 'number: 0 } value { name: "MID" number: 2 }'),
    (COMMANDS, '"fifo"', '"fifo", "lifo"'),
    (COMMANDS, '"--wait"', '"-w", "--wait"'),
    (COMMANDS, "submit(): ...", 'submit(): ...\n@tool.command()\n@click.argument("a")\ndef b(): 0'),
    (PYTHON, "node,", "node=None,"),
    (PYTHON, "now=False", "now=False, new=None"),
    (JSON, "index: int", "index: int\n    node: str"),
    (TABLE, "key: str", 'key: str = ""'),
    (METRICS, "1\n", '1\nslacktide_nodes{state="lost"} 0\n'),
    (VARIABLES, "JOB=1", "JOB=1, SLACKTIDE_NEW=2"),
    (ROUTES, "/page/log", "/health"),
]


@pytest.fixture(autouse=True)
def source_of_the_examples(monkeypatch):
    """`inspect` cannot find the text of what `exec` made."""

    def source(function):
        return "".join(f"self.{name} = " for name in function.__code__.co_names)

    monkeypatch.setattr(describe.inspect, "getsource", source)


def before_and_after(text, old, new):
    assert old in text
    return [record.gathered(DESCRIBERS[text](each)) for each in (text, text.replace(old, new))]


def cases(changes):
    return [pytest.param(change, id=f"{change[1]!r} to {change[2]!r}") for change in changes]


@pytest.mark.parametrize("change", cases(BREAKS))
def test_a_break_is_caught_and_recorded_only_if_nothing_is_released(change, tmp_path):
    before, after = before_and_after(*change)
    assert record.update("area", before, folder=tmp_path) == []
    assert record.update("area", after, folder=tmp_path) == record.breaks(before, after) != []
    assert record.read("area", tmp_path) == before
    assert record.update("area", after, folder=tmp_path, unreleased=True) == []
    assert record.read("area", tmp_path) == after


@pytest.mark.parametrize("change", cases(ADDITIONS))
def test_an_addition_must_be_recorded_and_cannot_then_be_taken_back(change, tmp_path):
    before, after = before_and_after(*change)
    record.update("area", before, folder=tmp_path)
    assert record.additions(before, after)
    assert record.update("area", after, folder=tmp_path) == []
    recorded = record.read("area", tmp_path)
    assert record.additions(recorded, after) == record.breaks(recorded, after) == []
    assert record.breaks(recorded, before)
