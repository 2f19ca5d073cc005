"""One scheduling pass."""

import enum
import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from scheduler.books import Books
from scheduler.decisions import Decision, Grant, Requeue, Resume
from scheduler.locality import Match
from scheduler.moving import Mover
from scheduler.nodes import Mask
from scheduler.placement import Choice
from scheduler.preemption import Preemptor
from scheduler.queues import Limit, Queue
from scheduler.resources import CORES, Shape
from scheduler.settings import LONG_QUEUE, Order
from scheduler.work import (
    NORMAL_PRIORITY,
    Allocation,
    BetterNodeWait,
    Demand,
    InputWait,
    Job,
    Request,
)

# A pass gives up after this many jobs that it cannot serve. The next one tries the first half
# again, and then goes on where this one stopped.
MAX_JOBS_PASSED = 200
MAX_GRANTS = 2_000
# How many tasks of one request may wait for better nodes before the rest take what is free.
_MAX_BOOKINGS = 256
# How far down the order to look for work that suits a node which a delayed job passed up.
_FILL_IN_DEPTH = 32


class _Outcome(enum.Enum):
    GRANTED = enum.auto()
    DELAYED = enum.auto()
    PASSED = enum.auto()
    # Passed, for a reason that holds for all later jobs of its kind.
    BLOCKED = enum.auto()


class _Turn(NamedTuple):
    """How far a pass has got with one job."""

    untried: deque[Request]
    blocked: set[Demand]


