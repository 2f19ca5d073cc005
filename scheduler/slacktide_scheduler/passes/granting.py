"""What one pass does for a request whose turn has come."""

import enum
from collections.abc import Sequence
from itertools import repeat

from slacktide_scheduler.decisions import Grant
from slacktide_scheduler.model.nodes import Mask, has_any
from slacktide_scheduler.model.queues import Limit, Queue
from slacktide_scheduler.model.resources import CORES, Shape
from slacktide_scheduler.model.work import NORMAL_PRIORITY, BetterNodeWait, InputWait, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.preemption import Preemptor
from slacktide_scheduler.passes.shortcut_placement import Haste
from slacktide_scheduler.passes.shortcut_sizes import Sieve
from slacktide_scheduler.placement import Run
from slacktide_scheduler.placement.locality import Match

# Only so many tasks of a request may wait for better nodes. The rest take what is free.
_MAX_BOOKINGS = 256


class TurnResult(enum.Enum):
    GRANTED = enum.auto()
    DELAYED = enum.auto()
    PASSED = enum.auto()
    # Passed, for a reason that holds for all later jobs of its kind.
    BLOCKED = enum.auto()


class Granter:
    def __init__(self, draft: PassContext, preemptor: Preemptor, sieve: Sieve) -> None:
        self.grants = 0
        # Requests that the pass is done with.
        self.tried: set[Request] = set()
        # The queues and users that are at a limit.
        self.closed_lines: set[tuple[Queue, str]] = set()
        self._draft = draft
        self._books = draft.books
        self._now = draft.now
        self._preemptor = preemptor
        self._sieve = sieve
        self._haste = Haste(draft.books)
        self._bookings: dict[Request, int] = {}
        self._no_room: set[Shape] = set()

    def serve(self, request: Request) -> TurnResult:
        """Start one of its tasks or, on a large cluster, a run of them."""
        books, draft, job, now = self._books, self._draft, request.job, self._now
        limits = books.limits(request)
        if limits:
            draft.hold_back(request, limits)
            if job.starved:
                books.headroom.keep(request, limits)
            if self._shuts_out_every_task(request, limits):
                self.closed_lines.add((job.queue, job.user))
        elif (room := self._room_for(request)) is not None:
            match = books.locality.match(request, room, books.policy, now)
            if isinstance(match, Match):
                return self._place(request, match)
            draft.drop_reservation(request)
            return self._delay(request, match) if match else TurnResult.PASSED
        if self._preempt_for(request, limits):
            return TurnResult.GRANTED
        if not limits and books.nodes.most_free_cores():
            self._reserve(request)
        return (
            TurnResult.BLOCKED if self._stands_for_its_kind(request, limits) else TurnResult.PASSED
        )

    def serve_on(self, request: Request, room: Mask) -> bool:
        """Start one of its tasks on one of these nodes, whoever has reserved it."""
        books = self._books
        room = books.willing(request, room)
        if books.limits(request) or not has_any(room):
            return False
        match = books.locality.match(request, room, books.policy, self._now)
        if not isinstance(match, Match):
            return False
        self._grant(request, match, Run.of(books.placement.choose(request, match.nodes, None)))
        return True

    def _reserve(self, request: Request) -> None:
        books = self._books
        own = books.reservations.starts.get(request) if request.shape.exclusive else None
        if own and not has_any(books.affordable(request, books.nodes.mask_of([own.node.slot]))):
            self._draft.drop_reservation(request)
        if books.reservations.may_reserve(request, self._now):
            usable = books.willing(request, books.nodes.fits_when_empty(request.shape))
            if books.reservations.reserve_start(request, usable, self._now):
                self._draft.wake(self._now)

    def _shuts_out_every_task(self, request: Request, limits: Sequence[Limit]) -> bool:
        """Whether these limits would stop even the narrowest task of its user in its queue."""
        books = self._books
        wider_by = books.nodes.least_charged(request.shape).millicores - books.backlog.narrowest()
        return (
            any(x.resource == CORES and x.excess > wider_by and not x.kept_for for x in limits)
            and not self._preemptor.is_wanted()
            # A holder must have its turn, to give up the node that it cannot use.
            and all(h.job.queue is not request.job.queue for h in books.reservations.by_holder)
        )

    def _stands_for_its_kind(self, request: Request, limits: Sequence[Limit]) -> bool:
        """Whether a request that found no place shows that later ones of its demand find none."""
        reservations, shape = self._books.reservations, request.shape
        if request.refusals or request in self._bookings:
            return False
        if reservations.has_untried_holder(shape, self.tried):
            return False
        no_room = (
            limits
            or shape.millicores > self._books.nodes.most_free_cores()
            or shape in self._no_room
        )
        no_room = no_room or self._sieve.sifts(request.job.queue)
        if no_room and not self._preemptor.has_right(request, limits):
            return True
        return not reservations.is_nearly_short_enough(request, self._now)

    def _room_for(self, request: Request) -> Mask | None:
        shape, nodes = request.shape, self._books.nodes
        if shape in self._no_room:
            return None
        # On a large cluster, the sieve has seen to that.
        if not nodes.is_large and shape.millicores > nodes.most_free_cores():
            return None
        fits = nodes.fits_now(shape)
        if not has_any(fits):
            self._no_room.add(shape)
            return None
        room = self._sieve.usable(request, fits, self._now)
        return room if room is fits or has_any(room) else None

    def _delay(self, request: Request, wait: InputWait) -> TurnResult:
        request.input_wait = wait
        self._draft.wake(wait.until)
        return TurnResult.DELAYED

    def _place(self, request: Request, match: Match) -> TurnResult:
        """Each task in turn takes a free node or books a busy one, until one takes a free node."""
        while (left := request.count - self._bookings.get(request, 0)) > 0:
            if run := self._haste.choose(request, match, left):
                self._grant(request, match, run)
                return TurnResult.GRANTED
            busy = None if match.narrowed else self._worth_waiting_for(request, match.nodes)
            choice = self._books.placement.choose(request, match.nodes, busy)
            if not choice.wait:
                self._grant(request, match, Run.of(choice))
                return TurnResult.GRANTED
            since = request.better_node_wait.since if request.better_node_wait else self._now
            request.better_node_wait = BetterNodeWait(since, choice.node.name, choice.candidates)
            self._bookings[request] = self._bookings.get(request, 0) + 1
            self._draft.wake(since + request.estimate)
        return TurnResult.PASSED

    def _worth_waiting_for(self, request: Request, room: Mask) -> Mask | None:
        books, wait = self._books, request.better_node_wait
        if (
            request.job.priority > NORMAL_PRIORITY
            or request.count > _MAX_BOOKINGS
            or len(books.nodes.by_name) == 1
            or request in books.reservations.by_holder
            or (wait and self._now >= wait.since + request.estimate)
        ):
            return None
        return self._sieve.usable(
            request, books.nodes.fits_when_empty(request.shape) & ~room, self._now
        )

    def _grant(self, request: Request, match: Match, run: Run) -> None:
        books, now = self._books, self._now
        granted = books.ledger.grant(request, run.nodes, now)
        job = request.job
        # No job that began to wait within the last step of ageing can be starved yet.
        granted[0].ahead_of = (
            job.waiting_since if job.starved else now - books.policy.age_after_seconds
        )
        if request.set_back_to is not None:
            granted[0].preempted_seconds = now - request.set_back_to
            request.set_back_to = None
        index, local = repeat(match.index), repeat(match.local)
        self._draft.decisions += map(Grant, granted, index, local, run.chances, run.candidates)
        self.grants += len(granted)
        request.note_placed(len(granted), now)
        if request.inputs is not None and match.index is not None:
            del request.inputs[match.index]
        if match.local:
            request.input_wait = None
        self._draft.stop_keeping_room(request)
        books.backlog.note_start(request, now)

    def _preempt_for(self, request: Request, limits: Sequence[Limit]) -> bool:
        books = self._books
        index = next(iter(request.inputs)) if request.inputs else None
        victims = request not in self._bookings and self._preemptor.make_room(
            request, index, limits
        )
        if not victims:
            return False
        self._draft.decisions += victims
        # The victims may leave room to spare for jobs that this pass has passed.
        self._no_room.clear()
        self._draft.vacancies.note_freed()
        self._draft.wake(self._now)
        room = books.nodes.mask_of([victims[0].allocation.node.slot])
        self._grant(
            request, Match(index, room), Run.of(books.placement.choose(request, room, None))
        )
        return True
