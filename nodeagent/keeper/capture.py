"""Copies one stream of a task from a pipe to its log, up to a limit."""

import contextlib
import fcntl
import os

TAIL_BYTES = 4096
_KEPT_END_BYTES = 64 * 1024
_READ_BYTES = 64 * 1024
_LARGE_PIPE_BYTES = 2**20
_CUT = b"\n[slacktide: this log is cut at its size limit; use --stdout and --stderr to keep all]\n"


class Capture:
    """The log is made at the first byte. One that is cut still gets the stream's last lines."""

    def __init__(self, path: str, limit_bytes: int) -> None:
        self.pipe, self.write_end = os.pipe()
        os.set_blocking(self.pipe, False)
        self.size = 0
        self.tail = b""
        self.cut = False
        self._path = path
        self._limit_bytes = limit_bytes
        self._end = b""
        self._bytes_past_limit = 0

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
        os.close(self.pipe)
        if not self.cut:
            return
        if left_out := self._bytes_past_limit - len(self._end):
            self._append(f"[slacktide: {left_out:,} bytes left out; the end follows]\n".encode())
        self._append(self._end)

    def _take(self, data: bytes) -> None:
        if not self.cut:
            room = self._limit_bytes - self.size
            written = self._append(data[:room])
            if written and len(data) <= room:
                return
            self.cut = True
            self._append(_CUT)
            data = data[room:]
            # From here on the pipe is read at intervals.
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
        self._bytes_past_limit += len(data)
        self._end = (self._end + data)[-_KEPT_END_BYTES:]

    def _append(self, data: bytes) -> bool:
        """False if the disk refuses, which costs the task its log but not its life or its tail."""
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        mode = "ab" if self.size else "wb"
        self.size += len(data)
        if data and self._path:
            try:
                with open(self._path, mode) as log:
                    log.write(data)
            except OSError:
                return False
        return True
