"""Job specs, states and errors, to and from their gRPC forms. Both ends use these."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from slacktide._formats.bundles import Entry, NoStorage, check_entries
from slacktide._formats.job_rules import check_sheet_size
from slacktide.api.v1 import files_pb2, jobs_pb2, spec_pb2
from slacktide.errors import (
    AccessDenied,
    InvalidInput,
    NotFound,
    Refused,
    SlacktideError,
    Unreachable,
)
from slacktide.spec import JobSpec, JobState, OnShrink, Sheet, StageSpec, TaskState

JOB_STATES = {state: jobs_pb2.JobState.Value(f"JOB_STATE_{state.name}") for state in JobState}
TASK_STATES = {state: jobs_pb2.TaskState.Value(f"TASK_STATE_{state.name}") for state in TaskState}
JOB_STATES_BY_NUMBER = {number: state for state, number in JOB_STATES.items()}
TASK_STATES_BY_NUMBER = {number: state for state, number in TASK_STATES.items()}

_ON_SHRINK = {
    None: spec_pb2.ON_SHRINK_UNSPECIFIED,
    OnShrink.SUSPEND: spec_pb2.ON_SHRINK_SUSPEND,
    OnShrink.RESTART: spec_pb2.ON_SHRINK_RESTART,
}
_ON_SHRINK_BY_NUMBER = {number: choice for choice, number in _ON_SHRINK.items()}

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
    return spec_pb2.JobSpec(
        name=spec.name,
        queue=spec.queue or "",
        priority=spec.priority,
        after=spec.after or None,
        after_any=spec.after_any or None,
        singleton=spec.singleton,
        held=spec.held,
        env=spec.env if with_env else None,
        stages=map(_stage_to_wire, spec.stages),
        umask=spec.umask,
        limits=spec.limits or None,
        streamed=spec.streamed,
    )


def job_from_wire(
    message: spec_pb2.JobSpec, shared_env: Mapping[str, str] | None = None
) -> JobSpec:
    """Its own variables override those of `shared_env`."""
    given = _given(message, _JOB_READERS)
    if shared_env:
        given["env"] = {**shared_env, **given["env"]} if "env" in given else shared_env
    return JobSpec(stages=given.pop("stages", ()), **given)


def stage_from_wire(message: spec_pb2.StageSpec) -> StageSpec:
    given = _given(message, _STAGE_READERS)
    return StageSpec(command=given.pop("command", ()), **given)


def _given(message: Message, readers: Mapping[str, Callable[[Any], object]]) -> dict[str, Any]:
    """A spec has its message's field names, and its defaults are what absent fields mean."""
    return {
        field.name: readers[field.name](value) if field.name in readers else value
        for field, value in message.ListFields()
    }


def _stage_to_wire(stage: StageSpec) -> spec_pb2.StageSpec:
    return spec_pb2.StageSpec(
        name=stage.name,
        command=stage.command,
        millicores=stage.millicores,
        memory_bytes=stage.memory_bytes,
        resources=stage.resources or None,
        require=stage.require or None,
        estimate_seconds=stage.estimate_seconds,
        time_limit_seconds=stage.time_limit_seconds,
        retries=stage.retries,
        on_shrink=_ON_SHRINK[stage.on_shrink],
        at_most_once=stage.at_most_once,
        array=stage.array or "",
        each_input=stage.each_input or None,
        inputs=stage.inputs or None,
        cache=stage.cache,
        after=stage.after or None,
        cwd=stage.cwd or "",
        env=stage.env or None,
        stdout=stage.stdout or "",
        stderr=stage.stderr or "",
        image=stage.image or "",
        bundle=stage.bundle or 0,
        collect=stage.collect or None,
        each_row=_sheet_to_wire(stage.each_row) if stage.each_row else None,
        after_each=stage.after_each or None,
        append=stage.append,
        only_nodes=stage.only_nodes or None,
        exclude_nodes=stage.exclude_nodes or None,
        exclusive=stage.exclusive,
    )


def _sheet_to_wire(sheet: Sheet) -> spec_pb2.Sheet:
    rows = (spec_pb2.Sheet.Row(cells=row) for row in sheet.rows)
    return spec_pb2.Sheet(columns=sheet.columns, rows=rows)


def _sheet_from_wire(message: spec_pb2.Sheet) -> Sheet:
    check_sheet_size(len(message.rows), len(message.columns))
    if any(len(row.cells) != len(message.columns) for row in message.rows):
        raise InvalidInput("each row of a sheet must have one cell for each column")
    rows = tuple(tuple(row.cells) for row in message.rows)
    return Sheet(columns=tuple(message.columns), rows=rows)


def _on_shrink_from_wire(number: spec_pb2.OnShrink.ValueType) -> OnShrink | None:
    if number not in _ON_SHRINK_BY_NUMBER:
        raise InvalidInput(f"this server knows no on_shrink value {number}")
    return _ON_SHRINK_BY_NUMBER[number]


_JOB_READERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("after", "after_any"), tuple),
    **dict.fromkeys(("env", "limits"), dict),
    "stages": lambda stages: tuple(map(stage_from_wire, stages)),
}
_STAGE_READERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("command", "each_input", "inputs", "after", "after_each", "collect"), tuple),
    **dict.fromkeys(("only_nodes", "exclude_nodes"), tuple),
    **dict.fromkeys(("resources", "require", "env"), dict),
    "on_shrink": _on_shrink_from_wire,
    "each_row": _sheet_from_wire,
}
