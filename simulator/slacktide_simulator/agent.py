"""A simulated agent is the node's real core on a machine that follows a trace.

Its keeper obeys at once, and its tasks only take time.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slacktide._formats.units import MAX_BYTES
from slacktide._protocol.messages import Capacity, Ending, EndKind, Hello, Launch, Welcome
from slacktide_nodeagent.core.instructions import Start, StopAttempt, UpdateHolding
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.instructions import AddressedOrders
from slacktide_simulator.clock import Turn, VirtualClock
from slacktide_simulator.outcome import Forecast, SimulationResult
from slacktide_simulator.traces import Step


@dataclass(slots=True)
class World:
    """This is what all the agents of a simulation share."""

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
    millicores: int
    duration: float
    # When it last began or ceased to run, and its progress until then.
    since: float
    run_seconds: float = 0.0
    # None while it does not run.
    ends_at: float | None = None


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
        self._node = node = NodeCore({})
        now, capacity = world.clock.now, self._capacity()
        node.resize(capacity.millicores, capacity.memory_bytes, now)
        node.adopt(Inheritance(keeper_id=name, max_processes=2**62), now)
        hello = node.hello(Hello(name=name, node_id=name, capacity=capacity), now)
        self._connection = world.cluster.members.join(hello, now)
        world.millicores += self.millicores
        self._await_next_step()

    @property
    def millicores(self) -> int:
        return self.steps[self._position].millicores

    def obey(self, orders: AddressedOrders) -> None:
        now = self._world.clock.now
        if orders.lease_seconds is None:
            self._node.obey(orders, now)
        else:
            # It sends no heartbeats, so its lease has no end.
            self._node.welcome(Welcome("", math.inf, orders), now)
        self._settle()

    def leave(self) -> None:
        self._node.leave()
        self._settle()
        self._world.millicores -= self.millicores

    def _settle(self, capacity: Capacity | None = None) -> None:
        """Do as the core says, and report. With a new `capacity`, whatever it says is a hit."""
        world, node, now = self._world, self._node, self._world.clock.now
        # Of what happens here, only an ending can lead to further instructions.
        has_ended = True
        while has_ended:
            has_ended = False
            for instruction in node.settle(now):
                if capacity and isinstance(instruction, UpdateHolding | StopAttempt):
                    world.score(instruction.attempt, spared=False)
                match instruction:
                    case Start(launch, holding):
                        duration = world.true_duration(launch)
                        process = _Process(launch.attempt, holding.millicores, duration, now)
                        self.processes[launch.attempt] = process
                        self._run(process)
                        node.started(launch.attempt, now)
                    case UpdateHolding(attempt, holding):
                        (self._halt if holding.holds else self._run)(self.processes[attempt])
                    case StopAttempt(attempt, kind):
                        self._end(self.processes[attempt], Ending(kind))
                        has_ended = True
        is_due = bool(capacity or node.leaving)
        while is_due or node.has_news:
            report = node.report(now)
            report.capacity, is_due = capacity, False
            world.cluster.members.report(self.name, self._connection, report, now)

    def _run(self, process: _Process) -> None:
        world, now = self._world, self._world.clock.now
        if process.ends_at is None:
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
            self._end(process, Ending(EndKind.EXITED, 0))
            self._settle()

    def _end(self, process: _Process, ending: Ending) -> None:
        self._halt(process)
        self._count_suspension(process)
        self._world.chances.pop(process.attempt, None)
        del self.processes[process.attempt]
        self._node.ended(process.attempt, ending, process.run_seconds)

    def _position_now(self) -> int:
        return bisect.bisect_right(self.steps, self._world.clock.now, key=lambda s: s.time) - 1

    def _await_next_step(self) -> None:
        if self._position + 1 < len(self.steps):
            self._world.clock.at(self.steps[self._position + 1].time, Turn.CAPACITY, self._resize)

    def _resize(self) -> None:
        if self._node.leaving:
            return
        before = self.millicores
        self._position += 1
        self._world.millicores += self.millicores - before
        self._world.outcome.shrinks += self.millicores < before
        capacity = self._capacity()
        self._node.resize(capacity.millicores, capacity.memory_bytes, self._world.clock.now)
        self._settle(capacity)
        if self._on_resize:
            self._on_resize(self, before)
        self._await_next_step()

    def _capacity(self) -> Capacity:
        _, millicores, memory_bytes = self.steps[self._position]
        return Capacity(millicores, MAX_BYTES if memory_bytes is None else memory_bytes)
