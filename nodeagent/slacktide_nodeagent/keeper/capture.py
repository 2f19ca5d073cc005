"""Copies one stream of a task from a pipe to its log.

A log holds nothing but the task's bytes. Its head is one file. What follows is in pieces, each
named by its offset in the stream, in a folder beside the head. A piece is made only once all that
comes before it is final. Past the limit the oldest piece goes, so that a log keeps its start and
its end, and whoever reads it can tell exactly which bytes are missing.
"""

import contextlib
import fcntl
import os

from slacktide_nodeagent.keeper.procfs import SHORT_BYTES

TAIL_BYTES = 4096
PIECES_SUFFIX = ".pieces"
_PIECES = 4
_LEAST_PIECE_BYTES = 64 * 1024
_READ_BYTES = 256 * 1024
_LARGE_PIPE_BYTES = 2**20


class Capture:
    """One captured stream. Its log is made at the first byte. With no path, only a tail is kept."""

    def __init__(self, path: str, limit_bytes: int, unread_limit_bytes: int | None) -> None:
        self.pipe, self.write_end = os.pipe()
        os.set_blocking(self.pipe, False)
        # All that the task has written, whether or not it is still in the log.
        self.size = 0
        self.tail = b""
        self._path = path
        self._limit_bytes = limit_bytes
        self._piece_starts: list[int] = []
        # The file that is being filled, and the offsets in the stream where it starts and is full.
        self._file, self._start, self._end = path, 0, limit_bytes // 2
        # How far its reader has come, and how far the log may run ahead. None waits for nobody.
        self._read = 0
        self._allowed = unread_limit_bytes
        self._pipe_is_large = False

    @property
    def waits_for_reader(self) -> bool:
        return self._allowed is not None and self.size >= self._allowed

    @property
    def overflows(self) -> bool:
        return self._allowed is None and self.size > self._limit_bytes

    def note_read(self, offset: int, window_bytes: int) -> None:
        if self._allowed is not None:
            self._read = max(self._read, offset)
            self._allowed = max(self._allowed, offset + window_bytes)

    def give_up_on_reader(self) -> None:
        self._allowed = None

    def pump(self) -> bool:
        """Move what the pipe holds. False once nobody can write to it."""
        for _ in range(_LARGE_PIPE_BYTES // _READ_BYTES):
            try:
                data = os.read(self.pipe, _READ_BYTES)
            except BlockingIOError:
                break
            if not data:
                return False
            self._take(data)
        return True

    def close(self) -> None:
        """Takes what is left, however large the task has made its pipe."""
        try:
            # Most pipes hold a line at most by now, and a small read finds that out cheaply.
            if first := os.read(self.pipe, SHORT_BYTES):
                self._take(first)
                if len(first) == SHORT_BYTES:
                    self._take(os.read(self.pipe, fcntl.fcntl(self.pipe, fcntl.F_GETPIPE_SZ)))
        except BlockingIOError:
            pass
        os.close(self.pipe)

    def _take(self, data: bytes) -> None:
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        if not self._path:
            self.size += len(data)
            return
        while data:
            if self.size >= self._end:
                self._begin_piece()
            room = self._end - self.size
            part, data = data[:room], data[room:]
            try:
                self._append(part)
            except OSError:
                # A full disk costs the task a part of its log, but not its life or its tail.
                self._end = self.size
            self.size += len(part)

    def _append(self, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_APPEND
        # A file that was deleted meanwhile must not come back with its bytes in the wrong place.
        if self.size == self._start:
            flags |= os.O_CREAT | os.O_TRUNC
        try:
            log = os.open(self._file, flags, 0o600)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            os.makedirs(os.path.dirname(self._file), 0o700, exist_ok=True)
            log = os.open(self._file, flags, 0o600)
        try:
            while data:
                data = data[os.write(log, data) :]
        finally:
            os.close(log)

    def _begin_piece(self) -> None:
        starts = self._piece_starts
        self._file, self._start = self._piece(self.size), self.size
        self._end = self.size + max(self._limit_bytes // (2 * _PIECES), _LEAST_PIECE_BYTES)
        starts.append(self.size)
        while len(starts) > _PIECES and (self._allowed is None or starts[1] <= self._read):
            with contextlib.suppress(OSError):
                os.unlink(self._piece(starts.pop(0)))
        if not self._pipe_is_large:
            self._pipe_is_large = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)

    def _piece(self, start: int) -> str:
        return f"{self._path}{PIECES_SUFFIX}/{start}"
