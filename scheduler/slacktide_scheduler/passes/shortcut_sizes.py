"""This short cut spares a pass the thousands of jobs that cannot fit in what is left."""

import math
from itertools import islice

from slacktide_scheduler.model.nodes import Mask, has_any
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import Shape
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.waiting.by_size import TaskSize, size_of

# A job that finds no room may yet reserve a node, or backfill a reserved one. So every so often,
# the first few of each queue get their turn whatever their size.
_THOROUGH_SECONDS = 10.0
_THOROUGH_TURNS = 8
# How many reserved nodes such a job tries, and others the next time.
_GAPS_TRIED = 32
_REQUESTS_ASKED = 8


class SizeShortcut:
    """This learns which sizes cannot fit in one pass, from the free cores and skipped jobs."""

    def __init__(self, context: PassContext) -> None:
        state, now = context.state, context.now
        self._state = state
        self._free_room = context.free_room
        self._too_large: tuple[TaskSize, ...] = ()
        self._skipped: dict[Queue, int] = {}
        self._now = now
        self._open = False
        self._widest = math.inf
        self._thorough_turns = math.inf
        if state.nodes.shortcuts.skips_sizes:
            self._thorough_turns = _THOROUGH_TURNS if now >= state.thorough_at else 0

    @property
    def wake_at(self) -> float:
        """A pass that was not thorough is followed by one that is."""
        if self._thorough_turns or not (self._too_large or self._skipped):
            return math.inf
        return self._state.thorough_at if self._state.backlog.waiting else math.inf

    def open(self) -> None:
        """Skip nothing, while some job may make room for itself."""
        self._open, self._too_large, self._widest = True, (), math.inf

    def may_fit(self, millicores: int) -> bool:
        """Whether a task so wide may yet get a turn. Call this before each one."""
        self._open = False
        if (most_free := self._free_room.widest()) < self._widest:
            self._widest = most_free
            self._rule_out(TaskSize(most_free + 1, 0))
        if self._thorough_turns:
            most_free = self._state.nodes.most_free_cores()
        return most_free >= millicores

    def applies_to(self, queue: Queue) -> bool:
        return not self._open and self._skipped.get(queue, 0) >= self._thorough_turns

    def too_large(self, queue: Queue) -> tuple[TaskSize, ...]:
        return self._too_large if self._too_large and self.applies_to(queue) else ()

    def usable(self, request: Request, among: Mask, now: float) -> Mask:
        state, reservations = self._state, self._state.reservations
        if not (reservations.by_holder and state.nodes.shortcuts.skips_sizes) or self._open:
            return state.usable(request, among, now)
        unreserved, own = reservations.unreserved(), reservations.starts.get(request)
        room = among & unreserved
        if self.applies_to(request.job.queue) and not own:
            return state.beside_gangs(request, state.willing(request, room), now)
        if own and among[own.node.slot]:
            room[own.node.slot] = True
            if has_any(usable := state.usable(request, room, now)):
                return usable
        gaps = (among & ~unreserved).nonzero()[0]
        step = len(gaps) // _GAPS_TRIED + 1
        room[gaps[int(now / _THOROUGH_SECONDS) % step :: step]] = True
        return state.usable(request, room, now)

    def note_skipped(self, job: JobEntry) -> None:
        state, queue = self._state, job.queue
        if not state.nodes.shortcuts.skips_sizes:
            return
        if self._thorough_turns:
            state.thorough_at = self._now + _THOROUGH_SECONDS
        # Jobs that wait for something other than room must not use up the turns of those that do.
        requests = islice(job.requests, _REQUESTS_ASKED)
        if self.applies_to(queue) or any(map(self._lacks_only_room, requests)):
            self._skipped[queue] = self._skipped.get(queue, 0) + 1
        if self.applies_to(queue):
            size, unreserved = size_of(job), state.reservations.unreserved()
            if not has_any(state.nodes.fits_now(Shape.of(*size, {}, {})) & unreserved):
                self._rule_out(size)

    def _lacks_only_room(self, request: Request) -> bool:
        state = self._state
        return not state.limits(request) and has_any(state.nodes.fits_when_empty(request.shape))

    def _rule_out(self, size: TaskSize) -> None:
        if not any(map(size.covers, self._too_large)):
            self._too_large = (size, *(each for each in self._too_large if not each.covers(size)))
