"""This module has the sort keys of the four orders, which say whose task goes next."""

import math
from collections.abc import Mapping

from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import CORES, MEMORY
from slacktide_scheduler.model.work import NORMAL_PRIORITY, STARVED_RANK, JobEntry
from slacktide_scheduler.settings import Order, Policy

# Orders one user's jobs in one queue. It ends with the job's id.
LineKey = tuple[int, float, int]
Place = tuple[LineKey, JobEntry]
# Waiting jobs, sorted by their keys.
Line = list[Place]

_MUCH_SHORTER = 10
# A user is much lighter than one who has used over this many times as much.
MUCH_LIGHTER = 2
# Each user counts as having used at least this part of what the first in line has. So past use
# outweighs a difference in work of up to 200 times.
_LEAST_WEIGHT = 1 / 200


def rank(job: JobEntry, policy: Policy, now: float) -> int:
    """Its priority, raised by waiting."""
    if not policy.order.ranks_jobs:
        return NORMAL_PRIORITY
    steps = int((now - job.waiting_since) / policy.age_after_seconds)
    return min(job.priority + steps, STARVED_RANK)


def next_rise(job: JobEntry, policy: Policy) -> float:
    """When the rank of a job that is not starved is next due to rise."""
    return job.waiting_since + (job.rank + 1 - job.priority) * policy.age_after_seconds


def line_key(job: JobEntry, policy: Policy) -> LineKey:
    if not policy.order.ranks_jobs:
        return 0, 0.0, job.id
    return -job.rank, job.waiting_since if job.rank >= STARVED_RANK else job.work_left, job.id


def admission_key(job: JobEntry, policy: Policy) -> LineKey:
    """A level of priority is worth one step of waiting, here as in `rank`."""
    if not policy.order.ranks_jobs:
        return 0, 0.0, job.id
    return 0, job.waiting_since - job.priority * policy.age_after_seconds, job.id


def next_job(heads: Mapping[Queue, Line], order: Order) -> JobEntry:
    """Choose among the first jobs of each user in each queue."""
    if order.ranks_jobs and len(heads) == 1:
        [(queue, line)] = heads.items()
        return _first_in_queue(queue, line)
    if order in (Order.FIFO, Order.FAIR):
        jobs = (job for firsts in heads.values() for _, job in firsts)
        return min(jobs, key=_fair_key if order is Order.FAIR else lambda job: (0.0, job.id))
    if order is Order.CAPACITY:
        queue = min(heads, key=lambda leaf: [(q.fill(), q.name) for q in reversed(leaf.lineage)])
        return heads[queue][0][1]
    firsts = [_first_in_queue(queue, lines) for queue, lines in heads.items()]
    # A job that could take another's cores by priority gets them first, in whichever queue.
    top = max(job.priority for job in firsts)
    if top >= NORMAL_PRIORITY:
        firsts = [job for job in firsts if job.priority == top or job.starved]
    depth = max(len(queue.lineage) for queue in heads) - 1
    keys = {job: _queue_key(job, depth) for job in firsts}
    first = min(firsts, key=lambda job: (keys[job], due(job), job.id))
    if first.queue.is_too_small_for(first, tasks=1):
        # Guarantees cannot divide what one task fills, so those who are owed some take turns.
        owed = (job for job in firsts if job is first or _is_owed(job.queue))
        return min(owed, key=lambda job: (due(job), job.id))
    return first


def due(job: JobEntry) -> float:
    """Orders the turns of queues: when its next task would have ended, had it not waited."""
    since = job.waiting_since
    if job.starved:
        return rest.until if (rest := job.queue.rest_of(job)) else since
    request = next(iter(job.requests), None)
    return since + request.estimate if request else since


def gives_way(job: JobEntry) -> bool:
    """Whether much shorter jobs of its own queue may pass it for now, though it is starved."""
    return job.queue.rest_of(job) is not None and job.queue.is_too_small_for(job, tasks=2)


def is_much_shorter(job: JobEntry, than: JobEntry) -> bool:
    return job.priority >= than.priority and job.work_left * _MUCH_SHORTER <= than.work_left


def _is_owed(leaf: Queue) -> bool:
    return all(queue.fill() < 1 for queue in leaf.lineage[:-1])


def passes_by_use(job: JobEntry, other: JobEntry) -> bool:
    """Whether it may go before a job of its queue whatever their ranks, for its user's less use."""
    past_use = job.queue.lineage[-1].past_use
    mine, theirs = past_use.get(job.user, 0.0), past_use.get(other.user, 0.0)
    floor = theirs * _LEAST_WEIGHT
    return (
        job.priority >= other.priority
        and mine * MUCH_LIGHTER < theirs
        and job.work_left * (mine + floor) < other.work_left * (theirs + floor)
        and (not other.starved or other.queue.rest_of(other) is not None)
    )


def _fair_key(job: JobEntry) -> tuple[float, int]:
    """What its user holds now, plus what that user has lately held on average, in cores."""
    root = job.queue.lineage[-1]
    cores = root.past_use.get(job.user, 0.0) * root.cores_per_past_use
    if (mine := root.used_by_user.get(job.user)) is not None:
        cores += mine.dominant_share(root.max) * root.max.get(CORES, 0) / 1000
    return cores, job.id


def _first_in_queue(queue: Queue, heads: Line) -> JobEntry:
    """Of the highest rank, and of much lighter users, the least work left times past use.

    Users who hold less than an equal share come first.
    """
    first = heads[0][1]
    if len(heads) == 1 or (first.starved and not queue.rest_of(first)):
        return first
    root = queue.lineage[-1]
    totals, past_use, holdings = root.max, root.past_use.get, queue.used_by_user
    equal_share = queue.used.dominant_share(totals) / len({*queue.waiting, *holdings})
    cores, memory = totals.get(CORES) or math.inf, totals.get(MEMORY) or math.inf
    firsts_use = past_use(first.user, 0.0)
    floor, light = firsts_use * _LEAST_WEIGHT, firsts_use / MUCH_LIGHTER
    # Starved jobs go by their wait, so none is another's equal.
    top_rank = STARVED_RANK + 1 if first.starved else first.rank
    best, least, best_is_under = first, math.inf, False
    for _, job in heads:
        use = past_use(job.user, 0.0)
        if (
            job.rank < top_rank
            and job is not first
            and (use >= light or job.priority < first.priority)
        ):
            continue
        weighed = (job.unplaced_work + job.placed_work_left) * (use + floor)
        if best_is_under and weighed >= least:
            continue
        # Cores or memory rule out most users, and sooner than a call does.
        is_under = (mine := holdings.get(job.user)) is None or (
            mine.millicores / cores < equal_share
            and mine.memory_bytes / memory < equal_share
            and mine.dominant_share(totals) < equal_share
        )
        if is_under or (weighed < least and not best_is_under):
            best, least, best_is_under = job, weighed, is_under
            if is_under and weighed <= 0:
                break
    return best


def _queue_key(job: JobEntry, depth: int) -> list[tuple[int, float, float]]:
    """From the top down: guarantees first, then whoever is starved, then the busiest borrower."""
    key = []
    for queue in reversed(job.queue.lineage[:-1]):
        fill = queue.fill()
        if fill < 1:
            key.append((0, fill, 0.0))
        elif job.starved:
            key.append((1, job.waiting_since, 0.0))
        else:
            key.append((2, -queue.busy_ratio(), fill))
    # Keys are equally long, so that a tie does not go to the deeper queue.
    return [*key, *[(0, 0.0, 0.0)] * (depth - len(key))]
