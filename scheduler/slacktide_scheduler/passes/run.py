"""This module runs one scheduling pass: it decides whose turn it is, and when to stop."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from slacktide_scheduler.model.work import NORMAL_PRIORITY, Demand, JobEntry, Request
from slacktide_scheduler.passes.contenders import Contenders
from slacktide_scheduler.passes.context import PassContext
from slacktide_scheduler.passes.gang_gathering import gather
from slacktide_scheduler.passes.gang_granting import GangGranter
from slacktide_scheduler.passes.granting import Granter, TurnResult
from slacktide_scheduler.passes.overtaking import overtake
from slacktide_scheduler.passes.preemption import Preemptor
from slacktide_scheduler.passes.resuming import Resumer
from slacktide_scheduler.passes.shortcut_room import RoomShortcut
from slacktide_scheduler.passes.shortcut_sizes import SizeShortcut
from slacktide_scheduler.placement.locality import Match
from slacktide_scheduler.settings import LONG_QUEUE
from slacktide_scheduler.state import SchedulerState

# A pass gives up after this many jobs that it cannot serve. The next one tries the first half
# again, and then goes on where this one stopped.
MAX_JOBS_SKIPPED = 200
# These keep a pass short, so that heartbeats are answered. The next one follows at once.
MAX_GRANTS = 2_000
MAX_TURNS = 500
# How far down the order to look for work that suits a node which a delayed job passed up.
_FILL_IN_DEPTH = 32


class _Turn(NamedTuple):
    """This says how far a pass has got with one job."""

    untried: deque[Request]
    blocked: set[Demand]


def run_pass(state: SchedulerState, now: float) -> PassContext:
    context, preemptor = PassContext(state, now, RoomShortcut(state)), Preemptor(state, now)
    has_turns = bool(state.backlog.waiting or state.skipped_earlier)
    if has_turns or state.has_tasks_to_relocate:
        state.placement.begin_pass(now)
        resumer = Resumer(context)
        if state.has_tasks_to_relocate:
            resumer.begin(may_free_room=state.has_gangs_to_serve or preemptor.is_wanted())
        if state.has_gangs_to_serve:
            gather(context)
        if has_turns:
            _Turns(context, preemptor, resumer).run()
        if state.backlog.gangs.by_job:
            resumer.resume(ahead_of=None)
            GangGranter(context, preemptor).give_short_turns()
        resumer.finish()
        if context.decisions and state.gatherings.by_holder:
            # What has started may change who gathers which nodes, and so who may fill them.
            context.wake(now)
    context.wake(preemptor.note_deprived_queues())
    if context.decisions and (context.met_user_limit or preemptor.found_none):
        # A user's equal share grows with the queue's use, and a new loan may be reclaimed.
        context.wake(now)
    return context


class _Turns:
    """This loop gives each waiting job its turn, in order."""

    def __init__(self, context: PassContext, preemptor: Preemptor, resumer: Resumer) -> None:
        self._context = context
        self._state = context.state
        self._preemptor = preemptor
        self._resumer = resumer
        self._sizes = SizeShortcut(context)
        self._granter = Granter(context, preemptor, self._sizes)
        self._contenders = Contenders(context, preemptor)
        self._skipped: list[JobEntry] = []
        self._served = 0
        self._turns: dict[JobEntry, _Turn] = {}
        self._unfit_to_fill_in: set[JobEntry] = set()

    def run(self) -> None:
        backlog, skipped_earlier = self._state.backlog, self._state.skipped_earlier
        narrowest = backlog.narrowest()
        if self._state.reservations.starts:
            overtake(self._state, self._granter)
        if self._state.nodes.shortcuts.skips_sizes:
            self._serve_ripe_reservations()
        while backlog.waiting and self._may_start(narrowest) and (job := self._next_to_matter()):
            if len(self._skipped) >= MAX_JOBS_SKIPPED:
                skipped_earlier += self._skipped[MAX_JOBS_SKIPPED // 2 :]
                for job in self._skipped[: MAX_JOBS_SKIPPED // 2]:
                    backlog.put_back(job)
                return
            if self._granter.grants >= MAX_GRANTS or self._served >= MAX_TURNS:
                self._context.wake(self._context.now)
                break
            if self._visit(job) is TurnResult.DELAYED:
                self._fill_in()
        for job in (*self._skipped, *skipped_earlier):
            backlog.put_back(job)
        skipped_earlier.clear()
        self._context.wake(self._sizes.wake_at)

    def _serve_ripe_reservations(self) -> None:
        """The size short cut sees no reserved node, so it would skip their holders."""
        for request in self._state.reservations.ripe():
            if request.is_waiting and not self._preemptor.is_wanted():
                self._resumer.resume(ahead_of=request.job)
                self._granter.serve(request)

    def _may_start(self, narrowest: int) -> bool:
        nodes = self._state.nodes
        if not nodes.shortcuts.skips_sizes:
            return nodes.most_free_cores() >= narrowest or self._preemptor.is_wanted()
        if self._preemptor.is_wanted():
            self._sizes.open()
            return True
        return self._sizes.may_fit(narrowest)

    def _next_to_matter(self) -> JobEntry | None:
        """The next job, or a later one if the turns before it would change nothing."""
        contenders, resumer = self._contenders, self._resumer
        match contenders.left():
            case [] if resumer.needs_no_order(beside=None):
                return None
            case [job] if contenders.concerns_nobody_else(job) and resumer.needs_no_order(
                beside=job
            ):
                return job
            case [_, *_] as jobs if contenders.are_stuck(jobs) and resumer.is_idle():
                return None
        return self._next()

    def _next(self) -> JobEntry | None:
        return self._state.backlog.lines.first(self._granter.closed_lines, self._sizes.too_large)

    def _visit(self, job: JobEntry) -> TurnResult:
        """Start a task of the job, or else set the job aside for this pass."""
        self._resumer.resume(ahead_of=job)
        if job not in self._turns:
            self._resumer.relocator.give_up(ahead_of=job)
            self._turns[job] = _Turn(deque(job.requests), set())
        untried, blocked = self._turns[job]
        outcome = TurnResult.SKIPPED
        while untried and len(blocked) < len(job.demands):
            request = untried[0]
            if request.count and not (blocked and request.demand in blocked):
                result = self._granter.serve(request)
                if result is TurnResult.GRANTED:
                    self._served += 1
                    return result
                if result is TurnResult.DELAYED:
                    outcome = result
                elif result is TurnResult.BLOCKED:
                    blocked.add(request.demand)
            self._granter.tried.add(untried.popleft())
        self._state.backlog.set_aside(job, with_its_kind=len(blocked) == len(job.demands))
        self._skipped.append(job)
        self._sizes.note_skipped(job)
        return outcome

    def _fill_in(self) -> None:
        """Offer the node that a delayed job passed up to long, local or much-awaited work."""
        backlog = self._state.backlog
        skipped: list[JobEntry] = []
        while len(skipped) < _FILL_IN_DEPTH and (job := self._next()):
            if job in self._unfit_to_fill_in or not self._may_fill_in(job):
                self._unfit_to_fill_in.add(job)
                backlog.set_aside(job)
                skipped.append(job)
            elif self._visit(job) is TurnResult.GRANTED or len(self._skipped) >= MAX_JOBS_SKIPPED:
                break
        for job in skipped:
            backlog.put_back(job)

    def _may_fill_in(self, job: JobEntry) -> bool:
        return (
            job.priority > NORMAL_PRIORITY
            or job.starved
            or job.awaited
            or job.queue.name.rpartition(".")[2] == LONG_QUEUE
            or any(map(self._fills_in, islice(job.requests, _FILL_IN_DEPTH)))
        )

    def _fills_in(self, request: Request) -> bool:
        room = self._state.nodes.fits_now(request.shape)
        match = self._state.match(request, room, self._context.now)
        return request.awaited or (isinstance(match, Match) and match.local)
