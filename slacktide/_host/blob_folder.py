"""Where the store's blobs lie, one file each: a folder, or any URL that fsspec can write to."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from slacktide._formats.blobs import BlobLost, StoreFailed
from slacktide._host.home import sync_folder


class BlobFolder:
    """Any call may block. Each raises StoreFailed, in words that do not hold the URL."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.is_local = location.startswith("/")

    def sizes(self) -> dict[str, int]:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if self.is_local:
                return dict(_local_sizes(self.location))
            files, path = self._remote
            return {each["name"].rpartition("/")[2]: each["size"] for each in files.ls(path, True)}
        return {}

    def free_bytes(self) -> int | None:
        """None for a URL. The folder is made if need be."""
        if not self.is_local:
            return None
        with self._errors():
            _make_folder(Path(self.location))
            disk = os.statvfs(self.location)
        return disk.f_bavail * disk.f_frsize

    def create(self, key: str, *, sync: bool = False) -> None:
        """Only the server makes files. So a node that finds one has the server's own folder."""
        with self._errors():
            if self.is_local:
                _make_folder(Path(self.location))
                os.close(os.open(self._path(key), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
                if sync:
                    sync_folder(Path(self.location))
            else:
                files, path = self._remote
                files.makedirs(path, exist_ok=True)
                files.pipe_file(self._path(key), b"")

    def delete(self, key: str) -> None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            (os.unlink if self.is_local else self._remote[0].rm_file)(self._path(key))

    @contextlib.contextmanager
    def reading(
        self, key: str, size: int, ahead_bytes: int | None = None
    ) -> Iterator[io.BufferedReader]:
        """`ahead_bytes` bounds how far a driver reads ahead, which may be 50 MiB."""
        with self._errors():
            if (found := self._size(key)) != size:
                raise BlobLost(f"it has {found:,} bytes in the store, and not {size:,}")
            with self._open(key, "rb", ahead_bytes) as file:
                yield cast(io.BufferedReader, file)

    @contextlib.contextmanager
    def writing(self, key: str, *, sync: bool) -> Iterator[io.BufferedWriter]:
        with self._errors():
            if self._size(key):
                raise StoreFailed("it has been written already")
            with self._open(key, "r+b" if self.is_local else "wb") as file:
                yield cast(io.BufferedWriter, file)
                if sync and self.is_local:
                    file.flush()
                    os.fsync(file.fileno())

    @functools.cached_property
    def _remote(self) -> tuple[Any, str]:
        import fsspec

        files, path = fsspec.url_to_fs(self.location, use_listings_cache=False)
        return files, path

    def _path(self, key: str) -> str:
        return f"{self.location if self.is_local else self._remote[1]}/{key}"

    def _size(self, key: str) -> int:
        try:
            return int(
                (os.path.getsize if self.is_local else self._remote[0].size)(self._path(key))
            )
        except FileNotFoundError:
            raise BlobLost("it is no longer in the store") from None

    def _open(self, key: str, mode: str, block_bytes: int | None = None) -> Any:
        if self.is_local:
            return open(self._path(key), mode)
        return self._remote[0].open(self._path(key), mode, block_size=block_bytes)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StoreFailed:
            raise
        # Each driver has errors of its own, whose words may quote a password in the URL.
        except Exception as error:
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if isinstance(number, int) else type(error).__name__
            raise StoreFailed(f"the store cannot be used ({cause})") from error


def _local_sizes(folder: str) -> Iterator[tuple[str, int]]:
    for entry in os.scandir(folder):
        # One that is deleted meanwhile must not hide all the others.
        with contextlib.suppress(FileNotFoundError):
            yield entry.name, entry.stat().st_size


def _make_folder(folder: Path) -> None:
    """It outlasts a power cut. Those above it follow the umask, since clusters may share them."""
    missing = list(takewhile(lambda each: not each.is_dir(), (folder, *folder.parents)))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for made in missing:
        sync_folder(made.parent)
