"""Decides which worker runs which call, and how many workers to have. One thread drives it."""

import contextlib
import itertools
import math
import sys
import threading
from collections import OrderedDict, defaultdict
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any, Protocol

from slacktide._executor.calls import Call, CallDurations
from slacktide._executor.messages import ABANDONED, BATCH_SECONDS, Work
from slacktide.errors import Unreachable
from slacktide.results import TaskStatus
from slacktide.spec import TaskState

IDLE_SECONDS = 30.0
# So many in a row, with no worker left that did start, mean that none ever will.
_FAILED_STARTS = 3
# A thread that a call left behind, or a shrink, can keep a worker from exiting when it is told to.
LEAVING_SECONDS = 5.0
# A batch tells its worker to forget the last one, so a message for that alone waits this long.
ACKNOWLEDGE_SECONDS = 0.01
_MAX_BATCH = 500
# Calls travel singly for this long after a cancel. To cancel one in a batch means waiting for its
# worker, so a loop that cancels them all would never catch up with the batches.
_SINGLY_SECONDS = 0.1

# A worker's stage and index.
Key = tuple[str, int]


@dataclass(slots=True, eq=False)
class Batch:
    # By ticket.
    works: dict[int, Work]
    # The first line that carries the batch packs it, and a later one sends the same bytes.
    content: bytes | None = None
    packing: threading.Lock = field(default_factory=threading.Lock)


