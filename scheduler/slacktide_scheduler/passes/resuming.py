"""This phase resumes the suspended tasks that have room, and requeues those that must restart."""

from slacktide_scheduler.decisions import ResumeTask
from slacktide_scheduler.model.work import Allocation, JobEntry
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.gang_resuming import GangResumer
from slacktide_scheduler.passes.relocation import Relocator


class Resumer:
    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._state = context.state
        self._now = context.now
        self.relocator = Relocator(context)
        self._suspended = context.state.allocations.suspended
        self._due: list[Allocation] = []
        self._resumable: list[Allocation] = []

    def needs_no_order(self, *, beside: JobEntry | None) -> bool:
        """Whether its tasks fare the same without the turns of jobs that get nothing."""
        relocator = self.relocator
        if beside is None and len(self._resumable) + len(relocator.undecided) <= 1:
            return True
        return not self._resumable and relocator.needs_no_order(beside=beside)

    def is_idle(self) -> bool:
        """Whether its tasks free nothing and need no order, if no job gets anything."""
        relocator = self.relocator
        return not any(map(self._may_get_something, self._resumable)) and (
            len(relocator.undecided) <= 1 or relocator.needs_no_order(beside=None)
        )

    def begin(self, *, may_free_room: bool) -> None:
        if self._suspended.gangs:
            GangResumer(self._context).begin()
        self._due = self._suspended.take_due(self._now)
        self._restart_shrunk()
        self.relocator.begin(self._due)
        self._find_resumable(may_free_room=may_free_room)

    def finish(self) -> None:
        """Call this when the waiting jobs have had their turns."""
        if self._state.has_tasks_to_relocate:
            if self._context.decisions or self._suspended.gangs:
                self._find_resumable(may_free_room=bool(self._suspended.gangs))
            self.resume(ahead_of=None)
            self.relocator.give_up(ahead_of=None)
            if self._suspended.gangs or self._state.on_closed_nodes:
                GangResumer(self._context).finish()
            self._suspended.end_pass(self._due, self._now)
        self._context.wake(self._suspended.next_look)
        self.relocator.finish()

    def resume(self, *, ahead_of: JobEntry | None) -> None:
        if not self._resumable:
            return
        state, context, now = self._state, self._context, self._now
        later = []
        for allocation in self._resumable:
            job, cores = allocation.job, allocation.shape.cores_only
            if allocation.stopping:
                continue
            if ahead_of and not self._resumes_before(allocation, ahead_of):
                later.append(allocation)
            elif allocation.gang:
                GangResumer(context).resume(allocation.gang)
            elif limits := list(job.queue.limits(job.user, cores)):
                context.hold_back(allocation, limits)
                if state.reservations.is_overdue(allocation, now):
                    state.limit_reservations.keep(allocation, limits)
            elif state.nodes.free_cores(allocation.node) < allocation.shape.millicores:
                state.reservations.reserve_resume(allocation, now)
            else:
                state.allocations.set_holds(allocation, now, suspended=False)
                context.stop_keeping_room(allocation)
                context.decisions.append(ResumeTask(allocation))
        self._resumable = later

    def _find_resumable(self, *, may_free_room: bool) -> None:
        """Unless the rest of the pass `may_free_room`, those that can get nothing are left out."""
        state, now = self._state, self._now
        free_cores, connected = state.nodes.free_cores, state.nodes.connected
        found = [
            allocation
            for allocation in self._suspended.on_changed_nodes()
            if free_cores(allocation.node) > 0
            and (may_free_room or self._may_get_something(allocation))
            and connected[allocation.node.slot]
            and not allocation.stopping
        ]
        if self._suspended.gangs:
            found += GangResumer(self._context).resumable()
        if len(found) > 1:
            is_overdue = state.reservations.is_overdue
            found.sort(key=lambda a: (not is_overdue(a, now), -a.job.priority, -a.progress(now)))
        self._resumable = found

    def _may_get_something(self, allocation: Allocation) -> bool:
        state, node, millicores = self._state, allocation.node, allocation.shape.millicores
        return allocation.request.job.queue.may_limit or (
            node.millicores >= millicores
            and (
                state.nodes.free_cores(node) >= millicores
                or state.reservations.may_reserve_resume(allocation, self._now)
            )
        )

    def _resumes_before(self, allocation: Allocation, job: JobEntry) -> bool:
        """Whether it goes first. It does not if the job would only take the cores away again."""
        if self._state.reservations.is_overdue(allocation, self._now):
            return True
        owner = allocation.job
        if self._state.policy.order.preempts_by_priority and job.priority != owner.priority:
            return owner.priority > job.priority
        return not (allocation.preempted and job.queue.fill() < 1 <= owner.queue.fill())

    def _restart_shrunk(self) -> None:
        connected, by_default = self._state.nodes.connected, self._state.policy.restart_on_shrink
        for allocation in self._suspended.on_changed_nodes():
            if (
                not allocation.stopping
                and allocation.restarts(by_default)
                and connected[allocation.node.slot]
            ):
                self._context.requeue(allocation)
