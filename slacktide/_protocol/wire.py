"""These functions convert the agents' messages to and from their gRPC forms.

What comes from an agent is checked here, and held to bounds, before the RM's core sees it.
"""

import functools
from collections.abc import Iterator, Mapping, MutableSequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from msgspec import convert, msgpack

from slacktide._formats.names import MAX_NAME, check_address, check_name, check_offers
from slacktide._formats.units import MAX_BYTES, MAX_MILLICORES, MAX_SECONDS
from slacktide._protocol.messages import (
    NO_HOLDS,
    AttemptReport,
    AttemptUsage,
    Capacity,
    Ending,
    EndKind,
    EvictionNotice,
    Hello,
    Hold,
    HoldOrder,
    Holds,
    InputChange,
    Launch,
    Orders,
    Report,
    SavedState,
    SignalOrder,
    Template,
    Welcome,
)
from slacktide._version import __version__
from slacktide.api.v1 import agents_pb2 as pb
from slacktide.errors import InvalidInput, Refused
from slacktide.spec import JobSpec, StageSpec

_BATCH_BYTES = 2**20
_TAIL_BYTES = 4096
_DETAIL_CHARACTERS = 1000
_MAX_REMARKS = 10
_MAX_NEEDS_BYTES = 256 * 1024
_MAX_CPU_SECONDS = MAX_SECONDS * MAX_MILLICORES / 1000

_HOLD_NUMBERS = {hold: pb.Hold.Value(f"HOLD_{hold.name}") for hold in Hold}
_KIND_NUMBERS = {kind: pb.Ending.Kind.Value(f"KIND_{kind.name}") for kind in EndKind}
_KINDS = {number: kind for kind, number in _KIND_NUMBERS.items()}

# Environments travel apart. The rest are lists that may be huge, and that only the RM needs.
_LEFT_OUT = {
    "env", "array", "each_input", "each_row", "after", "after_any", "after_each", "only_nodes",
    "exclude_nodes",
}  # fmt: skip
_SENT = {
    kind: [field.name for field in fields(kind) if field.name not in _LEFT_OUT]
    for kind in (Template, JobSpec, StageSpec)
}
# A launch goes as a plain list, so the fields that follow its template must be plain values.
_rest_of = attrgetter(*Launch.__match_args__[2:])
# A job's variables, and its stage's.
_Environments = tuple[Mapping[str, str], Mapping[str, str]]
_decode_template = msgpack.Decoder(tuple[int, Template]).decode
# The next job's are mostly the same, and reading them is a good part of a lone task's launch.
_decode_environments = functools.lru_cache(maxsize=1)(msgpack.Decoder(_Environments).decode)


def write_hello(hello: Hello) -> pb.AgentMessage:
    parts = {name: _values(getattr(hello, name)) for name in ("capacity", "eviction", "end")}
    return pb.AgentMessage(hello=_values(hello) | parts)


def read_hello(message: pb.Hello, incarnation: str) -> Hello:
    """Attempts of any other incarnation of the cluster are left out."""
    check_name(message.name, "node")
    check_offers(message.resources, message.labels)
    names = "node_id", "keeper_id", "version", "rack", "isolation", "address"
    texts = {name: getattr(message, name) for name in names}
    if any(text != _one_line(text) for text in texts.values()):
        raise InvalidInput(f"a rack, version or id is one line of at most {MAX_NAME} characters")
    if message.address:
        check_address(message.address)
    return Hello(
        name=message.name,
        capacity=_read_capacity(message.capacity),
        incarnation=incarnation,
        attempts=frozenset(message.attempts if message.incarnation == incarnation else ()),
        labels=dict(message.labels),
        resources=dict(message.resources),
        leaving=message.leaving,
        eviction=_read_eviction(message),
        end=_read_notice(message.end) if message.HasField("end") else None,
        fault=_one_line(message.fault),
        checkpoint_obstacle=_one_line(message.checkpoint_obstacle),
        remarks=_read_remarks(message),
        **texts,
    )


def write_report(report: Report) -> pb.AgentMessage:
    message = pb.Report(
        sequence=report.sequence,
        capacity=_values(report.capacity),
        attempts=map(_write_attempt, report.attempts),
        fetched_bytes=report.fetched_bytes,
        leaving=report.leaving,
        eviction=_values(report.eviction),
        fault=report.fault,
        emptying=report.emptying,
        remarks=report.remarks,
    )
    for (source, user), size in report.inputs:
        changes = message.inputs_removed if size is None else message.inputs_added
        changes.add(source=source, user=user, bytes=size)
    return pb.AgentMessage(report=message)


