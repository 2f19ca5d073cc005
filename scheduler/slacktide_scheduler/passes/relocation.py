"""Which frozen tasks start over on another node.

A task gives up its progress only for a place that is free now, and that its job is next in line
for. The place is then kept for it until its stop is confirmed and it can be granted one.
"""

import math
from bisect import insort
from collections.abc import Iterator

from slacktide_scheduler.model.nodes import Node, has_any
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.work import NORMAL_PRIORITY, Allocation, JobEntry, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.shortcut_placement import hasty_placement
from slacktide_scheduler.placement import Choice
from slacktide_scheduler.waiting import order


class Mover:
    """Its part of one pass."""

    def __init__(self, draft: PassContext) -> None:
        self.wake_at = math.inf
        self._books = draft.books
        self._now = draft.now
        self._vacancies = draft.vacancies
        self._hasty = hasty_placement(draft.books)
        self._kept: list[tuple[Node, Allocation]] = []
        self._places: dict[tuple[Request, bool], Choice | None] = {}
        self.undecided: list[Allocation] = []

    def begin(self, due: list[Allocation]) -> None:
        books, frozen = self._books, self._books.ledger.suspended
        books.moving = [allocation for allocation in books.moving if allocation.id in frozen]
        for allocation in books.moving:
            if choice := self._place_for(allocation, may_wait=False):
                self._keep(choice.node, allocation)
        most_free = self._widest() if due else 0
        self.undecided = sorted(
            (a for a in due if a.shape.millicores <= most_free and self._may_move(a)),
            key=lambda a: (-a.job.priority, a.job.id, a.progress_seconds, -a.id),
        )

    def give_up(self, *, ahead_of: JobEntry | None) -> Iterator[Allocation]:
        """Those to stop, of the tasks whose jobs go before this one."""
        undecided, self.undecided = self.undecided, []
        self._places.clear()
        widest = self._widest() if self._hasty else math.inf
        for allocation in undecided:
            if allocation.shape.millicores > widest or not allocation.is_waiting:
                continue
            if ahead_of and not self._goes_before(allocation.job, ahead_of):
                self.undecided.append(allocation)
            elif node := self._destination(allocation):
                self._keep(node, allocation)
                self._books.moving.append(allocation)
                yield allocation

    def finish(self) -> None:
        """The books show kept places only while a pass runs."""
        for node, allocation in self._kept:
            self._books.nodes.take(node, allocation.shape, -1)

    def _widest(self) -> int:
        return self._vacancies.widest() if self._hasty else self._books.nodes.most_free_cores()

    def _may_move(self, allocation: Allocation) -> bool:
        nodes = self._books.nodes
        return (
            bool(nodes.connected[allocation.node.slot])
            and not (allocation.request.at_most_once or allocation.job.held)
            and not (allocation.preempted and nodes.could_resume(allocation))
        )

    def _goes_before(self, owner: JobEntry, job: JobEntry) -> bool:
        if owner is job:
            # Its tasks with no place at all come first: one may have just given up for this one.
            return False
        policy = self._books.policy
        heads: dict[Queue, order.Line] = {}
        for each in (owner, job):
            insort(heads.setdefault(each.queue, []), (order.line_key(each, policy), each))
        return order.next_job(heads, policy.order) is owner

    def _destination(self, allocation: Allocation) -> Node | None:
        books, now, job = self._books, self._now, allocation.job
        if books.nodes.free_cores(allocation.node) >= allocation.shape.millicores:
            return None
        if any(job.queue.limits(job.user, allocation.shape.cores_only)):
            return None
        if self._wait_until(books.patience.earliest_deadline(allocation, now)):
            return None
        choice = self._place_for(allocation, may_wait=False)
        if not choice or self._wait_until(
            books.patience.deadline(allocation, now, choice.loss_seconds)
        ):
            return None
        # It can wait for a better node just as well where it is, and may yet resume meanwhile.
        choosy_until = allocation.since + allocation.request.estimate
        if job.priority <= NORMAL_PRIORITY and now < choosy_until and not self._hasty:
            better = self._place_for(allocation, may_wait=True)
            if better and better.wait and self._wait_until(choosy_until):
                return None
        return choice.node

    def _wait_until(self, deadline: float) -> bool:
        """False if it has come."""
        if deadline > self._now and not self._books.nodes.is_large:
            self.wake_at = min(self.wake_at, deadline)
        return deadline > self._now

    def _place_for(self, allocation: Allocation, *, may_wait: bool) -> Choice | None:
        key = allocation.request, may_wait
        if key not in self._places:
            self._places[key] = self._preview(allocation.request, may_wait=may_wait)
        return self._places[key]

    def _preview(self, request: Request, *, may_wait: bool) -> Choice | None:
        books = self._books
        if self._hasty:
            fits = books.nodes.fits_now(request.shape)
            room = books.willing(request, fits & books.reservations.unreserved())
            return self._hasty.choose_roughly(request, room, 1).first() if has_any(room) else None
        room, busy = books.usable(request, books.nodes.fits_now(request.shape), self._now), None
        if not has_any(room):
            return None
        if may_wait:
            busy = books.usable(
                request, books.nodes.fits_when_empty(request.shape) & ~room, self._now
            )
        return books.placement.preview(request, room, busy)

    def _keep(self, node: Node, allocation: Allocation) -> None:
        self._books.nodes.take(node, allocation.shape)
        self._kept.append((node, allocation))
        self._places.clear()
