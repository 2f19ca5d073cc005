"""This module checks that the work folder's disk has room for more logs and scratch folders."""

import os
from pathlib import Path

from slacktide._formats.units import format_size

# The disk is full below this much, or below this share if it is a small one.
LEAST_FREE_BYTES = 256 * 2**20
_LEAST_FREE_SHARE = 0.05
_LEAST_FREE_FILES = 100


class Disk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Empty while there is room.
        self.fault = ""

    def look(self) -> None:
        try:
            disk = os.statvfs(self._folder)
        except OSError:
            return
        # A full disk must get twice the room back, or it would flap with each task.
        factor = 2 if self.fault else 1
        least = int(min(LEAST_FREE_BYTES, disk.f_blocks * disk.f_frsize * _LEAST_FREE_SHARE))
        if disk.f_flag & os.ST_RDONLY:
            self.fault = "its disk is read-only"
        elif disk.f_bavail * disk.f_frsize < least * factor:
            self.fault = f"its disk is full, until {format_size(2 * least)} is free"
        elif disk.f_files and disk.f_favail < _LEAST_FREE_FILES * factor:
            self.fault = "its disk is full: it has no free inodes"
        else:
            self.fault = ""
