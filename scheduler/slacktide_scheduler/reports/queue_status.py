"""This module reports each queue's loans and backlog."""

from dataclasses import dataclass, field
from functools import cached_property

from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.state import SchedulerState


@dataclass
class QueueFigures:
    """These are the loans and the backlog of one queue, with those of its children."""

    queue: Queue
    borrowed_millicores: float = 0.0
    lent_millicores: float = 0.0
    active_jobs: int = 0
    unadmitted_jobs: int = 0
    children: list["QueueFigures"] = field(default_factory=list)

    @cached_property
    def backlog(self) -> tuple[int, int]:
        """Its waiting tasks and their millicores. This alone takes a look at every job."""
        tasks = sum(child.backlog[0] for child in self.children)
        millicores = sum(child.backlog[1] for child in self.children)
        for job in () if self.children else self.queue.jobs.values():
            if not job.held:
                for request in job.requests:
                    tasks += request.count
                    millicores += request.count * request.shape.millicores
        return tasks, millicores


def queue_figures(state: SchedulerState, now: float) -> list[QueueFigures]:
    """The figures of every queue. Parents come before their children."""
    state.settle(now)
    by_queue = {queue: QueueFigures(queue) for queue in state.queues.root.walk()}
    for leaf in state.queues.leaves:
        for figures in map(by_queue.__getitem__, leaf.lineage):
            figures.active_jobs += leaf.active_jobs
            figures.unadmitted_jobs += len(state.backlog.unadmitted.get(leaf, ()))
    for parent, figures in by_queue.items():
        figures.children = [by_queue[child] for child in parent.children]
        # Siblings lend in proportion to what each leaves idle, and so do those who lend outward.
        spare = {
            child: child.guarantee.get(CORES, 0) - child.used[CORES] for child in parent.children
        }
        idle = sum(amount for amount in spare.values() if amount > 0)
        borrowed = -sum(amount for amount in spare.values() if amount < 0)
        lent = min(idle, borrowed + figures.lent_millicores)
        for child, amount in spare.items():
            by_queue[child].borrowed_millicores = max(-amount, 0)
            by_queue[child].lent_millicores = lent * amount / idle if amount > 0 else 0
    return [figures for queue, figures in by_queue.items() if queue.parent]
