"""The node's real core, with a keeper that obeys at once and whose processes only take time."""

import itertools
import math
from dataclasses import dataclass, replace

from slacktide._protocol.messages import (
    AttemptReport,
    Ending,
    EndKind,
    EvictionNotice,
    Launch,
    SavedState,
    Welcome,
)
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core import instructions
from slacktide_nodeagent.core.attempt import Holding
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from slacktide_scheduler.model.resources import CORES, MEMORY

KILL_GRACE = 5.0


class Store:
    """A checkpoint is only the progress that it holds."""

    def __init__(self):
        self.blobs = {}
        self._restored = set()
        self._numbers = itertools.count(1)

    def put(self, progress):
        key = f"checkpoint-{next(self._numbers)}"
        self.blobs[key] = progress
        return key

    def restore(self, launch):
        key = launch.saved.key
        assert launch.stage.checkpoint is Checkpoint.SELF or key not in self._restored
        self._restored.add(key)
        return self.blobs[key]


@dataclass
class Process:
    launch: Launch
    holding: Holding
    fenced: bool = False
    run_seconds: float = 0.0
    # What its checkpoint held.
    earlier_seconds: float = 0.0
    # It has been told to stop, and ends then in this way.
    ends_at: float = math.inf
    ending: Ending | None = None
    in_grace: bool = False
    spoiled: bool = False

    @property
    def running(self):
        return not self.fenced and (self.in_grace or not self.holding.frozen)

    @property
    def progress(self):
        return self.earlier_seconds + self.run_seconds

    def amount(self, resource):
        return _amounts(self.holding).get(resource, 0)


