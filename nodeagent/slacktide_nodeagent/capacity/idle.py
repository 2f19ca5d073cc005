"""How much of a workstation is left to its owner. It reads no clock and no file."""

import math
import statistics
from collections import deque
from dataclasses import dataclass

# The median of these is believed, so a burst that fills two of them changes nothing.
SAMPLES = 5
# The owner gets a unit for using more than this much of it, and keeps it down to the second.
_CLAIM = 0.5
_RELEASE = 0.25
_MEMORY_UNITS = 16


@dataclass(frozen=True, slots=True)
class Sample:
    """The machine's use since the last sample. All that is not the cluster's is the owner's."""

    cpus: int
    busy_cores: float
    our_cores: float
    # Running or waiting to. Beside our tasks, the owner gets less time than it wants.
    owner_threads: int
    memory_bytes: int
    used_bytes: int
    our_bytes: int


class Reserve:
    """The owner's whole units of one resource. It grows at once, and shrinks when quiet."""

    def __init__(self, quiet_seconds: float) -> None:
        self._quiet_seconds = quiet_seconds
        self._recent: deque[float] = deque(maxlen=SAMPLES)
        # For each unit that is reserved, when the owner last needed it.
        self._needed_at: list[float] = []

    def update(self, wanted: float, now: float) -> int:
        self._recent.append(wanted)
        if len(self._recent) == SAMPLES:
            steady = statistics.median(self._recent)
            claimed = math.ceil(steady - _CLAIM)
            kept = min(math.ceil(steady - _RELEASE), len(self._needed_at))
            needed = max(claimed, kept, 0)
            lingering = [at for at in self._needed_at[needed:] if now - at < self._quiet_seconds]
            self._needed_at = [now] * needed + lingering
        return len(self._needed_at)


class IdleShare:
    def __init__(self, quiet_seconds: float) -> None:
        self._cores = Reserve(quiet_seconds)
        self._memory = Reserve(quiet_seconds)

    def update(self, sample: Sample, now: float) -> tuple[int, int]:
        """The millicores and the bytes of memory that may be offered."""
        wanted = max(sample.busy_cores - sample.our_cores, sample.owner_threads)
        cores = sample.cpus - self._cores.update(min(wanted, sample.cpus), now)
        unit = max(sample.memory_bytes // _MEMORY_UNITS, 1)
        # Memory cannot be shared as time can, so the owner's part is rounded up.
        wanted = (sample.used_bytes - sample.our_bytes) / unit + _CLAIM
        memory_bytes = sample.memory_bytes - self._memory.update(wanted, now) * unit
        return max(cores, 0) * 1000, max(memory_bytes, 0)
