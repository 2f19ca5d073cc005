"""An agent that follows a trace, obeys at once, and whose tasks only take time."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from slacktide._formats.units import MAX_BYTES
from slacktide._protocol.messages import (
    NO_HOLDS,
    AttemptReport,
    Capacity,
    Ending,
    EndKind,
    Hello,
    Hold,
    Holds,
    Launch,
    Orders,
    Report,
)
from slacktide_rm.core.cluster import Cluster
from slacktide_scheduler.model.victims import Tenant, victims
from slacktide_simulator.clock import Turn, VirtualClock
from slacktide_simulator.outcome import Forecast, SimulationResult
from slacktide_simulator.traces import Step


@dataclass(slots=True)
class World:
    """What all the agents of a simulation share."""

    cluster: Cluster
    clock: VirtualClock
    outcome: SimulationResult
    true_duration: Callable[[Launch], float]
    # Of the attempts that have neither finished nor been hit.
    chances: dict[int, float] = field(default_factory=dict)
    millicores: int = 0
    used_millicores: int = 0

    def score(self, attempt: int, *, spared: bool) -> None:
        if (chance := self.chances.pop(attempt, None)) is not None:
            self.outcome.forecasts.append(Forecast(chance, spared))


@dataclass(slots=True)
class _Process:
    attempt: int
    priority: int
    millicores: int
    memory_bytes: int
    duration: float
    revision: int
    holds: Holds
    # When it last began or ceased to run, and its progress until then.
    since: float
    run_seconds: float = 0.0
    # None while it does not run.
    ends_at: float | None = None

    def report(self, now: float, ending: Ending | None = None) -> AttemptReport:
        progress = self.run_seconds + (0.0 if self.ends_at is None else now - self.since)
        return AttemptReport(self.attempt, True, self.holds, self.revision, progress, ending)


class SimulatedAgent:
    def __init__(
        self,
        world: World,
        name: str,
        steps: Sequence[Step],
        on_resize: Callable[["SimulatedAgent", int], None] | None = None,
    ) -> None:
        """Joins now. `on_resize` is told the millicores that the node had before."""
        self.name = name
        self.steps = steps
        self.processes: dict[int, _Process] = {}
        self._world = world
        self._on_resize = on_resize
        self._position = self._position_now()
        self._gone = False
        hello = Hello(name=name, node_id=name, capacity=self._capacity())
        self._connection = world.cluster.members.join(hello, world.clock.now)
        world.millicores += self.millicores
        self._await_next_step()

    @property
    def millicores(self) -> int:
        return self.steps[self._position].millicores

    def obey(self, orders: Orders) -> None:
        now = self._world.clock.now
        reports = [
            self._end(self.processes[attempt], Ending(EndKind.STOPPED)) for attempt in orders.stop
        ]
        touched = []
        for hold in orders.holds:
            process = self.processes[hold.attempt]
            process.revision = hold.revision
            process.holds = process.holds | {Hold.PREEMPT} if hold.suspend else NO_HOLDS
            touched.append(process)
        touched += map(self._launch, orders.launches)
        for attempt, priority in orders.priorities.items():
            self.processes[attempt].priority = priority
        for process in touched:
            self._follow_holds(process)
            reports.append(process.report(now))
        if reports:
            self._send(reports)

    def leave(self) -> None:
        reports = [
            self._end(process, Ending(EndKind.EVICTED)) for process in [*self.processes.values()]
        ]
        self._send(reports, leaving=True)
        self._world.millicores -= self.millicores
        self._gone = True

    def _launch(self, launch: Launch) -> _Process:
        process = self.processes[launch.attempt] = _Process(
            launch.attempt,
            launch.template.priority,
            launch.template.millicores,
            launch.template.memory_bytes,
            self._world.true_duration(launch),
            launch.revision,
            Holds({Hold.PREEMPT}) if launch.suspend else NO_HOLDS,
            since=self._world.clock.now,
        )
        return process

    def _follow_holds(self, process: _Process) -> None:
        world, now = self._world, self._world.clock.now
        if process.holds:
            self._halt(process)
        elif process.ends_at is None:
            self._count_suspension(process)
            process.since = now
            ends_at = process.ends_at = now + process.duration - process.run_seconds
            world.used_millicores += process.millicores
            world.clock.at(ends_at, Turn.ENDING, lambda: self._finish(process, ends_at))

    def _halt(self, process: _Process) -> None:
        if process.ends_at is not None:
            now = self._world.clock.now
            process.run_seconds += now - process.since
            process.since, process.ends_at = now, None
            self._world.used_millicores -= process.millicores

    def _count_suspension(self, process: _Process) -> None:
        """A task that is stopped the moment that it is hit was never left frozen."""
        self._world.outcome.suspensions += self._world.clock.now > process.since

    def _finish(self, process: _Process, expected_at: float) -> None:
        if process.ends_at == expected_at:
            self._world.score(process.attempt, spared=True)
            self._send([self._end(process, Ending(EndKind.EXITED, 0))])

    def _end(self, process: _Process, ending: Ending) -> AttemptReport:
        self._halt(process)
        self._count_suspension(process)
        self._world.chances.pop(process.attempt, None)
        del self.processes[process.attempt]
        return process.report(self._world.clock.now, ending)

    def _position_now(self) -> int:
        return bisect.bisect_right(self.steps, self._world.clock.now, key=lambda s: s.time) - 1

    def _await_next_step(self) -> None:
        if self._position + 1 < len(self.steps):
            self._world.clock.at(self.steps[self._position + 1].time, Turn.CAPACITY, self._resize)

    def _resize(self) -> None:
        if self._gone:
            return
        before = self.millicores
        self._position += 1
        self._world.millicores += self.millicores - before
        self._world.outcome.shrinks += self.millicores < before
        capacity = self._capacity()
        self._send([*self._give_back_memory(capacity), *self._give_back_cores()], capacity)
        if self._on_resize:
            self._on_resize(self, before)
        self._await_next_step()

    def _give_back_memory(self, capacity: Capacity) -> Iterable[AttemptReport]:
        tenants = (Tenant(p.attempt, p.priority, p.memory_bytes) for p in self.processes.values())
        for attempt in victims(tenants, capacity.memory_bytes):
            self._world.score(attempt, spared=False)
            yield self._end(self.processes[attempt], Ending(EndKind.EVICTED))

    def _give_back_cores(self) -> Iterable[AttemptReport]:
        running = (p for p in self.processes.values() if p.ends_at is not None)
        tenants = (Tenant(p.attempt, p.priority, p.millicores) for p in running)
        for attempt in victims(tenants, self.millicores):
            process = self.processes[attempt]
            process.holds |= {Hold.SHRINK}
            self._halt(process)
            self._world.score(attempt, spared=False)
            yield process.report(self._world.clock.now)

    def _capacity(self) -> Capacity:
        _, millicores, memory_bytes = self.steps[self._position]
        return Capacity(millicores, MAX_BYTES if memory_bytes is None else memory_bytes)

    def _send(
        self, attempts: list[AttemptReport], capacity: Capacity | None = None, leaving: bool = False
    ) -> None:
        report = Report(capacity=capacity, attempts=attempts, leaving=leaving)
        world = self._world
        world.cluster.members.report(self.name, self._connection, report, world.clock.now)