class Agent:
    """It sends no heartbeats. So its lease lasts while it is connected, and runs out from then."""

    def __init__(self, hello, clock, store):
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
        # How long a save takes, why it fails if it does, and how long a warned task takes to exit.
        self.save_seconds, self.save_failure, self.exit_seconds = 0.0, "", 0.0
        # The task index and name of each signal that was sent.
        self.signals = []
        self._store = store
        # When each save under way ends, and its order. And the processes that have exited.
        self._saves, self._exited = {}, {}
        self._clock = clock
        self._keeper_id, self._incarnation = "k", hello.incarnation
        self._lease_seconds = math.inf
        # The orders for the followers that wait, by their leader.
        self._lines = {}
        self._report_due = self._resized = self._said_farewell = False
        self._start()
        if hello.leaving:
            self.leave()

    # What there is to see.

    @property
    def alarms(self):
        ends = (process.ends_at for process in self.processes.values())
        return self.fenced_at, self.node.wake_at, *ends, *(at for at, _ in self._saves.values())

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
        self.hello = self.node.hello(replace(self.hello, eviction=self._notice()), self._clock())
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
        report.eviction = self._notice()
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

    def evict(self, seconds):
        self._report_due = True
        self.node.expect(instructions.Eviction("eviction", self._clock() + seconds - KILL_GRACE))
        self.settle()

    def replace_keeper(self):
        """The agent goes on, and still has the results that it had heard of."""
        self.processes, self.ended, self._lines, self._saves = {}, {}, {}, {}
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
        self._exited[launch.attempt] = process
        spoiled = process.spoiled
        self.node.ended(launch.attempt, ending, seconds, successor=successor, spoiled=spoiled)

    def settle(self):
        now = self._clock()
        if now >= self.fenced_at and not self.node.fenced:
            self._fence(True)
            self.node.lease_ended(now)
        while (due := self.node.settle(now)) or self._finish_what_is_due(now):
            for instruction in due:
                self._carry_out(instruction)
        self.node.validate()

    def _notice(self):
        if notice := self.node.notice:
            left = max(notice.stop_at + KILL_GRACE - self._clock(), 0)
            return EvictionNotice(reason=notice.reason, seconds_left=left)
        return None

    def _finish_what_is_due(self, now):
        """Returns whether there was something."""
        for process in self.processes.values():
            if process.ends_at <= now:
                self.end(process, process.ending)
                return True
        for attempt, (at, order) in self._saves.items():
            if at <= now:
                del self._saves[attempt]
                self._finish_save(order, now)
                return True
        return False

    def _finish_save(self, order, now):
        if failure := self.save_failure or self._obstacle(order.checkpoint):
            self.node.save_failed(order.attempt, failure, now)
            return
        process = self.processes.get(order.attempt) or self._exited[order.attempt]
        key = self._store.put(process.progress)
        self.node.saved(
            order.attempt, SavedState(key, 1, self.save_seconds, order.run_seconds), now
        )

    def _obstacle(self, checkpoint):
        return self.hello.checkpoint_obstacle if checkpoint is Checkpoint.PROCESS else ""

    def _stop(self, process, order):
        ending, grace = Ending(order.kind, detail=order.detail), order.grace_seconds
        if not grace:
            self.end(process, ending)
            return
        if not process.in_grace:
            self.signals.append((process.launch.index, order.signal or "TERM"))
        ends_at = self._clock() + min(self.exit_seconds, grace)
        if ends_at < process.ends_at:
            process.ends_at, process.ending, process.in_grace = ends_at, ending, True
            process.spoiled = self.exit_seconds > grace

    def _start(self):
        self.node = NodeCore(self.hello.resources, KILL_GRACE)
        capacity = self.hello.capacity
        self.node.resize(capacity.millicores, capacity.memory_bytes, self._clock())
        self._meet_keeper()

    def _meet_keeper(self):
        kept = Inheritance(
            keeper_id=self._keeper_id,
            max_processes=2**30,
            incarnation=self._incarnation,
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
            case instructions.Fetch(launch) if (
                launch.saved and launch.saved.key not in self._store.blobs
            ):
                self.node.ended(
                    launch.attempt, Ending(EndKind.CHECKPOINT_LOST, detail="it is gone")
                )
            case instructions.Fetch(launch):
                self.node.inputs_ready(launch.attempt)
            case instructions.Start(launch, holding):
                assert launch.attempt not in self.processes
                earlier = self._store.restore(launch) if launch.saved else 0.0
                self.processes[launch.attempt] = Process(launch, holding, earlier_seconds=earlier)
                self.node.started(launch.attempt, self._clock())
            case instructions.LineUp(launch):
                self._lines.setdefault(launch.follows, {})[launch.attempt] = instruction
            case instructions.RecallFollowers(attempts, detail):
                for attempt in attempts:
                    if any(line.pop(attempt, None) for line in self._lines.values()):
                        self.node.ended(attempt, Ending(EndKind.NO_ROOM, detail=detail))
            case instructions.UpdateHolding(attempt, holding) if attempt in self.processes:
                self.processes[attempt].holding = holding
            case instructions.StopAttempt(attempt) if attempt in self.processes:
                self._stop(self.processes[attempt], instruction)
            case instructions.WarnAttempt(attempt, eviction) if attempt in self.processes:
                process = self.processes[attempt]
                process.ends_at, process.ending = eviction.stop_at, Ending(EndKind.EVICTED)
            case instructions.Save(attempt):
                self._saves[attempt] = self._clock() + self.save_seconds, instruction
            case instructions.AbortSave(attempt) | instructions.Release(attempt):
                self._saves.pop(attempt, None)
            case instructions.SignalAttempt(order):
                self.signals.append((self.processes[order.attempt].launch.index, order.signal))
            case instructions.ForgetAttempts(attempts):
                for attempt in attempts:
                    self.ended.pop(attempt, None)
                    self._exited.pop(attempt, None)
            case instructions.RenewLease(reconciled=True, incarnation=incarnation):
                self._incarnation = incarnation
                self._fence(False)


def _amounts(of):
    return {CORES: of.millicores, MEMORY: of.memory_bytes, **of.resources}
