"""This module spares a pass the turns of jobs that can get nothing, as most can on a full cluster.

Finding whose turn it is costs more than the turn, and the order matters only among jobs that may
get something. Unlike the short cuts of a large cluster, this changes no decision.
"""

from slacktide_scheduler.model.nodes import has_any
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.work import JobEntry
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.preemption import Preemptor

# With more jobs waiting, it is cheaper to set them aside kind by kind.
_MOST_ASKED = 100


class Contenders:
    """These are the jobs whose turn in this pass might start a task, preempt one or keep room."""

    def __init__(self, context: PassContext, preemptor: Preemptor) -> None:
        self._context = context
        self._state = context.state
        self._preemptor = preemptor
        self._jobs: list[JobEntry] = []
        # A closer look has shown that this one is not stuck.
        self._hopeful: JobEntry | None = None
        self._found_after: tuple[int, int] | None = None

    def left(self) -> list[JobEntry] | None:
        """Those that are still in line. None if it does not pay to look for them."""
        state = self._state
        if (
            not 1 < len(state.backlog.waiting) <= _MOST_ASKED
            or state.nodes.shortcuts.skips_sizes
            or state.ends.by_node
            or state.limit_reservations.is_kept
            or state.has_gangs_to_serve
            or state.reservations.has_exclusive_holder
        ):
            return None
        changes = len(self._context.decisions), state.reservations.version
        if changes != self._found_after:
            self._found_after, self._jobs, self._hopeful = changes, self._find(), None
        return list(filter(state.backlog.lines.is_in_sight, self._jobs))

    def are_stuck(self, jobs: list[JobEntry]) -> bool:
        """Whether these contenders too will get nothing, unless something else frees room."""
        if self._hopeful not in jobs:
            self._hopeful = self._first_hopeful(jobs)
        return self._hopeful is None

    def concerns_nobody_else(self, job: JobEntry) -> bool:
        """Whether the only contender's turn has the same effect wherever it comes in the order."""
        state = self._state
        return (
            len(state.backlog.priorities) == 1
            and max(job.widths) <= state.nodes.most_free_cores()
            and not self._needs_no_room(job.queue, job.priority)
            and state.reservations.starts.keys().isdisjoint(job.requests)
        )

    def _find(self) -> list[JobEntry]:
        state, now = self._state, self._context.now
        most_free, reservations = state.nodes.most_free_cores(), state.reservations
        # By queue and priority: if it needs no room, and since when it must wait to reserve.
        rights: dict[tuple[Queue, int], tuple[bool, float]] = {}
        found = []
        for job, (queue, priority, narrowest) in state.backlog.waiting.items():
            if (known := rights.get((queue, priority))) is None:
                known = self._needs_no_room(queue, priority), reservations.latest_claim(queue)
                rights[queue, priority] = known
            if narrowest <= most_free or known[0]:
                found.append(job)
            elif job.waiting_since <= known[1]:
                for request in job.requests:
                    if reservations.may_reserve(request, now):
                        found.append(job)
                        break
        return found

    def _first_hopeful(self, jobs: list[JobEntry]) -> JobEntry | None:
        state, now, preemptor = self._state, self._context.now, self._preemptor
        nodes, reservations = state.nodes, state.reservations
        most_free = nodes.most_free_cores()
        # After a decision, a search that finds no victims asks for another pass.
        may_take = (
            preemptor.may_preempt
            if self._context.decisions and not preemptor.found_none
            else preemptor.may_find_victims
        )
        latest_claims: dict[tuple[Queue, int], float] = {}
        for job in jobs:
            queue = job.queue
            if (latest := latest_claims.get((queue, job.priority))) is None:
                if queue.may_limit or may_take(queue, job.priority):
                    return job
                latest = latest_claims[queue, job.priority] = reservations.latest_claim(queue)
            for request in job.requests:
                shape = request.shape
                if shape.millicores <= most_free and (
                    request.better_node_wait
                    or has_any(state.usable(request, nodes.fits_now(shape), now))
                ):
                    return job
                if (
                    job.waiting_since <= latest
                    and reservations.may_reserve(request, now)
                    and reservations.nodes_to_reserve(request, nodes.fits_when_empty(shape))
                ):
                    return job
        return None

    def _needs_no_room(self, queue: Queue, priority: int) -> bool:
        """Such a job may preempt, or meet a limit, of which the pass must take note."""
        return queue.may_limit or self._preemptor.may_preempt(queue, priority)
