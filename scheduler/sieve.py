"""Spares a pass on a large cluster the thousands of jobs that cannot fit in what is left."""

import math
from itertools import islice

from scheduler.books import Books
from scheduler.lines import Size, size_of
from scheduler.nodes import Column, Mask, has_any
from scheduler.queues import Queue
from scheduler.resources import CORES, Shape
from scheduler.work import Job, Request

# A job that finds no room may yet reserve a node, or backfill a reserved one. So every so often,
# the first few of each queue get their turn whatever their size.
_THOROUGH_SECONDS = 10.0
_THOROUGH_TURNS = 8
# How many reserved nodes such a job tries, and others the next time.
_GAPS_TRIED = 32
_REQUESTS_ASKED = 8


class Sieve:
    """For one pass. It knows the most cores free, and learns the rest from jobs that find none."""

    def __init__(self, books: Books, now: float) -> None:
        self._books = books
        self._too_large: tuple[Size, ...] = ()
        self._passed: dict[Queue, int] = {}
        self._now = now
        self._open = False
        # While the sieve is closed, free cores only fall. These nodes had some.
        self._with_room: Column | None = None
        # The unreserved node with the most free cores, and how many.
        self._roomiest: tuple[int, int] | None = None
        self._thorough_turns = math.inf
        if books.nodes.is_large:
            self._thorough_turns = _THOROUGH_TURNS if now >= books.thorough_at else 0

    @property
    def wake_at(self) -> float:
        """A pass that was not thorough is followed by one that is."""
        if self._thorough_turns or not (self._too_large or self._passed):
            return math.inf
        return self._books.thorough_at if self._books.backlog.waiting else math.inf

    def open(self) -> None:
        """It lets all through while some job may make room for itself."""
        self._open, self._too_large = True, ()
        self._roomiest = self._with_room = None

    def may_pass(self, millicores: int) -> bool:
        """Whether a task so wide may yet get a turn. Call this before each one."""
        self._open = False
        most_free = self._rule_out_wider_than_is_free()
        if self._thorough_turns:
            most_free = self._books.nodes.most_free_cores()
        return most_free >= millicores

    def sifts(self, queue: Queue) -> bool:
        return not self._open and self._passed.get(queue, 0) >= self._thorough_turns

    def too_large(self, queue: Queue) -> tuple[Size, ...]:
        return self._too_large if self._too_large and self.sifts(queue) else ()

    def usable(self, request: Request, among: Mask, now: float) -> Mask:
        books, reservations = self._books, self._books.reservations
        if not (reservations.by_holder and books.nodes.is_large) or self._open:
            return books.usable(request, among, now)
        unreserved, own = reservations.unreserved(), reservations.starts.get(request)
        room = among & unreserved
        if self.sifts(request.job.queue) and not own:
            return books.willing(request, room)
        if own and among[own.node.slot]:
            room[own.node.slot] = True
            if has_any(usable := books.usable(request, room, now)):
                return usable
        gaps = (among & ~unreserved).nonzero()[0]
        step = len(gaps) // _GAPS_TRIED + 1
        room[gaps[int(now / _THOROUGH_SECONDS) % step :: step]] = True
        return books.usable(request, room, now)

    def note_passed(self, job: Job) -> None:
        books, queue = self._books, job.queue
        if not books.nodes.is_large:
            return
        if self._thorough_turns:
            books.thorough_at = self._now + _THOROUGH_SECONDS
        # Jobs that wait for something other than room must not use up the turns of those that do.
        requests = islice(job.requests, _REQUESTS_ASKED)
        if self.sifts(queue) or any(map(self._lacks_only_room, requests)):
            self._passed[queue] = self._passed.get(queue, 0) + 1
        if self.sifts(queue):
            size, unreserved = size_of(job), books.reservations.unreserved()
            if not has_any(books.nodes.fits_now(Shape.of(*size, {}, {})) & unreserved):
                self._rule_out(size)

    def _lacks_only_room(self, request: Request) -> bool:
        books = self._books
        return not books.limits(request) and has_any(books.nodes.fits_when_empty(request.shape))

    def _rule_out_wider_than_is_free(self) -> int:
        """Returns the most millicores that are free on an unreserved node."""
        nodes, unreserved = self._books.nodes, self._books.reservations.unreserved()
        if self._roomiest:
            slot, millicores = self._roomiest
            if nodes.free[CORES].item(slot) == millicores and unreserved.item(slot):
                return millicores
        if self._with_room is None:
            self._with_room = ((nodes.free[CORES] > 0) & nodes.open).nonzero()[0]
        slots = self._with_room
        offered = nodes.free[CORES].take(slots) * unreserved.take(slots)
        millicores = 0
        if len(slots):
            best = int(offered.argmax())
            millicores = offered.item(best)
            self._roomiest = slots.item(best), millicores
        self._rule_out(Size(millicores + 1, 0))
        return millicores

    def _rule_out(self, size: Size) -> None:
        if not any(map(size.covers, self._too_large)):
            self._too_large = (size, *(each for each in self._too_large if not each.covers(size)))