class PoolLine(Protocol):
    """This is what a pool needs of the line to one attempt of a worker."""

    key: Key
    attempt: int

    def call(self, batch: Batch) -> None: ...
    def acknowledge(self) -> None: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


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
    batch: Batch | None = None
    # Those of its batch that it has yet to answer, by ticket. The first is under way.
    calls: OrderedDict[int, Call] = field(default_factory=OrderedDict)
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
    def __init__(
        self, cluster: WorkerSource, job: int, max_workers: int, *, sends_ahead: bool = True
    ) -> None:
        self.broken: BrokenProcessPool | None = None
        self._cluster, self._job, self._max_workers = cluster, job, max_workers
        self._max_batch = _MAX_BATCH if sends_ahead else 1
        self._durations = CallDurations()
        self._tickets = itertools.count(1)
        self._waiting = OrderedDict[int, Call]()
        self._cancels_waiting = False
        self._has_met_cancel, self._singly_until = False, -math.inf
        self._workers: dict[Key, _Worker] = {}
        # How many workers each ask was for, while any of them is left.
        self._asks: dict[str, int] = {}
        self._ask_numbers = itertools.count(1)
        self._failed_starts = 0
        # Workers whose answers have arrived, and who have not been given another batch yet.
        self._answered: set[_Worker] = set()

    @property
    def has_calls(self) -> bool:
        return bool(self._waiting) or any(worker.calls for worker in self._workers.values())

    @property
    def owes_acknowledgements(self) -> bool:
        return bool(self._answered)

    @property
    def has_live_workers(self) -> bool:
        return any(map(_is_live, self._workers.values()))

    def add(self, call: Call) -> None:
        self._waiting[call.number] = call
        if self.broken:
            self.fail(self.broken)

    def withdraw(self, number: int) -> None:
        """That call's future was cancelled."""
        self._has_met_cancel = True
        if call := self._waiting.pop(number, None):
            call.future.set_running_or_notify_cancel()

    def cancel_waiting(self) -> None:
        """Those that are handed back later are cancelled too."""
        self._cancels_waiting = True
        for call in list(self._waiting.values()):
            if call.future.cancel():
                self.withdraw(call.number)

    def fail(self, error: BrokenProcessPool) -> None:
        self.broken = self.broken or error
        calls = [call for worker in self._workers.values() for call in worker.calls.values()]
        calls += [call for call in self._waiting.values() if call.future.send(ahead=False)]
        self._waiting.clear()
        self._workers.clear()
        self._asks.clear()
        for call in calls:
            call.future.start()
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
        if worker.batch:
            line.call(worker.batch)
        elif worker.retired:
            line.stop()
        else:
            line.acknowledge()

    def hung_up(self, line: PoolLine) -> None:
        """Its worker keeps the calls that it has, and gets no others until it dials again."""
        if (worker := self._workers.get(line.key)) and worker.line is line:
            worker.line = None

    def answered(self, key: Key, ticket: int, took: float | None, now: float) -> Future[Any] | None:
        """The future that awaits this answer, unless the call has gone to another worker."""
        worker = self._workers.get(key)
        if not (worker and (call := worker.calls.pop(ticket, None))):
            return None
        if took is not None:
            self._durations.note(call, took)
        call.future.start()
        self._has_met_cancel |= call.future.is_unwanted
        worker.idle_since = now
        self._move_on(worker)
        return call.future

    def handed_back(self, key: Key, ticket: int) -> None:
        if (worker := self._workers.get(key)) and ticket in worker.calls:
            self._take_back(worker, [later for later in worker.calls if later >= ticket])
            self._move_on(worker)

    def died(self, line: PoolLine, ticket: int) -> None:
        """The job's stream will say how. The worker does not end before its line is closed."""
        worker = self._workers.get(line.key)
        if worker and worker.over < line.attempt == worker.attempt:
            self._take_back(worker, [other for other in worker.calls if other != ticket])
            worker.line, worker.dial = None, sys.maxsize
            self._move_on(worker)
        line.close()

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
        most = self._largest_batch(now)
        # The most recently used go first, so that a pool that is too large can shrink.
        for worker in sorted(filter(_is_live, spare), key=lambda worker: -worker.idle_since):
            self._send_batch(worker, most)
        for worker in [w for w in self._answered if now - w.idle_since >= ACKNOWLEDGE_SECONDS]:
            self._answered.remove(worker)
            if worker.line:
                worker.line.acknowledge()
        spare = [worker for worker in spare if not worker.calls]
        if self._waiting:
            _retire([worker for worker in spare if worker.suspended], now)
            self._grow(len(self._waiting) - sum(map(_is_spare, spare)), now)
        else:
            # A frozen call must not wait for the cores of its idle neighbours.
            full = {w.node for w in self._workers.values() if w.suspended and w.calls}
            _retire([w for w in spare if now - w.idle_since >= IDLE_SECONDS or w.node in full], now)
        self._cancel_overdue(now)

    def _largest_batch(self, now: float) -> int:
        if self._has_met_cancel:
            self._has_met_cancel, self._singly_until = False, now + _SINGLY_SECONDS
        # Each gets at most its share, so that the last calls are spread too.
        live = sum(_is_live(worker) and not worker.retired for worker in self._workers.values())
        share = math.ceil(len(self._waiting) / max(live, 1))
        return min(share, 1 if now < self._singly_until else self._max_batch)

    def _send_batch(self, worker: _Worker, most: int) -> None:
        calls, seconds = worker.calls, 0.0
        while self._waiting and len(calls) < most:
            call = next(iter(self._waiting.values()))
            expected = self._durations.expected(call)
            if calls and seconds + expected >= BATCH_SECONDS:
                break
            del self._waiting[call.number]
            if call.future.send(ahead=bool(calls)):
                calls[next(self._tickets)] = call
                seconds += expected
        if calls and worker.line:
            worker.batch = Batch({ticket: call.work for ticket, call in calls.items()})
            worker.line.call(worker.batch)
            self._answered.discard(worker)

    def _move_on(self, worker: _Worker) -> None:
        """A worker hands a call back before it answers the one in front, or else starts it."""
        if worker.calls:
            next(iter(worker.calls.values())).future.start()
        else:
            worker.batch = None
            self._answered.add(worker)

    def _take_back(self, worker: _Worker, tickets: list[int]) -> None:
        for call in [worker.calls.pop(ticket) for ticket in reversed(tickets)]:
            self._waiting[call.number] = call
            self._waiting.move_to_end(call.number, last=False)
            call.future.take_back()
            self._has_met_cancel |= call.future.is_unwanted
            if self._cancels_waiting and call.future.cancel():
                self.withdraw(call.number)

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
                    # No event tells of the end of a task that never had a grant.
                    if not worker.launched:
                        self._drop(worker)

    def _drop(self, worker: _Worker) -> None:
        del self._workers[worker.key]
        if all(stage != worker.key[0] for stage, _ in self._workers):
            del self._asks[worker.key[0]]

    def _start_over(self, worker: _Worker) -> None:
        """Its attempt is certainly over, and any of its calls may have started."""
        for call in worker.calls.values():
            call.future.start()
        self._take_back(worker, list(worker.calls))
        worker.batch = worker.line = None

    def _bury(self, worker: _Worker, task: TaskStatus) -> None:
        self._drop(worker)
        fate = f"worker {task.index} of stage {task.stage} in job {self._job}: {task.detail}"
        abandoned = task.exit_code == ABANDONED and worker.was_left_alone
        if not abandoned:
            _blame(worker.calls, fate)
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
    return not (worker.calls or worker.retired)


def _is_live(worker: _Worker) -> bool:
    return worker.line is not None and not worker.suspended


def _blame(calls: dict[int, Call], fate: str) -> None:
    if len(calls) == 1:
        calls.popitem()[1].future.set_exception(BrokenProcessPool(f"the call died with {fate}"))
    for call in calls.values():
        call.is_suspect = True
