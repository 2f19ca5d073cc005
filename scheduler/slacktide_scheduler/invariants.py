"""This module checks what must hold in the scheduler between events. Tests call it after each."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from slacktide_scheduler.decisions import Decision, Grant, ResumeTask
from slacktide_scheduler.model.resources import UsedAmounts
from slacktide_scheduler.model.work import Allocation
from slacktide_scheduler.state import SchedulerState


def validate(state: SchedulerState) -> None:
    allocations = [a for held in state.allocations.by_priority.values() for a in held.values()]
    by_owner: defaultdict[object, UsedAmounts] = defaultdict(UsedAmounts)
    for allocation in allocations:
        job = allocation.job
        assert job.allocations[allocation.id] is allocation.node.allocations[allocation.id]
        assert allocation.id in state.allocations.by_priority[job.priority]
        is_suspended_alone = allocation.suspended and not allocation.gang
        assert (allocation.id in state.allocations.suspended.by_id) == is_suspended_alone
        assert allocation.suspended or not allocation.preempted
        assert job.admitted
        by_owner[allocation.node].add(allocation.on_node)
        for owner in (*job.queue.lineage, (job.queue, job.user)):
            by_owner[owner].add(allocation.charged.amounts)
    _validate_gangs(state, allocations)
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


def _validate_gangs(state: SchedulerState, allocations: list[Allocation]) -> None:
    assert all((each.gang is None) == (each.request.nodes == 1) for each in allocations)
    frozen = Counter(each.gang for each in allocations if each.gang and each.suspended)
    assert state.allocations.suspended.gangs == frozen
    for gang in {each.gang for each in allocations if each.gang}:
        members = gang.members
        assert len({each.node for each in members}) == len(members) <= members[0].request.nodes
        assert all(each.gang is gang and each.request is members[0].request for each in members)


def validate_decisions(state: SchedulerState, decisions: Iterable[Decision]) -> None:
    """Call this right after a pass. Only a shrink may leave a node or a queue over its limit."""
    for gang, frozen in state.allocations.suspended.gangs.items():
        assert gang.is_ending or frozen == len(gang.held)
    for decision in decisions:
        if isinstance(decision, Grant) and (granted := decision.allocation.gang):
            assert len(granted.members) == decision.allocation.request.nodes
            for member in granted.held:
                _validate_room(state, member, resumes=False)
        elif isinstance(decision, Grant | ResumeTask):
            _validate_room(state, decision.allocation, resumes=isinstance(decision, ResumeTask))


def _validate_room(state: SchedulerState, allocation: Allocation, *, resumes: bool) -> None:
    shape = allocation.shape
    # Its node may have grown while it was suspended, and that must not keep it so.
    if allocation.suspended or (shape.exclusive and resumes):
        return
    for resource, amount in shape.cores_only if resumes else shape.on_node:
        assert state.nodes.free[resource][allocation.node.slot] >= 0
        for queue in allocation.job.queue.lineage:
            cap = queue.caps.get(resource, math.inf)
            assert not amount or queue.used[resource] <= cap * (1 + 1e-6)


def _nonzero(usage: UsedAmounts) -> dict[str, int]:
    return {resource: amount for resource, amount in usage.items() if amount}
