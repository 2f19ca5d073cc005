"""The keeper's loop: it obeys one agent at a time, and carries on with none."""

import contextlib
import functools
import math
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable

from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper.child_signals import RECORD_BYTES, open_child_signals
from slacktide_nodeagent.keeper.connection import AgentConnection, credentials_of
from slacktide_nodeagent.keeper.group_kill import GroupKillWatch
from slacktide_nodeagent.keeper.guard import Guard
from slacktide_nodeagent.keeper.isolation import Isolator
from slacktide_nodeagent.keeper.lockfile import Lockfile
from slacktide_nodeagent.keeper.poller import Poller
from slacktide_nodeagent.keeper.reaper import Reaper
from slacktide_nodeagent.keeper.starter import BRISK_SECONDS
from slacktide_nodeagent.keeper.task import SHUTDOWN_SIGNALS
from slacktide_nodeagent.keeper.tasks import Tasks

_IDLE_SECONDS = 1.0
_FIRST_AGENT_SECONDS = 60.0
_ROUTINE = (protocol.Spawn, protocol.Forget, protocol.Renew)


class _Chore:
    """Work that recurs, though less often if it would take more than its share of a core."""

    def __init__(self, work: Callable[[], None], every_seconds: float, share: float) -> None:
        self.due = 0.0
        self._work = work
        self._every_seconds = every_seconds
        self._share = share

    def do(self) -> None:
        began = time.process_time()
        self._work()
        spent = time.process_time() - began
        self.due = time.monotonic() + max(self._every_seconds, spent / self._share)


