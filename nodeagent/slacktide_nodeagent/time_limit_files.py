"""A task that has a warning signal can read a change of its time limit from a file.

The keeper writes the file at such a change, with what SLACKTIDE_TIME_LIMIT would have been.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

VARIABLE = "SLACKTIDE_TIME_LIMIT_FILE"


class TimeLimitFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The attempts that may have a file.
        self._named: set[int] = set()

    def path(self, attempt: int) -> str:
        self._named.add(attempt)
        return f"{self._folder}/{attempt}"

    def release(self, attempt: int) -> None:
        if attempt in self._named:
            with contextlib.suppress(OSError):
                os.unlink(self.path(attempt))
            self._named.remove(attempt)

    def keep_only(self, attempts: Collection[int]) -> None:
        self._named.update(map(int, filter(str.isdecimal, os.listdir(self._folder))), attempts)
        for attempt in self._named.difference(attempts):
            self.release(attempt)
