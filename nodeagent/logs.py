"""The logs that the keeper captured: reading them, and dropping the oldest."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Container
from pathlib import Path

READ_BYTES = 256 * 1024
_SUFFIXES = (".out", ".err")
# What even the shortest file takes on disk.
_BLOCK_BYTES = 4096
_INCARNATION_FILE = "incarnation"


class Logs:
    def __init__(self, folder: Path, total_bytes: int) -> None:
        self._folder = folder
        self._total_bytes = total_bytes
        self._used_bytes = 0
        # The files of ended attempts with their sizes, oldest first.
        self._files: OrderedDict[str, int] = OrderedDict()
        self._incarnation = ""
        with contextlib.suppress(OSError):
            self._incarnation = (folder / _INCARNATION_FILE).read_text(errors="replace")

    def stem(self, attempt: int) -> str:
        return f"{self._folder}/{attempt}"

    def expect_reader(self, attempt: int) -> int:
        """Returns how much the attempt may write before its reader comes."""
        return 8 * 2**20

    def take_stock(self, running: Container[str]) -> None:
        with os.scandir(self._folder) as entries:
            found = [
                (entry.stat().st_mtime, entry.path, entry.stat().st_size)
                for entry in entries
                if entry.name.endswith(_SUFFIXES) and entry.name.partition(".")[0] not in running
            ]
        for _, path, size in sorted(found):
            self._keep(path, size)

    def belong_to(self, incarnation: str) -> None:
        """Attempt ids start again in another cluster, so the old logs must go.

        A restore keeps them, and the first part of the incarnation.
        """
        incarnation = incarnation.partition(".")[0]
        if incarnation == self._incarnation:
            return
        self._incarnation, self._used_bytes = incarnation, 0
        self._files.clear()
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                path.unlink()
            (self._folder / _INCARNATION_FILE).write_text(incarnation)

    def ended(self, attempt: int, stdout_bytes: int, stderr_bytes: int) -> None:
        for suffix, size in zip(_SUFFIXES, (stdout_bytes, stderr_bytes), strict=True):
            if size:
                self._keep(self.stem(attempt) + suffix, size)

    def read(self, attempt: int, stdout_offset: int, stderr_offset: int) -> tuple[bytes, bytes]:
        stem = self.stem(attempt)
        return _read(f"{stem}.out", stdout_offset), _read(f"{stem}.err", stderr_offset)

    def _keep(self, path: str, size: int) -> None:
        size = max(size, _BLOCK_BYTES)
        self._used_bytes += size - self._files.get(path, 0)
        self._files[path] = size
        while self._used_bytes > self._total_bytes:
            oldest, freed = self._files.popitem(last=False)
            self._used_bytes -= freed
            with contextlib.suppress(OSError):
                os.unlink(oldest)


def _read(path: str, offset: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), READ_BYTES, offset)
    except (OSError, OverflowError):
        return b""
