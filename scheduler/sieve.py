"""Spares a pass on a large cluster the thousands of jobs that cannot fit in what is left."""

import math

from scheduler.books import Books
from scheduler.lines import Size, size_of
from scheduler.nodes import Mask, has_any
from scheduler.queues import Queue
from scheduler.resources import CORES, Shape
from scheduler.work import Job, Request

# A job that finds no room may yet reserve a node, or backfill a reserved one. So every so often,
# the first few of each queue get their turn whatever their size.
_THOROUGH_SECONDS = 10.0
_THOROUGH_TURNS = 8


class Sieve:
    """For one pass. It learns from each job that finds no room which sizes find none."""

    def __init__(self, books: Books, now: float) -> None:
        self._books = books
        self._too_large: tuple[Size, ...] = ()
        self._passed: dict[Queue, int] = {}
        self._now = now
        self._open = False
        self._thorough_turns = math.inf
        if books.nodes.is_large:
            self._thorough_turns = _THOROUGH_TURNS if now >= books.thorough_at else 0

    @property
    def wake_at(self) -> float:
        """A pass that was not thorough is followed by one that is."""
        return math.inf if self._thorough_turns or not self._passed else self._books.thorough_at

    def set_open(self, is_open: bool) -> None:
        """It lets all through while some job may make room for itself."""
        self._open = is_open
        if is_open:
            self._too_large = ()

    def sifts(self, queue: Queue) -> bool:
        return not self._open and self._passed.get(queue, 0) >= self._thorough_turns

    def too_large(self, queue: Queue) -> tuple[Size, ...]:
        return self._too_large if self._too_large and self.sifts(queue) else ()

    def usable(self, request: Request, among: Mask, now: float) -> Mask:
        books, reservations = self._books, self._books.reservations
        sifted = reservations.by_holder and self.sifts(request.job.queue)
        if sifted and request not in reservations.starts:
            return books.willing(request, among & reservations.unreserved())
        return books.usable(request, among, now)

    def note_passed(self, job: Job) -> None:
        if self._thorough_turns:
            self._books.thorough_at = self._now + _THOROUGH_SECONDS
        self._passed[job.queue] = self._passed.get(job.queue, 0) + 1
        if not self.sifts(job.queue):
            return
        nodes, size = self._books.nodes, size_of(job)
        unreserved = self._books.reservations.unreserved()
        most_free = int((nodes.free[CORES] * (nodes.open & unreserved)).max())
        if size.millicores > most_free:
            size = Size(most_free + 1, 0)
        elif has_any(nodes.fits_now(Shape.of(*size, {}, {})) & unreserved):
            return
        self._too_large = (size, *(each for each in self._too_large if not each.covers(size)))
