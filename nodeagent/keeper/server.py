"""The keeper's loop: it obeys one agent at a time, and carries on with none."""

import os
import signal
import socket
import time
from collections.abc import Callable

from nodeagent.keeper import procfs, protocol
from nodeagent.keeper.capture import Capture
from nodeagent.keeper.connection import Connection, is_owner
from nodeagent.keeper.poller import Poller
from nodeagent.keeper.spawn import CannotStart, spawn
from nodeagent.keeper.task import Task
from nodeagent.keeper.tree import Forest

_CHECK_SECONDS = 0.1
# Checks are spaced out so that they take about this share of a core at most.
_CHECK_SHARE = 0.05
_IDLE_SECONDS = 1.0
_FIRST_AGENT_SECONDS = 60.0
_QUIT_SECONDS = 5.0


class Keeper:
    def __init__(
        self, listener: socket.socket, tag: int, max_processes: int, reachable: Callable[[], bool]
    ) -> None:
        self._id = os.urandom(16).hex()
        self._listener = listener
        self._max_processes = max_processes
        self._reachable = reachable
        self._forest = Forest(tag)
        self._poller = Poller()
        self._tasks: dict[str, Task] = {}
        self._exits: dict[str, protocol.Exited] = {}
        self._resting: set[Capture] = set()
        self._lease = protocol.Renew(0.0, False, {})
        self._fenced = True
        self._agent: Connection | None = None
        self._expects_agent_until = time.monotonic() + _FIRST_AGENT_SECONDS
        self._next_check = 0.0
        self._quitting = False

    def run(self) -> None:
        self._watch_signals()
        self._poller.watch(self._listener.fileno(), self._accept)
        try:
            while not self._quitting and self._needed():
                self._poller.run_once(self._patience())
                self._check_lease()
                if time.monotonic() >= self._next_check:
                    self._check_tasks()
                if self._agent:
                    self._agent.flush_if_due()
        finally:
            self._listener.close()
            self._kill_all()

    def _needed(self) -> bool:
        if self._agent or time.monotonic() < self._expects_agent_until:
            return True
        return bool(self._tasks or self._exits) and self._reachable()

    def _patience(self) -> float:
        seconds = _IDLE_SECONDS
        if self._resting or any(task.needs_checks for task in self._tasks.values()):
            seconds = self._next_check - time.monotonic()
        if self._agent:
            seconds = min(seconds, self._agent.flush_at - time.monotonic())
        if not self._fenced:
            seconds = min(seconds, self._lease.until - protocol.lease_clock())
        return seconds

    def _watch_signals(self) -> None:
        wakeups, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda *_: self._obey(protocol.Quit()))

        def wake() -> None:
            os.read(wakeups, 65536)
            if not self._quitting:
                self._reap()

        self._poller.watch(wakeups, wake)

    def _accept(self) -> None:
        peer, _ = self._listener.accept()
        if not is_owner(peer):
            peer.close()
            return
        self._drop_agent()
        self._check_lease()
        self._agent, self._expects_agent_until = Connection(peer, self._poller, self._receive), 0.0
        for task in self._tasks.values():
            if not task.helper:
                self._send(protocol.Kept(task.key, task.note, task.run_seconds, task.stopping))
        for exited in self._exits.values():
            self._send(exited)
        until, note = self._lease.until, self._lease.note
        self._send(protocol.Greeting(self._id, self._max_processes, until, self._fenced, note))

    def _drop_agent(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent = None
        for task in self._tasks.values():
            if task.helper:
                task.stop("stopped", at_once=True)

    def _receive(self) -> None:
        assert self._agent
        commands = self._agent.receive()
        if commands is None:
            self._drop_agent()
        for command in commands or ():
            self._check_lease()
            self._obey(command)

    def _send(self, event: protocol.Event) -> None:
        if self._agent:
            self._agent.send(event)

    def _obey(self, command: protocol.Command) -> None:
        match command:
            case protocol.Spawn():
                self._spawn(command)
            case protocol.Update(key, frozen, note) if task := self._tasks.get(key):
                task.held = frozen
                task.note.update(note)
                self._apply_holds(task)
            case protocol.Stop(key, kind, detail) if key in self._tasks:
                # It may have ended by itself already, and then that is its result.
                self._reap()
                if task := self._tasks.get(key):
                    task.stop(kind, detail)
            case protocol.Warn(key) if key in self._tasks:
                self._reap()
                if task := self._tasks.get(key):
                    task.warn(command)
            case protocol.Forget(keys):
                for key in keys:
                    self._exits.pop(key, None)
            case protocol.Renew():
                self._lease = command
                if self._fenced and command.reconciled and command.until > protocol.lease_clock():
                    self._set_fenced(False)
                elif command.reconciled and self._fenced:
                    self._send(protocol.LeaseEnded())
            case protocol.Quit():
                self._quitting = True

    def _spawn(self, order: protocol.Spawn) -> None:
        if order.key in self._tasks or order.key in self._exits:
            return
        try:
            if self._fenced and not order.channel:
                raise CannotStart("no_room", "the node's lease had run out")
            with self._forest.marking() as mark:
                child = spawn(order)
        except CannotStart as failure:
            exited = protocol.Exited(order.key, failure.kind, failure.detail, failure.exit_code)
            self._announce(exited, keep=not order.channel)
            return
        task = Task(order, child, self._forest.plant(order.key, mark, child.pid))
        self._tasks[task.key] = task
        for capture in task.captures:
            self._listen_to(capture)
        self._send(protocol.Started(task.key))

    def _listen_to(self, capture: Capture) -> None:
        def pump() -> None:
            if not capture.pump():
                self._poller.ignore(capture.pipe)
            elif capture.cut:
                # Output without end must not cost the keeper a whole core.
                self._poller.ignore(capture.pipe)
                self._resting.add(capture)

        self._poller.watch(capture.pipe, pump)

    def _reap(self) -> None:
        for key in self._forest.reap():
            task = self._tasks[key]
            if task.processes.empty:
                self._finish(task)
            else:
                task.end_leftovers()

    def _finish(self, task: Task) -> None:
        del self._tasks[task.key]
        for capture in task.captures:
            self._poller.ignore(capture.pipe)
            self._resting.discard(capture)
            capture.pump()
            capture.close()
        self._announce(task.result(), keep=not task.helper)

    def _announce(self, exited: protocol.Exited, *, keep: bool) -> None:
        if keep:
            self._exits[exited.key] = exited
        self._send(exited)

    def _check_tasks(self) -> None:
        began = time.process_time()
        self._reap()
        for task in self._tasks.values():
            if task.needs_checks:
                task.check()
        while self._resting:
            self._listen_to(self._resting.pop())
        spent = time.process_time() - began
        self._next_check = time.monotonic() + max(_CHECK_SECONDS, spent / _CHECK_SHARE)

    def _check_lease(self) -> None:
        if not self._fenced and protocol.lease_clock() >= self._lease.until:
            self._set_fenced(True)
            self._send(protocol.LeaseEnded())

    def _set_fenced(self, fenced: bool) -> None:
        self._fenced = fenced
        for task in self._tasks.values():
            self._apply_holds(task)

    def _apply_holds(self, task: Task) -> None:
        task.set_frozen(task.held or (self._fenced and not task.helper))

    def _kill_all(self) -> None:
        for task in self._tasks.values():
            task.stop("evicted", at_once=True)
        # A runner that was killed would leave its container behind.
        runners = [task.runner for task in self._tasks.values() if task.runner]
        deadline = time.monotonic() + _QUIT_SECONDS
        while not all(runner.empty for runner in runners) and time.monotonic() < deadline:
            time.sleep(0.005)
            self._forest.reap()
        deadline = time.monotonic() + _QUIT_SECONDS
        while procfs.own_children() and time.monotonic() < deadline:
            self._forest.clear()
            time.sleep(0.005)
            self._forest.reap()