class Pass:
    def __init__(self, books: Books, now: float) -> None:
        self.decisions: list[Decision] = []
        # When a pass may decide something new though no event has come.
        self.wake_at = math.inf
        self._books = books
        self._policy = books.policy
        self._now = now
        self._grants = 0
        self._most_free = 0
        self._passed: list[Job] = []
        self._resumable: list[Allocation] = []
        self._turns: dict[Job, _Turn] = {}
        self._closed_lines: set[tuple[Queue, str]] = set()
        self._tried: set[Request] = set()
        self._unfit_to_fill_in: set[Job] = set()
        self._bookings: Counter[Request] = Counter()
        self._no_room: set[Shape] = set()
        self._preemptor = Preemptor(books, now)
        self._met_user_limit = False
        self._mover = Mover(books, now)

    def run(self) -> None:
        self._books.placement.begin_pass(self._now)
        self._restart_frozen()
        self._mover.begin()
        self._find_resumable()
        self._serve_backlog()
        self._find_resumable()
        self._resume(ahead_of=None)
        self._move_frozen(ahead_of=None)
        self._wake(self._mover.wake_at)
        self._mover.finish()
        self._wake(self._preemptor.note_deprived_queues())
        if self.decisions and (self._met_user_limit or self._preemptor.found_none):
            # A user's equal share grows with the queue's use, and a new loan may be reclaimed.
            self._wake(self._now)

    def _serve_backlog(self) -> None:
        backlog, swept = self._books.backlog, self._books.swept
        self._most_free = self._books.nodes.most_free_cores()
        narrowest = backlog.narrowest()
        wants_victims = self._preemptor.is_wanted
        while (self._most_free >= narrowest or wants_victims()) and (job := self._next()):
            if len(self._passed) >= MAX_JOBS_PASSED:
                swept += self._passed[MAX_JOBS_PASSED // 2 :]
                for job in self._passed[: MAX_JOBS_PASSED // 2]:
                    backlog.put_back(job)
                return
            if self._grants >= MAX_GRANTS:
                self._wake(self._now)
                break
            if self._visit(job) is _Outcome.DELAYED:
                self._fill_in()
        for job in (*self._passed, *swept):
            backlog.put_back(job)
        swept.clear()

    def _next(self) -> Job | None:
        return self._books.backlog.lines.first(self._closed_lines)

    def _visit(self, job: Job) -> _Outcome:
        """Start one task of the job, or else set the job aside for this pass."""
        if self._resumable:
            self._resume(ahead_of=job)
        if job not in self._turns:
            if self._mover.undecided:
                self._move_frozen(ahead_of=job)
            self._turns[job] = _Turn(deque(job.requests), set())
        untried, blocked = self._turns[job]
        outcome = _Outcome.PASSED
        while untried and len(blocked) < len(job.demands):
            request = untried[0]
            if request.count and not (blocked and request.demand in blocked):
                result = self._serve(request)
                if result is _Outcome.GRANTED:
                    return result
                if result is _Outcome.DELAYED:
                    outcome = result
                elif result is _Outcome.BLOCKED:
                    blocked.add(request.demand)
            self._tried.add(untried.popleft())
        self._books.backlog.set_aside(job, with_its_kind=len(blocked) == len(job.demands))
        self._passed.append(job)
        return outcome

    def _fill_in(self) -> None:
        """Offer the node that a delayed job passed up to long, local or much-awaited work."""
        backlog = self._books.backlog
        skipped: list[Job] = []
        while len(skipped) < _FILL_IN_DEPTH and (job := self._next()):
            if job in self._unfit_to_fill_in or not self._may_fill_in(job):
                self._unfit_to_fill_in.add(job)
                backlog.set_aside(job)
                skipped.append(job)
            elif self._visit(job) is _Outcome.GRANTED or len(self._passed) >= MAX_JOBS_PASSED:
                break
        for job in skipped:
            backlog.put_back(job)

    def _may_fill_in(self, job: Job) -> bool:
        return (
            job.priority > NORMAL_PRIORITY
            or job.starved
            or job.awaited
            or job.queue.name.rpartition(".")[2] == LONG_QUEUE
            or any(map(self._fills_in, islice(job.requests, _FILL_IN_DEPTH)))
        )

    def _fills_in(self, request: Request) -> bool:
        room = self._books.nodes.fits_now(request.shape)
        match = self._books.locality.match(request, room, self._policy, self._now)
        return request.awaited or (isinstance(match, Match) and match.local)

    def _serve(self, request: Request) -> _Outcome:
        books, job = self._books, request.job
        limits = books.limits(request)
        if limits:
            self._met_user_limit |= any(limit.user for limit in limits)
            self._drop_reservation(request)
            if job.starved:
                books.headroom.keep(request, limits)
            if self._shuts_out_every_task(request, limits):
                self._closed_lines.add((job.queue, job.user))
        elif (room := self._room_for(request)) is not None:
            match = books.locality.match(request, room, self._policy, self._now)
            if isinstance(match, Match):
                return self._place(request, match)
            self._drop_reservation(request)
            return self._delay(request, match) if match else _Outcome.PASSED
        if self._preempt_for(request, limits):
            return _Outcome.GRANTED
        if not limits and self._most_free and books.reservations.is_due(request, self._now):
            usable = books.willing(request, books.nodes.fits_when_empty(request.shape))
            if books.reservations.reserve_start(request, usable, self._now):
                self._wake(self._now)
        return _Outcome.BLOCKED if self._stands_for_its_kind(request, limits) else _Outcome.PASSED

    def _shuts_out_every_task(self, request: Request, limits: Sequence[Limit]) -> bool:
        """Whether these limits would stop even the narrowest task of its user in its queue."""
        books = self._books
        wider_by = request.shape.millicores - books.backlog.narrowest()
        return (
            any(x.resource == CORES and x.excess > wider_by and not x.kept_for for x in limits)
            and not self._preemptor.is_wanted()
            # A holder must have its turn, to give up the node that it cannot use.
            and all(h.job.queue is not request.job.queue for h in books.reservations.by_holder)
        )

    def _stands_for_its_kind(self, request: Request, limits: Sequence[Limit]) -> bool:
        """Whether a request that found no place shows that later ones of its demand find none."""
        reservations, shape = self._books.reservations, request.shape
        if request.refusals or self._bookings[request]:
            return False
        if reservations.has_untried_holder(shape, self._tried):
            return False
        no_room = limits or shape.millicores > self._most_free or shape in self._no_room
        if no_room and not self._preemptor.has_right(request, limits):
            return True
        return not reservations.is_nearly_short_enough(request, self._now)

    def _room_for(self, request: Request) -> Mask | None:
        shape = request.shape
        if shape.millicores > self._most_free or shape in self._no_room:
            return None
        fits = self._books.nodes.fits_now(shape)
        if not fits.any():
            self._no_room.add(shape)
            return None
        room = self._books.usable(request, fits, self._now)
        return room if room is fits or room.any() else None

    def _delay(self, request: Request, wait: InputWait) -> _Outcome:
        request.input_wait = wait
        self._wake(wait.until)
        return _Outcome.DELAYED

    def _place(self, request: Request, match: Match) -> _Outcome:
        """Each task in turn takes a free node or books a busy one, until one takes a free node."""
        while request.count > self._bookings[request]:
            busy = None if match.narrowed else self._worth_waiting_for(request, match.nodes)
            choice = self._books.placement.choose(request, match.nodes, busy)
            if not choice.wait:
                self._grant(request, match, choice)
                return _Outcome.GRANTED
            since = request.better_node_wait.since if request.better_node_wait else self._now
            request.better_node_wait = BetterNodeWait(since, choice.node.name, choice.candidates)
            self._bookings[request] += 1
            self._wake(since + request.estimate)
        return _Outcome.PASSED

    def _worth_waiting_for(self, request: Request, room: Mask) -> Mask | None:
        wait = request.better_node_wait
        if (
            request.job.priority > NORMAL_PRIORITY
            or request in self._books.reservations.by_holder
            or self._bookings[request] >= _MAX_BOOKINGS
            or (wait and self._now >= wait.since + request.estimate)
        ):
            return None
        busy = self._books.nodes.fits_when_empty(request.shape) & ~room
        return self._books.usable(request, busy, self._now)

    def _grant(self, request: Request, match: Match, choice: Choice) -> None:
        books, job, now = self._books, request.job, self._now
        allocation = Allocation(books.ledger.next_id, request, choice.node, request.shape, now)
        if request.set_back_to is not None:
            allocation.preempted_seconds = now - request.set_back_to
            request.set_back_to = None
        books.ledger.open(allocation, now)
        request.set_counts(request.count - 1, request.unplaced - 1, now)
        if request.inputs is not None and match.index is not None:
            del request.inputs[match.index]
        if match.local:
            request.input_wait = None
        job.waiting_since = request.waiting_since = now
        self._stop_keeping_room(request)
        books.backlog.refile(job, now)
        self._grants += 1
        self._most_free = books.nodes.most_free_cores()
        self.decisions.append(
            Grant(allocation, match.index, match.local, choice.chance, choice.candidates)
        )

    def _drop_reservation(self, holder: Request | Allocation) -> None:
        if self._books.reservations.by_holder.pop(holder, None):
            self._wake(self._now)

    def _stop_keeping_room(self, holder: Request | Allocation) -> None:
        self._drop_reservation(holder)
        if self._books.headroom.give_back(holder):
            self._wake(self._now)

    def _preempt_for(self, request: Request, limits: Sequence[Limit]) -> bool:
        index = next(iter(request.inputs)) if request.inputs else None
        victims = not self._bookings[request] and self._preemptor.make_room(request, index, limits)
        if not victims:
            return False
        self.decisions += victims
        # The victims may leave room to spare for jobs that this pass has passed.
        self._no_room.clear()
        self._wake(self._now)
        room = self._books.nodes.mask_of([victims[0].allocation.node.slot])
        self._grant(request, Match(index, room), self._books.placement.choose(request, room, None))
        return True

    def _find_resumable(self) -> None:
        books, now = self._books, self._now
        free, connected = books.nodes.free[CORES], books.nodes.connected
        self._resumable = sorted(
            (
                allocation
                for allocation in books.ledger.suspended.values()
                if free[allocation.node.slot] > 0
                and connected[allocation.node.slot]
                and not allocation.stopping
            ),
            key=lambda a: (
                not books.reservations.is_overdue(a, now),
                -a.job.priority,
                -a.progress(now),
            ),
        )

    def _resume(self, *, ahead_of: Job | None) -> None:
        books, now = self._books, self._now
        later = []
        for allocation in self._resumable:
            job, cores = allocation.job, allocation.shape.cores_only
            if allocation.stopping:
                continue
            if ahead_of and not self._resumes_before(allocation, ahead_of):
                later.append(allocation)
            elif limits := list(job.queue.limits(job.user, cores)):
                self._met_user_limit |= any(limit.user for limit in limits)
                self._drop_reservation(allocation)
                if books.reservations.is_overdue(allocation, now):
                    books.headroom.keep(allocation, limits)
            elif books.nodes.free[CORES][allocation.node.slot] < allocation.shape.millicores:
                books.reservations.reserve_resume(allocation, now)
            else:
                books.ledger.set_holds(allocation, now, suspended=False)
                self._stop_keeping_room(allocation)
                self._most_free = books.nodes.most_free_cores()
                self.decisions.append(Resume(allocation))
        self._resumable = later

    def _resumes_before(self, allocation: Allocation, job: Job) -> bool:
        """No, if the job would only take the cores away again."""
        if self._books.reservations.is_overdue(allocation, self._now):
            return True
        owner = allocation.job
        if self._policy.order is Order.SHORT_FIRST and job.priority != owner.priority:
            return owner.priority > job.priority
        return not (allocation.preempted and job.queue.fill() < 1 <= owner.queue.fill())

    def _restarts(self, allocation: Allocation) -> bool:
        request = allocation.request
        restart = request.restart_on_shrink
        if restart is None:
            restart = self._policy.restart_on_shrink
        return restart and not allocation.preempted and not request.at_most_once

    def _restart_frozen(self) -> None:
        connected = self._books.nodes.connected
        for allocation in self._books.ledger.suspended.values():
            if (
                not allocation.stopping
                and self._restarts(allocation)
                and connected[allocation.node.slot]
            ):
                self._requeue(allocation)

    def _move_frozen(self, *, ahead_of: Job | None) -> None:
        for allocation in self._mover.give_up(ahead_of=ahead_of):
            self._requeue(allocation)
            self._most_free = self._books.nodes.most_free_cores()

    def _requeue(self, allocation: Allocation) -> None:
        self._books.ledger.note_stopping(allocation)
        self.decisions.append(Requeue(allocation))

    def _wake(self, at: float) -> None:
        self.wake_at = min(self.wake_at, at)
