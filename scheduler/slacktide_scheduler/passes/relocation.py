"""This phase decides which tasks move, or start over on another node.

They are the suspended ones, and those that can move off a draining node.
A task gives up its place only for a place that is free now, and that its job is next in line
for. The place is then kept for it until it has been saved or stopped, and it can be granted one.
"""

import math
from bisect import insort

from slacktide_scheduler.model.nodes import Node, has_any
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.work import NORMAL_PRIORITY, Allocation, JobEntry, Request
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.shortcut_placement import rough_placement
from slacktide_scheduler.placement import Choice
from slacktide_scheduler.placement.saved import able_to_save
from slacktide_scheduler.waiting import order


class Relocator:
    """A relocator requeues, during one pass, tasks for which another node has room."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._state = context.state
        self._now = context.now
        self._rough = rough_placement(context.state)
        self._kept: list[tuple[Node, Allocation]] = []
        self._places: dict[tuple[Request, bool, bool], Choice | None] = {}
        self.undecided: list[Allocation] = []

    def begin(self, due: list[Allocation]) -> None:
        state, stopping = self._state, self._state.allocations.stopping
        if state.relocating:
            state.relocating = [each for each in state.relocating if each.id in stopping]
        for allocation in state.relocating:
            if choice := self._place_for(allocation, may_wait=False):
                self._keep(choice.node, allocation)
        if state.on_closed_nodes:
            due = list(dict.fromkeys([*due, *self._draining()]))
        most_free = self._widest() if due else 0
        self.undecided = [a for a in due if a.shape.millicores <= most_free and self._may_move(a)]
        if len(self.undecided) > 1:
            self.undecided.sort(
                key=lambda a: (-a.job.priority, a.job.id, a.progress_seconds, -a.id)
            )

    def give_up(self, *, ahead_of: JobEntry | None) -> None:
        """Requeue those that should leave, of the tasks whose jobs go before this one."""
        if not self.undecided:
            return
        undecided, self.undecided = self.undecided, []
        self._places.clear()
        widest = self._widest() if self._rough else math.inf
        for allocation in undecided:
            if allocation.shape.millicores > widest or not self._is_staying(allocation):
                continue
            if ahead_of and not self._goes_before(allocation.job, ahead_of):
                self.undecided.append(allocation)
            elif node := self._destination(allocation):
                self._keep(node, allocation)
                self._state.relocating.append(allocation)
                self._context.requeue(allocation)

    def needs_no_order(self, *, beside: JobEntry | None) -> bool:
        """Whether all will go on waiting whatever this job gets, or the only one goes before it."""
        free_cores = self._state.nodes.free_cores
        for allocation in self.undecided:
            free, known = free_cores(allocation.node), allocation.patience
            is_patient = known and known[0] == free and known[1] > self._now
            if not (is_patient and allocation.node.open) or (beside and min(beside.widths) <= free):
                is_alone = len(self.undecided) == 1
                return bool(beside and is_alone and self._goes_before(allocation.job, beside))
        return True

    def finish(self) -> None:
        """Free the kept places, which count as taken only while a pass runs."""
        for node, allocation in self._kept:
            self._state.nodes.take(node, allocation.shape, -1)
        self._state.kept_places = self._kept

    def _draining(self) -> list[Allocation]:
        state = self._state
        state.on_closed_nodes = {
            attempt: allocation
            for attempt, allocation in state.on_closed_nodes.items()
            if self._is_staying(allocation) and not allocation.node.open
        }
        return [a for a in state.on_closed_nodes.values() if a.can_move and not a.gang]

    def _is_staying(self, allocation: Allocation) -> bool:
        return not allocation.stopping and allocation.id in allocation.node.allocations

    def _widest(self) -> int:
        return (
            self._context.free_room.widest() if self._rough else self._state.nodes.most_free_cores()
        )

    def _may_move(self, allocation: Allocation) -> bool:
        nodes = self._state.nodes
        if allocation.job.held or not nodes.connected[allocation.node.slot]:
            return False
        return allocation.can_move or not (
            allocation.request.at_most_once
            or (allocation.preempted and nodes.could_resume(allocation))
        )

    def _goes_before(self, owner: JobEntry, job: JobEntry) -> bool:
        if owner is job:
            # Its tasks with no place at all come first: one may have just given up for this one.
            return False
        policy = self._state.policy
        heads: dict[Queue, order.Line] = {}
        for each in (owner, job):
            insort(heads.setdefault(each.queue, []), (order.line_key(each, policy), each))
        return order.next_job(heads, policy.order) is owner

    def _destination(self, allocation: Allocation) -> Node | None:
        state, now, job = self._state, self._now, allocation.job
        if allocation.can_move and not allocation.node.open:
            return self._way_out(allocation)
        if state.nodes.free_cores(allocation.node) >= allocation.shape.millicores:
            return None
        if any(job.queue.limits(job.user, allocation.shape.cores_only)):
            return None
        if self._wait_until(state.patience.earliest_deadline(allocation, now)):
            return None
        choice = self._place_for(allocation, may_wait=False)
        if not choice or self._wait_until(
            state.patience.deadline(allocation, now, choice.loss_seconds)
        ):
            return None
        if allocation.can_move:
            return choice.node
        # It can wait for a better node just as well where it is, and may yet resume meanwhile.
        choosy_until = allocation.since + allocation.request.estimate
        if job.priority <= NORMAL_PRIORITY and now < choosy_until and not self._rough:
            better = self._place_for(allocation, may_wait=True)
            if better and better.wait and self._wait_until(choosy_until):
                return None
        return choice.node

    def _way_out(self, allocation: Allocation) -> Node | None:
        """A task leaves a draining node at once, if it could start again."""
        job = allocation.job
        # Above a maximum, it would not get back the cores that it gave up.
        held = 0 if allocation.suspended else allocation.shape.millicores
        if any(x.excess > held for x in job.queue.limits(job.user, allocation.shape.cores_only)):
            return None
        choice = self._place_for(allocation, may_wait=False)
        return choice.node if choice else None

    def _wait_until(self, deadline: float) -> bool:
        """Plan a pass for then. Returns False if the deadline has come."""
        if deadline > self._now and not self._state.nodes.shortcuts.samples_suspended:
            self._context.wake(deadline)
        return deadline > self._now

    def _place_for(self, allocation: Allocation, *, may_wait: bool) -> Choice | None:
        key = allocation.request, allocation.can_move, may_wait
        if key not in self._places:
            self._places[key] = self._preview(allocation, may_wait=may_wait)
        return self._places[key]

    def _preview(self, allocation: Allocation, *, may_wait: bool) -> Choice | None:
        state, request = self._state, allocation.request
        fits = state.nodes.fits_now(request.shape)
        if allocation.can_move:
            fits = able_to_save(state.nodes, request, fits)
        if self._rough:
            room = state.willing(request, fits & state.reservations.unreserved())
            room = state.beside_gangs(request, room, self._now)
            return self._rough.choose_roughly(request, room, 1).first() if has_any(room) else None
        room, busy = state.usable(request, fits, self._now), None
        if not has_any(room):
            return None
        if may_wait:
            busy = state.usable(
                request, state.nodes.fits_when_empty(request.shape) & ~room, self._now
            )
        return state.placement.preview(request, room, busy)

    def _keep(self, node: Node, allocation: Allocation) -> None:
        self._state.nodes.take(node, allocation.shape)
        self._kept.append((node, allocation))
        self._places.clear()
