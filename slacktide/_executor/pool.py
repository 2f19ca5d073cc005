"""Decides which worker runs which call, and how many workers to have. One thread drives it."""

import contextlib
import itertools
import math
from collections import OrderedDict, defaultdict
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any, Protocol

from slacktide._executor.messages import ABANDONED
from slacktide.errors import Unreachable
from slacktide.results import TaskStatus
from slacktide.spec import TaskState

IDLE_SECONDS = 30.0
# So many in a row, with no worker left that did start, mean that none ever will.
_FAILED_STARTS = 3
# A thread that a call left behind, or a shrink, can keep a worker from exiting when it is told to.
LEAVING_SECONDS = 5.0

# A worker's stage and index.
Key = tuple[str, int]


@dataclass(slots=True, eq=False)
class Call:
    number: int
    future: Future[Any]
    # The function and its arguments, until a worker is free. Then the message that holds them.
    work: object


class PoolLine(Protocol):
    """This is what a pool needs of the line to one attempt of a worker."""

    key: Key
    attempt: int

    def call(self, call: Call) -> None: ...
    def acknowledge(self) -> None: ...
    def stop(self) -> None: ...


class WorkerSource(Protocol):
    """A source is what a pool asks for workers, and has cancel them."""

    def ask(self, stage: str, workers: int) -> None: ...
    def cancel(self, stage: str, indices: list[int]) -> None: ...
    def last_words(self, key: Key) -> str: ...


@dataclass(slots=True, eq=False)
class _Worker:
    key: Key
    idle_since: float
    launched: bool = False
    # The attempt that has said it is ready, and its latest line.
    attempt: int = 0
    dial: int = 0
    line: PoolLine | None = None
    # Attempts up to this one are over, whatever is still heard from them.
    over: int = 0
    call: Call | None = None
    node: str | None = None
    suspended: bool = False
    # Only a worker that found no program attached exits with ABANDONED of its own accord.
    was_left_alone: bool = False
    # When to cancel it, if it has been retired and has not gone by then.
    leave_by: float | None = None

    @property
    def retired(self) -> bool:
        return self.leave_by is not None


