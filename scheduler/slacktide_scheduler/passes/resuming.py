"""What one pass does for suspended tasks: they resume, or start over."""

from slacktide_scheduler.decisions import Requeue, Resume
from slacktide_scheduler.model.work import Allocation, JobEntry
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.relocation import Mover
from slacktide_scheduler.settings import Order


class Resumer:
    def __init__(self, draft: PassContext) -> None:
        self._draft = draft
        self._books = draft.books
        self._now = draft.now
        self._mover = Mover(draft)
        self._frozen = draft.books.ledger.frozen
        self._due: list[Allocation] = []
        self._resumable: list[Allocation] = []

    def begin(self) -> None:
        if self._frozen.by_id or self._books.moving:
            self._due = self._frozen.take_due(self._now)
            self._restart_frozen()
            self._mover.begin(self._due)
            self._find_resumable()

    def finish(self) -> None:
        """The waiting jobs have had their turns."""
        if self._frozen.by_id:
            self._find_resumable()
            self.resume(ahead_of=None)
            self.move(ahead_of=None)
            self._frozen.end_pass(self._due, self._now)
        self._draft.wake(min(self._mover.wake_at, self._frozen.next_look))
        self._mover.finish()

    def resume(self, *, ahead_of: JobEntry | None) -> None:
        if not self._resumable:
            return
        books, draft, now = self._books, self._draft, self._now
        later = []
        for allocation in self._resumable:
            job, cores = allocation.job, allocation.shape.cores_only
            if allocation.stopping:
                continue
            if ahead_of and not self._resumes_before(allocation, ahead_of):
                later.append(allocation)
            elif limits := list(job.queue.limits(job.user, cores)):
                draft.hold_back(allocation, limits)
                if books.reservations.is_overdue(allocation, now):
                    books.headroom.keep(allocation, limits)
            elif books.nodes.free_cores(allocation.node) < allocation.shape.millicores:
                books.reservations.reserve_resume(allocation, now)
            else:
                books.ledger.set_holds(allocation, now, suspended=False)
                draft.stop_keeping_room(allocation)
                draft.decisions.append(Resume(allocation))
        self._resumable = later

    def move(self, *, ahead_of: JobEntry | None) -> None:
        if self._mover.undecided:
            for allocation in self._mover.give_up(ahead_of=ahead_of):
                self._requeue(allocation)

    def _find_resumable(self) -> None:
        books, now = self._books, self._now
        free_cores, connected = books.nodes.free_cores, books.nodes.connected
        self._resumable = sorted(
            (
                allocation
                for allocation in self._frozen.on_changed_nodes()
                if free_cores(allocation.node) > 0
                and connected[allocation.node.slot]
                and not allocation.stopping
            ),
            key=lambda a: (
                not books.reservations.is_overdue(a, now),
                -a.job.priority,
                -a.progress(now),
            ),
        )

    def _resumes_before(self, allocation: Allocation, job: JobEntry) -> bool:
        """No, if the job would only take the cores away again."""
        if self._books.reservations.is_overdue(allocation, self._now):
            return True
        owner = allocation.job
        if self._books.policy.order is Order.SHORT_FIRST and job.priority != owner.priority:
            return owner.priority > job.priority
        return not (allocation.preempted and job.queue.fill() < 1 <= owner.queue.fill())

    def _restarts(self, allocation: Allocation) -> bool:
        request = allocation.request
        restart = request.restart_on_shrink
        if restart is None:
            restart = self._books.policy.restart_on_shrink
        return restart and not allocation.preempted and not request.at_most_once

    def _restart_frozen(self) -> None:
        connected = self._books.nodes.connected
        for allocation in self._frozen.on_changed_nodes():
            if (
                not allocation.stopping
                and self._restarts(allocation)
                and connected[allocation.node.slot]
            ):
                self._requeue(allocation)

    def _requeue(self, allocation: Allocation) -> None:
        self._books.ledger.note_stopping(allocation)
        self._draft.decisions.append(Requeue(allocation))
