"""The agent's folder on local disk."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import uuid
from pathlib import Path

from slacktide._home import home, write_private
from slacktide.errors import Refused

# How the name of a folder begins while it is being deleted.
DISCARDED = "deleted-"
_PRIVATE = 0o700
# Tasks of other accounts reach their own files through these, but cannot list them.
_PASSABLE = 0o711


class WorkDir:
    """Locked for as long as this process lives."""

    def __init__(self, chosen: str | None, name: str) -> None:
        shared = _PASSABLE if os.geteuid() == 0 else _PRIVATE
        self.path = Path(chosen) if chosen else _default(name, shared)
        try:
            if not self.path.is_dir():
                self.path.mkdir(parents=True)
                self.path.chmod(shared)
            self._lock()
            # Unusual names, since their contents get deleted and the folder may have other uses.
            self.state = _own_folder(self.path / "agent-state", _PRIVATE)
            self.logs = _own_folder(self.path / "task-logs", _PRIVATE)
            self.scratch = _own_folder(self.path / "task-scratch", shared)
            self.cache = _own_folder(self.path / "input-cache", shared)
            self.cache_index = _own_folder(self.state / "cache-index", _PRIVATE)
            self.kept = _own_folder(self.path / "uncollected-files", shared)
            self.copies = _own_folder(self.state / "job-files", _PRIVATE)
            self.tickets = _own_folder(self.state / "tickets", _PRIVATE)
            self.node_id = self._node_id()
        except OSError as error:
            raise Refused(
                f"cannot use {self.path} as the work folder ({error.strerror}): "
                "choose another with --work-dir"
            ) from None

    def _lock(self) -> None:
        # A lock on the folder itself also keeps systemd from ageing out its files.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise Refused(
                f"another agent is already running in {self.path}: stop it, or give this one "
                "its own --name and --work-dir"
            ) from None

    def _node_id(self) -> str:
        path = self.state / "node-id"
        if not path.exists():
            write_private(path, uuid.uuid4().hex.encode())
        return path.read_text(errors="replace").strip()


def discard(folder: Path) -> None:
    """Free the folder's name at once, and delete its contents off the event loop."""
    try:
        folder.rmdir()
    except OSError:
        with contextlib.suppress(OSError):
            doomed = folder.rename(folder.with_name(DISCARDED + uuid.uuid4().hex))
            asyncio.get_running_loop().run_in_executor(None, _delete, doomed)


def _delete(folder: Path) -> None:
    with contextlib.suppress(OSError, RecursionError):
        # A task may have made folders read-only. That does not stop root.
        if os.geteuid() != 0:
            folder.chmod(_PRIVATE)
            for parent, names, _ in os.walk(folder):
                for inner in (Path(parent, name) for name in names):
                    if not inner.is_symlink():
                        inner.chmod(_PRIVATE)
        shutil.rmtree(folder, ignore_errors=True)


def _default(name: str, mode: int) -> Path:
    """Not in the home, which is often on a network file system."""
    digest = hashlib.sha256(os.fsencode(home())).hexdigest()[:12]
    return _own_folder(Path(f"/var/tmp/slacktide-{os.geteuid()}"), mode) / f"{name}-{digest}"


def _own_folder(path: Path, mode: int) -> Path:
    with contextlib.suppress(FileExistsError):
        path.mkdir(mode)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise Refused(
            f"{path} is not a folder of this account: remove it, or choose another --work-dir"
        )
    path.chmod(mode)
    return path
