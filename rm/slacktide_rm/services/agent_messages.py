"""The agent stream's messages, to and from the core's events and orders."""

from collections.abc import Iterator, Mapping

from slacktide_scheduler.placement.locality import InputKey

from slacktide._formats.job_rules import MAX_NAME, check_name, check_offers
from slacktide._formats.units import MAX_BYTES, MAX_MILLICORES, MAX_SECONDS
from slacktide.api.v1 import agents_pb2 as pb
from slacktide.errors import InvalidInput
from slacktide_rm.core import events
from slacktide_rm.core.instructions import Launch, Orders

_BATCH_BYTES = 2**20
_TAIL_BYTES = 4096
_DETAIL_CHARACTERS = 1000
_MAX_CPU_SECONDS = MAX_SECONDS * MAX_MILLICORES / 1000

_KINDS = {pb.Ending.Kind.Value(f"KIND_{kind.name}"): kind for kind in events.EndKind}


def hello_from(message: pb.Hello, incarnation: str) -> events.Hello:
    check_name(message.name, "node")
    check_offers(message.resources, message.labels)
    for text in (
        message.node_id,
        message.keeper_id,
        message.version,
        message.rack,
        message.isolation,
    ):
        if len(text) > MAX_NAME or not text.isprintable():
            raise InvalidInput(
                f"a rack, version or id is one line of at most {MAX_NAME} characters"
            )
    return events.Hello(
        name=message.name,
        capacity=_capacity_from(message.capacity),
        node_id=message.node_id,
        keeper_id=message.keeper_id,
        version=message.version,
        isolation=message.isolation,
        runs_convoys=message.runs_convoys,
        leaving=message.leaving,
        attempts=frozenset(message.attempts if message.incarnation == incarnation else ()),
        rack=message.rack,
        labels=dict(message.labels),
        resources=dict(message.resources),
        eviction=_eviction_from(message),
        fault=_one_line(message.fault),
    )


class Reports:
    """Reads the reports of one stream. Most say little that the one before did not."""

    def __init__(self) -> None:
        # What the node will send next if it has no news, but for the sequence.
        self._heartbeat = pb.Report()

    def is_repeat(self, message: pb.Report) -> bool:
        self._heartbeat.sequence = message.sequence
        return message == self._heartbeat

    def read(self, message: pb.Report) -> events.Report:
        capacity = None
        known = self._heartbeat.capacity if self._heartbeat.HasField("capacity") else None
        if message.HasField("capacity") and message.capacity != known:
            capacity = _capacity_from(message.capacity)
            self._heartbeat = pb.Report(capacity=message.capacity)
        self._heartbeat.fetched_bytes, self._heartbeat.fault = message.fetched_bytes, message.fault
        return events.Report(
            sequence=message.sequence,
            capacity=capacity,
            attempts=list(map(_attempt_from, message.attempts)) if message.attempts else (),
            inputs=_inputs_from(message) if message.inputs_added or message.inputs_removed else (),
            fetched_bytes=message.fetched_bytes,
            leaving=message.leaving,
            eviction=_eviction_from(message),
            fault=message.fault and _one_line(message.fault),
        )


def orders_to(orders: Orders, epoch: int, incarnation: str) -> Iterator[pb.ServerMessage]:
    """The first message has all but the launches that would make it too large."""
    message = pb.ServerMessage()
    if orders.lease_seconds is None:
        first = message.orders
    else:
        message.welcome.incarnation = incarnation
        message.welcome.lease_seconds = orders.lease_seconds
        first = message.welcome.orders
    first.epoch, first.acknowledged = epoch, orders.acknowledged
    first.forget.extend(orders.forget)
    first.stop.extend(orders.stop)
    first.recall.extend(orders.recall)
    for attempt, priority in orders.priorities.items():
        first.priorities[attempt] = priority
    for hold in orders.holds:
        first.holds.add(attempt=hold.attempt, revision=hold.revision, suspend=hold.suspend)
    batch = _Batch(first)
    for launch in orders.launches:
        if batch.size > _BATCH_BYTES:
            yield message
            message = pb.ServerMessage(orders=pb.Orders(epoch=epoch))
            batch = _Batch(message.orders)
        batch.add(launch)
    yield message


