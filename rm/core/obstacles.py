"""Puts what holds a task back into words: the limit, its numbers, and what would lift it."""

from typing import NamedTuple, assert_never

from rm.core.phrases import amount, cores, some_of
from scheduler import diagnosis as found
from scheduler.books import Books
from scheduler.preemption import may_reclaim
from scheduler.queues import Limit
from scheduler.reservations import Reservation
from scheduler.resources import CORES, MEMORY
from scheduler.settings import Order
from scheduler.work import BetterNodeWait, InputWait, Job
from slacktide._units import counted, format_duration


class Verdict(NamedTuple):
    reason: str
    summary: str
    remedy: str = ""


def in_words(obstacle: found.Obstacle, job: Job, books: Books, now: float) -> Verdict:
    queue = job.queue
    match obstacle:
        case found.Held():
            return Verdict("held", "the job is on hold", f"run `slacktide release {job.id}`")
        case found.NoNodes():
            return Verdict("no_nodes", "the cluster has no nodes", "start `slacktide agent` on one")
        case found.NoSuchLabel(name, value):
            return Verdict(
                "no_such_label",
                f"it requires {name}={value}, and no node has all the labels that it requires",
                f"start an agent with --label {name}={value}, or submit without it",
            )
        case found.TooLarge():
            return _too_large(obstacle)
        case found.NodesClosed(names):
            return Verdict(
                "nodes_away",
                f"every suitable node is silent, draining or quarantined: {some_of(names)}",
                "bring an agent back, or run `slacktide undrain NODE`",
            )
        case found.NotAdmitted(ahead):
            return Verdict(
                "max_active_jobs",
                f"queue {queue.name} has {counted(queue.active_jobs, 'active job')}, and allows "
                f"{queue.max_active_jobs:,}; {ahead:,} waiting will be admitted first",
                "it is admitted when others end, or when an admin raises max_active_jobs",
            )
        case Limit():
            return limit_in_words(obstacle)
        case found.Declined(names):
            return Verdict(
                "declined",
                f"the nodes with room have declined it: {some_of(names)}",
                "it starts when another node has room; give those nodes its directory and inputs",
            )
        case found.NoRoom():
            return _no_room(obstacle, job, books, now)
        case Reservation(node=node, holder=holder, backfill_until=until):
            backfill = format_duration(until - now) if until > now else None
            return Verdict(
                "reservation",
                f"the room on {node.name} is kept for job {holder.job.id}, which has waited longer",
                f"a task with an --estimate under {backfill} may use it meanwhile"
                if backfill
                else "it ends when that job's task has started",
            )
        case InputWait(until=until, network_load=load, holders=holders):
            return Verdict(
                "locality",
                f"its input is on {some_of(holders)}, which has no room, and the network is "
                f"{load:.0%} loaded (the threshold is {books.policy.locality_load:.0%})",
                f"it starts there, or on any node in {format_duration(until - now)}",
            )
        case BetterNodeWait(node=name):
            return Verdict(
                "better_node",
                f"it should finish sooner by waiting for {name} than on any node that is free now",
                "it waits for at most its own estimate; at priority 4 or 5 it would not wait",
            )
        case found.Starting():
            return Verdict("starting", "a node has room, and it is about to start")
        case _:
            assert_never(obstacle)


def kept_off(names: list[str]) -> Verdict:
    return Verdict(
        "node_doubted",
        f"it is kept off {some_of(names)}, where tasks like it have been failing",
        "it starts when another node has room, which will show whether the node or the work fails",
    )


def limit_in_words(limit: Limit) -> Verdict:
    used, allowed = amount(limit.resource, limit.used), amount(limit.resource, limit.allowed)
    queue = limit.queue.name
    if limit.kept_for is not None:
        whose = f"queue {queue}" if limit.user is None else f"{limit.user} in queue {queue}"
        return Verdict(
            "reservation",
            f"{whose} uses {used} of a maximum of {allowed}, and the rest is kept for job "
            f"{limit.kept_for}, which has waited longer",
            "it ends when that job's task is running",
        )
    if limit.user is None:
        frees = (
            "it starts when tasks in that queue end, or when" if limit.used else "it starts when"
        )
        return Verdict(
            "queue_max",
            f"queue {queue} uses {used}, and this would take it past its maximum of {allowed}",
            f"{frees} the cluster grows or an admin raises the queue's max",
        )
    return Verdict(
        "user_max",
        f"{limit.user} uses {used} in queue {queue}, where one user may have {allowed}",
        f"it starts when other tasks of {limit.user} end, or when an admin raises the user limit",
    )


def _too_large(obstacle: found.TooLarge) -> Verdict:
    resource = obstacle.resource
    wanted, most = amount(resource, obstacle.wanted), amount(resource, obstacle.most)
    flag = f"--{resource}" if resource in (CORES, MEMORY) else f"--resource {resource}"
    if obstacle.peak:
        return Verdict(
            "too_large",
            f"it needs {wanted}, and the most that any suitable node has had is {most}",
            f"add a larger node, or cancel it and ask for less with {flag}",
        )
    return Verdict(
        "nodes_shrunk",
        f"it needs {wanted}, and the largest suitable node has {most} at the moment",
        "it starts when a node grows back",
    )


def _no_room(obstacle: found.NoRoom, job: Job, books: Books, now: float) -> Verdict:
    resource, queue, policy = obstacle.resource, job.queue, books.policy
    summary = (
        f"it needs {amount(resource, obstacle.wanted)}, and the most free on any of the "
        f"{counted(obstacle.nodes, 'node')} that could hold it is "
        f"{amount(resource, obstacle.most_free)}"
    )
    if obstacle.jobs_ahead:
        summary += f"; {counted(obstacle.jobs_ahead, 'job')} in queue {queue.name} will go first"
    remedy = "it starts when enough tasks end"
    if reservation := obstacle.reservation:
        remedy = f"{reservation.node.name} is reserved for it, and it starts when tasks there end"
    elif queue.deprived_since is not None and not may_reclaim(queue, policy, now):
        due = format_duration(max(queue.deprived_since + policy.reclaim_after_seconds - now, 0))
        guarantee = cores(queue.guarantee.get(CORES, 0))
        remedy += f"; in {due} queue {queue.name} may take back its guarantee of {guarantee}"
    elif policy.order is Order.SHORT_FIRST and job.priority < 5:
        remedy += f", or sooner with a higher priority: `slacktide priority {job.id} N`"
    return Verdict("no_room", summary, remedy)
