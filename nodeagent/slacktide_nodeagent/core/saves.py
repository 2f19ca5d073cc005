"""This saves tasks before they are requeued, and warns those that asked for it.

A task with `Terms` is not simply stopped. It gets a `Departure`, and `settle` takes it on:

- `process`: freeze, save, kill, report.
- `self`: signal, grace, exit, save, report.
- Any other, and a `process` task that cannot be saved: signal, grace, exit, report.

Each step is noted in the task's holding first, so the next agent can take up where this one ended.
"""

import math
from dataclasses import replace

from slacktide._protocol.messages import AttemptReport, Ending, EndKind, SavedState
from slacktide.spec import Checkpoint
from slacktide_nodeagent.core.attempt import HeldAttempt, Holding, Phase
from slacktide_nodeagent.core.attempts import REQUEUED, HeldAttempts
from slacktide_nodeagent.core.instructions import (
    AbortSave,
    Eviction,
    Instruction,
    Save,
    StopAttempt,
    UpdateHolding,
    WarnAttempt,
)
from slacktide_scheduler.model.victims import seniority

# Saves share one disk and one link. If all ran at once, a short notice could end with none done.
_MOST_SAVES = 8
_MOST_BYTES = 2**30
# Of the time until a deadline, a `self` task gets this much. The rest is for copying its folder.
_SHARE_FOR_GRACE = 2 / 3
# The last kill comes this long before the time that the RM was promised.
_MARGIN_SECONDS = 1.0
# A peer waits so long for the RM to tell the first member, but keeps most of a short notice.
_PEERS_WAIT_SECONDS, _PEERS_WAIT_SHARE = 5.0, 1 / 4

_NO_TIME = "the node had to go before it was saved"
_TOO_SLOW = "saving it took longer than the node's save_timeout"
_STOPPED_FIRST = "it was stopped before it was saved"
_CONTINUED = "it was continued after it was saved"
_KILLED = "it had to be killed before it had exited, so its folder may be half written"


