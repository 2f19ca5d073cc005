"""The real core and journal, in a shell that mirrors `runtime.py` and `services/agents.py`."""

import contextlib
import math
from dataclasses import dataclass, field

from slacktide._protocol import wire
from slacktide.errors import Unreachable
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.invariants import validate
from slacktide_rm.journal import Journal, JournalError, Reader
from slacktide_scheduler.invariants import validate_decisions
from tests.faults.store import Store
from tests.faults.world import Life

_BROKEN_STATEMENT = ("INSERT INTO nowhere VALUES (?)", [(1,)])
_HEARTBEAT_DELAY_SECONDS = 0.3


@dataclass(eq=False)
class Session:
    name: str
    stream: object
    connection: int
    heard_at: float
    reports: wire.ReportReader = field(default_factory=wire.ReportReader)


class Server:
    def __init__(self, world, laws, path, policy, lease_seconds):
        self.wall_clock_offset = 1e9
        # What befalls the next commit, and how long the RM is then away.
        self.doom = None
        self._world, self._laws, self._path = world, laws, path
        self._policy, self._lease_seconds = policy, lease_seconds
        self.store = Store(world, laws, self)
        self._start()

    def now(self):
        return self._world.now + self._clock_offset

    def close(self):
        self.reader.close()
        self._journal.close()

    def crash(self, away_seconds):
        if self.life.alive:
            self._world.note("rm", "dies")
            self._drop_core()
            self._world.after(away_seconds, self._restart)

    @contextlib.contextmanager
    def event(self, within=0.0):
        try:
            yield self.core
        finally:
            self._step_within(within)
        validate(self.core)

    def when_durable(self, action):
        self._waiting.append(action)
        self._step_within(0)

    def accept(self, stream, send):
        self._streams[stream], self._send = None, send

    def hear(self, stream, message):
        if stream not in self._streams:
            return
        self._world.note("rm", "hears on", stream.name, "its end" if message is None else message)
        if message is None:
            self._end(stream)
        elif message.HasField("hello"):
            self._join(stream, wire.read_hello(message.hello, self._incarnation))
        else:
            session = self._streams[stream]
            session.heard_at = self.now()
            is_needed = self.core.members.needs_report(session.name, self.now())
            if not is_needed and session.reports.is_repeat(message.report):
                return
            report = session.reports.read(message.report)
            urgent = report.attempts or report.leaving
            with self.event(0.0 if urgent else _HEARTBEAT_DELAY_SECONDS) as core:
                core.members.report(session.name, session.connection, report, self.now())
            # A node that is leaving keeps all its news back, so its reports free no place.
            if report.attempts:
                self._laws.check_places(stream.started[report.sequence], core.attempts.followers)

    def _restart(self):
        self.close()
        self._start()

    def _start(self):
        self._journal, self.reader = Journal(self._path), Reader(self._path)
        # A new journal draws it at random, which would make no two traces alike.
        self._journal.commit([("UPDATE cluster SET incarnation = 'first'", [()])])
        self._incarnation, self._epoch, last_commit = self._journal.begin_epoch()
        self._clock_offset = max(self.wall_clock_offset, last_commit - self._world.now)
        self._world.note("rm", "starts epoch", self._epoch)
        self._load()

    def _load(self):
        self._laws.check_journal(self.reader)
        self.life = Life(self._world)
        self.core = Cluster(
            self._policy,
            self.now(),
            lease_seconds=self._lease_seconds,
            snapshot=self._journal.load(self.now()),
            seed=self._world.random.getrandbits(32),
        )
        validate(self.core)
        self._streams, self._sessions, self._waiting = {}, {}, []
        self._step_at, self._committing = math.inf, False
        self._step_within(0)
        self._cut_off_the_silent()
        self.store.open()

    def _drop_core(self):
        self.life.alive = False
        for stream in self._streams:
            stream.down.cut(keep=self._world.pick(0, 1, 9))

    def _join(self, stream, hello):
        try:
            with self.event() as core:
                connection = core.members.join(hello, self.now())
        except Unreachable as refusal:
            self._world.note("rm", "refuses:", refusal)
            self._end(stream)
            return
        if earlier := self._sessions.get(hello.name):
            self._end(earlier.stream)
        session = Session(hello.name, stream, connection, self.now())
        self._sessions[hello.name] = self._streams[stream] = session

    def _end(self, stream):
        stream.down.send(None)
        if session := self._streams.pop(stream):
            del self._sessions[session.name]
            with self.event() as core:
                core.members.disconnect(session.name, session.connection, self.now())

    def _cut_off_the_silent(self):
        since = self.now() - self._lease_seconds * 0.6
        for session in [s for s in self._sessions.values() if s.heard_at < since]:
            self._world.note("rm", "cuts off", session.stream.name)
            self._end(session.stream)
        self.life.after(1, self._cut_off_the_silent)

    def _step_within(self, seconds):
        at = self._world.now + seconds + 0.001
        if at < self._step_at:
            self._step_at = at
            self.life.after(at - self._world.now, self._step, at)

    def _step(self, at):
        if at != self._step_at or self._committing:
            return
        self._step_at = math.inf
        waiting, self._waiting = self._waiting, []
        instructions = self.core.step(self.now())
        self._step_within(min(max(self.core.wake_at - self.now(), 0), 5.0))
        if instructions.changes or instructions.decisions:
            validate(self.core)
            validate_decisions(self.core.scheduler._state, instructions.decisions)
            self._commit_and_then(instructions, waiting)
        else:
            self._let_out(instructions.orders, waiting)

    def _commit_and_then(self, instructions, waiting):
        """Events go on arriving while the disk works."""
        self._committing = True
        batch = self._journal.encode(instructions.changes, self.now())
        facts = self._laws.facts_of(instructions.changes)
        seconds = self._world.up_to(self._world.pick(0.005, 0.005, 0.005, 0.3))
        self.life.after(seconds, self._commit, batch, facts, instructions.orders, waiting)
        self._world.tempt(None, self._laws.step_of(facts))

    def _commit(self, batch, facts, orders, waiting):
        (moment, away_seconds), self.doom = self.doom or (None, 0), None
        if moment in ("during", "disk full"):
            half = batch[: self._world.random.randrange(len(batch) + 1)]
            with contextlib.suppress(JournalError):
                self._journal.commit([*half, _BROKEN_STATEMENT])
        elif moment != "before":
            self._journal.commit(batch)
            self._laws.committed(facts)
        if moment == "disk full":
            self._world.note("rm", "goes back to the last commit")
            self._drop_core()
            self._load()
        elif moment:
            self._world.note("rm", "is killed", moment, "a commit")
            self.crash(away_seconds)
        else:
            self._let_out(orders, waiting)

    def _let_out(self, orders, waiting):
        self._deliver(orders)
        due, self._step_at, self._committing = self._step_at, math.inf, False
        self._step_within(max(due - self._world.now, 0))
        for action in waiting:
            action()

    def _deliver(self, all_orders):
        for name, orders in all_orders.items():
            session = self._sessions.get(name)
            if session and session.connection == orders.connection:
                for message in wire.write_orders(orders.message(self._epoch, self._incarnation)):
                    self._send(session.stream.down, message)
                if orders.dismiss:
                    del self._sessions[name], self._streams[session.stream]
                    session.stream.down.send(None)
