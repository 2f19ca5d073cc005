"""A pending upload is what the next agent must know to finish collecting a task's files.

It need not outlive the machine: the exit that it belongs to is in the keeper's memory.
"""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.workdir import DISCARDED

KEPT_DAYS = 7
# Even an empty file counts for this much.
_BLOCK_BYTES = 4096


class PendingUpload(msgspec.Struct):
    patterns: list[str]
    account: Account | None
    # Where the scratch folder goes if its files cannot be collected.
    refuge: str
    # The keeper's note on the task, which it drops when the task exits.
    note: dict[str, Any]
    # For the log.
    job: int
    stage: str
    index: int
    # The kind and detail to report, once collecting is over.
    verdict: tuple[str, str] | None = None
    keep: bool = False

    def vacate(self) -> None:
        """Or the next agent would give it a place that another task has by then."""
        self.note.update(millicores=0, memory_bytes=0, resources={}, devices={}, exclusive=False)

    @property
    def scratch(self) -> str:
        return str(self.note["scratch"])


class PendingUploads:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.by_key: dict[str, PendingUpload] = {}

    def load(self, keys: Collection[str]) -> None:
        """Those of the tasks that the keeper has. The others are deleted."""
        found = {}
        for path in self._folder.iterdir():
            if path.name in keys:
                stored = msgspec.json.decode(path.read_bytes(), type=PendingUpload)
                found[path.name] = self.by_key.get(path.name, stored)
            else:
                path.unlink()
        self.by_key = found

    def save(self, key: str, upload: PendingUpload) -> None:
        """The first time comes before the task's start, so half a file is then never read."""
        path = os.path.join(self._folder, key)
        first = os.path.join(self._folder, "partial") if key in self.by_key else path
        with open(first, "wb") as file:
            file.write(msgspec.json.encode(upload))
        if first != path:
            os.replace(first, path)
        self.by_key[key] = upload

    def delete(self, key: str) -> None:
        if self.by_key.pop(key, None):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._folder, key))


def keep_folder(upload: PendingUpload) -> None:
    """Harmless if it has been done before."""
    with contextlib.suppress(OSError):
        # Moving a folder takes the right to write in it, which its task may have given up.
        if not os.path.islink(upload.scratch):
            os.chmod(upload.scratch, 0o700)
        os.rename(upload.scratch, upload.refuge)
        os.utime(upload.refuge, follow_symlinks=False)


def surplus(kept: Path, total_bytes: int) -> list[Path]:
    """The folders that are too old, or that newer ones leave no room for. The newest has room."""
    try:
        dated = sorted(((path.lstat().st_mtime, path) for path in kept.iterdir()), reverse=True)
    except OSError:
        return []
    doomed, used_bytes = [], 0
    for modified, folder in dated:
        if modified < time.time() - KEPT_DAYS * 86400:
            doomed.append(folder)
        elif not folder.name.startswith(DISCARDED):
            newest = not used_bytes
            used_bytes += _disk_bytes(folder)
            if used_bytes > total_bytes and not newest:
                doomed.append(folder)
    return doomed


def _disk_bytes(folder: Path) -> int:
    size, unseen = _BLOCK_BYTES, [str(folder)]
    while unseen:
        with contextlib.suppress(OSError), os.scandir(unseen.pop()) as entries:
            for entry in entries:
                size += max(entry.stat(follow_symlinks=False).st_blocks * 512, _BLOCK_BYTES)
                if entry.is_dir(follow_symlinks=False):
                    unseen.append(entry.path)
    return size
