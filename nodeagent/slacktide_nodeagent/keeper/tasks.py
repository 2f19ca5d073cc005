"""All that the keeper has: the tasks that wait or run, and the exits of those that ended."""

import contextlib
import functools
import math
import os
import time
from collections import deque
from dataclasses import replace
from typing import Protocol

from slacktide_nodeagent.keeper import procfs, protocol
from slacktide_nodeagent.keeper.consoles import Consoles
from slacktide_nodeagent.keeper.container import KILL_WAIT_SECONDS
from slacktide_nodeagent.keeper.convoys import WaitingFollowers
from slacktide_nodeagent.keeper.dumper import Dumper
from slacktide_nodeagent.keeper.isolation import Isolator
from slacktide_nodeagent.keeper.listener import PipeListener
from slacktide_nodeagent.keeper.poller import Poller
from slacktide_nodeagent.keeper.reaper import Reaper
from slacktide_nodeagent.keeper.spawn import CannotStart
from slacktide_nodeagent.keeper.task import SHUTDOWN_CODES, KeptTask

_QUIT_SECONDS = 5.0
# A tiny task has ended by then, and its start and end travel together.
_START_NEWS_SECONDS = 0.01
# No core stands idle for want of this news, and waking the agent costs more than a tiny task.
_CONVOY_NEWS_SECONDS = 0.05
# The successor of a task that wrote less than a pipe holds is not listened to at first. If it is
# tiny too, that saves the keeper a wake-up.
_PIPE_BYTES = 64 * 1024
_UNHEARD_SECONDS = 0.01
# A sample of a program that is still being loaded would pass for its peak.
_LOADING_SECONDS = 0.05
# A start that takes longer is reported, with the path that holds it up.
_SLOW_START_SECONDS = 0.5
# In thousandths of the node's memory. A smaller change is not worth a write to each process.
_LEAST_ADJUSTMENT = 5
# News of a death by one of the signals of a shutdown waits to see whether the keeper gets one too.
# Then it is never told, and the task reruns.
SHUTDOWN_SECONDS = 0.5


class Shell(Protocol):
    """What the tasks need of the keeper's loop."""

    def send(self, event: protocol.Event, within_seconds: float = 0.0) -> None: ...
    def check_lease(self) -> None: ...


