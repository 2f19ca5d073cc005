"""Packs folders into a blob, and unpacks them.

The blob lists the folders, and then holds the bytes of each. Those of an image are its files, end
to end. Those of any other folder are an archive that GNU tar writes and reads as its owner.
"""

import contextlib
import fcntl
import io
import os
import re
import stat
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from slacktide._formats.blobs import Sealer, StoreFailed, Unsealer, header, sealed_size
from slacktide._host.descriptors import memory_file
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.store.write_behind import write_behind

_CREATE = (
    *("--create", "--format=posix", "--sparse", "--one-file-system", "--warning=no-file-ignored"),
    # Reading a file changes these, and with them the archive's size.
    "--pax-option=delete=atime,delete=ctime",
)
_EXTRACT = ("--extract", "--same-permissions", "--no-same-owner", "--warning=no-timestamp")
_COMMON = ("--no-unquote", "--numeric-owner", "--blocking-factor=128")
_PIPE_BYTES = 2**20
_CHANGED = "its files changed while they were being saved"


@dataclass(frozen=True, slots=True)
class Folder:
    path: str
    # Whose rights are used. None means the agent's own.
    account: Account | None = None
    # It is the agent's own, and holds only folders and regular files.
    is_image: bool = False


class _Part(NamedTuple):
    """A part is one folder, as the blob lists it."""

    name: str
    size: int
    # Of an image: each path within it, with its mode and size. A folder precedes its contents.
    entries: list[tuple[str, int, int]] | None


class Packer:
    """The folders are measured first, so that the store can refuse them before they are read."""

    def __init__(self, folders: Mapping[str, Folder]) -> None:
        self._folders = folders
        with _errors("read"):
            self._parts = [_measure(name, folder) for name, folder in folders.items()]
        self._header = header(self._parts)
        self.size = sealed_size(len(self._header) + sum(part.size for part in self._parts))

    def pack(self, blob: Sealer) -> None:
        blob.copy(io.BytesIO(self._header).readinto, len(self._header))
        for part in self._parts:
            folder = self._folders[part.name]
            if part.entries is None:
                with _tar(folder, *_CREATE, "--file=-", ".", stdout=subprocess.PIPE) as tar:
                    is_as_measured = _copy(cast(io.FileIO, tar.stdout), part.size, blob)
                if not is_as_measured:
                    raise StoreFailed(_CHANGED)
            for path, mode, size in part.entries or ():
                if stat.S_ISREG(mode):
                    with _errors("read"):
                        file = io.FileIO(Path(folder.path, path))
                    with file:
                        if not _copy(file, size, blob):
                            raise StoreFailed(_CHANGED)


def unpack(blob: Unsealer, folders: Mapping[str, Folder]) -> None:
    for part in [_Part(*fields) for fields in blob.listing()]:
        if (folder := folders.get(part.name)) is None:
            for _ in blob.pieces(part.size):
                pass
        elif folder.is_image != (part.entries is not None):
            raise StoreFailed(f"its {part.name} is not the kind of folder that was asked for")
        elif part.entries is None:
            pieces = blob.pieces(part.size)
            with _tar(folder, *_EXTRACT, "--file=-", stdin=subprocess.PIPE) as tar:
                # A tar that has not failed stops reading at the padding.
                with contextlib.suppress(BrokenPipeError):
                    _write(cast(io.FileIO, tar.stdin), pieces)
                for _ in pieces:
                    pass
        else:
            for name, mode, size in part.entries:
                _make(Path(folder.path, name), mode, blob.pieces(size))


def _measure(name: str, folder: Folder) -> _Part:
    if folder.is_image:
        entries = []
        for path in [Path(folder.path), *sorted(Path(folder.path).rglob("*"))]:
            found = path.lstat()
            if not (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)):
                raise StoreFailed(f"its image holds {path.name!r}, which is not a regular file")
            size = found.st_size if stat.S_ISREG(found.st_mode) else 0
            entries.append((str(path.relative_to(folder.path)), found.st_mode, size))
        return _Part(name, sum(size for _, _, size in entries), entries)
    # Told to write to /dev/null, tar reads no contents.
    said: list[str] = []
    with _tar(folder, *_CREATE, "--totals", "--file=/dev/null", ".", said=said):
        pass
    if not (total := re.search(r"^Total bytes written: (\d+)", said[0], re.MULTILINE)):
        raise StoreFailed("the node's tar is not GNU tar")
    return _Part(name, int(total[1]), None)


def _copy(file: io.FileIO, size: int, blob: Sealer) -> bool:
    """Returns whether the file had just that size."""

    def read_into(buffer: memoryview) -> int | None:
        with _errors("read"):
            return file.readinto(buffer)

    is_enough = blob.copy(read_into, size) == size
    if file.read(1):
        raise StoreFailed(_CHANGED)
    return is_enough


def _make(path: Path, mode: int, pieces: Iterable[memoryview]) -> None:
    with _errors("write"):
        if stat.S_ISDIR(mode):
            path.mkdir(0o700, exist_ok=True)
            path.chmod(stat.S_IMODE(mode))
            return
        file = io.FileIO(path, "x")
        os.fchmod(file.fileno(), stat.S_IMODE(mode))

    def write_now(piece: memoryview) -> None:
        with _errors("write"):
            _write(file, [piece])

    with file, write_behind(write_now) as write:
        for piece in pieces:
            write(piece)


def _write(file: io.FileIO, pieces: Iterable[memoryview]) -> None:
    for piece in pieces:
        while piece:
            piece = piece[file.write(piece) :]


@contextlib.contextmanager
def _tar(
    folder: Folder,
    *arguments: str,
    stdin: int = subprocess.DEVNULL,
    stdout: int = subprocess.DEVNULL,
    said: list[str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    account = folder.account
    with open(memory_file("tar"), "rb") as complaints:
        try:
            tar = subprocess.Popen(
                ["tar", *_COMMON, f"--directory={folder.path}", *arguments],
                bufsize=0,
                stdin=stdin,
                stdout=stdout,
                stderr=complaints,
                cwd="/",
                env={"PATH": os.defpath, "LC_ALL": "C"},
                user=account.uid if account else None,
                group=account.gid if account else None,
                extra_groups=account.groups if account else None,
            )
        except OSError as error:
            raise StoreFailed(f"the node cannot run tar ({error.strerror})") from None
        with tar:
            if pipe := tar.stdin or tar.stdout:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            try:
                yield tar
            except BaseException:
                tar.kill()
                raise
        complaints.seek(0)
        text = complaints.read(2**16).decode(errors="replace")
    if tar.returncode:
        raise StoreFailed(text.partition("\n")[0][:500] or "tar was killed")
    if said is not None:
        said.append(text)


@contextlib.contextmanager
def _errors(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreFailed(f"the node cannot {verb} its files ({error.strerror})") from None
