"""A lease is how long the node may run tasks without a word from the RM."""

from collections import deque
from dataclasses import dataclass, field

# An RM that is further behind than this renews nothing until it catches up.
_MAX_UNACKNOWLEDGED = 10_000
# A busy node has hundreds of reports acknowledged a second, and the keeper need not hear of each.
_LEAST_EXTENSION_SECONDS = 0.05


@dataclass(slots=True)
class NodeLease:
    """This lease counts from when a message was sent, so it ends before the RM thinks it has."""

    until: float = 0.0
    # It ran out, and the RM has not reconciled since.
    fenced: bool = True
    _seconds: float = 0.0
    _hello_sent: float = 0.0
    _sequence: int = 0
    _sent: deque[tuple[int, float]] = field(
        default_factory=lambda: deque(maxlen=_MAX_UNACKNOWLEDGED)
    )

    @property
    def next_sequence(self) -> int:
        return self._sequence + 1

    def send_hello(self, now: float) -> None:
        self._hello_sent = now
        self._sequence = 0
        self._sent.clear()

    def send_report(self, now: float) -> int:
        self._sequence += 1
        self._sent.append((self._sequence, now))
        return self._sequence

    def grant(self, seconds: float, now: float) -> bool:
        """False if the welcome took so long that its lease is over already."""
        if self._hello_sent + seconds <= now:
            return False
        self._seconds = seconds
        self.until = self._hello_sent + seconds
        self.fenced = False
        return True

    def acknowledge(self, sequence: int) -> bool:
        """True if that extends the lease."""
        until = self.until
        while self._sent and self._sent[0][0] <= sequence:
            until = self._sent.popleft()[1] + self._seconds
        if until < self.until + _LEAST_EXTENSION_SECONDS:
            return False
        self.until = until
        return True
