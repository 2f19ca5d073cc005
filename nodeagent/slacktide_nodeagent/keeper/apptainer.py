"""This module tells Apptainer's own processes from those of the task that it runs.

A signal that is meant for a task must miss them. Its starter would pass the signal on, so that the
command got it twice, and its FUSE servers would exit and take the image away during the grace.
"""

import os
from collections.abc import Sequence

from slacktide_nodeagent.keeper import procfs

_STARTERS = (b"starter", b"starter-suid")
_FUSE_SERVERS = (b"squashfuse", b"squashfuse_ll", b"fuse-overlayfs", b"fuse2fs", b"gocryptfs")


def without_apptainer(pids: Sequence[int]) -> list[int]:
    own = set()
    for pid in filter(_is_starter, pids):
        if children := procfs.children(pid):
            own |= {pid, *(child for child in children if _name(child) in _FUSE_SERVERS)}
    return [pid for pid in pids if pid not in own]


def _name(pid: int) -> bytes:
    return procfs.read(f"/proc/{pid}/comm").strip()


def _is_starter(pid: int) -> bool:
    if (name := _name(pid)) not in _STARTERS:
        return False
    try:
        return "/apptainer/bin/" in os.readlink(f"/proc/{pid}/exe")
    except OSError:
        # Only root may look into a setuid program.
        return name == b"starter-suid"
