"""This module empties nodes in time for their known ends."""

from collections.abc import Callable

from msgspec import structs

from slacktide._protocol.messages import EvictionNotice
from slacktide_jobmanager.records import Cause, Reason, StopOrder
from slacktide_rm.core.attempts.live import LiveAttempts
from slacktide_rm.core.deadlines import Deadlines
from slacktide_rm.core.nodes.prospects import Prospects
from slacktide_rm.core.records import Drain, NodeEnd, NodeRecord

# Saves begin this long before the end, and the other tasks are stopped this long before it.
_SAVING_SECONDS, _STOPPING_SECONDS = 600.0, 10.0
# Of a short notice, they take at most these parts.
_SAVING_SHARE, _STOPPING_SHARE = 1 / 4, 1 / 8
# An agent that connects again repeats its end, with some delay.
_DRIFT_SECONDS = 5.0


def plan_end(reason: str, at: float, now: float) -> NodeEnd:
    notice = max(at - now, 0.0)
    closes_at = at - min(_SAVING_SECONDS, notice * _SAVING_SHARE)
    return NodeEnd(reason, at, closes_at, at - min(_STOPPING_SECONDS, notice * _STOPPING_SHARE))


def announced(known: NodeEnd | None, notice: EvictionNotice | None, now: float) -> NodeEnd | None:
    """The end that an agent's Hello gives its node."""
    if notice is None:
        return None
    at = now + notice.seconds_left
    if known and known.reason == notice.reason and abs(max(known.at, now) - at) < _DRIFT_SECONDS:
        return known
    return plan_end(notice.reason, at, now)


class Endings:
    """A node closes shortly before its end. Then each task is stopped as late as is safe for it."""

    def __init__(
        self, attempts: LiveAttempts, prospects: Prospects, save: Callable[[NodeRecord], None]
    ) -> None:
        self.due_at = Deadlines[str]()
        self._attempts = attempts
        self._prospects = prospects
        self._save = save

    def follow(self, record: NodeRecord) -> None:
        """Call this when the node's end may have changed."""
        self.due_at.set(record.name, record.end.closes_at if record.end else None)

    def review(self, record: NodeRecord, now: float) -> None:
        end = record.end
        assert end
        if not end.closed:
            self._close(record, end)
        cause = Cause(Reason.DRAIN, f"{record.name} was about to end")
        later = []
        for live in self._attempts.on(record.name):
            spec = live.stage.spec
            stops_at = end.stops_at - (spec.grace_seconds or 0)
            could_move = self._prospects.could_move(live)
            if live.attempt.id not in self._attempts.by_id or (
                spec.at_most_once and not could_move
            ):
                continue
            if now < stops_at:
                later.append(stops_at)
            if now >= stops_at or live.allocation.can_move:
                # One whose save fails runs on meanwhile, and may yet finish.
                order = StopOrder(cause, requeue=True, if_saved=now < stops_at)
                self._attempts.stop(live, order, now)
        self.due_at.set(record.name, min(later, default=None))

    def _close(self, record: NodeRecord, end: NodeEnd) -> None:
        if end is record.planned_end:
            record.planned_end = structs.replace(end, closed=True)
            record.drain = record.drain or Drain(end.reason)
        else:
            record.own_end = structs.replace(end, closed=True)
        self._save(record)
