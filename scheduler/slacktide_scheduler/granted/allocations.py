"""This module keeps all allocations. Every change to what one holds goes through it."""

import math
from collections.abc import Iterable

from slacktide_scheduler.granted.suspended import SuspendedTasks
from slacktide_scheduler.model.nodes import Node, NodeTable
from slacktide_scheduler.model.queues import Rest
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.model.work import PRIORITIES, Allocation, JobEntry, Request


class Allocations:
    def __init__(self, nodes: NodeTable, next_id: int) -> None:
        self._nodes = nodes
        self.next_id = next_id
        self.by_priority: dict[int, dict[int, Allocation]] = {level: {} for level in PRIORITIES}
        self._below = {level: [*self.by_priority.values()][: level - 1] for level in PRIORITIES}
        self.suspended = SuspendedTasks(nodes)
        self.stopping: dict[int, Allocation] = {}

    def __contains__(self, allocation: Allocation) -> bool:
        return allocation.id in allocation.request.job.allocations

    def has_any_below(self, priority: int) -> bool:
        return any(self._below[priority])

    def open(self, allocation: Allocation, now: float) -> None:
        self.next_id = max(self.next_id, allocation.id + 1)
        job = allocation.job
        if not job.allocations:
            _count_running_job(job, 1)
        job.allocations[allocation.id] = allocation.node.allocations[allocation.id] = allocation
        self.by_priority[job.priority][allocation.id] = allocation
        self.reassess(allocation, now)
        self._hold(allocation, 1)
        if allocation.stopping:
            self.note_stopping(allocation)

    def grant(self, request: Request, nodes: Iterable[Node], now: float) -> list[Allocation]:
        """Open a new allocation on each of these nodes."""
        job, shape = request.job, request.shape
        work, peers, granted = request.task_work / request.nodes, self.by_priority[job.priority], []
        if not job.allocations:
            _count_running_job(job, 1)
        for attempt, node in enumerate(nodes, self.next_id):
            allocation = Allocation(attempt, request, node, shape, now)
            allocation.work_left = work
            job.allocations[attempt] = node.allocations[attempt] = peers[attempt] = allocation
            job.placed_work_left += work
            self._nodes.take(node, shape)
            granted.append(allocation)
        self.next_id += len(granted)
        if shape.exclusive:
            for allocation in granted:
                _charge(allocation, 1)
        else:
            job.queue.charge(job.user, shape, len(granted))
        return granted

    def resize(self, node: Node, millicores: int) -> None:
        """An exclusive task's queue is charged for the cores that its node has now."""
        exclusive = [each for each in node.allocations.values() if each.shape.exclusive]
        for allocation in exclusive:
            _charge(allocation, -1)
        self._nodes.resize(node, CORES, millicores)
        for allocation in exclusive:
            _charge(allocation, 1)

    def note_stopping(self, allocation: Allocation) -> None:
        allocation.stopping = True
        if allocation in self:
            self.stopping[allocation.id] = allocation
            self.suspended.note_change(allocation.node)

    def revoke_stop(self, allocation: Allocation) -> None:
        allocation.stopping = False
        self.stopping.pop(allocation.id, None)
        self.suspended.note_change(allocation.node)

    def close(self, allocation: Allocation, now: float) -> None:
        job, attempt, node = allocation.request.job, allocation.id, allocation.node
        shape, progress = allocation.shape, allocation.progress_seconds
        if allocation.suspended:
            self._hold(allocation, -1)
        else:
            # The same as `_hold`, in fewer calls, since every task comes by here.
            self._nodes.take(node, shape, -1)
            job.queue.charge(job.user, allocation.charged if shape.exclusive else shape, -1)
            progress += now - allocation.since
            if node.suspended:
                self.suspended.note_change(node)
        rest = job.queue.rest
        if (not rest or now + progress > rest.until) and allocation.ahead_of < math.inf:
            job.queue.rest = Rest(now + progress, allocation.ahead_of)
        # The jobs that it kept waiting may be in the queue in which it began.
        if (first := job.came_from) and allocation.ahead_of < math.inf:
            first.rest = max(first.rest or Rest(0, 0), Rest(now + progress, allocation.ahead_of))
        if allocation.stopping:
            self.stopping.pop(attempt, None)
        del job.allocations[attempt], node.allocations[attempt]
        del self.by_priority[job.priority][attempt]
        job.spent_work += progress * shape.millicores / 1000
        job.placed_work_left -= allocation.work_left
        if not job.allocations:
            job.placed_work_left = 0.0
            _count_running_job(job, -1)

    def set_holds(
        self, allocation: Allocation, now: float, *, suspended: bool, preempted: bool = False
    ) -> None:
        self._hold(allocation, -1)
        allocation.progress_seconds = allocation.progress(now)
        allocation.preempted_seconds = allocation.time_preempted(now)
        allocation.since = now
        allocation.suspended, allocation.preempted = suspended, preempted
        self._hold(allocation, 1)

    def reassess(self, allocation: Allocation, now: float) -> None:
        work_left = allocation.time_left(now) * allocation.shape.millicores / 1000
        allocation.request.job.placed_work_left += work_left - allocation.work_left
        allocation.work_left = work_left

    def set_priority(self, job: JobEntry, priority: int) -> None:
        for allocation_id in job.allocations:
            allocation = self.by_priority[job.priority].pop(allocation_id)
            self.by_priority[priority][allocation_id] = allocation
        job.priority = priority

    def charge_queue(self, job: JobEntry, times: int) -> None:
        """Charge its queue for all that a job holds, or with -1 take that back."""
        for allocation in job.allocations.values():
            _charge(allocation, times)
        if job.allocations:
            _count_running_job(job, times)

    def _hold(self, allocation: Allocation, times: int) -> None:
        held = allocation.shape.with_cores(0) if allocation.suspended else allocation.shape
        self._nodes.take(allocation.node, held, times)
        _charge(allocation, times)
        if allocation.suspended and times > 0:
            self.suspended.add(allocation)
        elif allocation.suspended:
            self.suspended.remove(allocation)
        elif times < 0:
            self.suspended.note_change(allocation.node)


def _charge(allocation: Allocation, times: int) -> None:
    job = allocation.request.job
    job.queue.charge(job.user, allocation.charged, times)
    if allocation.suspended:
        for queue in job.queue.lineage:
            queue.kept_by_suspended.add(allocation.shape.kept, times)


def _count_running_job(job: JobEntry, times: int) -> None:
    for queue in job.queue.lineage:
        queue.running_jobs += times
