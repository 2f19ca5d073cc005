"""A census counts every node and job, a slice at a time so that requests get their turn."""

import asyncio
import heapq
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from slacktide.results import NodeState
from slacktide.spec import TaskState
from slacktide_jobmanager.manager import JobManager
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.nodes.membership import Member

_SLICE = 1_000
_SHOWN = 100
_WORST_FIRST = {
    NodeState.SILENT: 0,
    NodeState.QUARANTINED: 1,
    NodeState.DRAINING: 2,
    NodeState.READY: 3,
    NodeState.DRAINED: 4,
    NodeState.LOST: 5,
}

T = TypeVar("T")


@dataclass(slots=True)
class QueueCensus:
    """These are the counts of one queue's jobs that have not ended."""

    jobs: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    tasks: defaultdict[TaskState, int] = field(default_factory=lambda: defaultdict(int))
    waiting_tasks: int = 0
    waiting_millicores: int = 0
    longest_wait_seconds: float = 0.0


@dataclass(slots=True)
class Census:
    at: float
    # By the state of their nodes. A lost node has no cores.
    nodes: Counter[NodeState] = field(default_factory=Counter)
    millicores: Counter[NodeState] = field(default_factory=Counter)
    memory_bytes: Counter[NodeState] = field(default_factory=Counter)
    queues: defaultdict[str, QueueCensus] = field(default_factory=lambda: defaultdict(QueueCensus))
    # Those that most need a look.
    first_nodes: list[str] = field(default_factory=list)
    first_jobs: list[int] = field(default_factory=list)


async def take_census(cluster: Cluster, now: float) -> Census:
    census = Census(now)
    nodes: list[tuple[int, int, float, str]] = []
    async for members in _slices(cluster.members.by_name.values()):
        nodes += [_count_node(census, cluster, member) for member in members]
        nodes = heapq.nsmallest(_SHOWN, nodes)
    jobs: list[tuple[int, int]] = []
    async for managers in _slices(cluster.jobs.managers.values()):
        jobs += [_count_job(census, each) for each in managers if each.record.ended_at is None]
        jobs = heapq.nsmallest(_SHOWN, jobs)
    census.first_nodes = [name for *_, name in nodes]
    census.first_jobs = [job for _, job in jobs]
    return census


async def _slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    fixed = list(items)
    for start in range(0, len(fixed), _SLICE):
        yield fixed[start : start + _SLICE]
        await asyncio.sleep(0)


def _count_node(census: Census, cluster: Cluster, member: Member) -> tuple[int, int, float, str]:
    """Returns its rank."""
    state, record = cluster.members.state_of(member), member.record
    census.nodes[state] += 1
    suspended = used = 0
    if member.node:
        census.millicores[state] += record.millicores
        census.memory_bytes[state] += record.memory_bytes
        for allocation in member.node.allocations.values():
            suspended += allocation.suspended
            used += 0 if allocation.suspended else allocation.shape.millicores
    return _WORST_FIRST[state], -suspended, -used / (record.millicores or 1), record.name


def _count_job(census: Census, manager: JobManager) -> tuple[int, int]:
    """Returns its rank."""
    record, job = manager.record, manager.job
    queue = census.queues[record.queue]
    queue.jobs["held" if record.held else record.state] += 1
    for state, count in record.counts.items():
        queue.tasks[state] += count
    if job.requests and not job.held:
        for request in job.requests:
            queue.waiting_tasks += request.count
            queue.waiting_millicores += request.count * request.shape.millicores
        queue.longest_wait_seconds = max(queue.longest_wait_seconds, census.at - job.waiting_since)
    return -len(job.allocations), record.id
