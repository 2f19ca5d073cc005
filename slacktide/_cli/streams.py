"""Writes tasks' output to this process's own standard output and error."""

import fcntl
import os
import select
import stat

from slacktide._cli.output import remark
from slacktide.results import LogChunk


class StandardStreams:
    def __init__(self) -> None:
        self._written = 0
        self._start = _place_in_file()

    def write(self, chunk: LogChunk) -> None:
        for line in chunk.note.split("\n") if chunk.note else ():
            remark(line if line.startswith(" ") else f"slacktide: {line}")
        write_all(1, chunk.stdout)
        self._written += len(chunk.stdout)
        write_all(2, chunk.stderr)

    def only_shows(self, _size: int = 0) -> bool:
        """A terminal, or /dev/null, keeps nothing that would have to be taken back."""
        return stat.S_ISCHR(os.fstat(1).st_mode)

    def take_back(self, size: int) -> bool:
        """Cuts the last bytes off a file, if nobody else has written to it."""
        if self._start is None:
            return self.only_shows()
        if not _place_in_file() == os.fstat(1).st_size == self._start + self._written:
            return False
        self._written -= size
        os.ftruncate(1, os.lseek(1, self._start + self._written, os.SEEK_SET))
        return True


def _place_in_file() -> int | None:
    """None unless standard output is a file, and not one that others may be appending to."""
    if stat.S_ISREG(os.fstat(1).st_mode) and not fcntl.fcntl(1, fcntl.F_GETFL) & os.O_APPEND:
        return os.lseek(1, 0, os.SEEK_CUR)
    return None


def write_all(descriptor: int, data: bytes) -> None:
    """Whoever shares the descriptor may have made it non-blocking, as ssh and Node.js do."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
