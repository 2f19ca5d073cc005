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

    def path(self, attempt: int) -> str:
        return f"{self._folder}/{attempt}"

    def release(self, attempt: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path(attempt))

    def keep_only(self, attempts: Collection[int]) -> None:
        for name in os.listdir(self._folder):
            if name.isdecimal() and int(name) not in attempts:
                self.release(int(name))
