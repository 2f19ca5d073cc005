"""The task log has a line for each move of a task, but sums up a flood of brief tasks."""

import math
from collections import Counter, defaultdict
from itertools import takewhile

import structlog

from slacktide._host.logging import stamp
from slacktide.spec import TaskState
from slacktide_jobmanager.records import JobRecord, Move, Reason
from slacktide_rm.monitoring.counters import PLACED

_WINDOW_SECONDS = 10.0
# In each window: how many attempts are logged however brief they are, and how many lines. Lines
# that give a reason are counted apart, so that routine ones never crowd them out.
_ATTEMPTS_IN_FULL = 20
_MAX_LINES = 2_000
_MAX_JOBS_SUMMED = 10
_BRIEF_SECONDS = 2.0
# The words for these are the server's own. A node's may quote a command, a path or a URL.
_OWN_WORDS = {
    None,
    Reason.CANCELLED,
    Reason.DEPENDENCY,
    Reason.DRAIN,
    Reason.EVICTED,
    Reason.JOB_TIME_LIMIT,
    Reason.MANAGER_LOST,
    Reason.NODE_LOST,
    Reason.PREEMPT,
    Reason.SHRINK,
}

log = structlog.get_logger()


class TaskLog:
    def __init__(self, *, everything: bool) -> None:
        self._everything = everything
        self._window_ends = -math.inf
        self._attempts = self._left_out = 0
        self._lines = Counter[bool]()
        # The moves of attempts that may yet prove brief, oldest first.
        self._held: dict[int, list[Move]] = {}
        self._brief = defaultdict[tuple[int, TaskState], int](int)

    def add(self, moves: list[Move], now: float) -> None:
        if now >= self._window_ends:
            self._sum_up()
            self._window_ends = now + _WINDOW_SECONDS
        for move in moves:
            self._take(move)
        old = takewhile(lambda held: held[1][0].at < now - _BRIEF_SECONDS, self._held.items())
        for attempt in [attempt for attempt, _ in old]:
            self._release(attempt)

    def job_ended(self, job: JobRecord) -> None:
        """Tasks that were never placed have no lines of their own."""
        if self._has_room(routine=False):
            counts = {state.value: count for state, count in job.counts.items()}
            log.info(f"job {job.state}", job=job.id, user=job.user, queue=job.queue, **counts)

    def close(self) -> None:
        for attempt in list(self._held):
            self._release(attempt)
        self._sum_up()

    def _take(self, move: Move) -> None:
        attempt = move.attempt.id if move.attempt else 0
        if held := self._held.get(attempt):
            if move.state is TaskState.RUNNING:
                held.append(move)
                return
            if move.state is TaskState.SUCCEEDED or _is_handed_back(move):
                del self._held[attempt]
                self._brief[move.job.id, move.state] += 1
                return
            self._release(attempt)
        elif move.before is TaskState.PENDING and move.state is TaskState.ASSIGNED:
            self._attempts += 1
            if self._attempts > _ATTEMPTS_IN_FULL and not self._everything:
                self._held[attempt] = [move]
                return
        self._write(move)

    def _release(self, attempt: int) -> None:
        for move in self._held.pop(attempt):
            self._write(move)

    def _has_room(self, *, routine: bool) -> bool:
        self._lines[routine] += 1
        has_room = self._everything or self._lines[routine] <= _MAX_LINES
        self._left_out += not has_room
        return has_room

    def _write(self, move: Move) -> None:
        if not self._has_room(routine=move.cause.reason is None):
            return
        attempt = move.attempt if PLACED & {move.before, move.state} else None
        is_over = attempt and move.state not in PLACED
        # One that is taken back before it starts gives up its number.
        taken_back = move.state in (TaskState.PENDING, TaskState.CANCELLED)
        is_numbered = attempt and not (taken_back and attempt.started_at is None)
        say = log.warning if move.state in (TaskState.FAILED, TaskState.LOST) else log.info
        say(
            f"task {_verb(move)}",
            time=stamp(move.at),
            job=move.job.id,
            stage=move.stage,
            task=move.index,
            node=attempt.node if attempt else None,
            attempt=move.number if is_numbered else None,
            user=move.job.user,
            queue=move.job.queue,
            reason=move.cause.reason,
            cause=move.cause.detail if move.cause.reason in _OWN_WORDS else None,
            exit_code=move.exit_code if is_over else None,
            run_seconds=round(attempt.run_seconds, 3) if attempt and is_over else None,
        )

    def _sum_up(self) -> None:
        jobs = list(dict.fromkeys(job for job, _ in self._brief))
        named = set(jobs[:_MAX_JOBS_SUMMED])
        sums = defaultdict[int | None, Counter[TaskState]](Counter)
        for (job, state), count in self._brief.items():
            sums[job if job in named else None][state] += count
        for key, counts in sums.items():
            log.info(
                "brief tasks",
                job=key,
                other_jobs=None if key else len(jobs) - len(named),
                succeeded=counts[TaskState.SUCCEEDED],
                declined=counts[TaskState.PENDING],
            )
        if self._left_out:
            log.warning("lines were left out; --log-level debug keeps all", lines=self._left_out)
        self._brief.clear()
        self._lines.clear()
        self._attempts = self._left_out = 0


def _is_handed_back(move: Move) -> bool:
    return move.state is TaskState.PENDING and move.cause.reason is Reason.DECLINED


def _verb(move: Move) -> str:
    if move.before is TaskState.SUSPENDED and move.state in PLACED:
        return "resumed"
    if move.state is TaskState.PENDING:
        return "requeued"
    return {TaskState.ASSIGNED: "placed", TaskState.RUNNING: "started"}.get(move.state, move.state)
