"""What a keeper writes in its lock file, so that the next one can stop its tasks or take its id.

No pid is ever stored, and a record counts only within its boot, so no stranger is signalled.
"""

import contextlib
import os
from collections.abc import Sequence

from slacktide_nodeagent.keeper import cgroup_pool, procfs
from slacktide_nodeagent.keeper.reaper import kill_survivors

_LEAST_TAG = 2**30


class Lockfile:
    def __init__(self, lock: int) -> None:
        """Returns once the tasks of the last keeper are gone."""
        self._lock = lock
        self.path = os.readlink(f"/proc/self/fd/{lock}")
        self.keeper_id = self._inherited_id() or os.urandom(16).hex()
        if last := read(f"/proc/self/fd/{lock}"):
            # First, because in cgroup v1 a frozen process does not die.
            cgroup_pool.destroy(last[1])
            kill_survivors(last[0])
        # It marks this keeper's tasks, and names its cgroups.
        self.tag = _LEAST_TAG | int.from_bytes(os.urandom(4)) >> 2
        os.ftruncate(lock, 0)
        self._size = os.pwrite(lock, f"{procfs.boot_id()} {self.tag}\n".encode(), 0)

    @property
    def reachable(self) -> bool:
        """Once its folder is deleted, no agent can find this keeper again."""
        return os.fstat(self._lock).st_nlink > 0

    def add_cgroups(self, folders: Sequence[str]) -> None:
        """Before they are made."""
        lines = b"".join(os.fsencode(folder) + b"\n" for folder in folders)
        if lines not in procfs.read(f"/proc/self/fd/{self._lock}"):
            self._size += os.pwrite(self._lock, lines, self._size)

    def hand_on_id(self) -> None:
        """Only when nothing is held: the next keeper then vouches that no launch started here."""
        with contextlib.suppress(OSError):
            os.pwrite(
                self._lock, f"{self._handover_prefix()}{self.keeper_id}.".encode(), self._size
            )

    def _inherited_id(self) -> str:
        last_line = os.fsdecode(procfs.read(f"/proc/self/fd/{self._lock}")).rpartition("\n")[2]
        whole = last_line.startswith(self._handover_prefix()) and last_line.endswith(".")
        return last_line[len(self._handover_prefix()) : -1] if whole else ""

    def _handover_prefix(self) -> str:
        """Not past a reboot, which may undo the last writes, nor for a copy of the folder."""
        file = os.fstat(self._lock)
        return f"{procfs.boot_id()} {file.st_dev} {file.st_ino} hands on "


def read(path: str) -> tuple[int, list[str]] | None:
    """The tag and the cgroups, if they are of this boot."""
    first, *folders = os.fsdecode(procfs.read(path)).split("\n")
    boot, _, tag = first.partition(" ")
    # A damaged tag must not be taken at its word: 0 is the mark of every stranger.
    is_tag = tag.isdecimal() and len(tag) == len(str(_LEAST_TAG)) and int(tag) >= _LEAST_TAG
    return (int(tag), folders[:-1]) if boot == procfs.boot_id() and is_tag else None
