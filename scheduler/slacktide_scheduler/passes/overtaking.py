"""This phase lets shorter work go first on a reserved node, if it would fill the node too.

A reservation guards a wide task against narrow ones. Where each task takes the only GPU or most of
the memory, it would otherwise make the order first come, first served.
"""

from collections.abc import Iterator
from itertools import islice, takewhile

from slacktide_scheduler.model.nodes import Node, has_any
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.passes.granting import Granter
from slacktide_scheduler.state import SchedulerState
from slacktide_scheduler.waiting import order

# How far down the order to look, and how many stages of each job.
_JOBS_ASKED = 16
_REQUESTS_ASKED = 8


def overtake(state: SchedulerState, granter: Granter) -> None:
    """Offer each node that is ready for its holder to the jobs ahead. The reservation stays."""
    nodes, starts, ahead = state.nodes, state.reservations.starts, None
    for holder in state.reservations.ripe():
        if holder not in starts:
            continue
        node = starts[holder].node
        if node.suspended or _places(state, node, holder) < 1:
            continue
        if ahead is None:
            ahead = _first_jobs(state)
        for request in _rivals(ahead, holder.job):
            if _places(state, node, request) != 1:
                continue
            fits = nodes.fits_now(request.shape)
            elsewhere = state.willing(request, fits & state.reservations.unreserved())
            if not has_any(elsewhere) and granter.serve_on(
                request, fits & nodes.mask_of([node.slot])
            ):
                ahead = None
                break


def _first_jobs(state: SchedulerState) -> list[JobEntry]:
    """One of each kind, in order."""
    backlog, jobs = state.backlog, list[JobEntry]()
    while len(jobs) < _JOBS_ASKED and (job := backlog.lines.first(())):
        backlog.set_aside(job, with_its_kind=True)
        jobs.append(job)
    for job in jobs:
        backlog.put_back(job)
    return jobs


def _rivals(jobs: list[JobEntry], holder: JobEntry) -> Iterator[Request]:
    for job in takewhile(lambda job: job is not holder, jobs):
        # A guarantee or a priority could pass a starved job without end.
        if not holder.starved or holder.queue.rest_of(holder) or order.due(job) < order.due(holder):
            yield from islice(job.requests, _REQUESTS_ASKED)


def _places(state: SchedulerState, node: Node, request: Request) -> int:
    """How many of its tasks the node has room for."""
    free = state.nodes.free
    return min(
        free[resource].item(node.slot) // amount if resource in free else 0
        for resource, amount in request.shape.on_node
        if amount
    )