class Saves:
    def __init__(
        self,
        attempts: HeldAttempts,
        outbox: list[Instruction],
        kill_grace: float,
        save_timeout: float,
    ) -> None:
        self.wake_at = math.inf
        self._attempts = attempts
        self._outbox = outbox
        self._kill_grace = kill_grace
        self._timeout = save_timeout
        self._eviction: Eviction | None = None
        self._leave_by = math.inf

    @property
    def any_departing(self) -> bool:
        return any(attempt.holding.departure for attempt in self._attempts.live.values())

    def adopt(self, attempt: HeldAttempt, now: float) -> None:
        """A save that the last agent had begun is begun again."""
        holding = attempt.holding
        attempt.last_save_run_seconds = holding.saved.run_seconds if holding.saved else 0.0
        if holding.departure:
            if attempt.stopping:
                # How much of its grace is left is not known, so a deadline orders the stop again.
                attempt.kill_at = now if holding.saved and holding.paused else math.inf
            elif holding.checkpoint is Checkpoint.PROCESS:
                attempt.holding = replace(holding, saved=None)
            attempt.stopping = True
        elif holding.paused and not attempt.stopping:
            self._note(attempt, now, replace(holding, paused=False))

    def adopt_exit(self, report: AttemptReport, holding: Holding, now: float) -> None:
        """The task has exited as it was told to, and its agent may not have finished with it."""
        assert report.ending
        attempt = HeldAttempt(report.attempt, holding, Phase.RUNNING, stopping=True, kill_at=now)
        attempt.usage = report.usage
        self._attempts.live[attempt.id] = attempt
        self.ended(attempt, report.ending, report.run_seconds, spoiled=False)

    def cancel(self, attempt_id: int, now: float) -> None:
        """Stop it for good, so that nothing is saved and nobody waits for that."""
        attempt = self._attempts.live.get(attempt_id)
        if attempt and attempt.holding.terms:
            self._abort(attempt)
            if attempt.holding.departure:
                attempt.holding = replace(attempt.holding, departure=None, saved=None)
                if attempt.ending:
                    self._report_end(attempt)
                    return
                self._outbox.append(UpdateHolding(attempt.id, attempt.holding))
                self._outbox.append(StopAttempt(attempt.id, EndKind.STOPPED, "", grace_seconds=0.0))
            elif attempt.holding.paused and not attempt.stopping:
                self._note(attempt, now, replace(attempt.holding, paused=False))
        self._attempts.stop(attempt_id)

    def ended(
        self, attempt: HeldAttempt, ending: Ending, run_seconds: float, *, spoiled: bool
    ) -> None:
        """The processes of a departing attempt have ended."""
        attempt.ending, attempt.earlier_run_seconds = ending, run_seconds
        attempt.running_since = None
        holding, requeued = attempt.holding, ending.kind in REQUEUED
        if holding.checkpoint is Checkpoint.PROCESS:
            if holding.saved and (spoiled or not requeued):
                attempt.holding, attempt.save_failure = replace(holding, saved=None), _CONTINUED
            elif not holding.saved:
                attempt.save_failure = attempt.save_failure or _STOPPED_FIRST
        elif holding.checkpoint is Checkpoint.SELF and requeued and attempt.phase is Phase.RUNNING:
            if not spoiled:
                self._abort(attempt)
                attempt.holding = holding.vacated()
                return
            attempt.save_failure = _KILLED
        self._report_end(attempt)

    def saved(self, attempt_id: int, state: SavedState, now: float) -> None:
        if not (attempt := self._answered(attempt_id)):
            return
        attempt.holding, attempt.save_failure = replace(attempt.holding, saved=state), ""
        holding = attempt.holding
        if attempt.ending:
            self._report_end(attempt)
        elif holding.checkpoint is Checkpoint.PROCESS:
            self._note(attempt, now, holding)
            self._stop(attempt, now, "", 0.0)
        else:
            self._go_on(attempt, now)

    def failed(self, attempt_id: int, why: str, now: float) -> None:
        if attempt := self._answered(attempt_id):
            self._give_up(attempt, why, now)

    def settle(
        self, now: float, eviction: Eviction | None, *, leaving: bool, connected: bool
    ) -> None:
        self.wake_at = math.inf
        tasks = [a for a in self._attempts.live.values() if a.holding.terms and a.spawned]
        if not tasks:
            return
        self._eviction = eviction
        if leaving:
            self._leave_by = min(self._leave_by, now + self._timeout)
        promised = eviction.stop_at + self._kill_grace - _MARGIN_SECONDS if eviction else math.inf
        for attempt in tasks:
            self._advance(attempt, now, min(promised, self._leave_by))
        tasks = [attempt for attempt in tasks if attempt.id in self._attempts.live]
        self._begin_saves(tasks, now, periodic=connected)
        times = (time for attempt in tasks for time in _times(attempt, now))
        self.wake_at = min((time for time in times if time > now), default=math.inf)

    def _advance(self, attempt: HeldAttempt, now: float, deadline: float) -> None:
        if (departure := attempt.holding.departure) and deadline < departure.deadline:
            departure = replace(departure, deadline=deadline)
            self._note(attempt, now, replace(attempt.holding, departure=departure))
        if attempt.saving_until is not None and now >= attempt.saving_until:
            self._give_up(attempt, _TOO_SLOW, now)
        elif departure and not _awaits_save(attempt):
            if attempt.holding.is_peer and attempt.signal_at is None and deadline < math.inf:
                # A command that ends before its own node expects that has nothing saved.
                share = (departure.deadline - now) * _PEERS_WAIT_SHARE
                attempt.signal_at = now + min(_PEERS_WAIT_SECONDS, share)
            if attempt.signal_at is None or now >= attempt.signal_at:
                self._warn_and_stop(attempt, now)
        elif departure and now >= departure.deadline:
            self._give_up(attempt, _NO_TIME, now)
        elif departure and not (attempt.ending or attempt.holding.paused):
            self._note(attempt, now, replace(attempt.holding, paused=True))

    def _begin_saves(self, tasks: list[HeldAttempt], now: float, *, periodic: bool) -> None:
        """Those that must go come first, and of them what keeps the most work for each byte."""
        sizes = [_bytes(attempt) for attempt in tasks if attempt.saving_until is not None]
        idle = [a for a in tasks if a.saving_until is None and a.phase is Phase.RUNNING]
        due = [a for a in idle if _awaits_save(a) or (periodic and _seconds_to_next(a, now) <= 0)]
        due.sort(key=lambda a: (not a.stopping, -_work(a, now) / _bytes(a)))
        for attempt in due:
            if sizes and (len(sizes) >= _MOST_SAVES or sum(sizes) + _bytes(attempt) > _MOST_BYTES):
                break
            sizes.append(_bytes(attempt))
            if not (attempt.ending or attempt.holding.paused):
                self._note(attempt, now, replace(attempt.holding, paused=True))
            attempt.saving_until = now + self._timeout
            self._outbox.append(
                Save(attempt.id, attempt.holding.checkpoint, attempt.run_seconds(now))
            )

    def _give_up(self, attempt: HeldAttempt, why: str, now: float) -> None:
        self._abort(attempt)
        attempt.save_failure = why
        departure, terms, eviction = (
            attempt.holding.departure,
            attempt.holding.terms,
            self._eviction,
        )
        assert terms
        if attempt.ending:
            self._report_end(attempt)
        elif departure is None:
            attempt.failure_is_news = True
            self._go_on(attempt, now)
        elif departure.may_stay:
            attempt.failure_is_news = True
            self._stay(attempt, now)
        elif (
            eviction
            and departure.detail == eviction.reason
            and now < eviction.stop_at <= departure.deadline + _MARGIN_SECONDS
            and not (terms.wants_warning or self._leave_by < math.inf)
        ):
            # Like any task with no checkpoint, it may yet finish in time.
            attempt.holding = replace(attempt.holding, terms=None)
            self._stay(attempt, now)
            self._outbox.append(WarnAttempt(attempt.id, eviction))
        else:
            self._warn_and_stop(attempt, now)

    def _go_on(self, attempt: HeldAttempt, now: float) -> None:
        attempt.last_save_run_seconds = attempt.run_seconds(now)
        self._note(attempt, now, replace(attempt.holding, paused=False))
        self._attempts.tell(attempt.id)

    def _stay(self, attempt: HeldAttempt, now: float) -> None:
        """It takes its place back, from the launches that were waiting for it."""
        attempts = self._attempts
        attempt.stopping = False
        attempt.holding = replace(attempt.holding, departure=None)
        self._go_on(attempt, now)
        staying = [other for other in attempts.live.values() if not other.stopping]
        room = attempts.capacity.without(other for other in staying if other.spawned)
        for other in sorted(staying, key=lambda a: seniority(a.holding.priority, a.id)):
            if other.spawned:
                continue
            if room.lacks(other.holding):
                attempts.evict(other, "the task that it was to replace could not be saved")
            else:
                room.take(other.holding)
        attempts.give_way(now)

    def _warn_and_stop(self, attempt: HeldAttempt, now: float) -> None:
        """Does nothing more to one that will be gone in time already."""
        departure, terms = attempt.holding.departure, attempt.holding.terms
        assert departure
        assert terms
        if attempt.kill_at is not None and attempt.kill_at <= max(departure.deadline, now):
            return
        self._abort(attempt)
        left = max(departure.deadline - now, 0.0)
        # Past its deadline it must stay frozen, since the RM may have started it elsewhere.
        if attempt.kill_at is None and left:
            self._note(attempt, now, replace(attempt.holding, paused=False))
        if terms.checkpoint is Checkpoint.SELF:
            left *= _SHARE_FOR_GRACE
        if terms.wants_warning:
            grace = self._kill_grace if terms.grace_seconds is None else terms.grace_seconds
            self._stop(attempt, now, terms.signal, min(grace, left))
        else:
            self._stop(attempt, now, "", None if left >= self._kill_grace else 0.0)

    def _stop(self, attempt: HeldAttempt, now: float, signal: str, grace: float | None) -> None:
        holding, departure = attempt.holding, attempt.holding.departure
        assert departure
        attempt.kill_at = now + (self._kill_grace if grace is None else grace)
        self._outbox.append(
            StopAttempt(attempt.id, departure.kind, departure.detail, signal, grace, holding)
        )

    def _answered(self, attempt_id: int) -> HeldAttempt | None:
        attempt = self._attempts.live.get(attempt_id)
        if attempt is None or attempt.saving_until is None:
            return None
        attempt.saving_until = None
        return attempt

    def _abort(self, attempt: HeldAttempt) -> None:
        if self._answered(attempt.id):
            self._outbox.append(AbortSave(attempt.id))

    def _note(self, attempt: HeldAttempt, now: float, holding: Holding) -> None:
        attempt.holding = holding
        if not attempt.ending:
            attempt.clock(now, fenced=self._attempts.fenced)
            self._outbox.append(UpdateHolding(attempt.id, holding))

    def _report_end(self, attempt: HeldAttempt) -> None:
        assert attempt.ending
        self._attempts.end(attempt, attempt.ending, attempt.earlier_run_seconds)


