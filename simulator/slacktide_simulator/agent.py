"""A simulated agent is the node's real core on a machine that follows a trace.

Its keeper obeys at once. Its tasks, their saves and their restores only take time.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slacktide._formats.units import MAX_BYTES
from slacktide._protocol.messages import (
    AttemptUsage,
    Capacity,
    Ending,
    EndKind,
    EvictionNotice,
    Hello,
    Launch,
    SavedState,
    Welcome,
)
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core.instructions import (
    Eviction,
    Fetch,
    Instruction,
    Release,
    Save,
    Start,
    StopAttempt,
    UpdateHolding,
)
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.instructions import AddressedOrders
from slacktide_simulator.clock import Turn, VirtualClock
from slacktide_simulator.outcome import Forecast, SimulationResult
from slacktide_simulator.traces import Step

_TAKEN_BACK = "eviction notice"
# A move takes the same time however many there are, so the core must not hold saves back for size.
_WEIGHTLESS = AttemptUsage(peak_memory_bytes=1)


@dataclass(slots=True)
class World:
    """This is what all the agents of a simulation share."""

    cluster: Cluster
    clock: VirtualClock
    outcome: SimulationResult
    true_duration: Callable[[Launch], float]
    move_seconds: float
    notice_seconds: float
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
    # Its place in its gang. The forecast and the counts of a gang are those of member 0.
    member: int = 0


@dataclass(frozen=True, slots=True)
class _Transfer:
    """A transfer is a save or a restore that is under way."""

    millicores: int
    since: float
    # None for a restore.
    save: Save | None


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
        self._processes: dict[int, _Process] = {}
        self._transfers: dict[int, _Transfer] = {}
        # Of the attempts that may be saved, which can outlast their processes.
        self._widths: dict[int, int] = {}
        self._world = world
        self._on_resize = on_resize
        self._position = self._position_now()
        self._node = node = NodeCore({}, save_timeout=math.inf)
        now, capacity = world.clock.now, self._capacity()
        node.resize(capacity.millicores, capacity.memory_bytes, now)
        node.adopt(Inheritance(keeper_id=name, max_processes=2**62), now)
        hello = node.hello(Hello(name=name, node_id=name, capacity=capacity), now)
        self._connection = world.cluster.members.join(hello, now)
        world.millicores += self.millicores
        self._await_next_step()
        self._await_notice()

    @property
    def millicores(self) -> int:
        return self.steps[self._position].millicores

    @property
    def tasks(self) -> int:
        return self._node.live

    @property
    def movable(self) -> int:
        return len(self._widths)

    @property
    def _is_gone(self) -> bool:
        return self._node.leaving or self.steps[self._position].memory_bytes == 0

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
        self._lose_saves()
        self._settle()
        self._world.millicores -= self.millicores

    def _settle(self, capacity: Capacity | None = None, *, is_hit: bool = False) -> None:
        """Do as the core says, and report. If the node `is_hit`, so is each task that it names."""
        world, node, now = self._world, self._node, self._world.clock.now
        answered = True
        while answered:
            answered = False
            for instruction in node.settle(now):
                if is_hit and isinstance(instruction, UpdateHolding | StopAttempt):
                    process = self._processes.get(attempt := instruction.attempt)
                    world.score(attempt - (process.member if process else 0), spared=False)
                answered |= self._carry_out(instruction)
        is_due = is_hit or node.leaving
        while is_due or node.has_news:
            report = node.report(now)
            report.capacity, is_due = capacity, False
            if notice := node.notice:
                report.eviction = EvictionNotice(notice.reason, notice.stop_at - now)
            world.cluster.members.report(self.name, self._connection, report, now)

    def _carry_out(self, instruction: Instruction) -> bool:
        """Returns whether the core got an answer that may lead to further instructions."""
        match instruction:
            case Start(launch):
                self._start(launch)
            case UpdateHolding(attempt, holding) if attempt in self._processes:
                (self._halt if holding.frozen else self._run)(self._processes[attempt])
            case StopAttempt(attempt, kind):
                self._end(self._processes[attempt], Ending(kind))
                return True
            case Release(attempt):
                self._widths.pop(attempt, None)
                self._end_transfer(attempt)
            case Fetch(launch):
                # The forecast was for a whole task.
                self._world.chances.pop(launch.attempt, None)
                self._begin_transfer(launch.attempt, launch.template.millicores, None)
            case Save(attempt):
                if process := self._processes.get(attempt):
                    self._count_suspension(process)
                self._begin_transfer(attempt, self._widths[attempt], instruction)
                if self._is_gone:
                    self._lose_saves()
                    return True
        return False

    def _start(self, launch: Launch) -> None:
        attempt, millicores, now = launch.attempt, launch.template.millicores, self._world.clock.now
        duration = max(self._world.true_duration(launch) - launch.earlier_run_seconds, 0.0)
        process = self._processes[attempt] = _Process(attempt, millicores, duration, now)
        process.member = launch.member
        self._run(process)
        self._node.started(attempt, now)
        if launch.stage.checkpoint in (Checkpoint.PROCESS, Checkpoint.SELF):
            self._widths[attempt] = millicores
            self._node.measured(attempt, _WEIGHTLESS, now)

    def _begin_transfer(self, attempt: int, millicores: int, save: Save | None) -> None:
        clock = self._world.clock
        transfer = self._transfers[attempt] = _Transfer(millicores, clock.now, save)
        ends_at = clock.now + self._world.move_seconds / 2
        clock.at(ends_at, Turn.ENDING, lambda: self._finish_transfer(attempt, transfer))

    def _finish_transfer(self, attempt: int, transfer: _Transfer) -> None:
        if self._transfers.get(attempt) is not transfer:
            return
        now = self._world.clock.now
        self._end_transfer(attempt)
        if save := transfer.save:
            key, seconds = f"checkpoint-{attempt}", now - transfer.since
            self._node.saved(attempt, SavedState(key, 1, seconds, save.run_seconds), now)
        else:
            self._node.inputs_ready(attempt)
        self._settle()

    def _end_transfer(self, attempt: int) -> None:
        if transfer := self._transfers.pop(attempt, None):
            now = self._world.clock.now
            self._world.outcome.wasted_core_seconds += (
                (now - transfer.since) * transfer.millicores / 1000
            )
            if process := self._processes.get(attempt):
                # Being saved does not count as being left frozen.
                process.since = now

    def _lose_saves(self) -> None:
        for attempt, transfer in list(self._transfers.items()):
            if transfer.save:
                self._end_transfer(attempt)
                self._node.save_failed(attempt, "its node was gone", self._world.clock.now)

    def _run(self, process: _Process) -> None:
        world, now = self._world, self._world.clock.now
        if process.ends_at is None:
            self._count_suspension(process)
            process.since = now
            ends_at = process.ends_at = now + process.duration - process.run_seconds
            world.used_millicores += process.millicores
            if ends_at < math.inf:
                world.clock.at(ends_at, Turn.ENDING, lambda: self._finish(process, ends_at))

    def _halt(self, process: _Process) -> None:
        if process.ends_at is not None:
            now = self._world.clock.now
            process.run_seconds += now - process.since
            process.since, process.ends_at = now, None
            self._world.used_millicores -= process.millicores

    def _count_suspension(self, process: _Process) -> None:
        """A task that is stopped the moment that it is hit was never left frozen."""
        self._world.outcome.suspensions += (
            self._world.clock.now > process.since and not process.member
        )

    def _finish(self, process: _Process, expected_at: float) -> None:
        if process.ends_at == expected_at:
            self._world.score(process.attempt, spared=True)
            self._end(process, Ending(EndKind.EXITED, 0))
            self._settle()

    def _end(self, process: _Process, ending: Ending) -> None:
        self._halt(process)
        self._count_suspension(process)
        self._world.chances.pop(process.attempt, None)
        del self._processes[process.attempt]
        self._node.ended(process.attempt, ending, process.run_seconds)

    def _position_now(self) -> int:
        return bisect.bisect_right(self.steps, self._world.clock.now, key=lambda s: s.time) - 1

    def _await_next_step(self) -> None:
        if self._position + 1 < len(self.steps):
            self._world.clock.at(self.steps[self._position + 1].time, Turn.CAPACITY, self._resize)

    def _resize(self) -> None:
        if self._node.leaving:
            return
        before, was_gone = self.millicores, self._is_gone
        self._position += 1
        self._world.millicores += self.millicores - before
        self._world.outcome.shrinks += self.millicores < before
        capacity = self._capacity()
        self._node.resize(capacity.millicores, capacity.memory_bytes, self._world.clock.now)
        if self._is_gone:
            self._lose_saves()
            self._node.expect(None)
        elif was_gone:
            self._await_notice()
        self._settle(capacity, is_hit=True)
        if self._on_resize:
            self._on_resize(self, before)
        self._await_next_step()

    def _await_notice(self) -> None:
        """A node whose memory falls to 0 is taken back, and may hear of that before."""
        clock, notice = self._world.clock, self._world.notice_seconds
        if not notice or self._is_gone:
            return
        later = (self.steps[place] for place in range(self._position + 1, len(self.steps)))
        if end := next((step for step in later if step.memory_bytes == 0), None):
            when = max(end.time - notice, clock.now)
            clock.at(when, Turn.CAPACITY, lambda: self._take_notice(end.time))

    def _take_notice(self, gone_at: float) -> None:
        if not self._is_gone:
            self._node.expect(Eviction(_TAKEN_BACK, gone_at))
            self._settle(is_hit=True)

    def _capacity(self) -> Capacity:
        _, millicores, memory_bytes = self.steps[self._position]
        return Capacity(millicores, MAX_BYTES if memory_bytes is None else memory_bytes)