class ReportReader:
    """This reads the reports of one stream. Most say little that the one before did not."""

    def __init__(self) -> None:
        # What the node will send next if it has no news, but for the sequence.
        self._heartbeat = pb.Report()
        # What that heartbeat says, as it was read.
        self._standing = Report()

    def is_repeat(self, message: pb.Report) -> bool:
        self._heartbeat.sequence = message.sequence
        return message == self._heartbeat

    def read(self, message: pb.Report) -> Report:
        of_node = pb.Report()
        of_node.CopyFrom(message)
        of_node.ClearField("attempts")
        if not self.is_repeat(of_node):
            self._standing = self._read_whole(message)
            return self._standing
        return Report(
            sequence=message.sequence,
            attempts=list(map(_read_attempt, message.attempts)) or (),
            fetched_bytes=self._standing.fetched_bytes,
            fault=self._standing.fault,
            remarks=self._standing.remarks,
        )

    def _read_whole(self, message: pb.Report) -> Report:
        capacity = None
        known = self._heartbeat.capacity if self._heartbeat.HasField("capacity") else None
        if message.HasField("capacity") and message.capacity != known:
            capacity = _read_capacity(message.capacity)
            self._heartbeat = pb.Report(capacity=message.capacity)
        self._heartbeat.fetched_bytes, self._heartbeat.fault = message.fetched_bytes, message.fault
        self._heartbeat.remarks[:] = message.remarks
        return Report(
            sequence=message.sequence,
            capacity=capacity,
            attempts=list(map(_read_attempt, message.attempts)) if message.attempts else (),
            inputs=_read_inputs(message) if message.inputs_added or message.inputs_removed else (),
            fetched_bytes=message.fetched_bytes,
            leaving=message.leaving,
            eviction=_read_eviction(message),
            fault=message.fault and _one_line(message.fault),
            emptying=message.emptying,
            remarks=_read_remarks(message),
        )


def write_orders(said: Welcome | Orders) -> Iterator[pb.ServerMessage]:
    """The first message has all but the launches that would make it too large."""
    message = pb.ServerMessage()
    if isinstance(said, Welcome):
        welcome = message.welcome
        welcome.incarnation, welcome.lease_seconds = said.incarnation, said.lease_seconds
        welcome.version = __version__
        orders, part = said.orders, welcome.orders
    else:
        orders, part = said, message.orders
    part.epoch, part.acknowledged = orders.epoch, orders.acknowledged
    part.forget.extend(orders.forget)
    part.stop.extend(orders.stop)
    part.recall.extend(orders.recall)
    part.requeue.extend(orders.requeue)
    for order in orders.signals:
        part.signals.add(**_values(order))
    for attempt, priority in orders.priorities.items():
        part.priorities[attempt] = priority
    for attempt, seconds in orders.time_limits.items():
        part.time_limits[attempt] = seconds
    for hold in orders.holds:
        part.holds.add(attempt=hold.attempt, revision=hold.revision, suspend=hold.suspend)
    batch = _Batch(part)
    for launch in orders.launches:
        if batch.size > _BATCH_BYTES:
            yield message
            message = pb.ServerMessage(orders=pb.Orders(epoch=orders.epoch))
            batch = _Batch(message.orders)
        batch.add(launch)
    yield message


def read_welcome(message: pb.Welcome) -> Welcome:
    # Every later server gives no launch to an agent of another release.
    if not message.version:
        raise Refused(
            f"the server is of release 0.1.0, and this agent of {__version__}: upgrade the server "
            "first, and then start the agent again"
        )
    return Welcome(message.incarnation, message.lease_seconds, read_orders(message.orders))


def read_orders(message: pb.Orders) -> Orders:
    environments = list(map(_decode_environments, message.environments))
    templates = [_read_template(template, environments) for template in message.templates]
    return Orders(
        epoch=message.epoch,
        acknowledged=message.acknowledged,
        forget=list(message.forget),
        stop=list(message.stop),
        holds=[HoldOrder(hold.attempt, hold.revision, hold.suspend) for hold in message.holds],
        launches=[_read_launch(launch, templates) for launch in message.launches],
        priorities=dict(message.priorities),
        time_limits=dict(message.time_limits),
        recall=list(message.recall),
        requeue=list(message.requeue),
        signals=[
            SignalOrder(s.attempt, s.signal, s.command_only, s.other_sessions_only)
            for s in message.signals
        ],
    )


class _Batch:
    """This fills a message with launches. Each template goes once, as does a run of equal envs."""

    def __init__(self, message: pb.Orders) -> None:
        self.size = 0
        self._message = message
        self._templates: dict[Template, int] = {}
        self._environments: _Environments | None = None

    def add(self, launch: Launch) -> None:
        if launch.template not in self._templates:
            self._add_template(launch.template)
        position = self._templates[launch.template]
        self._append(self._message.launches, (launch.attempt, position, *_rest_of(launch)))

    def _add_template(self, template: Template) -> None:
        message, job, stage = self._message, template.job_spec, template.stage
        self._templates[template] = len(self._templates)
        # A container gets none of its submitter's variables.
        environments = ({} if stage.image else job.env, stage.env)
        if environments != self._environments:
            self._environments = environments
            self._append(message.environments, environments)
        body = _sent(template) | {"job_spec": _sent(job), "stage": _sent(stage)}
        self._append(message.templates, (len(message.environments) - 1, body))

    def _append(self, entries: MutableSequence[bytes], entry: object) -> None:
        entries.append(encoded := msgpack.encode(entry))
        self.size += len(encoded)


