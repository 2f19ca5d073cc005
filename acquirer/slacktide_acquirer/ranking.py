"""This module scores how unsteady a node has been lately."""

import math
from dataclasses import dataclass

MEMORY_SECONDS = 6 * 3600.0


@dataclass(slots=True)
class NodeScore:
    """A score is three sums that decay, so that a node is judged as it is now."""

    millicores: int
    updated_at: float
    changed_at: float | None = None
    shrinks: float = 0.0
    seconds: float = 0.0
    core_seconds: float = 0.0

    def advance(self, now: float) -> None:
        if now <= self.updated_at:
            return
        kept = math.exp((self.updated_at - now) / MEMORY_SECONDS)
        added = MEMORY_SECONDS * (1 - kept)
        self.shrinks *= kept
        self.seconds = self.seconds * kept + added
        self.core_seconds = self.core_seconds * kept + added * self.millicores / 1000
        self.updated_at = now

    def observe(self, millicores: int, at: float) -> None:
        if millicores != self.millicores:
            self.advance(at)
            self.shrinks += millicores < self.millicores
            self.millicores, self.changed_at = millicores, at

    def shrinks_per_core_hour(self, *, doubt: float = 0.0) -> float:
        """Less `doubt` standard errors, so that a run of bad luck need not count.

        Every node is charged one shrink more in each memory's length. Otherwise one that is stuck
        at its minimum, with nothing left to lose, would look perfect.
        """
        seconds = max(self.seconds, 1.0)
        # A sum that decays has half the variance of a plain count.
        shrinks = max(self.shrinks - doubt * math.sqrt(self.shrinks / 2), 0)
        mean_cores = max(self.core_seconds / seconds, 0.001)
        return 3600 * (shrinks / seconds + 1 / MEMORY_SECONDS) / mean_cores
