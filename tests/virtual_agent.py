"""A pretend agent that keeps to agents.proto, with no processes behind it."""

import math
from dataclasses import dataclass, field

from slacktide_rm.core.events import AttemptReport, Ending, EndKind, Hello
from slacktide_rm.core.instructions import Launch
from slacktide_scheduler.model.resources import CORES, MEMORY
from slacktide_scheduler.model.victims import Tenant, victims


@dataclass
class Process:
    launch: Launch
    priority: int
    revision: int
    preempted: bool
    started: bool
    shrunk: bool = False
    fenced: bool = False
    run_seconds: float = 0.0

    @property
    def holds_cores(self):
        return not (self.preempted or self.shrunk)

    @property
    def running(self):
        return self.holds_cores and not self.fenced

    def amount(self, resource):
        return dict(self.launch.shape.amounts).get(resource, 0)

    def report(self, ending=None):
        return AttemptReport(
            self.launch.attempt,
            self.started,
            self.shrunk,
            self.preempted,
            self.revision,
            self.run_seconds,
            ending,
        )


@dataclass
class Agent:
    """Its methods return the reports that they call for."""

    hello: Hello
    processes: dict = field(default_factory=dict)
    # Reports of ended attempts, until it is told to forget them.
    ended: dict = field(default_factory=dict)
    connection: int | None = None
    lease_seconds: float = math.inf
    fenced_at: float = math.inf
    # While it lags, the messages in both directions pile up.
    lagging: bool = False
    inbox: list = field(default_factory=list)
    outbox: list = field(default_factory=list)
    # Given a launch, the Ending with which it is turned down, if it is.
    refuse: object = None
    # Until it connects again.
    has_left: bool = False

    def free(self, resource):
        capacity = self.hello.capacity
        offered = {CORES: capacity.millicores, MEMORY: capacity.memory_bytes}
        holders = [p for p in self.processes.values() if resource != CORES or p.holds_cores]
        held = sum(process.amount(resource) for process in holders)
        return (offered | dict(self.hello.resources)).get(resource, 0) - held

    def has_room_for(self, amounts):
        return all(amount <= self.free(resource) for resource, amount in amounts)

    def suits(self, stage):
        """Whether its name, and the tasks that are here, let in a task of the stage."""
        name, others = self.hello.name, [p.launch.stage for p in self.processes.values()]
        named = name in (stage.only_nodes or [name]) and name not in stage.exclude_nodes
        return named and not any(stage.exclusive or other.exclusive for other in others)

    def everything(self):
        return [process.report() for process in self.processes.values()] + [*self.ended.values()]

    def end(self, attempt, ending):
        if process := self.processes.pop(attempt, None):
            self.ended[attempt] = process.report(ending)
        return self.ended.setdefault(attempt, AttemptReport(attempt, False, ending=ending))

    def give_way(self):
        capacity = self.hello.capacity
        evicted = Ending(EndKind.EVICTED, detail="its memory shrank")
        reports = [
            self.end(process.launch.attempt, evicted)
            for process in self._victims(self.processes.values(), MEMORY, capacity.memory_bytes)
        ]
        active = [process for process in self.processes.values() if process.holds_cores]
        for process in self._victims(active, CORES, capacity.millicores):
            process.shrunk = True
            reports.append(process.report())
        return reports

    def obey(self, orders):
        for attempt in orders.forget:
            self.ended.pop(attempt, None)
        reports = [self.end(attempt, Ending(EndKind.STOPPED)) for attempt in orders.stop]
        for hold in sorted(orders.holds, key=lambda hold: not hold.suspend):
            if process := self.processes.get(hold.attempt):
                self._apply_hold(process, hold)
                reports.append(process.report())
        reports += [self._launch(launch) for launch in orders.launches]
        for attempt, priority in orders.priorities.items():
            if attempt in self.processes:
                self.processes[attempt].priority = priority
        if orders.lease_seconds is not None:
            self.lease_seconds, self.fenced_at = orders.lease_seconds, math.inf
            for process in self.processes.values():
                process.fenced = False
        return reports

    def _apply_hold(self, process, hold):
        if hold.revision <= process.revision:
            return
        if not hold.suspend and not process.holds_cores:
            process.shrunk = not self.has_room_for(process.launch.shape.cores_only)
        process.revision, process.preempted = hold.revision, hold.suspend
        process.started |= process.holds_cores

    def _launch(self, launch):
        assert launch.attempt not in self.processes
        needed = launch.shape.kept if launch.suspend else launch.shape.amounts
        if self.has_left or not (self.has_room_for(needed) and self.suits(launch.stage)):
            return self.end(launch.attempt, Ending(EndKind.NO_ROOM))
        if self.refuse and (ending := self.refuse(launch)):
            return self.end(launch.attempt, ending)
        process = Process(
            launch, launch.priority, launch.revision, launch.suspend, started=not launch.suspend
        )
        self.processes[launch.attempt] = process
        return process.report()

    def _victims(self, processes, resource, capacity):
        tenants = [Tenant(p.launch.attempt, p.priority, p.amount(resource)) for p in processes]
        return [self.processes[attempt] for attempt in victims(tenants, capacity)]
