"""The real `Node` and wire format, in a shell that mirrors `agent.py` on virtual time."""

import math
from dataclasses import replace

from slacktide._protocol import wire
from slacktide._protocol.messages import Capacity, EndKind, EvictionNotice, Hello
from slacktide._version import __version__
from slacktide_nodeagent.core.instructions import (
    AbortSave,
    Eviction,
    Fetch,
    LineUp,
    Reconnect,
    Release,
    Save,
    Start,
)
from slacktide_nodeagent.core.node import NodeCore
from slacktide_nodeagent.keeper.protocol import LeaseEnded, Started, Waiting
from slacktide_nodeagent.keeper_link import SILENT_SECONDS
from tests.faults.checkpoints import Checkpoints
from tests.faults.keeper import GRACE_SECONDS
from tests.faults.process import Dump
from tests.faults.world import Life, Pipe

RESOURCES = {"gpu": 1, "seat": 2}
_SAVE_TIMEOUT_SECONDS = 5


class Agent:
    def __init__(self, machine):
        self.life = Life(machine.world, machine.life)
        self.node = NodeCore(RESOURCES, GRACE_SECONDS, _SAVE_TIMEOUT_SECONDS)
        self.checkpoints = Checkpoints(machine, self, self._tell_keeper, self._settle)
        self.stream = None
        self._machine, self._world, self._clock = machine, machine.world, machine.clock
        self._keeper = None
        self._size = machine.size
        self._report_due = self._said_farewell = False
        self._alarm_at = math.inf
        self._keeper_heard_at = self._clock()
        # The attempts that it has started, and that have not ended.
        self._started = set()
        self._collecting = set()
        self._version = "0.0.1" if machine.runs_an_older_release() else __version__
        self.node.resize(*self._size, self._clock())
        self._meet_keeper()
        self._dial()
        self._tick()

    def die(self):
        self.life.alive = False
        if self._keeper:
            self._keeper.cut(keep=self._world.pick(0, 1, 9))
        if self.stream:
            self.stream.up.cut(keep=self._world.pick(0, 1, 9))

    def measure(self):
        self._size, self._report_due = self._machine.size, True
        self.node.resize(*self._size, self._clock())
        self._settle()

    def leave(self):
        self.node.leave()
        self._report_due = True
        self._settle()
        saving = _SAVE_TIMEOUT_SECONDS * self.node.is_saving
        self.life.after(saving + GRACE_SECONDS + 2, self._machine.reboot)

    def expect_eviction(self, seconds):
        """The machine is spared in the end, as when its owner goes away again."""
        self.expect(Eviction("eviction notice", self._clock() + seconds))
        self.life.after(self._world.up_to(2 * seconds), self.expect, None)

    def expect(self, notice):
        self.node.expect(notice)
        self._report_due = True
        self._settle()

    def hear(self, stream, message):
        if stream is not self.stream:
            return
        self._note("hears", "the end of its stream" if message is None else message)
        if message is None:
            self._hang_up()
        elif message.HasField("welcome"):
            welcome = wire.read_welcome(message.welcome)
            self._machine.laws.ordered(welcome.orders, self._version)
            self.node.welcome(welcome, self._clock())
            self._world.tempt(self._machine)
        else:
            orders = wire.read_orders(message.orders)
            self._machine.laws.ordered(orders, self._version)
            self.node.obey(orders, self._clock())
        self._settle()

    def _tick(self):
        if not self._machine.keeper.life.stopped:
            self._keeper_heard_at = self._clock()
        self.node.keeper_answers(self._clock() < self._keeper_heard_at + SILENT_SECONDS)
        self._report_due = True
        self._settle()
        self.life.after(self._machine.heartbeat_seconds, self._tick)

    def _meet_keeper(self):
        keeper, delay = self._machine.find_keeper(), self._machine.local_delay
        if keeper.life.stopped:
            self.life.after(0.2, self._meet_keeper)
            return
        events = Pipe(self.life, self._observe, delay)
        self._keeper = Pipe(keeper.life, lambda command: keeper.hear(events, command), delay)
        self._note("meets keeper", keeper.id)
        kept = keeper.greet(events)
        for leftover in self._machine.images.keys() - {attempt.id for attempt in kept.live}:
            del self._machine.images[leftover]
        self.node.adopt(kept, self._clock())
        self._settle()

    def _observe(self, event):
        match event:
            case None:
                self._keeper = None
                self.node.keeper_lost()
                self.life.after(self._world.up_to(0.2), self._meet_keeper)
            case Started(key):
                self.node.started(int(key), self._clock())
            case Waiting(key, path):
                self.node.waits_for(int(key), path)
            case [*exits]:
                for report, successor, receipt in exits:
                    self._started.add(successor)
                    self.checkpoints.exited(report.attempt)
                    facts = report.attempt, report.ending, report.run_seconds
                    if report.attempt in self._collecting and report.ending.kind is EndKind.EXITED:
                        self._collect(facts, successor)
                    else:
                        self.node.ended(*facts, successor=successor, spoiled=not receipt)
            case Dump():
                self.checkpoints.dumped(event)
            case LeaseEnded():
                self.node.lease_ended(self._clock())
        self._settle()

    def _collect(self, facts, successor):
        """As `FileCoordinator` does. The next agent would finish at once."""
        self._started.discard(facts[0])
        if successor:
            self._machine.laws.seen["places passed on before a collect"] += 1
            self.node.pass_on(facts[0], successor)
        self.life.after(self._machine.seconds_of_copying(), self._collected, facts)

    def _collected(self, facts):
        self.node.ended(*facts)
        self._settle()

    def _dial(self):
        if self.node.may_connect:
            self.stream = self._machine.network.dial(self._machine, self)
        if not self.stream:
            self.life.after(0.5 + self._world.up_to(0.5), self._dial)
            return
        self._report_due, self._said_farewell = True, False
        name, condition = self._machine.name, self._condition()
        machine = Hello(
            name=name, node_id=name, version=self._version, resources=RESOURCES, **condition
        )
        machine = replace(machine, checkpoint_obstacle=self._machine.checkpoint_obstacle)
        hello = self.node.hello(machine, self._clock())
        self._note("dials with keeper", hello.keeper_id, "and attempts", hello.attempts)
        self.stream.up.send(wire.write_hello(hello))
        self.life.after(self._machine.welcome_seconds, self._give_up_waiting, self.stream)
        self._world.tempt(self._machine)

    def _give_up_waiting(self, stream):
        if stream is self.stream and not self.node.connected:
            self._note("gives up waiting for a welcome")
            self._hang_up()

    def _hang_up(self):
        if self.stream:
            self.stream.up.send(None)
            self.stream = None
            self.node.disconnect()
            # Streams have no status here, and one that broke has the agent say farewell again.
            parted = self._said_farewell and self._world.chance(0.5)
            then = self._machine.reboot if parted else self._dial
            self.life.after(self._world.up_to(0.3), then)

    def _settle(self):
        while instructions := self.node.settle(self._clock()):
            for instruction in instructions:
                self._carry_out(instruction)
        self.node.validate()
        while self.node.connected and not self._said_farewell and self._has_report():
            self._report()
        if self._clock() < (at := self.node.wake_at) < self._alarm_at:
            self._alarm_at = at
            self.life.after(self._machine.seconds_until(at), self._ring)

    def _ring(self):
        self._alarm_at = math.inf
        self._settle()

    def _carry_out(self, instruction):
        if isinstance(instruction, Start | LineUp) and instruction.launch.stage.collect:
            self._collecting.add(instruction.launch.attempt)
        match instruction:
            case Reconnect(reason):
                self._note("hangs up:", reason)
                self._hang_up()
            case Fetch(launch) if launch.saved:
                self.checkpoints.fetch(launch)
            case Fetch(launch):
                self.life.after(self._world.up_to(2), self._fetched, launch.attempt)
            case Release(attempt):
                self._started.discard(attempt)
                self._machine.images.pop(attempt, None)
                self.checkpoints.abort(attempt)
            case Save():
                self.checkpoints.save(instruction)
            case AbortSave(attempt):
                self.checkpoints.abort(attempt)
            case Start(launch) if self._keeper:
                self._started.add(launch.attempt)
                self._keeper.send(instruction)
            case _:
                self._tell_keeper(instruction)

    def _tell_keeper(self, command):
        if self._keeper:
            self._keeper.send(command)

    def _fetched(self, attempt):
        self.node.inputs_ready(attempt)
        self._settle()

    def _has_report(self):
        return self._report_due or self._clock() >= self.node.news_due

    def _report(self):
        report = self.node.report(self._clock())
        self._report_due, self._said_farewell = False, report.leaving
        self.stream.started[report.sequence] = frozenset(self._started)
        self._machine.network.send(
            self.stream.up, wire.write_report(replace(report, **self._condition()))
        )

    def _condition(self):
        fields = {"capacity": Capacity(*self._size)}
        if eviction := self.node.notice:
            left = max(eviction.stop_at + GRACE_SECONDS - self._clock(), 0)
            fields["eviction"] = EvictionNotice(eviction.reason, left)
        return fields

    def _note(self, *words):
        self._world.note(f"{self._machine.name} agent", *words)
