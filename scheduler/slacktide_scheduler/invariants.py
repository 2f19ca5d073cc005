"""This module checks what must hold in the scheduler between events. Tests call it after each."""

import math
from collections import defaultdict
from collections.abc import Iterable

from slacktide_scheduler.decisions import Decision, Grant, ResumeTask
from slacktide_scheduler.model.resources import UsedAmounts
from slacktide_scheduler.state import SchedulerState


def validate(state: SchedulerState) -> None:
    allocations = [a for held in state.allocations.by_priority.values() for a in held.values()]
    by_owner: defaultdict[object, UsedAmounts] = defaultdict(UsedAmounts)
    for allocation in allocations:
        job = allocation.job
        assert job.allocations[allocation.id] is allocation.node.allocations[allocation.id]
        assert allocation.id in state.allocations.by_priority[job.priority]
        assert (allocation.id in state.allocations.suspended.by_id) == allocation.suspended
        assert allocation.suspended or not allocation.preempted
        assert job.admitted
        by_owner[allocation.node].add(allocation.on_node)
        for owner in (*job.queue.lineage, (job.queue, job.user)):
            by_owner[owner].add(allocation.charged.amounts)
    nodes = state.nodes
    assert len(allocations) == sum(len(node.allocations) for node in nodes.by_name.values())
    for node in nodes.by_name.values():
        for resource, capacity in nodes.capacity.items():
            used = capacity[node.slot] - nodes.free[resource][node.slot]
            assert used == by_owner[node][resource]
    for resource, total in nodes.totals().items():
        counted = nodes.capacity[resource] - nodes.free[resource] * ~nodes.open
        assert total == float(sum(counted.tolist()))
    for queue in state.queues.root.walk():
        assert _nonzero(queue.used) == _nonzero(by_owner[queue])
        assert queue.running_jobs == sum(bool(job.allocations) for job in queue.jobs.values())
    for leaf in state.queues.leaves:
        assert leaf.active_jobs == sum(job.admitted for job in leaf.jobs.values())
        assert leaf.waiting.total() == sum(
            job in state.backlog.waiting for job in leaf.jobs.values()
        )
        for user, mine in leaf.used_by_user.items():
            assert _nonzero(mine) == _nonzero(by_owner[leaf, user])
        for job in leaf.jobs.values():
            assert all(0 < request.count <= request.unplaced for request in job.requests)


def validate_decisions(state: SchedulerState, decisions: Iterable[Decision]) -> None:
    """Call this right after a pass. Only a shrink may leave a node or a queue over its limit."""
    for decision in decisions:
        if isinstance(decision, Grant | ResumeTask) and not decision.allocation.suspended:
            allocation = decision.allocation
            shape = allocation.shape
            # Its node may have grown while it was suspended, and that must not keep it so.
            if shape.exclusive and isinstance(decision, ResumeTask):
                continue
            for resource, amount in (
                shape.on_node if isinstance(decision, Grant) else shape.cores_only
            ):
                assert state.nodes.free[resource][allocation.node.slot] >= 0
                for queue in allocation.job.queue.lineage:
                    cap = queue.caps.get(resource, math.inf)
                    assert not amount or queue.used[resource] <= cap * (1 + 1e-6)


def _nonzero(usage: UsedAmounts) -> dict[str, int]:
    return {resource: amount for resource, amount in usage.items() if amount}
