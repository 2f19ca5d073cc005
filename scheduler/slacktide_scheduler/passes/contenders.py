"""This module spares a pass the turns of jobs that can get nothing, as most can on a full cluster.

Finding whose turn it is costs more than the turn, and the order matters only among jobs that may
get something. Unlike the short cuts of a large cluster, this changes no decision.
"""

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
        ):
            return None
        changes = len(self._context.decisions), state.reservations.version
        if changes != self._found_after:
            self._found_after, self._jobs = changes, self._find()
        return list(filter(state.backlog.lines.is_in_sight, self._jobs))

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
        needs_no_room: dict[tuple[Queue, int], bool] = {}
        found = []
        for job, (queue, priority, narrowest) in state.backlog.waiting.items():
            if (queue, priority) not in needs_no_room:
                needs_no_room[queue, priority] = self._needs_no_room(queue, priority)
            if narrowest <= most_free or needs_no_room[queue, priority]:
                found.append(job)
                continue
            for request in job.requests:
                if request.shape.exclusive or reservations.may_reserve(request, now):
                    found.append(job)
                    break
        return found

    def _needs_no_room(self, queue: Queue, priority: int) -> bool:
        """Such a job may preempt, or meet a limit, of which the pass must take note."""
        return queue.may_limit or self._preemptor.may_preempt(queue, priority)
