"""This module says how tasks take their progress to another node, and how long that takes."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

# What a save or a restore is taken to last until one has been measured. It is low, so that a task
# never waits longer for being able to move, and the first measurement comes soon.
_UNMEASURED_SECONDS = 5.0
_WEIGHT_OF_LATEST = 0.25


class Saving(enum.StrEnum):
    """This is who saves a task's state. Only some nodes can save and restore a process."""

    NONE = "none"
    SELF = "self"
    PROCESS = "process"


class SavedTask(NamedTuple):
    """This is a task that waits with a checkpoint."""

    kept_seconds: float
    # The names of nodes that have found that they cannot restore it.
    unable: frozenset[str]


@dataclass(slots=True)
class RecentMean:
    """This is a mean of measured times, in which the latest count most."""

    seconds: float = _UNMEASURED_SECONDS
    count: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += max(_WEIGHT_OF_LATEST, 1 / self.count) * (seconds - self.seconds)


class MoveTimes:
    """These are the times of one stage's moves, or of all moves with one way of saving."""

    __slots__ = ("restore", "save")

    def __init__(self) -> None:
        self.save, self.restore = RecentMean(), RecentMean()

    def seconds(self, otherwise: "MoveTimes") -> float:
        """How long a move takes. `otherwise` stands in for what has not been measured here."""
        save = self.save if self.save.count else otherwise.save
        restore = self.restore if self.restore.count else otherwise.restore
        return save.seconds + restore.seconds
