"""This module adds up the work of attempts by user, queue and time, and by what came of it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, field

from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import JobRecord

# Use is kept in slots of these many seconds, each of which starts at a multiple of its width.
# Every time zone is a whole number of quarter-hours from UTC.
SLOT_WIDTHS = MINUTE, QUARTER_HOUR, HOUR, DAY = 60, 900, 3600, 86400

# A slot's width and start, a user and a queue.
Account = tuple[int, int, str, str]


class UsageTally(Struct):
    """These are the core-seconds that were used since the last step."""

    used: defaultdict[Account, float] = field(default_factory=partial(defaultdict, float))
    # By queue: the work whose outcome has become known, and the work that suspension kept.
    ended: defaultdict[tuple[str, AttemptOutcome], float] = field(
        default_factory=partial(defaultdict, float)
    )
    saved: defaultdict[str, float] = field(default_factory=partial(defaultdict, float))
    # By queue: how many tasks went on from a checkpoint, and the work that this kept.
    moves: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    moved: defaultdict[str, float] = field(default_factory=partial(defaultdict, float))

    def charge(self, job: JobRecord, core_seconds: float, since: float, until: float) -> None:
        """Spread them evenly over that time."""
        minute = int(until // MINUTE) * MINUTE
        if since >= minute:
            self.used[MINUTE, minute, job.user, job.queue] += core_seconds
            return
        for width, start, seconds in _slots(since, until):
            self.used[width, start, job.user, job.queue] += core_seconds * seconds / (until - since)


def _slots(since: float, until: float) -> Iterator[tuple[int, int, float]]:
    """The widest that lie within that time, minutes at its ends, and how much of each it takes."""
    while since < until:
        width = MINUTE
        # Each is a multiple of the one before.
        for wider in SLOT_WIDTHS[1:]:
            if since % wider or since + wider > until:
                break
            width = wider
        start = int(since // width) * width
        end = start + width if start + width < until else until
        yield width, start, end - since
        since = end
