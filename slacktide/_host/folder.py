"""Reads and writes a bundle's files, without ever following a link out of their folder."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import IO

from slacktide._formats.bundles import CHUNK_BYTES, Entry, Read
from slacktide._formats.text import quoted
from slacktide.errors import Refused

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Opening a FIFO would wait for a writer.
READING = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


class OpenFolder:
    """This is an open folder, below which no path may follow a link."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def open(self, path: str) -> IO[bytes]:
        with self._parent(path, make=False) as (parent, name):
            descriptor = os.open(name, READING | os.O_NOFOLLOW, dir_fd=parent)
        return regular_file(descriptor, path)

    def look(self, path: str) -> os.stat_result | None:
        """Raises NotADirectoryError if a file or a link stands where a folder should."""
        try:
            with self._parent(path, make=False) as (parent, name):
                return os.stat(name or ".", dir_fd=parent, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def write(self, path: str, entry: Entry, read: Read) -> None:
        """Replaces what is there. It is named only once whole, and is as private as either was."""
        with self._parent(path, make=True) as (parent, name):
            if entry.is_folder:
                return
            partial = f".slacktide-{os.urandom(8).hex()}"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            mode = (0o777 if entry.executable else 0o666) & ~entry.umask
            with contextlib.suppress(FileNotFoundError):
                mode &= ~shut_out(os.stat(name, dir_fd=parent, follow_symlinks=False))
            try:
                with open(os.open(partial, flags, mode, dir_fd=parent), "wb") as file:
                    file.writelines(contents(entry, read, "was damaged on its way"))
                os.rename(partial, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial, dir_fd=parent)

    @contextlib.contextmanager
    def _parent(self, path: str, *, make: bool) -> Iterator[tuple[int, str]]:
        *folders, name = path.split("/")
        if {"", ".."}.intersection(folders) or name == "..":
            raise Refused(f"the path {quoted(path)} does not stay inside its folder")
        descriptor = os.dup(self._descriptor)
        try:
            for folder in folders:
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=descriptor)
                outer, descriptor = descriptor, os.open(folder, _FOLDER, dir_fd=descriptor)
                os.close(outer)
            yield descriptor, name
        except OSError as error:
            error.filename = path
            raise
        finally:
            os.close(descriptor)


def regular_file(descriptor: int, path: str) -> IO[bytes]:
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Refused(f"{quoted(path)} is not a regular file")
    return open(descriptor, "rb")


def describe(path: str, file: IO[bytes], on_chunk: Callable[[], None] = lambda: None) -> Entry:
    """Of the bytes that the file has now, even if it goes on growing."""
    found, digest = os.fstat(file.fileno()), hashlib.sha256()
    for offset in range(0, found.st_size, CHUNK_BYTES):
        digest.update(file.read(min(CHUNK_BYTES, found.st_size - offset)))
        on_chunk()
    executable = bool(found.st_mode & stat.S_IXUSR)
    return Entry(path, found.st_size, executable, digest.hexdigest(), shut_out(found))


def shut_out(found: os.stat_result) -> int:
    """A umask for those, among its group and others, who cannot read the file or folder."""
    group = 0 if found.st_mode & stat.S_IRGRP else stat.S_IRWXG
    return group | (0 if found.st_mode & stat.S_IROTH else stat.S_IRWXO)


def contents(
    entry: Entry, read: Read, trouble: str = "changed while it was being sent"
) -> Iterator[bytes]:
    """The last piece comes only if all of them match the entry's digest."""
    digest = hashlib.sha256()
    for left in range(entry.size, 0, -CHUNK_BYTES):
        digest.update(piece := read(wanted := min(left, CHUNK_BYTES)))
        if len(piece) < wanted or (left == wanted and digest.hexdigest() != entry.sha256):
            raise Refused(f"{quoted(entry.path)} {trouble}")
        yield piece


def skip(entry: Entry, read: Read) -> None:
    for left in range(entry.size, 0, -CHUNK_BYTES):
        read(min(left, CHUNK_BYTES))


def reader(pieces: Iterator[bytes]) -> Read:
    piece, used = b"", 0

    def read(size: int) -> bytes:
        nonlocal piece, used
        taken = []
        while size:
            if used == len(piece):
                if (following := next(pieces, None)) is None:
                    break
                piece, used = following, 0
            # Neither this nor the join copies a piece that is wanted whole.
            taken.append(some := piece[used : used + size])
            used, size = used + len(some), size - len(some)
        return b"".join(taken)

    return read
