"""What the next agent must know to finish a task's collecting, and the folders that were kept.

A ticket need not outlive the machine: the exit that it belongs to is in the keeper's memory.
"""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.accounts import Account
from nodeagent.workdir import discard

KEPT_DAYS = 7


class Ticket(msgspec.Struct):
    patterns: list[str]
    account: Account | None
    # Where the scratch folder goes if its files cannot be collected.
    refuge: str
    # The keeper's note on the task, which it drops when the task exits.
    note: dict[str, Any]
    # The kind and detail to report, once collecting is over.
    verdict: tuple[str, str] | None = None
    keep: bool = False

    @property
    def scratch(self) -> str:
        return str(self.note["scratch"])


class Tickets:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.by_key: dict[str, Ticket] = {}

    def load(self, keys: Collection[str]) -> None:
        """Those of the tasks that the keeper has. The others are deleted."""
        found = {}
        for path in self._folder.iterdir():
            if path.name in keys:
                stored = msgspec.json.decode(path.read_bytes(), type=Ticket)
                found[path.name] = self.by_key.get(path.name, stored)
            else:
                path.unlink()
        self.by_key = found

    def save(self, key: str, ticket: Ticket) -> None:
        draft = self._folder / "draft"
        draft.write_bytes(msgspec.json.encode(ticket))
        draft.replace(self._folder / key)
        self.by_key[key] = ticket

    def delete(self, key: str) -> None:
        if self.by_key.pop(key, None):
            (self._folder / key).unlink(missing_ok=True)


def keep_folder(ticket: Ticket) -> None:
    """Harmless if it has been done before."""
    with contextlib.suppress(OSError):
        # Moving a folder takes the right to write in it, which its task may have given up.
        if not os.path.islink(ticket.scratch):
            os.chmod(ticket.scratch, 0o700)
        os.rename(ticket.scratch, ticket.refuge)
        os.utime(ticket.refuge, follow_symlinks=False)


def expire_kept(kept: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in kept.iterdir():
            if folder.lstat().st_mtime < time.time() - KEPT_DAYS * 86400:
                discard(folder)