class Keeper:
    """The keeper's event loop, with its agent, its lease and its recurring chores."""

    def __init__(
        self,
        listener: socket.socket,
        console_listener: socket.socket,
        lockfile: Lockfile,
        max_processes: int,
        open_files: int,
    ) -> None:
        """`open_files` is the soft limit of a task that asks for none."""
        self._listener = listener
        self._console_listener = console_listener
        self._lockfile = lockfile
        self._max_processes = max_processes
        self._poller = Poller()
        self._reaper = reaper = Reaper(lockfile.tag, open_files)
        self._guard = Guard(lockfile)
        self._isolator = Isolator(reaper, lockfile)
        self._tasks = Tasks(reaper, self._isolator, self._poller, self, max_processes // 2)
        self._group_kill = GroupKillWatch()
        self._checks = _Chore(self._tasks.check, 0.1, share=0.05)
        self._chores = (
            self._checks,
            _Chore(self._tasks.measure, _IDLE_SECONDS, share=0.01),
            _Chore(self._isolator.tidy, _IDLE_SECONDS, share=1),
            _Chore(self._tasks.consoles.tidy, _IDLE_SECONDS / 4, share=0.05),
            _Chore(self._keep_guard, _IDLE_SECONDS, share=1),
        )
        self._chores_due = 0.0
        # Commands are obeyed in order, and the first of these is a spawn that waits for a starter.
        self._backlog: deque[protocol.Command] = deque()
        self._lease = protocol.Renew(0.0, False, {})
        self._agent: AgentConnection | None = None
        self._expects_agent_until = time.monotonic() + _FIRST_AGENT_SECONDS
        self._quitting = False

    def run(self) -> None:
        self._keep_guard()
        self._watch_signals()
        self._poller.watch(self._listener.fileno(), self._accept)
        consoles, listener = self._tasks.consoles, self._console_listener
        self._poller.watch(listener.fileno(), lambda: consoles.accept(listener))
        try:
            while not self._quitting and (self._agent or self._needed_alone()):
                self._poller.run_once(self._wait_seconds())
                if self._backlog:
                    self._catch_up()
                self.check_lease()
                now = time.monotonic()
                if now >= self._group_kill.due:
                    self._group_kill.look(self._tasks.running.values())
                if now >= self._tasks.listen_at:
                    self._tasks.listen()
                if now >= self._chores_due:
                    self._do_chores(now)
                if self._agent:
                    self._agent.flush_if_due()
            if self._agent:
                # A task whose exit is still held back would run again.
                self._agent.flush_at = 0.0
                self._agent.flush_if_due()
            if not (self._tasks.running or self._tasks.exits):
                self._lockfile.hand_on_id()
        finally:
            self._guard.expect_fence_by(math.inf)
            self._listener.close()
            self._console_listener.close()
            self._tasks.kill_all()
            self._isolator.close()

    def _do_chores(self, now: float) -> None:
        for chore in self._chores:
            if now >= chore.due and not self._quitting:
                chore.do()
        self._chores_due = min(chore.due for chore in self._chores)

    def _keep_guard(self) -> None:
        if self._guard.pid not in self._reaper.apart:
            with contextlib.suppress(OSError):
                self._guard.start()
                self._reaper.apart.add(self._guard.pid)

    def _needed_alone(self) -> bool:
        if time.monotonic() < self._expects_agent_until:
            return True
        # While the lease lasts, only this keeper can vouch that the node's other attempts never
        # started, as when the agent was still fetching their inputs.
        useful = self._tasks.running or self._tasks.exits or not self._tasks.fenced
        return bool(useful) and self._lockfile.reachable

    def _wait_seconds(self) -> float:
        now = time.monotonic()
        due = min(
            now + (BRISK_SECONDS / 2 if self._backlog else _IDLE_SECONDS),
            self._tasks.listen_at,
            self._group_kill.due,
            self._agent.flush_at if self._agent else math.inf,
            math.inf if self._tasks.fenced else now + self._lease.until - protocol.lease_clock(),
        )
        if self._checks.due < due and self._tasks.need_checks:
            due = self._checks.due
        return due - now

    def _watch_signals(self) -> None:
        wakeups, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in SHUTDOWN_SIGNALS:
            signal.signal(number, lambda *_: self._obey(protocol.Quit()))
        children = open_child_signals()

        def wake(descriptor: int) -> None:
            os.read(descriptor, RECORD_BYTES)
            if not self._quitting:
                self._tasks.reap()

        for descriptor in (wakeups, children):
            self._poller.watch(descriptor, functools.partial(wake, descriptor))

    def _accept(self) -> None:
        peer, _ = self._listener.accept()
        if credentials_of(peer)[1] != os.geteuid():
            peer.close()
            return
        self._drop_agent()
        self.check_lease()
        self._agent = AgentConnection(peer, self._poller, self._receive)
        self._expects_agent_until = 0.0
        for task in self._tasks.running.values():
            if not task.helper:
                task.last_used, task.told_waiting = None, ""
                self.send(
                    protocol.Kept(
                        task.key, task.note, task.run_seconds, task.stopping, bool(task.restorer)
                    )
                )
        for exited in self._tasks.exits.values():
            self.send(exited)
        until, note, fenced = self._lease.until, self._lease.note, self._tasks.fenced
        keeper_id = self._lockfile.keeper_id
        self.send(
            protocol.Greeting(keeper_id, self._max_processes, until, fenced, note, protocol.VERSION)
        )

    def _drop_agent(self) -> None:
        # The next agent is told of every task that the last one ordered.
        self._catch_up(wholly=True)
        if self._agent:
            self._agent.close()
        self._agent = None
        self._tasks.lose_agent()

    def _receive(self) -> None:
        assert self._agent
        commands = self._agent.receive()
        if commands is None:
            self._drop_agent()
        self._backlog += commands or ()
        self._catch_up()

    def _catch_up(self, *, wholly: bool = False) -> None:
        # A signal to quit may have reached the tasks too, and a stop would report how they died.
        while self._backlog and not self._quitting:
            command = self._backlog[0]
            starts = isinstance(command, protocol.Spawn) and not command.behind
            if starts and not wholly and self._reaper.starters.crowded:
                return
            self.check_lease()
            self._obey(self._backlog.popleft())
            if self._agent and not isinstance(command, _ROUTINE):
                # It may be about a task whose successor the agent has yet to hear of.
                self._agent.flush_at = 0.0

    def send(self, event: protocol.Event, within_seconds: float = 0.0) -> None:
        if self._agent:
            self._agent.send(event, within_seconds)

    def _obey(self, command: protocol.Command) -> None:
        match command:
            case protocol.Spawn():
                self._tasks.spawn(command)
            case protocol.Forget(keys):
                for key in keys:
                    self._tasks.exits.pop(key, None)
            case protocol.Renew():
                self._renew(command)
            case protocol.Recall():
                self._tasks.recall(command)
            case protocol.Update():
                self._tasks.update(command)
            case protocol.Retime():
                self._tasks.retime(command)
            case protocol.Stop():
                self._tasks.stop(command)
            case protocol.Warn():
                self._tasks.warn(command)
            case protocol.Signal():
                self._tasks.signal(command)
            case protocol.Dump():
                self._tasks.dump(command)
            case protocol.Resume(key):
                self._tasks.resume(key)
            case protocol.Read():
                self._tasks.note_read(command)
            case protocol.CountAbsence():
                self._tasks.consoles.count_absence(command)
            case protocol.Isolate(cgroups):
                self.send(self._isolator.choose(cgroups=cgroups))
            case protocol.Quit():
                self._quitting = True

    def _renew(self, lease: protocol.Renew) -> None:
        self._lease = lease
        if self._tasks.fenced and lease.reconciled:
            if lease.until > protocol.lease_clock():
                self._tasks.set_fenced(False)
            else:
                self.send(protocol.LeaseEnded())
        if not self._tasks.fenced:
            self._guard.expect_fence_by(lease.until)

    def check_lease(self) -> None:
        if not self._tasks.fenced and protocol.lease_clock() >= self._lease.until:
            self.send(protocol.LeaseEnded())
            self._tasks.set_fenced(True)
            self._guard.expect_fence_by(math.inf)
