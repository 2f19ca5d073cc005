"""This module checks what must hold in the core between events. Tests call it after each one."""

from collections import Counter

from slacktide.spec import Checkpoint, TaskState
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.attempts import gangs
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.cluster import Cluster


def validate(cluster: Cluster) -> None:
    scheduler = cluster.scheduler
    scheduler.validate(cluster.attempts.by_id.keys())
    assert cluster.jobs.managers.keys() == scheduler.queues.root.jobs.keys()
    placed = 0
    followers = Counter(live.manager for live in cluster.attempts.followers)
    for manager in cluster.jobs.managers.values():
        counts = Counter[TaskState]()
        for stage in manager.stages:
            _validate_stage(cluster, manager, stage)
            counts.update(stage.record.counts)
            placed += sum(len(gangs.unended(x)) for x in cluster.attempts.of(stage.placed.values()))
        assert manager.job.followers == followers[manager]
        assert counts == Counter(manager.record.counts)
        assert manager.record.queue == manager.job.queue.name
    # With the check of each task's attempt below, this means one attempt or gang per task.
    assert placed == len(cluster.attempts.by_id)
    assert placed == sum(map(len, cluster.attempts.by_node.values()))
    for member in cluster.members.by_name.values():
        assert member.node is scheduler.nodes.find(member.record.name)
        assert member.node or member.record.name not in cluster.attempts.by_node


def _validate_stage(cluster: Cluster, manager: JobManager, stage: Stage) -> None:
    unended = Counter(task.state for task in (*stage.placed.values(), *stage.requeued.values()))
    unended[stage.fresh_state] += len(stage.fresh)
    unended[TaskState.BLOCKED] += len(stage.awaiting)
    assert unended == Counter({s: n for s, n in stage.record.counts.items() if not s.ended})
    assert sum(stage.record.counts.values()) == stage.size
    assert (stage.request.count, stage.request.unplaced) == (stage.ready, stage.unplaced)
    assert stage.request.throttled == stage.throttled
    inputs = stage.request.inputs
    assert inputs is None or len(inputs) == stage.unplaced - len(stage.awaiting)
    saved = {index for index, task in stage.requeued.items() if task.saved}
    assert saved == stage.saved.keys() == stage.request.saved.keys()
    for task in stage.placed.values():
        assert task.attempt
        if task.saved and stage.spec.checkpoint is Checkpoint.PROCESS:
            assert task.attempt.goes_on
            assert task.attempt.started_at is None
        assert task.index not in stage.fresh
        assert task.index not in stage.requeued
        [live] = cluster.attempts.of([task])
        assert (live.task, live.manager) == (task, manager)
        if live.gang:
            _validate_gang(live)
        elif live.allocation.id in manager.job.allocations:
            assert live.allocation.suspended == (task.state is TaskState.SUSPENDED)
            assert not task.attempt.follows
        elif task.attempt.follows:
            assert live in cluster.attempts.followers
            assert task.state is TaskState.ASSIGNED
        elif not task.attempt.awaits_room:
            assert task.attempt.stop
            assert task.attempt.stop.replaced


def _validate_gang(first: LiveAttempt) -> None:
    members, left = first.attempt.members, gangs.unended(first)
    assert len({member.node for member in members}) == len(members) == first.stage.spec.nodes
    assert left
    assert gangs.peers_are_ready(first) or not first.sent
    if len(left) < len(members) or any(member.attempt.stop for member in left):
        assert all(member.attempt.stop or member.attempt.awaits_room for member in left)
        return
    assert all(member.allocation.suspended == bool(member.attempt.holds) for member in left)
    assert any(member.holds for member in members) == (first.task.state is TaskState.SUSPENDED)
