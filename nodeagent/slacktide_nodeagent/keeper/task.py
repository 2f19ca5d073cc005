"""One running task: its clock, its limits, and how it is brought to an end."""

import signal
import time
from collections.abc import Callable
from typing import Any

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.apptainer import without_apptainer
from slacktide_nodeagent.keeper.container import Runner
from slacktide_nodeagent.keeper.dumping import TaskDump
from slacktide_nodeagent.keeper.leftovers import LeftoverWait
from slacktide_nodeagent.keeper.memory import Footprint
from slacktide_nodeagent.keeper.process_tree import KILLED_CODE, ProcessTree
from slacktide_nodeagent.keeper.protocol import (
    PASSED_ITS_LIMIT,
    Exited,
    Signal,
    Spawn,
    Used,
    Warn,
    lease_clock,
)
from slacktide_nodeagent.keeper.streams import TaskStreams

# For what a command leaves behind when it ends.
_LEFTOVER_GRACE_SECONDS = 5.0
# A start that is under way has this long to finish, so that the command gets its grace.
_START_GRACE_SECONDS = 0.5
_DYING_SECONDS = 3.0
_NODE_RAN_OUT = "out of memory: the node had none left"
# The kernel's own cost of a process may pass a smaller limit, and then no kill is counted for it.
_LEAST_TO_START_BYTES = 2**20
# Whoever shuts a node down may signal all its processes, in any order.
SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
SHUTDOWN_CODES = {128 + number for number in SHUTDOWN_SIGNALS}