class _Batch:
    """Launches of one stage share a template, and neighbouring templates an equal environment."""

    def __init__(self, message: pb.Orders) -> None:
        self.message = message
        self.size = 0
        self._templates: dict[tuple[object, ...], int] = {}
        self._env: Mapping[str, str] | None = None

    def add(self, launch: Launch) -> None:
        key = (launch.job, launch.stage.name, id(launch.command), launch.shape)
        if key not in self._templates:
            self._templates[key] = len(self._templates)
            self._add_template(launch)
        self.size += self.message.launches.add(
            attempt=launch.attempt,
            template=self._templates[key],
            index=launch.index,
            number=launch.number,
            input=launch.input,
            revision=launch.revision,
            suspend=launch.suspend,
            follows=launch.follows,
            env=launch.env or None,
        ).ByteSize()

    def _add_template(self, launch: Launch) -> None:
        stage, environments = launch.stage, self.message.environments
        env = stage.env if stage.image else {**launch.job_spec.env, **stage.env}
        if env != self._env:
            self._env = env
            self.size += environments.add(variables=env).ByteSize()
        self.size += self.message.templates.add(
            job=launch.job,
            stage=stage.name,
            user=launch.user,
            command=launch.command,
            environment=len(environments) - 1,
            cwd=stage.cwd,
            millicores=launch.shape.millicores,
            memory_bytes=launch.shape.memory_bytes,
            enforce_memory=stage.memory_bytes is not None,
            resources=stage.resources or None,
            time_limit_seconds=stage.time_limit_seconds,
            priority=launch.priority,
            inputs=stage.inputs or None,
            cache=stage.cache,
            stdout=stage.stdout,
            stderr=stage.stderr,
            image=stage.image,
            collect=stage.collect or None,
            has_files=launch.has_files,
            append=stage.append,
            chosen_variables=list(stage.env) or None,
            umask=launch.job_spec.umask,
            limits=launch.job_spec.limits or None,
            streamed=launch.job_spec.streamed,
            exclusive=stage.exclusive,
        ).ByteSize()


def _inputs_from(message: pb.Report) -> list[tuple[InputKey, int | None]]:
    return [
        *((InputKey(entry.source, entry.user), None) for entry in message.inputs_removed),
        *((InputKey(entry.source, entry.user), entry.bytes) for entry in message.inputs_added),
    ]


def _eviction_from(message: pb.Hello | pb.Report) -> events.EvictionNotice | None:
    if not message.HasField("eviction"):
        return None
    reason = _one_line(message.eviction.reason)
    return events.EvictionNotice(reason, _within(message.eviction.seconds_left, MAX_SECONDS))


def _one_line(text: str) -> str:
    return "".join(filter(str.isprintable, text[:MAX_NAME]))


def _capacity_from(message: pb.Capacity) -> events.Capacity:
    return events.Capacity(
        min(message.millicores, MAX_MILLICORES),
        min(message.memory_bytes, MAX_BYTES),
        _within(message.network_load, 1.0),
        message.network_bytes_per_second,
    )


def _attempt_from(message: pb.AttemptReport) -> events.AttemptReport:
    holds = message.holds or ()
    return events.AttemptReport(
        message.attempt,
        message.started,
        pb.HOLD_SHRINK in holds,
        pb.HOLD_PREEMPT in holds,
        message.revision,
        _within(message.run_seconds, MAX_SECONDS),
        _ending_from(message.ending) if message.HasField("ending") else None,
        _within(message.cpu_seconds, _MAX_CPU_SECONDS) if message.HasField("cpu_seconds") else None,
        min(message.peak_memory_bytes, MAX_BYTES)
        if message.HasField("peak_memory_bytes")
        else None,
        message.waiting_for[:_DETAIL_CHARACTERS],
    )


def _ending_from(message: pb.Ending) -> events.Ending:
    return events.Ending(
        # A kind from a newer agent fails the task, where a requeue could repeat for ever.
        _KINDS.get(message.kind, events.EndKind.START_FAILED),
        message.exit_code if message.HasField("exit_code") else None,
        message.detail[:_DETAIL_CHARACTERS],
        message.stdout_bytes,
        message.stderr_bytes,
        message.stdout_tail[-_TAIL_BYTES:],
        message.stderr_tail[-_TAIL_BYTES:],
    )


def _within(value: float, most: float) -> float:
    """NaN gives 0."""
    return min(value, most) if value > 0 else 0.0
