"""How busy the node's network is."""

import time
from collections.abc import Sequence

import psutil

from slacktide.errors import InvalidInput

_BYTES_PER_MEGABIT = 125_000
# Virtual interfaces often state no speed.
_ASSUMED_MEGABITS = 1_000
_WINDOW_SECONDS = 0.8


class NetworkMeter:
    def __init__(self, interfaces: Sequence[str], bytes_per_second: int | None) -> None:
        self._chosen = interfaces
        self._fixed_speed = bytes_per_second
        self._speeds: dict[str, int] = {}
        self._sampled_at = time.monotonic()
        self._totals = self._sample()
        for name in interfaces:
            if name not in self._totals:
                known = ", ".join(psutil.net_io_counters(pernic=True))
                raise InvalidInput(f"network_interfaces names {name!r}, but this host has {known}")
        self._reading = self._busiest(self._totals, 1.0)

    def reading(self) -> tuple[float, int]:
        """The load of the busiest interface's busier direction, and its bytes per second."""
        now = time.monotonic()
        if now - self._sampled_at >= _WINDOW_SECONDS:
            totals = self._sample()
            self._reading = self._busiest(totals, now - self._sampled_at)
            self._totals, self._sampled_at = totals, now
        return self._reading

    def _sample(self) -> dict[str, tuple[int, int]]:
        return {
            name: (counters.bytes_sent, counters.bytes_recv)
            for name, counters in psutil.net_io_counters(pernic=True, nowrap=False).items()
            if (name in self._chosen if self._chosen else name != "lo")
        }

    def _busiest(self, totals: dict[str, tuple[int, int]], seconds: float) -> tuple[float, int]:
        if totals.keys() != self._speeds.keys():
            megabits = {name: link.speed for name, link in psutil.net_if_stats().items()}
            self._speeds = {name: self._speed(megabits.get(name)) for name in totals}
        ranked = [(0.0, 0, self._speed(None))]
        for name, (sent, received) in totals.items():
            sent_before, received_before = self._totals.get(name, (sent, received))
            moved = max(0, sent - sent_before, received - received_before)
            speed = self._speeds[name]
            ranked.append((moved / seconds / speed, sent + received, speed))
        load, _, speed = max(ranked)
        # Rounded, so that a quiet node's heartbeats repeat and the RM can skip them.
        return round(min(load, 1.0), 2), speed

    def _speed(self, megabits: int | None) -> int:
        return self._fixed_speed or (megabits or _ASSUMED_MEGABITS) * _BYTES_PER_MEGABIT
