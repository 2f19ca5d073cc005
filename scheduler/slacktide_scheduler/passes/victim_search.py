"""This module finds the fewest and cheapest tasks whose room lets another start."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from slacktide_scheduler.model.nodes import Mask, Node
from slacktide_scheduler.model.queues import Limit, Queue
from slacktide_scheduler.model.resources import CORES, Amounts, UsedAmounts
from slacktide_scheduler.model.work import Allocation, Request
from slacktide_scheduler.state import SchedulerState

# The search ends once this many nodes would do.
_PLANS_WEIGHED = 16


class Victims(NamedTuple):
    suspend: list[Allocation]
    # Suspending frees only cores, so whoever holds anything else that is missing is stopped.
    stop: list[Allocation]

    @property
    def node(self) -> Node:
        return (self.stop or self.suspend)[0].node


class _Deficit(NamedTuple):
    """A deficit is an amount of one resource that victims must free."""

    resource: str
    amount: float
    # Only tasks under this limit help. None means that the node itself is short.
    limit: Limit | None = None

    def relief(self, victim: Allocation) -> int:
        if self.limit and not self.limit.covers(victim.job):
            return 0
        if self.resource == CORES and not self.limit:
            return 0 if victim.suspended else victim.shape.millicores
        held = victim.charged.amounts if self.limit else victim.on_node
        return dict(held).get(self.resource, 0)

    def left_after(self, victims: Sequence[Allocation]) -> float:
        return self.amount - sum(map(self.relief, victims))


class VictimSearch:
    def __init__(self, state: SchedulerState, now: float) -> None:
        self._state = state
        self._now = now

    def by_priority(
        self, request: Request, usable: Mask, limits: Sequence[Limit]
    ) -> Victims | None:
        """Take from lower priorities. To get under `limits`, take from inside them."""
        return self._cheapest(request, usable, request.job.priority - 1, limits, None)

    def of_loans(self, request: Request, usable: Mask, limits: Sequence[Limit]) -> Victims | None:
        """Take back what other queues borrow, from inside the `limits` of a common ancestor."""
        job = request.job
        return self._cheapest(request, usable, job.priority, limits, Loans(job.queue))

    def may_be_taken(self, allocation: Allocation) -> bool:
        if not allocation.job.queue.settings.preemptible:
            return False
        immune_after = self._state.policy.immune_after_seconds
        for member in allocation.gang.members if allocation.gang else (allocation,):
            if member.stopping or member.time_preempted(self._now) >= immune_after:
                return False
        return True

    def on_node(
        self,
        node: Node,
        amounts: Amounts,
        candidates: list[Allocation],
        allowed: Callable[[list[Allocation]], bool],
    ) -> Victims | None:
        """Those of the candidates whose room makes these amounts free on the node."""
        return self._victims_among(self._lacking(node, amounts), candidates, allowed)

    def _cheapest(
        self,
        request: Request,
        usable: Mask,
        highest_priority: int,
        limits: Sequence[Limit],
        loans: "Loans | None",
    ) -> Victims | None:
        leaves = self._state.queues.leaves
        queues = {leaf for leaf in leaves if not loans or loans.may_include(leaf)}
        if not queues:
            return None
        allowed = loans.cover if loans else lambda _: True
        plans = []
        for node in self._nodes_with_victims(usable, highest_priority):
            candidates = [
                allocation
                for allocation in node.allocations.values()
                if (job := allocation.request.job).queue in queues
                and job.priority <= highest_priority
                and self.may_be_taken(allocation)
            ]
            if not candidates:
                continue
            deficits = self._deficits(request, node, limits)
            if plan := self._victims_among(deficits, candidates, allowed):
                plans.append(plan)
                if len(plans) == _PLANS_WEIGHED:
                    break
        best = min(plans, key=self._cost, default=None)
        # No work is thrown away for room that is about to come free.
        if best and best.stop and self._is_being_freed(request, usable, limits):
            return None
        return best

    def _deficits(self, request: Request, node: Node, limits: Sequence[Limit]) -> list[_Deficit]:
        over = [_Deficit(limit.resource, limit.excess, limit) for limit in limits]
        return over + self._lacking(node, request.shape.on_node)

    def _lacking(self, node: Node, amounts: Amounts) -> list[_Deficit]:
        free = self._state.nodes.free
        return [_Deficit(name, amount - free[name].item(node.slot)) for name, amount in amounts]

    def _is_being_freed(self, request: Request, usable: Mask, limits: Sequence[Limit]) -> bool:
        leaving: defaultdict[Node, list[Allocation]] = defaultdict(list)
        for allocation in self._state.allocations.stopping.values():
            if usable[allocation.node.slot]:
                leaving[allocation.node].append(allocation)
        return any(
            all(deficit.left_after(going) <= 0 for deficit in self._deficits(request, node, limits))
            for node, going in leaving.items()
        )

    def _nodes_with_victims(self, usable: Mask, highest_priority: int) -> Iterator[Node]:
        seen = set()
        for priority in range(1, highest_priority + 1):
            for allocation in reversed(self._state.allocations.by_priority[priority].values()):
                if allocation.node not in seen:
                    seen.add(allocation.node)
                    if usable[allocation.node.slot]:
                        yield allocation.node

    def _victims_among(
        self,
        deficits: list[_Deficit],
        candidates: list[Allocation],
        allowed: Callable[[list[Allocation]], bool],
    ) -> Victims | None:
        stop = _cover(
            [deficit for deficit in deficits if deficit.resource != CORES],
            [victim for victim in candidates if not victim.request.at_most_once],
            allowed,
            self._work_lost,
        )
        if stop is None:
            return None
        suspend = _cover(
            [d._replace(amount=d.left_after(stop)) for d in deficits if d.resource == CORES],
            [victim for victim in candidates if victim not in stop],
            lambda victims: allowed([*stop, *victims]),
            lambda victim: victim.shape.millicores * victim.request.nodes,
        )
        return None if suspend is None or not (suspend or stop) else Victims(suspend, stop)

    def _work_lost(self, victim: Allocation) -> float:
        return victim.progress_at_risk(self._now) * victim.shape.millicores * victim.request.nodes

    def _cost(self, plan: Victims) -> tuple[bool, int, int, int, float, int]:
        victims = with_fellows(plan.suspend + plan.stop)
        return (
            bool(plan.stop),
            max(victim.job.priority for victim in victims),
            sum(not victim.can_move for victim in victims),
            len(victims),
            sum(map(self._work_lost, plan.stop)),
            sum(victim.shape.millicores for victim in victims),
        )


def _cover(
    deficits: list[_Deficit],
    candidates: list[Allocation],
    allowed: Callable[[list[Allocation]], bool],
    cost: Callable[[Allocation], float],
) -> list[Allocation] | None:
    """Victims that meet every deficit, none of whom could be spared."""
    chosen: list[Allocation] = []
    if not (unmet := [deficit for deficit in deficits if deficit.amount > 0]):
        return chosen
    if any(deficit.left_after(candidates) > 0 for deficit in unmet):
        return None
    remaining = list(candidates)
    while unmet:
        helpful = {
            victim: worth
            for victim in remaining
            if (worth := sum(min(d.relief(victim) / d.amount, 1) for d in unmet))
        }
        ranked = sorted(
            helpful,
            key=lambda v: (
                v.job.priority,
                v.request.nodes,
                not v.can_move,
                -helpful[v],
                cost(v),
                -v.id,
            ),
        )
        victim = next((v for v in ranked if allowed([*chosen, v])), None)
        if victim is None:
            return None
        chosen.append(victim)
        remaining.remove(victim)
        unmet = [d._replace(amount=left) for d in unmet if (left := d.left_after([victim])) > 0]
    for victim in chosen[::-1]:
        others = [other for other in chosen if other is not victim]
        if all(deficit.left_after(others) <= 0 for deficit in deficits):
            chosen = others
    return chosen


def with_fellows(victims: Iterable[Allocation]) -> list[Allocation]:
    """These, and the other members of their gangs, which give way with them."""
    wholes = {victim.gang or victim: victim for victim in victims}
    return [each for v in wholes.values() for each in (v.gang.held if v.gang else (v,))]


class Loans:
    """This adds up what a queue takes from others, which must all keep their guarantees."""

    def __init__(self, claimant: Queue, *, is_owed: bool = True) -> None:
        """If `is_owed`, what is taken must also go to below a guarantee."""
        self._claimant = claimant
        self._is_owed = is_owed
        self._taken: defaultdict[Queue, UsedAmounts] = defaultdict(UsedAmounts)

    def may_include(self, queue: Queue) -> bool:
        """If not, `cover` allows no task of this queue."""
        ours = self._claimant.lineage
        return queue not in ours and all(q in ours or q.fill() >= 1 for q in queue.lineage)

    def cover(self, victims: list[Allocation]) -> bool:
        """Whether these could be taken as well."""
        ours = self._claimant.lineage
        for lineage in (queue.lineage for queue in {victim.job.queue for victim in victims}):
            if self._claimant in lineage:
                return False
            if self._is_owed and any(q.fill() >= 1 for q in ours if q not in lineage):
                return False
        after = Loans(self._claimant)
        after.take(victims)
        for queue, less in after._taken.items():
            if queue in self._taken:
                less.add(tuple(self._taken[queue].items()))
        return all(queue.fill_without(less) >= 1 for queue, less in after._taken.items())

    def take(self, victims: list[Allocation]) -> None:
        for victim in with_fellows(victims):
            for queue in victim.job.queue.lineage:
                if queue not in self._claimant.lineage:
                    self._taken[queue].add(() if victim.suspended else victim.charged.amounts)
