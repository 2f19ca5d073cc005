"""All the keeper's consoles, and the guests: the processes that clients start inside tasks."""

import os
import signal
import socket
import time
from collections.abc import Mapping

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.connection import credentials_of
from slacktide_nodeagent.keeper.console import Console
from slacktide_nodeagent.keeper.console_ends import ERROR, INPUT, OUTPUT, ConsoleEnds
from slacktide_nodeagent.keeper.console_line import ConsoleLine
from slacktide_nodeagent.keeper.console_protocol import (
    FromConsole,
    GuestOrder,
    Opening,
    ToConsole,
)
from slacktide_nodeagent.keeper.guest_orders import spawn_of_guest
from slacktide_nodeagent.keeper.isolation import Isolator
from slacktide_nodeagent.keeper.poller import Poller
from slacktide_nodeagent.keeper.process_tree import ProcessTree
from slacktide_nodeagent.keeper.protocol import CountAbsence
from slacktide_nodeagent.keeper.task import KeptTask

MOST_GUESTS_OF_A_TASK = 256
_MOST_CONSOLES = 2048
_HANG_UP_GRACE_SECONDS = 5.0
_FORGOTTEN = "its node has given it up, after a restart or since this client was away for too long"


class Consoles:
    def __init__(
        self, running: Mapping[str, KeptTask], isolator: Isolator, poller: Poller, room: int
    ) -> None:
        """`room` is for how many the keeper has files to spare."""
        self._running, self._isolator, self._poller = running, isolator, poller
        self._most = min(room, _MOST_CONSOLES)
        # By the key of the task, and then by the client's name for each.
        self._by_task: dict[str, dict[str, Console]] = {}
        # Those that have a process left, by the key of its tree.
        self._by_tree: dict[str, Console] = {}
        self._wide: set[Console] = set()
        # When to kill those that are being ended.
        self._kill_at: dict[Console, float] = {}

    def __len__(self) -> int:
        return sum(map(len, self._by_task.values()))

    def accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except OSError:
            return
        if credentials_of(peer)[1] != os.geteuid():
            peer.close()
            return
        line, frames = ConsoleLine(peer, self._poller), list[Opening]()

        def hear() -> None:
            line.exchange()
            if not frames and (frame := line.take(Opening)):
                frames.append(frame[0])
            if frames and (first := line.take(ToConsole)):
                found = self._open(frames[0], first[0])
                if isinstance(found, Console):
                    found.attach(line, *first)
                else:
                    line.close_with(found)

        line.on_ready = hear

    def add(self, name: str, ends: ConsoleEnds, task: KeptTask, tree: ProcessTree) -> Console:
        console = self._by_tree[tree.key] = Console(ends, task, tree, self._poller, self._wide)
        self._by_task.setdefault(task.key, {})[name] = console
        console.pump()
        return console

    def tree_changed(self, key: str, *, is_gone: bool) -> None:
        if not (console := self._by_tree.get(key)):
            return
        task, tree = console.task, console.tree
        if is_gone:
            console.is_gone = True
            del self._by_tree[key]
            self._kill_at.pop(console, None)
            if tree is not task.tree:
                task.tree.part_with(tree)
        elif (
            task.frozen
            and tree is not task.tree
            and not (task.runner or task.dump or task.stopping)
        ):
            # It may have come into being just after the rest were stopped.
            task.tree.freeze()
        if task.stopping and not console.detail and not console.has_told_exit:
            console.detail = "its task has ended"
        console.pump()

    def task_changed(self, task: KeptTask) -> None:
        for console in self._by_task.get(task.key, {}).values():
            console.pump()

    def task_ended(self, task: KeptTask) -> None:
        for tree in (*task.tree.guests, task.tree):
            self.tree_changed(tree.key, is_gone=True)

    def end_guests(self, task: KeptTask, detail: str) -> None:
        for guest in task.tree.guests:
            self._by_tree[guest.key].detail = detail
            guest.kill()

    def count_absence(self, order: CountAbsence) -> None:
        """A client may be frozen along with the task, so that time does not count."""
        for consoles in self._by_task.values():
            for console in consoles.values():
                if not console.line and (console.is_gone or not console.task.frozen):
                    console.unattended_seconds += order.seconds
                    if console.unattended_seconds >= order.patience_seconds:
                        console.hang_up()

    def tidy(self) -> None:
        for console in self._by_tree.values():
            # Its container is gone, and only its last output keeps the task from ending.
            if console.task.runner and console.task.tree.exit_code is not None:
                console.detail = "its task has ended"
                self._kill_after_grace(console)
        for key, consoles in list(self._by_task.items()):
            for name, console in list(consoles.items()):
                if console.is_hung_up and self._wind_up(console):
                    console.ends.close()
                    self._kill_at.pop(console, None)
                    del consoles[name]
            if not consoles:
                del self._by_task[key]

    def _wind_up(self, console: Console) -> bool:
        """Takes the next step in ending a process whose client has gone. True once it has ended."""
        task = console.task
        if console.has_exited:
            return True
        if console.tree is task.tree:
            task.stop("stopped", "its client went away", _HANG_UP_GRACE_SECONDS, signal.SIGHUP)
        elif task.frozen:
            self._kill_at.pop(console, None)
        else:
            if console not in self._kill_at:
                console.send_signal(signal.SIGHUP)
            self._kill_after_grace(console)
        return False

    def _kill_after_grace(self, console: Console) -> None:
        now = time.monotonic()
        if now > self._kill_at.setdefault(console, now + _HANG_UP_GRACE_SECONDS):
            console.tree.kill()

    def _open(self, opening: Opening, first: ToConsole) -> Console | FromConsole:
        if opening.pid:
            return FromConsole(detail=self._task_of(opening.pid, opening.uid))
        console = self._by_task.get(opening.key, {}).get(opening.console)
        if console and not console.is_hung_up:
            return console
        if console or opening.start is None or first.hang_up:
            return FromConsole(failure=_FORGOTTEN)
        task = self._running.get(opening.key)
        if opening.is_over or (task and task.tree.exit_code is not None):
            return FromConsole(failure="its task has ended")
        if not task or task.starting or task.frozen or self._isolator.is_crowded:
            return FromConsole(too_early=True, frozen=bool(task and task.frozen))
        if failure := self._obstacle(task):
            return FromConsole(failure=failure)
        try:
            return self._start(task, opening.console, GuestOrder(**opening.start), first)
        except (OSError, ValueError) as error:
            return FromConsole(failure=f"the node cannot start a process: {error}")

    def _obstacle(self, task: KeptTask) -> str:
        if len(self._by_task.get(task.key, ())) >= MOST_GUESTS_OF_A_TASK or len(self) >= self._most:
            self.tidy()
        if len(self._by_task.get(task.key, ())) >= MOST_GUESTS_OF_A_TASK:
            return (
                f"its task already has {MOST_GUESTS_OF_A_TASK:,} such commands, which is the limit"
            )
        if len(self) >= self._most:
            return f"its node already has {self._most:,} such commands, which is the limit"
        return ""

    def _start(self, task: KeptTask, name: str, order: GuestOrder, first: ToConsole) -> Console:
        given: dict[int, int] = {}
        try:
            numbers = (INPUT, OUTPUT, ERROR) if order.has_input else (OUTPUT, ERROR)
            ends = ConsoleEnds(numbers, terminal=order.has_terminal, given=given)
            try:
                ends.resize(first.rows, first.columns)
                tree = self._isolator.start_guest(task, spawn_of_guest(task.order, order), given)
            except (OSError, ValueError):
                ends.close()
                raise
        finally:
            for descriptor in given.values():
                os.close(descriptor)
        return self.add(name, ends, task, tree)

    def _task_of(self, pid: int, uid: int) -> str:
        """A process can change its mark, so that is only the first guess."""
        mark = procfs.mark(pid)
        tasks = sorted(self._running.values(), key=lambda task: task.tree.mark != mark)
        for task in tasks:
            account = os.geteuid() if task.order.uid is None else task.order.uid
            if not (task.helper or task.runner) and account == uid and pid in task.tree.members():
                return task.key
        return ""
