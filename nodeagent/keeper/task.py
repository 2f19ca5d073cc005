"""One running task: its clock, its limits, and how it is brought to an end."""

import time

from nodeagent.keeper.container import Runner
from nodeagent.keeper.protocol import PASSED_ITS_LIMIT, Exited, Spawn, Used, Warn, lease_clock
from nodeagent.keeper.spawn import Child
from nodeagent.keeper.tree import Containment, ProcessTree

# For what a command leaves behind when it ends.
_LEFTOVER_GRACE_SECONDS = 5.0
_NODE_RAN_OUT = "out of memory: the node had none left"


class Task:
    def __init__(self, order: Spawn, child: Child, processes: ProcessTree) -> None:
        self.key = order.key
        self.leader = order.behind or order.key
        self.note = order.note
        self.helper = bool(order.channel)
        self.streams = child.stdout, child.stderr
        self.captures = [capture for capture in self.streams if capture]
        self.runner = Runner(child.runner, processes) if child.runner else None
        self.processes: Containment = self.runner or processes
        # By the agent. The lease freezes it too.
        self.held = False
        self.last_used: Used | None = None
        self._child = child
        self._tree = processes
        self._time_limit = order.time_limit_seconds
        self._memory_limit = order.memory_limit_bytes
        self._grace_seconds = order.grace_seconds
        self._earlier_run_seconds = 0.0
        self._running_since: float | None = child.since
        self._freeze_again = False
        # The kind and detail of the stop, which may have come too late to be why it ended.
        self._cause: tuple[str, str] | None = None
        self._kill_at: float | None = None
        self._warning: Warn | None = None
        self._warned_in_time = False

    @property
    def stopping(self) -> bool:
        return self._kill_at is not None

    @property
    def frozen(self) -> bool:
        return self._running_since is None

    @property
    def undisturbed(self) -> bool:
        return not (self.held or self._warning or self._cause)

    @property
    def run_seconds(self) -> float:
        since = self._running_since
        return self._earlier_run_seconds + (0.0 if since is None else time.monotonic() - since)

    @property
    def needs_checks(self) -> bool:
        limited = self._time_limit is not None or self._memory_limit is not None
        due = self.stopping or self._freeze_again or self._warning is not None
        return due or (limited and not self.frozen)

    def set_frozen(self, frozen: bool) -> None:
        if frozen == self.frozen:
            return
        self._earlier_run_seconds = self.run_seconds
        self._running_since = None if frozen else time.monotonic()
        self._freeze_again = frozen
        if self.stopping:
            self.processes.kill()
        elif frozen:
            self.processes.freeze()
        else:
            self.processes.thaw()

    def stop(self, kind: str, detail: str = "", *, at_once: bool = False) -> None:
        if not self.stopping:
            self._cause = kind, detail
            self._end(0.0 if at_once else self._grace_seconds)
        elif at_once:
            self._end(0.0)

    def warn(self, warning: Warn) -> None:
        if self._warning is None:
            self._warned_in_time = not self._tree.command_is_over
            self.processes.warn(warning.signal)
        if self._warning is None or warning.stop_at < self._warning.stop_at:
            self._warning = warning

    def check(self) -> None:
        if self._kill_at is not None:
            if time.monotonic() >= self._kill_at:
                self.processes.kill()
        elif self._warning and (self.frozen or lease_clock() >= self._warning.stop_at):
            self.stop("evicted", self._warning.detail)
        elif self.frozen:
            # One of its threads may have been forking as the signal arrived.
            self.processes.freeze()
            self._freeze_again = False
        elif self._time_limit is not None and self.run_seconds >= self._time_limit:
            self.stop("time_limit", f"it reached its time limit of {self._time_limit:,g} s")
        elif detail := self._memory_excess():
            self.stop("out_of_memory", detail, at_once=True)

    def measure(self) -> Used | None:
        """None if there is nothing new."""
        self.processes.measure()
        if self.processes.cpu_seconds is None:
            return None
        used = Used(self.key, self.processes.cpu_seconds, self.processes.peak_bytes or 0)
        before, self.last_used = self.last_used, used
        return None if used == before else used

    def end_leftovers(self) -> None:
        if self.processes.exit_code is not None and not self.stopping:
            self._end(min(self._grace_seconds, _LEFTOVER_GRACE_SECONDS))

    def result(self) -> Exited:
        exited = Exited(self.key, "exited", "", self.processes.exit_code, True, self.run_seconds)
        if self.runner:
            verdict = self.runner.verdict()
            exited.exit_code, exited.stray = verdict.exit_code, not self.runner.removed_container
            stop = None if verdict.unprompted else self._cause
            exited.kind, exited.detail = stop or (verdict.kind, verdict.detail)
        else:
            self._tree.measure_last()
            if self._cause and not self._tree.ended_unprompted:
                exited.kind, exited.detail = self._cause
            if self._tree.starved and exited.kind == "exited":
                if detail := self._memory_excess():
                    exited.kind, exited.detail = "out_of_memory", detail
                elif exited.exit_code:
                    advice = "" if self._memory_limit else "; reserve what it needs with --memory"
                    exited.kind, exited.detail = "out_of_memory", _NODE_RAN_OUT + advice
        exited.started_at = self._child.since
        exited.cpu_seconds = self.processes.cpu_seconds
        exited.peak_memory_bytes = self.processes.peak_bytes
        if self._warning and self._warned_in_time and exited.kind == "exited" and exited.exit_code:
            exited.kind, exited.detail = "evicted", self._warning.detail
        if out := self._child.stdout:
            exited.stdout_bytes, exited.stdout_tail = out.size, out.tail.decode("latin-1")
        if err := self._child.stderr:
            exited.stderr_bytes, exited.stderr_tail = err.size, err.tail.decode("latin-1")
        return exited

    def _memory_excess(self) -> str:
        if self._memory_limit is None or not self.processes.exceeds(self._memory_limit):
            return ""
        return f"{PASSED_ITS_LIMIT} of {self._memory_limit / 2**20:,g} MiB"

    def _end(self, grace_seconds: float) -> None:
        if self.frozen or not grace_seconds:
            self._kill_at = time.monotonic()
            self.processes.kill()
        else:
            self._kill_at = time.monotonic() + grace_seconds
            self.processes.terminate()
