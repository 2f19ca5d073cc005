"""The logs that the keeper captured: reading them, and dropping the oldest.

`keeper/capture.py` describes their files.
"""

import contextlib
import os
import shutil
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from slacktide_nodeagent.keeper.capture import PIECES_SUFFIX, TAIL_BYTES

# Of both streams together. Heartbeats may have to wait behind so much.
READ_BYTES = 896 * 1024
# How far each stream of a streamed task may run ahead of its reader.
WINDOW_BYTES = 8 * 2**20
_SUFFIXES = (".out", ".err")
# What even the shortest file takes on disk.
_BLOCK_BYTES = 4096
_INCARNATION_FILE = "incarnation"
# Logs that wait for their reader are spared for this long. They have a total of their own, of at
# least this much, so that readers who have gone cost nobody else a log.
_UNREAD_SECONDS = 86400.0
_LEAST_UNREAD_BYTES = 2**30


class Piece(NamedTuple):
    """A piece is one file of a log, with the part of the stream that it holds."""

    path: str
    start: int
    end: int


class _Unread(NamedTuple):
    ended_at: float
    stream_sizes: tuple[int, int]
    disk_bytes: int


class Logs:
    def __init__(self, folder: Path, total_bytes: int) -> None:
        self._folder = folder
        self._total_bytes = total_bytes
        # The bytes on disk of each ended attempt that may be dropped, oldest first.
        self._droppable: OrderedDict[int, int] = OrderedDict()
        self._droppable_bytes = 0
        # Streamed attempts that have ended before their reader had all, oldest first.
        self._unread: OrderedDict[int, _Unread] = OrderedDict()
        self._unread_bytes = 0
        # How far the reader of each running streamed attempt has come. None gives it no window yet.
        self._read_to: dict[int, Sequence[int] | None] = {}
        self._incarnation = ""
        with contextlib.suppress(OSError):
            self._incarnation = (folder / _INCARNATION_FILE).read_text(errors="replace")

    def stem(self, attempt: int) -> str:
        return f"{self._folder}/{attempt}"

    def expect_reader(self, attempt: int) -> int:
        """Returns how much the attempt may write before its reader comes.

        That is nothing while readers are far behind, or they could fill the disk task by task.
        """
        crowded = self._unread_bytes > self._total_bytes // 2
        self._read_to[attempt] = None if crowded else (0, 0)
        return 0 if crowded else WINDOW_BYTES

    def may_wait_for_reader(self, attempt: int) -> bool:
        if (offsets := self._read_to.get(attempt)) is None:
            return True
        ends = (pieces[-1].end if pieces else 0 for pieces in self.pieces(attempt))
        return any(end - at >= WINDOW_BYTES // 2 for end, at in zip(ends, offsets, strict=True))

    def take_stock(self, running: Collection[str]) -> None:
        # Any of them may have a reader.
        self._read_to = dict.fromkeys(map(int, running))
        written: dict[int, float] = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                if (key := entry.name.partition(".")[0]).isdecimal() and key not in running:
                    written[int(key)] = max(written.get(int(key), 0), entry.stat().st_mtime)
        for attempt in sorted(written.keys() - self._unread.keys(), key=written.__getitem__):
            self._add_droppable(attempt, self._disk_bytes(attempt))
        self._make_room()

    def belong_to(self, incarnation: str) -> None:
        """Attempt ids start again in another cluster, so the old logs must go.

        A restore keeps them, and the first part of the incarnation.
        """
        incarnation = incarnation.partition(".")[0]
        marker = self._folder / _INCARNATION_FILE
        with contextlib.suppress(OSError):
            if incarnation != self._incarnation:
                self._incarnation, self._droppable_bytes, self._unread_bytes = incarnation, 0, 0
                self._droppable.clear()
                self._unread.clear()
                shutil.rmtree(self._folder, ignore_errors=True)
            # Or the next agent would take the logs for another cluster's.
            if not (marker.exists() and marker.stat().st_size):
                self._folder.mkdir(0o700, exist_ok=True)
                marker.write_text(incarnation)

    def ended(self, attempt: int, stdout_bytes: int, stderr_bytes: int) -> None:
        streamed, offsets = attempt in self._read_to, self._read_to.pop(attempt, None)
        if not (stdout_bytes or stderr_bytes):
            return
        sizes = stdout_bytes, stderr_bytes
        if max(sizes) > _BLOCK_BYTES:
            disk_bytes = self._disk_bytes(attempt)
        else:
            disk_bytes = _BLOCK_BYTES * sum(map(bool, sizes))
        if streamed and not _has_all(offsets or (0, 0), sizes):
            self._unread[attempt] = _Unread(time.monotonic(), sizes, disk_bytes)
            self._unread_bytes += disk_bytes
        else:
            self._add_droppable(attempt, disk_bytes)
        self._make_room()

    def pieces(self, attempt: int) -> list[list[Piece]]:
        """What there is of each stream, in order."""
        return [_pieces(self.stem(attempt) + suffix) for suffix in _SUFFIXES]

    def read(
        self, attempt: int, offsets: Sequence[int], *, streaming: bool
    ) -> list[tuple[int, bytes]]:
        """For each stream, how many bytes are missing at its offset, and those that follow."""
        out, err = self.pieces(attempt)
        skipped, errors = _read(err, offsets[1], READ_BYTES // 2)
        found = [_read(out, offsets[0], READ_BYTES - len(errors)), (skipped, errors)]
        reached = [at + gap + len(data) for at, (gap, data) in zip(offsets, found, strict=True)]
        unread = self._unread.get(attempt)
        if streaming and attempt in self._read_to:
            self._read_to[attempt] = reached
        elif streaming and unread and _has_all(reached, unread.stream_sizes):
            self._stop_sparing(attempt)
            self._make_room()
        return found

    def _disk_bytes(self, attempt: int) -> int:
        pieces = (piece for stream in self.pieces(attempt) for piece in stream)
        return sum(max(piece.end - piece.start, _BLOCK_BYTES) for piece in pieces)

    def _add_droppable(self, attempt: int, size: int) -> None:
        self._droppable_bytes += size - self._droppable.get(attempt, 0)
        self._droppable[attempt] = size

    def _stop_sparing(self, attempt: int) -> None:
        size = self._unread.pop(attempt).disk_bytes
        self._unread_bytes -= size
        self._add_droppable(attempt, size)

    def _make_room(self) -> None:
        while self._unread:
            attempt, oldest = next(iter(self._unread.items()))
            is_recent = time.monotonic() - oldest.ended_at < _UNREAD_SECONDS
            if is_recent and self._unread_bytes <= max(self._total_bytes, _LEAST_UNREAD_BYTES):
                break
            self._stop_sparing(attempt)
        while self._droppable_bytes > self._total_bytes:
            attempt, size = self._droppable.popitem(last=False)
            self._droppable_bytes -= size
            for head in (self.stem(attempt) + suffix for suffix in _SUFFIXES):
                with contextlib.suppress(OSError):
                    os.unlink(head)
                shutil.rmtree(head + PIECES_SUFFIX, ignore_errors=True)


def _has_all(offsets: Sequence[int], sizes: Sequence[int]) -> bool:
    """The server has the tail of each stream, and does not ask for that."""
    return all(size - offset <= TAIL_BYTES for offset, size in zip(offsets, sizes, strict=True))


def _pieces(head: str) -> list[Piece]:
    # Names before sizes: all that comes before a piece is final, so no gap is seen that is not one.
    starts = {head: 0}
    with contextlib.suppress(OSError):
        folder = head + PIECES_SUFFIX
        starts.update((f"{folder}/{name}", int(name)) for name in os.listdir(folder))
    pieces = []
    for path, start in sorted(starts.items(), key=lambda item: item[1]):
        with contextlib.suppress(OSError):
            if size := os.stat(path).st_size:
                pieces.append(Piece(path, start, start + size))
    return pieces


def _read(pieces: Sequence[Piece], offset: int, most: int) -> tuple[int, bytes]:
    """It goes on into the next piece, or a reader of whole lines could be stuck between two."""
    skipped, data = 0, b""
    for path, start, end in pieces:
        if data and (start != offset or len(data) == most):
            break
        if end > offset:
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                more = os.pread(file.fileno(), most - len(data), max(offset - start, 0))
                skipped += max(start - offset, 0)
                data, offset = data + more, max(start, offset) + len(more)
    return skipped, data
