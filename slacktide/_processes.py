"""Remembers a process in a way that can never mean a stranger who later has its pid."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    # Clock ticks since boot. psutil's start time would move whenever the wall clock is set.
    started: int
    boot_id: str

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        """None once it has exited, whether or not it has been reaped."""
        try:
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return None if state in b"ZX" else cls(pid, int(fields[18]), boot_id)

    @property
    def alive(self) -> bool:
        return Process.find(self.pid) == self

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.alive:
                os.kill(self.pid, number)


def survivors(processes: Iterable[Process], seconds: float) -> list[Process]:
    """Wait for processes to exit, and return those that have not in time."""
    deadline = time.monotonic() + seconds
    left = list(processes)
    while (left := [process for process in left if process.alive]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return left