def _awaits_save(attempt: HeldAttempt) -> bool:
    """Whether it departs, and the next thing is for its save to begin or to end."""
    if attempt.holding.checkpoint is Checkpoint.PROCESS:
        return attempt.holding.departure is not None and attempt.kill_at is None
    return attempt.ending is not None


def _seconds_to_next(attempt: HeldAttempt, now: float) -> float:
    """How long it has still to run before its folder is saved again."""
    terms = attempt.holding.terms
    if not (terms and terms.every_seconds) or attempt.stopping:
        return math.inf
    return attempt.last_save_run_seconds + terms.every_seconds - attempt.run_seconds(now)


def _times(attempt: HeldAttempt, now: float) -> list[float]:
    departure = attempt.holding.departure
    return [
        math.inf if attempt.saving_until is None else attempt.saving_until,
        math.inf if attempt.signal_at is None else attempt.signal_at,
        departure.deadline if departure and _awaits_save(attempt) else math.inf,
        # A little late, so that rounding cannot leave it just short of being due.
        math.inf if attempt.running_since is None else now + _seconds_to_next(attempt, now) + 1e-3,
    ]


def _work(attempt: HeldAttempt, now: float) -> float:
    """The millicore-seconds that are lost if it is not saved."""
    terms = attempt.holding.terms
    assert terms
    # A `self` task keeps its earlier checkpoint in any case.
    earlier = terms.earlier_run_seconds if terms.checkpoint is Checkpoint.PROCESS else 0.0
    saved = attempt.holding.saved
    return terms.millicores * (
        earlier + attempt.run_seconds(now) - (saved.run_seconds if saved else 0.0)
    )


def _bytes(attempt: HeldAttempt) -> int:
    """A guess at the size of its checkpoint."""
    saved = attempt.holding.saved
    measured = saved.size_bytes if saved else attempt.usage.peak_memory_bytes
    return max(measured or attempt.holding.memory_bytes, 1)