class WorkerPool:
    def __init__(self, cluster: WorkerSource, job: int, max_workers: int) -> None:
        self.broken: BrokenProcessPool | None = None
        self._cluster, self._job, self._max_workers = cluster, job, max_workers
        self._waiting = OrderedDict[int, Call]()
        self._workers: dict[Key, _Worker] = {}
        # How many workers each ask was for, while any of them is left.
        self._asks: dict[str, int] = {}
        self._ask_numbers = itertools.count(1)
        self._failed_starts = 0
        # Workers whose answer has arrived, and who have not been given another call yet.
        self._answered: list[_Worker] = []

    @property
    def has_calls(self) -> bool:
        return bool(self._waiting) or any(worker.call for worker in self._workers.values())

    @property
    def has_live_workers(self) -> bool:
        return any(worker.line and not worker.suspended for worker in self._workers.values())

    def add(self, call: Call) -> None:
        self._waiting[call.number] = call
        if self.broken:
            self.fail(self.broken)

    def withdraw(self, number: int) -> None:
        """That call's future was cancelled."""
        if call := self._waiting.pop(number, None):
            call.future.set_running_or_notify_cancel()

    def cancel_waiting(self) -> None:
        for call in list(self._waiting.values()):
            if call.future.cancel():
                self.withdraw(call.number)

    def fail(self, error: BrokenProcessPool) -> None:
        self.broken = self.broken or error
        calls = [worker.call for worker in self._workers.values() if worker.call]
        calls += filter(_start, self._waiting.values())
        self._waiting.clear()
        self._workers.clear()
        self._asks.clear()
        for call in calls:
            call.future.set_exception(self.broken)

    def reattached(self) -> list[str]:
        """Repeats the asks, and returns the stages that have workers."""
        for worker in self._workers.values():
            worker.was_left_alone = True
        for stage, workers in self._asks.items():
            self._cluster.ask(stage, workers)
        return list(self._asks)

    def wants(self, key: Key, now: float) -> bool:
        """Whether to launch a worker in its grant."""
        if not (worker := self._workers.get(key)) or worker.retired:
            return False
        others = sum(w.launched and _is_spare(w) for w in self._workers.values() if w is not worker)
        worker.launched = len(self._waiting) > others
        worker.idle_since = now
        if not worker.launched:
            worker.leave_by = now + LEAVING_SECONDS
        return worker.launched

    def ready(self, line: PoolLine, dial: int, now: float) -> None:
        """Each line has a thread of its own, so a later `dial` may be heard of first."""
        worker = self._workers.get(line.key)
        if worker is None or line.attempt <= worker.over:
            line.stop()
            return
        if line.attempt > worker.attempt:
            self._start_over(worker)
            worker.attempt, worker.over = line.attempt, line.attempt - 1
            worker.idle_since, self._failed_starts = now, 0
        elif dial < worker.dial:
            return
        worker.line, worker.dial = line, dial
        if worker.call:
            line.call(worker.call)
        elif worker.retired:
            line.stop()
        else:
            line.acknowledge()

    def hung_up(self, line: PoolLine) -> None:
        """Its worker keeps the call that it has, and gets no other until it dials again."""
        if (worker := self._workers.get(line.key)) and worker.line is line:
            worker.line = None

    def answered(self, key: Key, number: int, now: float) -> Future[Any] | None:
        """The future that awaits this answer, unless the call has gone to another worker."""
        worker = self._workers.get(key)
        if not (worker and worker.call and worker.call.number == number):
            return None
        future, worker.call, worker.idle_since = worker.call.future, None, now
        self._answered.append(worker)
        return future

    def observe(self, task: TaskStatus) -> None:
        if not (worker := self._workers.get((task.stage, task.index))):
            return
        worker.node, worker.suspended = task.node, task.state is TaskState.SUSPENDED
        if task.state.ended:
            self._bury(worker, task)
            return
        worker.over = max(worker.over, task.attempts - (task.state is not TaskState.PENDING))
        if worker.over >= worker.attempt:
            self._start_over(worker)

    def stop_workers(self) -> None:
        for worker in self._workers.values():
            worker.leave_by = math.inf
            if worker.line:
                worker.line.stop()

    def balance(self, now: float) -> None:
        spare = [worker for worker in self._workers.values() if _is_spare(worker)]
        # The most recently used go first, so that a pool that is too large can shrink.
        for worker in sorted(spare, key=lambda worker: -worker.idle_since):
            if worker.line and not worker.suspended and (call := self._next_call()):
                worker.call = call
                worker.line.call(call)
        for worker in self._answered:
            if worker.line and not worker.call:
                worker.line.acknowledge()
        self._answered.clear()
        spare = [worker for worker in spare if not worker.call]
        if self._waiting:
            _retire([worker for worker in spare if worker.suspended], now)
            self._grow(len(self._waiting) - sum(map(_is_spare, spare)), now)
        else:
            # A frozen call must not wait for the cores of its idle neighbours.
            full = {w.node for w in self._workers.values() if w.suspended and w.call}
            _retire([w for w in spare if now - w.idle_since >= IDLE_SECONDS or w.node in full], now)
        self._cancel_overdue(now)

    def _next_call(self) -> Call | None:
        while self._waiting:
            if _start(call := self._waiting.popitem(last=False)[1]):
                return call
        return None

    def _grow(self, short: int, now: float) -> None:
        room = self._max_workers - len(self._workers)
        if short <= 0 or room <= 0 or self._failed_starts >= _FAILED_STARTS:
            return
        # A job has a limited number of asks, so each at least doubles the pool.
        count = min(room, max(short, len(self._workers)))
        stage = f"workers-{next(self._ask_numbers)}"
        self._asks[stage] = count
        for index in range(1, count + 1):
            self._workers[stage, index] = _Worker((stage, index), now)
        self._cluster.ask(stage, count)

    def _cancel_overdue(self, now: float) -> None:
        overdue = defaultdict[str, list[_Worker]](list)
        for worker in self._workers.values():
            if worker.leave_by is not None and worker.leave_by <= now:
                overdue[worker.key[0]].append(worker)
        with contextlib.suppress(Unreachable):
            for stage, group in overdue.items():
                self._cluster.cancel(stage, [worker.key[1] for worker in group])
                for worker in group:
                    worker.leave_by = math.inf

    def _start_over(self, worker: _Worker) -> None:
        """Its attempt is certainly over, through no fault of the call's."""
        if call := worker.call:
            self._waiting[call.number] = call
            self._waiting.move_to_end(call.number, last=False)
        worker.call = worker.line = None

    def _bury(self, worker: _Worker, task: TaskStatus) -> None:
        del self._workers[worker.key]
        if all(stage != task.stage for stage, _ in self._workers):
            del self._asks[task.stage]
        fate = f"worker {task.index} of stage {task.stage} in job {self._job}: {task.detail}"
        abandoned = task.exit_code == ABANDONED and worker.was_left_alone
        if worker.call and not abandoned:
            worker.call.future.set_exception(BrokenProcessPool(f"the call died with {fate}"))
        else:
            self._start_over(worker)
        if worker.attempt:
            self._failed_starts = 0
        elif task.state in (TaskState.FAILED, TaskState.SUCCEEDED) and not abandoned:
            self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS and not any(
            other.launched for other in self._workers.values()
        ):
            last_words = self._cluster.last_words(worker.key)
            self.fail(BrokenProcessPool(f"no worker can start: {fate}\n{last_words}".strip()))


def _retire(workers: list[_Worker], now: float) -> None:
    for worker in workers:
        worker.leave_by = now
        if worker.line and not worker.suspended:
            worker.leave_by += LEAVING_SECONDS
            worker.line.stop()


def _is_spare(worker: _Worker) -> bool:
    return not (worker.call or worker.retired)


def _start(call: Call) -> bool:
    """False if it was cancelled. One that lost its worker is running already."""
    return call.future.running() or call.future.set_running_or_notify_cancel()
