"""This module says when a node's heartbeats leave, and its news that can wait."""

import math
from collections.abc import Callable

from slacktide._protocol.messages import Report

# Heartbeats leave only on the agent's ticks.
TICK_SECONDS = 0.25
_HEARTBEAT_SECONDS = 1.0
# One that would only repeat the last may wait this long, and for at most this share of the lease.
_REPEAT_SECONDS, _REPEAT_SHARE = 3.0, 0.01
# A busy network's load changes all the time, and the scheduler only uses the mean over all nodes.
# So a smaller change waits like a repeat.
_LOAD_STEP = 0.25
# The server pays more for waking up than for a heartbeat, so nodes send theirs in shared slots.
_SLOT_SECONDS = 0.05


class Heartbeats:
    """These are the times at which a node that has no news of its tasks reports all the same."""

    def __init__(self) -> None:
        # The next one leaves between these two, by whether it has anything new to say.
        self.earliest = self.latest = 0.0
        self._seconds = self._repeat_seconds = _HEARTBEAT_SECONDS
        self._last = Report()

    def suit(self, lease_seconds: float) -> None:
        self._seconds = max(min(_HEARTBEAT_SECONDS, lease_seconds / 4), TICK_SECONDS)
        repeat_seconds = min(_REPEAT_SECONDS, lease_seconds * _REPEAT_SHARE)
        self._repeat_seconds = max(self._seconds, repeat_seconds)

    def sent(self, report: Report, now: float) -> None:
        self._last = report
        # Half a tick early, or each heartbeat would slip to the tick after.
        now -= TICK_SECONDS / 2
        self.earliest, self.latest = now + self._seconds, now + self._repeat_seconds

    def is_due(self, now: float, describe: Callable[[Report], Report]) -> bool:
        """`describe` fills in what every report says of the node."""
        if not self.earliest <= now < self.latest:
            return now >= self.latest
        return _differs(describe(Report()), self._last)


def _differs(new: Report, old: Report) -> bool:
    """A change in the node's size is news, which does not wait for a heartbeat."""
    assert new.capacity
    assert old.capacity
    return (
        abs(new.capacity.network_load - old.capacity.network_load) >= _LOAD_STEP
        or bool(new.eviction or old.eviction)
        or (new.fault, new.remarks) != (old.fault, old.remarks)
    )


def in_step(seconds: float, unix_now: float) -> float:
    """The wait nearest to `seconds` that ends on a slot. A wrong clock only costs the saving."""
    return round((unix_now + seconds) / _SLOT_SECONDS) * _SLOT_SECONDS - unix_now


def slot_before(due: float, now: float, unix_now: float) -> float:
    """When to send what must go by `due`, which is on the same clock as `now`."""
    return due - (due - now + unix_now) % _SLOT_SECONDS if math.isfinite(due) else due
