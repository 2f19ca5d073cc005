"""This module counts each user's part of the journal in memory, so that a check costs nothing."""

import math
import threading
from collections import Counter
from collections.abc import Mapping

from slacktide._formats.bundles import NoStorage
from slacktide._formats.units import format_size

# Files must never take the room that the jobs' own records need.
SPARE_DISK_BYTES = 256 * 2**20
_DEFAULT_PART = 0.25
_LEAST_DEFAULT_BYTES = 16 * 2**20
_UNKNOWN_DISK_DEFAULT_BYTES = 20 * 2**30


def default_quota(capacity_bytes: float) -> int:
    """`capacity_bytes` is what the journal could grow to, which may be unknown and so infinite."""
    if math.isinf(capacity_bytes):
        return _UNKNOWN_DISK_DEFAULT_BYTES
    return max(int((capacity_bytes - SPARE_DISK_BYTES) * _DEFAULT_PART), _LEAST_DEFAULT_BYTES)


class Holdings:
    """These are the bytes that each user holds durably. Threads may share them."""

    def __init__(self, quota_bytes: int) -> None:
        self.quota_bytes = quota_bytes
        # The users who hold more than that.
        self.over: frozenset[str] = frozenset()
        self._bytes = Counter[str]()
        self._lock = threading.Lock()

    def of(self, user: str) -> int:
        return max(self._bytes[user], 0)

    def users(self) -> list[str]:
        with self._lock:
            return sorted(+self._bytes)

    def add(self, growth: Mapping[str, int]) -> None:
        """Call it once the change is durable."""
        with self._lock:
            for user, size in growth.items():
                self._bytes[user] += size
                if (self._bytes[user] > self.quota_bytes) != (user in self.over):
                    self.over ^= {user}

    def set_quota(self, quota_bytes: int) -> None:
        if quota_bytes != self.quota_bytes:
            self.quota_bytes = quota_bytes
            self.add(dict.fromkeys(self.users(), 0))

    def check(self, user: str, size: int) -> None:
        if self.of(user) + size > self.quota_bytes:
            raise NoStorage(
                f"{user} keeps {format_size(self.of(user))} on the server, and this would pass the "
                f"quota of {format_size(self.quota_bytes)}: see `slacktide storage`, and free "
                "some with `slacktide delete ID`, or ask an admin to raise `user_storage`"
            )
