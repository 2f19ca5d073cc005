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
from typing import Any, TypeVar, cast, get_args, get_origin

from google.protobuf.message import Message

from slacktide import results
from slacktide._rpc.specs import JOB_STATES_BY_NUMBER, TASK_STATES_BY_NUMBER
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.spec import JobState, TaskState

Result = TypeVar("Result")
State = TypeVar("State", bound=enum.StrEnum)
_Getter = Callable[[Any], object]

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
    for name, put, get in _fields(cast(type, kind)):
        put(result, others[name] if name in others else get(message))
    return result


job_status = functools.partial(read, results.JobStatus)
node_status = functools.partial(read, results.NodeStatus)
explanation = functools.partial(read, results.Explanation)


def task_status(task: jobs_pb2.Task) -> results.TaskStatus:
    return read(results.TaskStatus, task, row=dict(zip(task.columns, task.cells, strict=True)))


def queue_status(queue: cluster_pb2.Queue, order: str, placement: str) -> results.QueueStatus:
    return read(results.QueueStatus, queue, order=order, placement=placement)


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Callable[[Any, object], None], _Getter]]:
    return [
        (field.name, getattr(kind, field.name).__set__, _getter(kind, field.name, field.type))
        for field in dataclasses.fields(kind)
    ]


def _getter(owner: type, name: str, kind: Any) -> _Getter:
    on_wire = re.sub(r"(^|_)cores$", r"\1millicores", name)
    in_capacity = owner is results.NodeStatus and name in results.Amount.__dataclass_fields__
    get = attrgetter(f"capacity.{on_wire}" if in_capacity else on_wire)
    if kind == str | None:
        return lambda message: get(message) or None
    if NoneType in get_args(kind):
        if nested := _converter(get_args(kind)[0]):
            return lambda message: nested(get(message)) if message.HasField(name) else None
        return lambda message: get(message) if message.HasField(name) else None
    convert = _converter(kind) if on_wire == name else _cores
    return (lambda message: convert(get(message))) if convert else get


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
    return (lambda items: tuple(map(each, items))) if each else tuple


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
