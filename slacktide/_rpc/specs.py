"""Converts job specs, states and errors to and from their gRPC forms, at both ends.

No field of a spec is named here. A message of `spec.proto` has the name and the field names of its
class in `slacktide.spec`, and so has an enum. A field that is absent means the class's default.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from operator import attrgetter, ne
from typing import Any

import grpc
from google.protobuf.message import Message

import slacktide.spec
from slacktide._formats.bundles import Entry, NoStorage, check_entries
from slacktide._formats.stage_rules import check_sheet_size
from slacktide.api.v1 import files_pb2, jobs_pb2, spec_pb2
from slacktide.errors import (
    AccessDenied,
    InvalidInput,
    NotFound,
    Refused,
    SlacktideError,
    Unreachable,
)
from slacktide.spec import JobSpec, JobState, Sheet, StageSpec, TaskState

_Convert = Callable[[Any], object]

JOB_STATES = {state: jobs_pb2.JobState.Value(f"JOB_STATE_{state.name}") for state in JobState}
TASK_STATES = {state: jobs_pb2.TaskState.Value(f"TASK_STATE_{state.name}") for state in TaskState}
JOB_STATES_BY_NUMBER = {number: state for state, number in JOB_STATES.items()}
TASK_STATES_BY_NUMBER = {number: state for state, number in TASK_STATES.items()}

ERRORS_BY_CODE: dict[grpc.StatusCode, type[SlacktideError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidInput,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.FAILED_PRECONDITION: Refused,
    grpc.StatusCode.ALREADY_EXISTS: Refused,
    grpc.StatusCode.RESOURCE_EXHAUSTED: NoStorage,
    grpc.StatusCode.UNAUTHENTICATED: AccessDenied,
    grpc.StatusCode.PERMISSION_DENIED: AccessDenied,
    grpc.StatusCode.UNAVAILABLE: Unreachable,
    grpc.StatusCode.DEADLINE_EXCEEDED: Unreachable,
}


def entries_to_wire(entries: Iterable[Entry]) -> list[files_pb2.FileEntry]:
    return [
        files_pb2.FileEntry(
            path=e.path,
            bytes=e.size,
            executable=e.executable,
            sha256=bytes.fromhex(e.sha256),
            umask=e.umask,
        )
        for e in entries
    ]


def entries_from_wire(messages: Iterable[files_pb2.FileEntry]) -> list[Entry]:
    entries = [
        Entry(m.path, m.bytes, m.executable, m.sha256.hex(), m.umask & 0o077) for m in messages
    ]
    check_entries(entries)
    return entries


def job_to_wire(spec: JobSpec, *, with_env: bool = True) -> spec_pb2.JobSpec:
    given = _JOB.write(spec)
    if not with_env:
        given.pop("env", None)
    return spec_pb2.JobSpec(**given)


def job_from_wire(
    message: spec_pb2.JobSpec, shared_env: Mapping[str, str] | None = None
) -> JobSpec:
    """The job's own variables override those of `shared_env`."""
    given = _JOB.read(message)
    if shared_env:
        given["env"] = {**shared_env, **given["env"]} if "env" in given else shared_env
    return JobSpec(stages=given.pop("stages", ()), **given)


def stage_to_wire(stage: StageSpec) -> spec_pb2.StageSpec:
    return spec_pb2.StageSpec(**_STAGE.write(stage))


def stage_from_wire(message: spec_pb2.StageSpec) -> StageSpec:
    given = _STAGE.read(message)
    return StageSpec(command=given.pop("command", ()), **given)


def sheet_to_wire(sheet: Sheet) -> spec_pb2.Sheet:
    rows = (spec_pb2.Sheet.Row(cells=row) for row in sheet.rows)
    return spec_pb2.Sheet(columns=sheet.columns, rows=rows)


def sheet_from_wire(message: spec_pb2.Sheet) -> Sheet:
    check_sheet_size(len(message.rows), len(message.columns))
    if any(len(row.cells) != len(message.columns) for row in message.rows):
        raise InvalidInput("each row of a sheet must have one cell for each column")
    rows = tuple(tuple(row.cells) for row in message.rows)
    return Sheet(columns=tuple(message.columns), rows=rows)


class _Fields:
    """This converts the fields that a spec shares with its message."""

    def __init__(self, spec: type[Any], message: type[Message]) -> None:
        on_wire = message.DESCRIPTOR.fields_by_name
        shared = [field for field in dataclasses.fields(spec) if field.name in on_wire]
        converters = {field.name: _converters(on_wire[field.name]) for field in shared}
        self._values = attrgetter(*converters)
        self._defaults = [
            field.default_factory() if callable(field.default_factory) else field.default
            for field in shared
        ]
        self._writers = [(name, write) for name, (write, _) in converters.items()]
        self._readers = {name: read for name, (_, read) in converters.items()}

    def write(self, spec: object) -> dict[str, Any]:
        """Returns the message's keywords, without those that have their default."""
        given = {}
        for name, write in compress(self._writers, map(ne, self._values(spec), self._defaults)):
            value = getattr(spec, name)
            given[name] = write(value) if write else value
        return given

    def read(self, message: Message) -> dict[str, Any]:
        """Returns the spec's keywords."""
        return {
            field.name: read(value) if (read := self._readers[field.name]) else value
            for field, value in message.ListFields()
        }


def _is_repeated(field: Any) -> bool:
    """Older protobufs lack `is_repeated`, and newer ones `label`."""
    return isinstance(field.default_value, list)


def _converters(field: Any) -> tuple[_Convert | None, _Convert | None]:
    """To the wire and from it. None leaves a value as it is."""
    if field.enum_type:
        return _enum_converters(field)
    if field.message_type is None:
        return None, tuple if _is_repeated(field) else None
    if field.message_type.name not in _MESSAGES:
        # A map. To ask its options would load descriptor_pb2, in every command.
        return None, dict
    write, read = _MESSAGES[field.message_type.name]
    if _is_repeated(field):
        return (lambda items: map(write, items)), (lambda items: tuple(map(read, items)))
    return write, read


def _enum_converters(field: Any) -> tuple[_Convert, _Convert]:
    """ON_SHRINK_SUSPEND is OnShrink.SUSPEND, and ON_SHRINK_UNSPECIFIED is an absent field."""
    kind = getattr(slacktide.spec, field.enum_type.name)
    unspecified, *named = field.enum_type.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    choices = {value.number: kind[value.name.removeprefix(prefix)] for value in named}

    def read(number: int) -> object:
        if number not in choices:
            raise InvalidInput(f"this server knows no {field.name} value {number}")
        return choices[number]

    return {choice: number for number, choice in choices.items()}.__getitem__, read


_MESSAGES: dict[str, tuple[_Convert, _Convert]] = {
    "Sheet": (sheet_to_wire, sheet_from_wire),
    "StageSpec": (stage_to_wire, stage_from_wire),
}
_STAGE = _Fields(StageSpec, spec_pb2.StageSpec)
_JOB = _Fields(JobSpec, spec_pb2.JobSpec)
