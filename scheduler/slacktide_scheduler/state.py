"""The state is all that the scheduler knows between passes."""

import math
from collections.abc import Iterable

import numpy as np

from slacktide_scheduler.forecast.history import History
from slacktide_scheduler.forecast.patience import Patience
from slacktide_scheduler.granted.allocations import Allocations
from slacktide_scheduler.granted.limit_reservations import LimitReservations
from slacktide_scheduler.granted.node_reservations import NodeReservations
from slacktide_scheduler.granted.past_use import PastUse
from slacktide_scheduler.model.moves import Saving
from slacktide_scheduler.model.nodes import Mask, Node, NodeTable, has_any
from slacktide_scheduler.model.queues import Limit, QueueTree
from slacktide_scheduler.model.resources import CORES, Shape
from slacktide_scheduler.model.routing import filter_queues
from slacktide_scheduler.model.work import Allocation, InputWait, JobEntry, Request
from slacktide_scheduler.placement import PlacementFactory, saved
from slacktide_scheduler.placement.ends import NodeEnds
from slacktide_scheduler.placement.locality import Locality, Match
from slacktide_scheduler.placement.registry import PLACEMENTS
from slacktide_scheduler.settings import Policy
from slacktide_scheduler.waiting.backlog import Backlog
from slacktide_scheduler.waiting.gatherings import Gatherings


