"""This module reports each queue's loans and backlog."""

from dataclasses import dataclass

from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.state import SchedulerState


@dataclass(slots=True)
class QueueFigures:
    """These are the loans and the backlog of one queue, with those of its children."""

    queue: Queue
    borrowed_millicores: float = 0.0
    lent_millicores: float = 0.0
    active_jobs: int = 0
    unadmitted_jobs: int = 0
    waiting_tasks: int = 0
    waiting_millicores: int = 0


def queue_figures(state: SchedulerState, now: float) -> list[QueueFigures]:
    """The figures of every queue. Parents come before their children."""
    state.settle(now)
    by_queue = {queue: QueueFigures(queue) for queue in state.queues.root.walk()}
    for leaf in state.queues.leaves:
        requests = [r for job in leaf.jobs.values() if not job.held for r in job.requests]
        for figures in map(by_queue.__getitem__, leaf.lineage):
            figures.active_jobs += leaf.active_jobs
            figures.unadmitted_jobs += len(state.backlog.unadmitted.get(leaf, ()))
            figures.waiting_tasks += sum(request.count for request in requests)
            figures.waiting_millicores += sum(r.count * r.shape.millicores for r in requests)
    for parent, figures in by_queue.items():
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