def _sent(part: Template | JobSpec | StageSpec) -> dict[str, object]:
    return {name: getattr(part, name) for name in _SENT[type(part)]}


def _read_template(encoded: bytes, environments: list[_Environments]) -> Template:
    position, template = _decode_template(encoded)
    # The specs are frozen, but nobody has seen these yet, and copies would cost more than the rest.
    for spec, env in zip((template.job_spec, template.stage), environments[position], strict=True):
        object.__setattr__(spec, "env", env)
    return template


def _read_launch(encoded: bytes, templates: list[Template]) -> Launch:
    attempt, position, *rest = msgpack.decode(encoded)
    launch = Launch(attempt, templates[position], *rest)
    if launch.saved:
        launch.saved = convert(launch.saved, SavedState)
    return launch


def _values(
    message: Hello | Capacity | Ending | EvictionNotice | SavedState | SignalOrder | None,
) -> Any:
    """Protobuf takes a dictionary for a message."""
    return message and {name: getattr(message, name) for name in message.__slots__}


def _write_attempt(report: AttemptReport) -> Any:
    """As a dictionary, since a message would be made only to be copied into the report."""
    return {
        "attempt": report.attempt,
        "started": report.started,
        "holds": sorted(_HOLD_NUMBERS[hold] for hold in report.holds) if report.holds else None,
        "revision": report.revision,
        "run_seconds": report.run_seconds,
        "ending": report.ending and _write_ending(report.ending),
        "cpu_seconds": report.usage.cpu_seconds,
        "peak_memory_bytes": report.usage.peak_memory_bytes,
        "waiting_for": report.waiting_for and _encodable(report.waiting_for),
        "saved": report.saved and _values(report.saved),
        "save_failure": report.save_failure and _encodable(report.save_failure),
    }


def _read_attempt(message: pb.AttemptReport) -> AttemptReport:
    holds, has = message.holds, message.HasField
    return AttemptReport(
        message.attempt,
        message.started,
        Holds(hold for hold, number in _HOLD_NUMBERS.items() if number in holds)
        if holds
        else NO_HOLDS,
        message.revision,
        _within(message.run_seconds, MAX_SECONDS),
        _read_ending(message.ending) if has("ending") else None,
        AttemptUsage(
            _within(message.cpu_seconds, _MAX_CPU_SECONDS) if has("cpu_seconds") else None,
            min(message.peak_memory_bytes, MAX_BYTES) if has("peak_memory_bytes") else None,
        ),
        message.waiting_for[:_DETAIL_CHARACTERS],
        _read_saved(message),
        message.save_failure[:_DETAIL_CHARACTERS],
    )


def _read_saved(message: pb.AttemptReport) -> SavedState | None:
    if not message.HasField("saved"):
        return None
    saved = message.saved
    return SavedState(
        _one_line(saved.key),
        min(saved.size_bytes, MAX_BYTES),
        _within(saved.save_seconds, MAX_SECONDS),
        _within(saved.run_seconds, MAX_SECONDS),
        saved.needs[:_MAX_NEEDS_BYTES],
    )


def _write_ending(ending: Ending) -> Any:
    detail = ending.detail and _encodable(ending.detail)
    return _values(ending) | {"kind": _KIND_NUMBERS[ending.kind], "detail": detail}


def _read_ending(message: pb.Ending) -> Ending:
    return Ending(
        # An unknown kind fails the task, where a requeue could repeat for ever.
        _KINDS.get(message.kind, EndKind.START_FAILED),
        message.exit_code if message.HasField("exit_code") else None,
        message.detail[:_DETAIL_CHARACTERS],
        message.stdout_bytes,
        message.stderr_bytes,
        message.stdout_tail[-_TAIL_BYTES:],
        message.stderr_tail[-_TAIL_BYTES:],
    )


def _read_inputs(message: pb.Report) -> list[InputChange]:
    return [
        *(((entry.source, entry.user), None) for entry in message.inputs_removed),
        *(((entry.source, entry.user), entry.bytes) for entry in message.inputs_added),
    ]


def _read_eviction(message: pb.Hello | pb.Report) -> EvictionNotice | None:
    return _read_notice(message.eviction) if message.HasField("eviction") else None


def _read_notice(notice: pb.Eviction) -> EvictionNotice:
    return EvictionNotice(_one_line(notice.reason), _within(notice.seconds_left, MAX_SECONDS))


def _read_capacity(message: pb.Capacity) -> Capacity:
    return Capacity(
        min(message.millicores, MAX_MILLICORES),
        min(message.memory_bytes, MAX_BYTES),
        _within(message.network_load, 1.0),
        message.network_bytes_per_second,
    )


def _read_remarks(message: pb.Hello | pb.Report) -> tuple[str, ...]:
    return tuple(map(_one_line, message.remarks[:_MAX_REMARKS]))


def _one_line(text: str) -> str:
    return "".join(filter(str.isprintable, text[:MAX_NAME]))


def _encodable(text: str) -> str:
    return text[:_DETAIL_CHARACTERS].encode(errors="replace").decode()


def _within(value: float, most: float) -> float:
    """NaN gives 0."""
    return min(value, most) if value > 0 else 0.0
