"""Vitals are the latencies and failures of the runtime itself."""

from bisect import bisect_left
from dataclasses import dataclass, field

# In seconds.
LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Latencies:
    def __init__(self) -> None:
        # The last is for those above every bound.
        self.counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        self.total_seconds += seconds


@dataclass(slots=True)
class Vitals:
    passes: Latencies = field(default_factory=Latencies)
    commits: Latencies = field(default_factory=Latencies)
    journal_failures: int = 0
    # Bugs that sent the core back to its last commit.
    faults: int = 0