class Tasks:
    def __init__(
        self, reaper: Reaper, isolator: Isolator, poller: Poller, shell: Shell, most_consoles: int
    ) -> None:
        self.running: dict[str, KeptTask] = {}
        self.exits: dict[str, protocol.Exited] = {}
        self.consoles = Consoles(self.running, isolator, poller, most_consoles)
        self.fenced = True
        self._reaper = reaper
        self._isolator = isolator
        self._listener = PipeListener(poller)
        self._poller = poller
        self._shell = shell
        self._dumper = Dumper(poller, reaper.apart, shell.send, self._apply_holds)
        self._followers = WaitingFollowers()
        # The tasks whose pipes nobody watches yet, oldest first.
        self._unheard: dict[KeptTask, None] = {}
        self._signalled: deque[tuple[float, protocol.Exited]] = deque()

    @property
    def need_checks(self) -> bool:
        if self._listener.needs_checks or self._signalled:
            return True
        return any(task.needs_checks for task in self.running.values())

    @property
    def listen_at(self) -> float:
        """When to call `listen`."""
        for task in self._unheard:
            return task.since + _UNHEARD_SECONDS
        return math.inf

    def spawn(self, order: protocol.Spawn) -> None:
        if order.key in self.running or order.key in self.exits:
            return
        if order.behind:
            self._followers.add(order)
        elif refusal := self._start(order):
            self._announce(refusal, keep=not order.channel)
        else:
            self._listen_to(self.running[order.key])

    def recall(self, recall: protocol.Recall) -> None:
        for key in filter(self._followers.remove, recall.keys):
            self._announce(protocol.Exited(key, "no_room", recall.detail), keep=True)

    def update(self, update: protocol.Update) -> None:
        if task := self.running.get(update.key):
            task.held = update.frozen
            # Tasks of one model begin with the same note.
            task.note = task.note | update.note
            self._apply_holds(task)

    def retime(self, order: protocol.Retime) -> None:
        if task := self.running.get(order.key):
            task.order = replace(task.order, time_limit_seconds=order.time_limit_seconds)
            limit, earlier = order.time_limit_seconds, task.order.earlier_run_seconds
            with contextlib.suppress(OSError), open(order.file, "w") as file:
                os.fchmod(file.fileno(), 0o644)
                print("" if limit is None else math.ceil(max(limit - earlier, 1)), file=file)

    def stop(self, stop: protocol.Stop) -> None:
        if not (task := self._still_running(stop.key)):
            return
        if not task.stopping:
            task.receipt = stop.receipt if not task.dump or task.dump.is_good else None
            task.runs_despite_hold = stop.despite_hold
            self._apply_holds(task)
        task.stop(stop.kind, stop.detail, stop.grace_seconds, stop.signal)

    def signal(self, order: protocol.Signal) -> None:
        if task := self.running.get(order.key):
            task.send_signal(order)

    def dump(self, order: protocol.Dump) -> None:
        if task := self._still_running(order.key):
            self.consoles.end_guests(task, "its task is being moved to another node")
            self._dumper.begin(task, order)

    def resume(self, key: str) -> None:
        if task := self.running.get(key):
            self._dumper.drop(task)

    def warn(self, warning: protocol.Warn) -> None:
        if task := self._still_running(warning.key):
            task.warn(warning)

    def note_read(self, read: protocol.Read) -> None:
        if task := self.running.get(read.key):
            for capture, offset in zip(task.streams, read.offsets, strict=True):
                if capture:
                    self._listener.note_read(capture, offset, read.window_bytes)

    def set_fenced(self, fenced: bool) -> None:
        self.fenced = fenced
        for task in self.running.values():
            self._apply_holds(task)

    def lose_agent(self) -> None:
        self._followers.clear()
        # The next agent is told of every exit.
        self._signalled.clear()
        for task in self.running.values():
            if task.helper:
                task.stop("stopped", grace_seconds=0)
            elif task.dump:
                # Only the agent that ordered it knows how far its image has come.
                self._dumper.drop(task)

    def reap(self) -> None:
        for key, ended in self._reaper.reap():
            self.consoles.tree_changed(key, is_gone=ended)
            if not (task := self.running.get(key)):
                continue
            if ended:
                self._finish(task)
                continue
            if task.starting:
                self._begin_if_ready(task)
            task.end_leftovers()

    def check(self) -> None:
        self.reap()
        for task in [task for task in self.running.values() if task.needs_checks]:
            if task.tree.starter and time.monotonic() > task.since + _SLOW_START_SECONDS:
                blocked = not task.frozen and not procfs.runs(task.tree.starter.stand_in)
                self._tell_of_start(task, task.tree.starter.path if blocked else task.told_waiting)
            task.check()
            if task.beyond_reach:
                self._reaper.abandon(task.tree)
                self._finish(task)
        self._listener.check(readers_cut_off=self.fenced)
        while self._signalled and self._signalled[0][0] <= time.monotonic():
            self._shell.send(self._signalled.popleft()[1])

    def listen(self) -> None:
        while self.listen_at <= time.monotonic():
            self._listen_to(next(iter(self._unheard)))

    def measure(self) -> None:
        self._isolator.memory.killed_lately()
        settled = [
            task
            for task in self.running.values()
            if not (task.helper or task.starting) and task.run_seconds > _LOADING_SECONDS
        ]
        for task in settled:
            if used := task.measure():
                self._shell.send(used, _START_NEWS_SECONDS)
        self._rank_for_kills([task for task in settled if not task.runner])

    def kill_all(self) -> None:
        for task in self.running.values():
            task.stop("evicted", grace_seconds=0)
        # A runner that was killed would leave its container behind.
        runners = [task.runner for task in self.running.values() if task.runner]
        deadline = time.monotonic() + KILL_WAIT_SECONDS
        while not all(runner.empty for runner in runners) and time.monotonic() < deadline:
            time.sleep(0.005)
            self._reaper.reap()
        deadline = time.monotonic() + _QUIT_SECONDS
        while procfs.own_children() and time.monotonic() < deadline:
            self._reaper.clear()
            time.sleep(0.005)
            self._reaper.reap()

    def _still_running(self, key: str) -> KeptTask | None:
        """It may have ended by itself already, and then that is its result."""
        if key in self.running:
            self.reap()
        return self.running.get(key)

    def _rank_for_kills(self, tasks: list[KeptTask]) -> None:
        if len(tasks) < 2:
            return
        footprints = [task.footprint() for task in tasks]
        for task, value in zip(tasks, self._isolator.memory.adjustments(footprints), strict=True):
            if abs(value - (task.oom_score_adj or 0)) >= _LEAST_ADJUSTMENT:
                task.oom_score_adj = value
                task.tree.set_oom_score_adj(value)

    def _begin_if_ready(self, task: KeptTask) -> None:
        if task.restorer:
            answer = task.restorer.answer or {}
            if failure := answer.get("failure"):
                task.stop("cannot_restore", failure)
            self._shell.check_lease()
            if not answer or task.stopping or task.tree.starter or task.tree.exit_code is not None:
                return
            task.tree.take_restored(answer["pid"])
            self._isolator.rank_restored(task)
        if not task.tree.starter:
            task.begin()
            self._tell_of_start(task, "")

    def _tell_of_start(self, task: KeptTask, waiting_for: str) -> None:
        if task.restorer:
            return
        if not task.told_started:
            task.told_started = True
            self._shell.send(protocol.Started(task.key), _START_NEWS_SECONDS)
        if waiting_for != task.told_waiting:
            task.told_waiting = waiting_for
            self._shell.send(protocol.Waiting(task.key, waiting_for))

    def _start(self, order: protocol.Spawn) -> protocol.Exited | None:
        """Returns its exit if it could not be started."""
        try:
            if self.fenced and not order.channel:
                raise CannotStart("no_room", "the node's lease had run out")
            task = self.running[order.key] = self._isolator.start(order)
        except CannotStart as failure:
            return protocol.Exited(order.key, failure.kind, failure.detail, failure.exit_code)
        if task.restorer:
            task.restorer.listen(self._poller, functools.partial(self._begin_if_ready, task))
        if task.console_ends:
            self.consoles.add("", task.console_ends, task, task.tree)
        self._unheard[task] = None
        return None

    def _listen_to(self, task: KeptTask) -> None:
        del self._unheard[task]
        for capture in task.captures:
            self._listener.listen_to(capture)

    def _finish(self, task: KeptTask) -> None:
        del self.running[task.key]
        self.consoles.task_ended(task)
        if not (task.tree.failure or task.told_started):
            self._tell_of_start(task, task.told_waiting)
        exited = task.result(self._isolator.memory.killed_lately)
        self._isolator.release(task)
        self._shell.check_lease()
        by_itself = exited.kind == "exited"
        signalled = by_itself and exited.exit_code in SHUTDOWN_CODES and not task.helper
        successor = refusal = None
        if by_itself and not (signalled or self.fenced) and task.undisturbed:
            successor = self._followers.take_next(task.order.behind or task.key)
        if successor:
            # Its core stands idle until now, and the rest can be done while the successor starts.
            exited.successor, refusal = successor.key, self._start(successor)
        heard = task not in self._unheard
        self._unheard.pop(task, None)
        for capture in task.captures:
            if heard:
                self._listener.forget(capture)
            capture.close()
        if exited.started:
            task.add_output(exited)
        if signalled:
            self.exits[exited.key] = exited
            self._signalled.append((time.monotonic() + SHUTDOWN_SECONDS, exited))
            return
        self._announce(exited, keep=not task.helper)
        if refusal:
            self._announce(refusal, keep=True)
        elif successor and exited.stdout_bytes + exited.stderr_bytes >= _PIPE_BYTES:
            self._listen_to(self.running[successor.key])

    def _announce(self, exited: protocol.Exited, *, keep: bool) -> None:
        if keep:
            self.exits[exited.key] = exited
        self._shell.send(exited, _CONVOY_NEWS_SECONDS if exited.successor else 0.0)

    def _apply_holds(self, task: KeptTask) -> None:
        if task.held and task.runs_despite_hold:
            task.tree.lower_weight()
        held = task.held and not task.runs_despite_hold
        task.set_frozen(held or task.dump is not None or (self.fenced and not task.helper))
        self.consoles.task_changed(task)
