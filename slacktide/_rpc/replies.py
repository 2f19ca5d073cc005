"""Reads the server's replies into the dataclasses of `slacktide.results`.

A result's field takes the message's field of the same name, converted as its type says. Cores are
millicores on the wire, and a field that may be None is so when it is absent or empty.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Mapping
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin

from google.protobuf.message import Message

from slacktide import results
from slacktide._rpc.specs import JOB_STATES_BY_NUMBER, TASK_STATES_BY_NUMBER
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.spec import JobState, TaskState

Result = TypeVar("Result")
State = TypeVar("State", bound=enum.StrEnum)
_Getter = Callable[[Any], object]
_Setter = Callable[[Any, object], None]

_TASK_STATES = tuple(TaskState)
_STATES: dict[type, Mapping[Any, enum.StrEnum]] = {
    JobState: JOB_STATES_BY_NUMBER,
    TaskState: TASK_STATES_BY_NUMBER,
    results.NodeState: {
        cluster_pb2.NodeState.Value(f"NODE_STATE_{state.name}"): state
        for state in results.NodeState
    },
}


def read(kind: type[Result], message: Message, **others: object) -> Result:
    """`others` are the fields that the message lacks."""
    # Listings are long, and filling the slots is faster than calling a frozen dataclass.
    result = object.__new__(kind)
    plain, optional, converted = _fields(cast(type, kind), tuple(others))
    for put, get in plain:
        put(result, get(message))
    for put, get, name in optional:
        put(result, get(message) if message.HasField(name) else None)
    for put, get, convert in converted:
        put(result, convert(get(message)))
    for name, value in others.items():
        object.__setattr__(result, name, value)
    return result


job_status = functools.partial(read, results.JobStatus)
node_status = functools.partial(read, results.NodeStatus)
explanation = functools.partial(read, results.Explanation)


def task_status(task: jobs_pb2.Task) -> results.TaskStatus:
    row = dict(zip(columns, task.cells, strict=True)) if (columns := task.columns) else {}
    return read(results.TaskStatus, task, row=row)


def queue_status(queue: cluster_pb2.Queue, order: str, placement: str) -> results.QueueStatus:
    return read(results.QueueStatus, queue, order=order, placement=placement)


class _FieldReaders(NamedTuple):
    """These say how to read a result's fields. Most need no call of a function in Python."""

    plain: list[tuple[_Setter, _Getter]]
    # With the name to ask `HasField` for.
    optional: list[tuple[_Setter, _Getter, str]]
    converted: list[tuple[_Setter, _Getter, _Getter]]


@functools.cache
def _fields(owner: Any, left_out: tuple[str, ...]) -> _FieldReaders:
    fields = _FieldReaders([], [], [])
    for field in dataclasses.fields(owner):
        name, kind, put = field.name, field.type, getattr(owner, field.name).__set__
        on_wire = re.sub(r"(^|_)cores$", r"\1millicores", name)
        in_capacity = owner is results.NodeStatus and name in results.Amount.__dataclass_fields__
        get = attrgetter(f"capacity.{on_wire}" if in_capacity else on_wire)
        if name in left_out:
            continue
        if kind == str | None:
            fields.converted.append((put, get, lambda text: text or None))
        elif NoneType in get_args(kind):
            nested = _converter(get_args(kind)[0])
            fields.optional.append((put, _chained(get, nested) if nested else get, name))
        elif convert := _converter(kind) if on_wire == name else _cores:
            fields.converted.append((put, get, convert))
        else:
            fields.plain.append((put, get))
    return fields


def _chained(first: _Getter, second: _Getter) -> _Getter:
    return lambda message: second(first(message))


def _converter(kind: Any) -> _Getter | None:
    """None if the value on the wire is right as it is."""
    if states := _STATES.get(kind):
        unknown = _unknown(kind)
        return lambda number: states.get(number, unknown)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(read, kind)
    if not (inner := get_args(kind)):
        return None
    if get_origin(kind) is Mapping:
        return _counts if inner[0] is TaskState else lambda table: dict(sorted(table.items()))
    each = _converter(inner[0])
    # To iterate over a repeated field ends in an exception, which costs more than a copy.
    return (lambda items: tuple(map(each, items[:]))) if each else lambda items: tuple(items[:])


@functools.cache
def _unknown(kind: type[State]) -> State:
    """Stands for any state that a newer server has added, and equals no member of the enum."""
    state = str.__new__(kind, "unknown")
    state._name_, state._value_ = "UNKNOWN", "unknown"
    return state


def _counts(counts: Mapping[str, int]) -> dict[TaskState, int]:
    given = {name: counts[name] for name in counts}
    known = {state: given[state] for state in _TASK_STATES if state in given}
    others = sum(given.values()) - sum(known.values())
    return {**known, _unknown(TaskState): others} if others else known


def _cores(millicores: int) -> float:
    return millicores / 1000 if millicores % 1000 else millicores // 1000