class KeptTask:
    def __init__(
        self,
        order: Spawn,
        streams: TaskStreams,
        tree: ProcessTree,
        since: float,
        oom_score_adj: int | None,
    ) -> None:
        self.order = order
        self.key = order.key
        self.note = order.note
        self.helper = bool(order.channel)
        self.since = since
        self.oom_score_adj = oom_score_adj
        # Until the keeper has taken note that its start is over.
        self.starting = True
        # What the agent has been told. The exit of a predecessor says that a task has started.
        self.told_started = bool(order.behind)
        self.told_waiting = ""
        self.streams = streams.stdout, streams.stderr
        self.captures = streams.captures
        self.console_ends = streams.console
        self.runner = Runner(streams.runner, tree) if streams.runner else None
        self.processes = self.runner or tree
        # Whether the agent wants it frozen. The end of the lease freezes it too.
        self.held = False
        # It is to have its grace even if it is held.
        self.runs_despite_hold = False
        # It has one until it has been restored, and meanwhile only that helper may touch it.
        self.restorer = streams.restorer
        self.dump: TaskDump | None = None
        self.receipt: dict[str, Any] | None = None
        self.last_used: Used | None = None
        self.tree = tree
        self._earlier_run_seconds = 0.0
        self._running_since: float | None = since
        self._freeze_again = False
        # The kind and detail of the stop, which may have come too late to be why it ended.
        self._cause: tuple[str, str] | None = None
        self._kill_at: float | None = None
        self._grace_left = 0.0
        self._stop_signal: int = signal.SIGTERM
        self._unsent_signals: list[Signal] = []
        self._warning: Warn | None = None
        self._warned_in_time = False
        self._leftover_wait: LeftoverWait | None = None

    @property
    def stopping(self) -> bool:
        return self._kill_at is not None

    @property
    def frozen(self) -> bool:
        return self._running_since is None

    @property
    def undisturbed(self) -> bool:
        counts_as_failure = self.order.max_failures and self.tree.exit_code
        return not (self.held or self._warning or self._cause or counts_as_failure)

    @property
    def run_seconds(self) -> float:
        since = None if self.restorer else self._running_since
        return self._earlier_run_seconds + (0.0 if since is None else time.monotonic() - since)

    @property
    def needs_checks(self) -> bool:
        limits = self.order.time_limit_seconds, self.order.memory_limit_bytes
        due = self.starting or self.stopping or self._freeze_again or self._warning is not None
        watched = limits != (None, None) or self._leftover_wait is not None
        due = due or bool(self.dump and self.dump.under_way)
        return due or (watched and not self.frozen)

    @property
    def beyond_reach(self) -> bool:
        """It was killed a while ago, but the kernel keeps it waiting for something."""
        overdue = self._kill_at is not None and time.monotonic() > self._kill_at + _DYING_SECONDS
        return overdue and self.tree.doomed

    def begin(self) -> None:
        """The command runs, so what was ordered meanwhile is done to it."""
        self.starting = False
        if self.restorer:
            self._release(self.restorer.answer or {})
        if self._warning:
            self.processes.warn(self._warning.signal)
        if self.stopping:
            self._end(self._grace_left)
        elif self.frozen:
            self.processes.freeze()
        if self._unsent_signals:
            self._send_signals()

    def set_frozen(self, frozen: bool) -> None:
        if frozen == self.frozen:
            return
        self._earlier_run_seconds = self.run_seconds
        self._running_since = None if frozen else time.monotonic()
        self._freeze_again = frozen
        if self.stopping:
            self._kill()
        elif self.restorer:
            return
        elif frozen:
            self.processes.freeze()
        else:
            self.processes.thaw()
            self._send_signals()

    def stop(
        self,
        kind: str,
        detail: str = "",
        grace_seconds: float | None = None,
        number: int = signal.SIGTERM,
    ) -> None:
        grace_seconds = self.order.grace_seconds if grace_seconds is None else grace_seconds
        if self._kill_at is None:
            self._cause, self._stop_signal = (kind, detail), number
            self._end(grace_seconds)
        elif grace_seconds:
            self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)
        else:
            self._end(0.0)

    def send_signal(self, order: Signal) -> None:
        if order not in self._unsent_signals:
            self._unsent_signals.append(order)
        self._send_signals()

    def warn(self, warning: Warn) -> None:
        if self._warning is None:
            self._warned_in_time = self.starting or not self.tree.command_is_over
            if not self.starting:
                self.processes.warn(warning.signal)
        if self._warning is None or warning.stop_at < self._warning.stop_at:
            self._warning = warning

    def check(self) -> None:
        time_limit = self.order.time_limit_seconds
        if self._kill_at is not None:
            if time.monotonic() >= self._kill_at:
                self._kill()
        elif line := self.restorer or (self.dump and self.dump.under_way and self.dump.line):
            line.check()
        elif self._warning and (self.frozen or lease_clock() >= self._warning.stop_at):
            self.stop("evicted", self._warning.detail)
        elif self.frozen:
            # One of its threads may have been forking as the signal arrived.
            self.processes.freeze()
            self._freeze_again = False
        elif (
            time_limit is not None
            and self.run_seconds + self.order.earlier_run_seconds >= time_limit
        ):
            detail = f"it reached its time limit of {time_limit:,g} s"
            waiting = self.told_waiting and f" while it waited for {self.told_waiting}"
            self.stop("time_limit", detail + waiting)
        elif not self.starting and (detail := self._memory_excess()):
            self.stop("out_of_memory", detail, grace_seconds=0)
        else:
            self.end_leftovers()

    def measure(self) -> Used | None:
        """None if there is nothing new."""
        self.processes.measure()
        if self.tree.starved and not self.stopping:
            # The rest would go on without the process that was killed, and might even succeed.
            self.stop(*self._starvation(), grace_seconds=0)
        if self.processes.cpu_seconds is None:
            return None
        used = Used(self.key, self.processes.cpu_seconds, self.processes.peak_bytes or 0)
        before, self.last_used = self.last_used, used
        return None if used == before else used

    def stop_for_the_nodes_memory(self) -> None:
        """It ends as if the kernel had killed it."""
        # Frozen, it cannot grow while it is measured.
        self.processes.freeze()
        self.processes.measure()
        self.stop(*self._starvation(), grace_seconds=0)

    def footprint(self) -> Footprint:
        return Footprint(self.order.reserved_memory_bytes, self.tree.scattered_bytes())

    def end_leftovers(self) -> None:
        """Once the command has exited, and what it left has had its time."""
        if self.tree.exit_code is None or self.runner or self.stopping:
            return
        if self.restorer:
            self._end(0.0)
            return
        self._leftover_wait = self._leftover_wait or LeftoverWait(self.captures, self.run_seconds)
        # The kernel may have killed it for want of memory, which the rest then must give up too.
        killed = self.tree.exit_code == KILLED_CODE
        if killed or self._leftover_wait.is_over(self.tree.members(), self.run_seconds):
            self._end(min(self.order.grace_seconds, _LEFTOVER_GRACE_SECONDS))

    def result(self, node_killed_lately: Callable[[], bool]) -> Exited:
        """Call this once, when nothing is left of it."""
        if self.dump:
            self.dump.end_helper()
            self.dump.line.close()
        if self.restorer:
            answer = self.restorer.answer or self.restorer.read() or {}
            self.restorer.close()
            failure = answer.get("failure", "it was killed as it was restored")
            return Exited(self.key, *self._cause or ("cannot_restore", failure))
        exited = Exited(self.key, "exited", "", self.tree.exit_code, True, self.run_seconds)
        if self.runner:
            verdict = self.runner.verdict()
            exited.exit_code, exited.stray = verdict.exit_code, not self.runner.removed_container
            stop = None if verdict.unprompted else self._cause
            exited.kind, exited.detail = stop or (verdict.kind, verdict.detail)
        else:
            self.tree.measure_last()
            if self._cause and (self.tree.cut_short or not self.tree.ended_unprompted):
                exited.kind, exited.detail = self._cause
            elif self.tree.cut_short:
                exited.kind, exited.detail = self._death_at_start()
            elif self.tree.starved or (
                exited.exit_code == KILLED_CODE
                and not self.tree.has_memory_cgroup
                and node_killed_lately()
            ):
                exited.kind, exited.detail = self._starvation()
        if refusal := self.tree.failure:
            return Exited(self.key, refusal.kind, refusal.detail, refusal.exit_code)
        exited.started_at = self.since
        exited.receipt = self.receipt if (exited.kind, exited.detail) == self._cause else None
        exited.cpu_seconds = self.processes.cpu_seconds
        exited.peak_memory_bytes = self.processes.peak_bytes
        if self._warning and self._warned_in_time and exited.kind == "exited" and exited.exit_code:
            exited.kind, exited.detail = "evicted", self._warning.detail
        return exited

    def add_output(self, result: Exited) -> None:
        """Call this once its pipes have been emptied."""
        out, err = self.streams
        if out and out.size:
            result.stdout_bytes, result.stdout_tail = out.size, out.tail.decode("latin-1")
        if err and err.size:
            result.stderr_bytes, result.stderr_tail = err.size, err.tail.decode("latin-1")

    def _release(self, answer: dict[str, Any]) -> None:
        self.restorer, self.order.folders = None, answer["folders"]
        self.since = time.monotonic()
        if not self.frozen:
            self._running_since = self.since
            self.tree.thaw()

    def _send_signals(self) -> None:
        """They wait while it is frozen, since a SIGCONT would thaw it."""
        while self._unsent_signals and not (self.starting or self.frozen):
            order = self._unsent_signals.pop(0)
            if self.runner:
                self.runner.warn(order.signal)
            else:
                procfs.signal_each(self._addressees(order), order.signal)

    def _addressees(self, order: Signal) -> list[int]:
        members, command = self.tree.members(), self.tree.command
        if order.command_only:
            return [pid for pid in members if pid == command]
        members = without_apptainer(members)
        if order.other_sessions_only:
            return [pid for pid in members if procfs.session(pid) != command]
        return members

    def _death_at_start(self) -> tuple[str, str]:
        if (limit := self.order.memory_limit_bytes) is not None and limit < _LEAST_TO_START_BYTES:
            return "out_of_memory", _exceeded(limit)
        code = self.tree.exit_code or 0
        kind = "evicted" if code == KILLED_CODE or code in SHUTDOWN_CODES else "start_failed"
        return kind, f"the process that was starting it ended with code {code}"

    def _starvation(self) -> tuple[str, str]:
        """The kind and detail of the ending, when the kernel has killed for want of memory."""
        if detail := self._memory_excess():
            return "out_of_memory", detail
        used, reserved = self.tree.peak_bytes or 0, self.order.reserved_memory_bytes
        if used <= reserved or self.order.memory_limit_bytes is not None:
            return "crowded_out", f"{_NODE_RAN_OUT}, though this task kept to its reservation"
        sizes = f"{used / 2**20:,.0f} MiB with {reserved / 2**20:,.0f} MiB reserved"
        advice = "reserve what it needs with --memory"
        return "out_of_memory", f"{_NODE_RAN_OUT}, and this task used {sizes}; {advice}"

    def _memory_excess(self) -> str:
        """The kernel enforces a container's limit, and its runner reports that."""
        limit = None if self.runner else self.order.memory_limit_bytes
        return _exceeded(limit) if limit is not None and self.tree.exceeds(limit) else ""

    def _end(self, grace_seconds: float) -> None:
        if self.frozen or self.restorer or not grace_seconds:
            self._kill_at = time.monotonic()
            self._kill()
        elif self.starting:
            self._kill_at = time.monotonic() + min(grace_seconds, _START_GRACE_SECONDS)
            self._grace_left = grace_seconds
        else:
            self._kill_at = time.monotonic() + grace_seconds
            self.processes.terminate(self._stop_signal)

    def _kill(self) -> None:
        self._grace_left = 0.0
        if self.dump:
            self.dump.end_helper()
        else:
            # It may have been half way through saving itself.
            self.receipt = None
        (self.tree if self.starting else self.processes).kill()


def _exceeded(limit_bytes: int) -> str:
    return f"{PASSED_ITS_LIMIT} of {limit_bytes / 2**20:,g} MiB"