class SchedulerState:
    def __init__(
        self, policy: Policy, seed: int, next_id: int, placement: PlacementFactory | None
    ) -> None:
        self.nodes = NodeTable()
        self.history = History()
        self.patience = Patience(self.nodes, self.history)
        self.locality = Locality(self.nodes)
        self.ends = NodeEnds(self.nodes)
        self.allocations = Allocations(self.nodes, next_id)
        self.past_use = PastUse(policy.usage_half_life_seconds)
        # A node has gone or begun to drain, and may have been a declined task's last hope.
        self.refusals_are_stale = False
        # Tasks that are being stopped or saved, to run on another node.
        self.relocating: list[Allocation] = []
        # Where the last pass kept room for them.
        self.kept_places: list[tuple[Node, Allocation]] = []
        # Tasks with checkpoints on nodes that take no more. Some may have left since.
        self.on_closed_nodes: dict[int, Allocation] = {}
        self._random = np.random.default_rng(seed)
        self._placement_factory = placement
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        """Start afresh with all that depends on the policy. The queues begin empty."""
        self.policy = policy
        self.queues = QueueTree(policy.queues)
        self.short_and_long = filter_queues(self.queues, policy)
        self.past_use.set_half_life(policy.usage_half_life_seconds)
        self.queues.root.past_use = self.past_use.by_user
        self.backlog = Backlog(policy, self.nodes)
        self.reservations = NodeReservations(self.nodes, policy)
        self.gatherings = Gatherings(self.nodes, self.reservations, policy)
        self.limit_reservations = LimitReservations(self.nodes)
        factory = self._placement_factory or PLACEMENTS[policy.placement]
        self.placement = factory(self.nodes, self.history, self._random)
        # Jobs that earlier passes found no place for, left out until the rest have been looked at.
        self.skipped_earlier: list[JobEntry] = []
        # When a pass on a large cluster next gives a turn to jobs that seem too large.
        self.thorough_at = -math.inf
        self._totals_version = -1

    def settle(self, now: float) -> None:
        """Work in the events since the last pass."""
        if self._totals_version != self.nodes.totals_version:
            self._totals_version = self.nodes.totals_version
            self.queues.entitle(self.nodes.totals())
        self.ends.now = now
        for leaf in self.queues.leaves:
            if leaf.rest and leaf.rest.until <= now:
                leaf.rest = None
        self.backlog.settle(now)
        if len(self.backlog.waiting) > 1 or self.allocations.suspended.by_id:
            self.past_use.follow(self.queues.root, now)
            self.queues.root.cores_per_past_use = self.past_use.cores_per_unit(now)
        self.reservations.drop_stale(self.allocations.suspended.disturbed)
        self.allocations.suspended.disturbed.clear()
        self.limit_reservations.drop_stale()
        if self.gatherings.by_holder:
            self.gatherings.drop_stale()
        if self.refusals_are_stale:
            self.refusals_are_stale = False
            for job in self.queues.root.jobs.values():
                for request in job.requests:
                    request.refusals.clear()

    def note_closed(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if allocation.request.saving is not Saving.NONE and not allocation.node.open:
                self.on_closed_nodes[allocation.id] = allocation

    @property
    def has_tasks_to_relocate(self) -> bool:
        suspended = self.allocations.suspended
        return bool(suspended.by_id or suspended.gangs or self.relocating or self.on_closed_nodes)

    @property
    def has_gangs_to_serve(self) -> bool:
        return bool(self.backlog.gangs.by_job or self.allocations.suspended.gangs)

    @property
    def ranks_open_gaps(self) -> bool:
        """Whether a rise in rank may let a job have cores that are being gathered."""
        if not (self.policy.order.ranks_jobs and self.nodes.most_free_cores()):
            return False
        return any(len(job.requests) > job.gangs for job in self.backlog.waiting)

    def limits(self, request: Request) -> list[Limit]:
        """The maxima that one more task of the request would exceed."""
        if not (request.job.queue.may_limit or self.limit_reservations.is_kept):
            return []
        shape = request.shape
        return self._limits(request, self.nodes.least_charged(shape) if shape.exclusive else shape)

    def _limits(self, request: Request, charged: Shape) -> list[Limit]:
        job = request.job
        amounts = (charged if request.nodes == 1 else charged.times(request.nodes)).amounts
        return [*job.queue.limits(job.user, amounts), *self.limit_reservations.limits(job, amounts)]

    def affordable(self, request: Request, among: Mask) -> Mask:
        """Leave out nodes so large that an exclusive task would exceed a further maximum."""
        shape, job = request.shape, request.job
        if not (shape.exclusive and job.queue.is_capped):
            return among
        cores, most = self.nodes.capacity[CORES], self.nodes.least_charged(shape).millicores
        for size in np.unique(cores[among & (cores > most)]).tolist():
            if self._limits(request, shape.with_cores(size)):
                break
            most = size
        return among & (cores <= most)

    def limits_on_largest(self, request: Request, among: Mask) -> list[Limit]:
        """The maxima that an exclusive task would exceed on the largest of these nodes."""
        most = int(self.nodes.capacity[CORES][among].max())
        return self._limits(request, request.shape.with_cores(most))

    def willing(self, request: Request, among: Mask) -> Mask:
        """Leave out the nodes that declined it, cannot restore it, cost too much or end soon."""
        if self.ends.by_node:
            among = self.ends.lasting(request, among)
        if request.saved and not request.unsaved:
            among = saved.restorers_of_any(self.nodes, request, among)
        if request.shape.exclusive:
            among = self.affordable(request, among)
        refusals = request.refusals.get(None)
        return among & ~self.nodes.named(refusals) if refusals else among

    def match(self, request: Request, room: Mask, now: float) -> Match | InputWait | None:
        """Pair a task with some of the nodes in `room`, a saved one first. None if none suits."""
        if request.saved:
            match = saved.match_saved(self.nodes, request, room)
            if match or not request.unsaved:
                return match
        found = self.locality.match(request, room, self.policy, now)
        if request.saving is Saving.PROCESS and isinstance(found, Match):
            found.nodes = self.preferred(request, found.nodes)
        return found

    def preferred(self, request: Request, room: Mask) -> Mask:
        """A task that starts afresh goes where it can be saved, if it has the choice."""
        able = saved.able_to_save(self.nodes, request, room)
        return able if has_any(able) else room

    def beside_gangs(self, request: Request, among: Mask, now: float) -> Mask:
        """Leave out the nodes that are being gathered against it."""
        return self.gatherings.beside(request, among, now) if self.gatherings.by_holder else among

    def usable(self, request: Request, among: Mask, now: float) -> Mask:
        """Leave out those too that are reserved against it."""
        mask = self.beside_gangs(request, self.willing(request, among), now)
        if not self.reservations.by_holder:
            return mask
        if barred := [r.node.slot for r in self.reservations.barring(request, mask, now)]:
            mask = mask.copy()
            for slot in barred:
                mask[slot] = False
        return mask
