"""The node's real core, with a keeper that obeys at once and whose processes only take time."""

import math
from dataclasses import dataclass, replace

from slacktide._protocol.messages import AttemptReport, Ending, EndKind, Launch, Welcome
from slacktide_nodeagent.core import instructions
from slacktide_nodeagent.core.attempt import Holding
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from slacktide_scheduler.model.resources import CORES, MEMORY


@dataclass
class Process:
    launch: Launch
    holding: Holding
    fenced: bool = False
    run_seconds: float = 0.0

    @property
    def running(self):
        return not (self.holding.holds or self.fenced)

    def amount(self, resource):
        return _amounts(self.holding).get(resource, 0)


class Agent:
    """It sends no heartbeats. So its lease lasts while it is connected, and runs out from then."""

    def __init__(self, hello, clock):
        # The latest that it has sent, with the capacity that it has now.
        self.hello = hello
        self.processes = {}
        # The keeper's results, until it is told to forget them.
        self.ended = {}
        self.connection = None
        self.fenced_at = math.inf
        # While it lags, the messages in both directions pile up.
        self.lagging = False
        self.inbox, self.outbox = [], []
        # Given a launch, the Ending with which it is turned down, if it is.
        self.refuse = None
        self.followers_started = 0
        self._clock = clock
        self._keeper_id = "k"
        self._lease_seconds = math.inf
        # The orders for the followers that wait, by their leader.
        self._lines = {}
        self._report_due = self._resized = self._said_farewell = False
        self._start()
        if hello.leaving:
            self.leave()

    # What there is to see.

    def free(self, resource):
        return _amounts(self.node._attempts.room()).get(resource, 0)

    def has_room_for(self, amounts):
        return all(amount <= self.free(resource) for resource, amount in amounts)

    def suits(self, stage):
        """Whether its name, and the tasks that are here, let in a task of the stage."""
        name, room = self.hello.name, self.node._attempts.room()
        named = name in (stage.only_nodes or [name]) and name not in stage.exclude_nodes
        return named and not (room.taken or (stage.exclusive and room.tasks))

    def everything(self):
        held = self.node._attempts
        return [held.report_on(attempt, self._clock()) for attempt in (*held.live, *held.ended)]

    # Its stream.

    def say_hello(self):
        if self._said_farewell:
            self._start()
        self.hello = self.node.hello(self.hello, self._clock())
        self._report_due, self._resized, self._said_farewell = True, False, False
        return self.hello

    def hear(self, message):
        if isinstance(message, Welcome):
            self._lease_seconds, self.fenced_at = message.lease_seconds, math.inf
            self.node.welcome(replace(message, lease_seconds=math.inf), self._clock())
        else:
            self.node.obey(message, self._clock())
        self.settle()

    def next_report(self):
        if self._said_farewell or not self.node.connected:
            return None
        if not (self._report_due or self.node.has_news):
            return None
        report = self.node.report(self._clock())
        report.capacity = self.hello.capacity if self._resized else None
        self._report_due, self._resized, self._said_farewell = False, False, report.leaving
        return report

    def cut_off(self):
        self.connection, self.lagging, self.inbox, self.outbox = None, False, [], []
        self.fenced_at = min(self.fenced_at, self._clock() + self._lease_seconds)
        self.node.disconnect()
        self.settle()

    # What befalls its machine.

    def resize(self, millicores, memory_bytes):
        capacity = replace(self.hello.capacity, millicores=millicores, memory_bytes=memory_bytes)
        self.hello = replace(self.hello, capacity=capacity)
        self._report_due = self._resized = True
        self.node.resize(millicores, memory_bytes, self._clock())
        self.settle()

    def leave(self):
        self._report_due = True
        self.node.leave()
        self.settle()

    def replace_keeper(self):
        """The agent goes on, and still has the results that it had heard of."""
        self.processes, self.ended, self._lines = {}, {}, {}
        self._keeper_id += "'"
        self.node.keeper_lost()
        self._meet_keeper()

    def reboot(self):
        self.replace_keeper()
        self._start()

    def end(self, process, ending):
        launch = process.launch
        del self.processes[launch.attempt]
        line, successor = self._lines.get(launch.follows or launch.attempt), None
        if line and ending.kind is EndKind.EXITED and process.running:
            successor = next(iter(line))
            order = line.pop(successor)
            self.processes[successor] = Process(order.launch, order.holding)
            self.followers_started += 1
        seconds = process.run_seconds
        report = AttemptReport(launch.attempt, True, run_seconds=seconds, ending=ending)
        self.ended[launch.attempt] = report
        self.node.ended(launch.attempt, ending, seconds, successor=successor)

    def settle(self):
        now = self._clock()
        if now >= self.fenced_at and not self.node.fenced:
            self._fence(True)
            self.node.lease_ended(now)
        while due := self.node.settle(now):
            for instruction in due:
                self._carry_out(instruction)
        self.node.validate()

    def _start(self):
        self.node = NodeCore(self.hello.resources)
        capacity = self.hello.capacity
        self.node.resize(capacity.millicores, capacity.memory_bytes, self._clock())
        self._meet_keeper()

    def _meet_keeper(self):
        kept = Inheritance(
            keeper_id=self._keeper_id,
            max_processes=2**30,
            incarnation=self.hello.incarnation,
            ended=list(self.ended.values()),
        )
        self.node.adopt(kept, self._clock())
        self.settle()

    def _fence(self, fenced):
        for process in self.processes.values():
            process.fenced = fenced

    def _carry_out(self, instruction):
        match instruction:
            case instructions.Start(launch) | instructions.LineUp(launch) if (
                refusal := self.refuse and self.refuse(launch)
            ):
                self.node.ended(launch.attempt, refusal)
            case instructions.Fetch(launch):
                self.node.inputs_ready(launch.attempt)
            case instructions.Start(launch, holding):
                assert launch.attempt not in self.processes
                self.processes[launch.attempt] = Process(launch, holding)
                self.node.started(launch.attempt, self._clock())
            case instructions.LineUp(launch):
                self._lines.setdefault(launch.follows, {})[launch.attempt] = instruction
            case instructions.RecallFollowers(attempts, detail):
                for attempt in attempts:
                    if any(line.pop(attempt, None) for line in self._lines.values()):
                        self.node.ended(attempt, Ending(EndKind.NO_ROOM, detail=detail))
            case instructions.UpdateHolding(attempt, holding) if attempt in self.processes:
                self.processes[attempt].holding = holding
            case instructions.StopAttempt(attempt, kind, detail) if attempt in self.processes:
                self.end(self.processes[attempt], Ending(kind, detail=detail))
            case instructions.ForgetAttempts(attempts):
                for attempt in attempts:
                    self.ended.pop(attempt, None)
            case instructions.RenewLease(reconciled=True):
                self._fence(False)


def _amounts(of):
    return {CORES: of.millicores, MEMORY: of.memory_bytes, **of.resources}
