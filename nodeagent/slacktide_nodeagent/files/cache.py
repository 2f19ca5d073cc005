"""This is the node's cache of files that came with jobs, so an array downloads them once."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO

from slacktide._formats.bundles import CHUNK_BYTES

_MAX_BYTES = 2**30
_MAX_COPIES = 1_000


class SentFileCache:
    """This is a folder of bundles that only the agent can read. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The least recently used comes first.
        self._sizes: dict[str, int] = {}
        self._turns = weakref.WeakValueDictionary[str, threading.Semaphore]()
        self._lock = threading.Lock()
        for leftover in folder.iterdir():
            leftover.unlink()

    def read(self, name: str, size: int, download: Iterator[bytes]) -> Generator[bytes]:
        """`download` is used only if there is no copy yet. Close this, or others wait for it."""
        if size > _MAX_BYTES:
            yield from download
            return
        with self._lock:
            turn = self._turns.setdefault(name, threading.Semaphore())
        with turn:
            if not (file := self._open(name)):
                yield from self._fill(name, download)
                return
        with file:
            yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")

    def _open(self, name: str) -> IO[bytes] | None:
        with self._lock, contextlib.suppress(KeyError, FileNotFoundError):
            self._sizes[name] = self._sizes.pop(name)
            return (self._folder / name).open("rb")
        return None

    def _fill(self, name: str, download: Iterator[bytes]) -> Iterator[bytes]:
        path = self._folder / name
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(path.unlink, missing_ok=True)
            with path.open("wb") as file:
                for piece in download:
                    file.write(piece)
                    yield piece
            on_failure.pop_all()
        with self._lock:
            self._sizes[name] = path.stat().st_size
            # A reader keeps its file open, so one in use may go too.
            while len(self._sizes) > _MAX_COPIES or sum(self._sizes.values()) > _MAX_BYTES:
                oldest = next(iter(self._sizes))
                del self._sizes[oldest]
                (self._folder / oldest).unlink(missing_ok=True)
