"""This is the agent's work folder, on local disk."""

import asyncio
import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import shutil
import stat
import time
import uuid
from pathlib import Path

import psutil
import structlog

from slacktide._host.home import home, write_private
from slacktide._protocol.messages import Ending, EndKind
from slacktide.errors import Refused
from slacktide_nodeagent.disk import Disk

log = structlog.get_logger()

# How the name of a folder begins while it is being deleted.
DISCARDED = "deleted-"
STATE = "agent-state"
# In that folder, once the node has joined.
CREDENTIALS = "credentials.json"
_PRIVATE = 0o700
# Tasks of other accounts reach their own files through these, but cannot list them.
_PASSABLE = 0o711
_PARENT = 0o755
_ABORT_SECONDS = 1.0
_MOUNTS_FRESH_SECONDS = 0.05

# The folders that have been discarded in this turn of the event loop.
_doomed: list[Path] = []


class WorkDir:
    """This is the work folder. It is locked while the agent lives, and made again if removed."""

    def __init__(self, chosen: str | None, name: str) -> None:
        self._shared = _PASSABLE if os.geteuid() == 0 else _PRIVATE
        self._is_default = not chosen
        self.path = chosen_path(chosen, name)
        # Unusual names, since their contents get deleted and the folder may have other uses.
        self.state = self.path / STATE
        self.logs = self.path / "task-logs"
        self.scratch = self.path / "task-scratch"
        self.cache = self.path / "input-cache"
        self.task_socket = self.path / "agent-for-tasks.sock"
        self.time_limits = self.path / "task-time-limits"
        self.cache_index = self.state / "cache-index"
        self.pulled_images = self.path / "pulled-images"
        self.kept = self.path / "uncollected-files"
        self.sent_files = self.state / "job-files"
        self.pending_uploads = self.state / "tickets"
        self.images = self.state / "images"
        within_state = (self.cache_index, self.sent_files, self.pending_uploads, self.images)
        private = (self.state, self.logs, *within_state)
        shared = (self.scratch, self.cache, self.kept, self.pulled_images, self.time_limits)
        self._modes = dict.fromkeys(private, _PRIVATE) | dict.fromkeys(shared, self._shared)
        self._locked: int | None = None
        self._state_files: dict[Path, bytes] = {}
        try:
            self.repair()
            self.node_id = self._node_id()
        except OSError as error:
            raise Refused(
                f"cannot use {self.path} as the work folder ({error.strerror}): "
                "choose another with --work-dir"
            ) from None

    def repair(self) -> None:
        """Make whatever is missing. Call this before each use, since anything may clean a disk."""
        if self._locked is None or not os.fstat(self._locked).st_nlink or not self.path.is_dir():
            self._take_folder()
        for folder, mode in self._modes.items():
            _own_folder(folder, mode)
        for path, content in self._state_files.items():
            if not os.path.exists(path):
                write_private(path, content)

    def preserve(self, path: Path) -> None:
        """`repair` will put this file back, as it is now."""
        self._state_files[path] = path.read_bytes()

    def _take_folder(self) -> None:
        if self._is_default:
            _own_folder(self.path.parent, self._shared)
        for parent in reversed(self.path.parents):
            if not parent.is_dir():
                parent.mkdir(exist_ok=True)
                parent.chmod(_PARENT if os.geteuid() == 0 else _PRIVATE)
        # Only a folder that the operator supplied at the start keeps its owner and mode.
        if self._locked is not None or not self.path.is_dir():
            _own_folder(self.path, self._shared)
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
        if self._locked is not None:
            os.close(self._locked)
        self._locked = descriptor

    def _node_id(self) -> str:
        path = self.state / "node-id"
        if not path.exists():
            write_private(path, uuid.uuid4().hex.encode())
        self.preserve(path)
        return path.read_text(errors="replace").strip()


def declined_for_the_folder(error: OSError | Refused, work: WorkDir) -> Ending:
    """The fault is the node's, so another may run the task."""
    cause = getattr(error, "strerror", None) or error
    (disk := Disk(work.path)).look()
    return Ending(
        # Such a fault closes the node until it is over, and the task may then come back.
        EndKind.NO_ROOM if disk.fault else EndKind.UNSUITABLE,
        detail=f"the node cannot write in its work folder ({cause}); ask the node's operator to "
        f"look at {work.path}",
    )


def discard(folder: Path, small_file: str = "") -> None:
    """Free the folder's name at once, and delete its contents off the event loop.

    `small_file` names what is usually all that it holds, and is not worth a thread.
    """
    try:
        folder.rmdir()
    except OSError as error:
        # A mount point, which may never answer, gives another error.
        if small_file and error.errno == errno.ENOTEMPTY:
            with contextlib.suppress(OSError):
                os.unlink(f"{folder}/{small_file}")
            discard(folder)
            return
        with contextlib.suppress(OSError):
            _doomed.append(folder.rename(folder.with_name(DISCARDED + uuid.uuid4().hex)))
            asyncio.get_running_loop().call_soon(_hand_over_doomed)


def _hand_over_doomed() -> None:
    """Reading the mounts costs more than deleting a small folder, so many share one reading."""
    if _doomed:
        asyncio.get_running_loop().run_in_executor(None, _delete_unless_mounted, _doomed.copy())
        _doomed.clear()


def _delete_unless_mounted(folders: list[Path]) -> None:
    real = functools.cache(os.path.realpath)
    mounts, stale_at = list[str](), 0.0
    for folder in folders:
        if time.monotonic() >= stale_at:
            mounts = [each.mountpoint for each in psutil.disk_partitions(all=True)]
            stale_at = time.monotonic() + _MOUNTS_FRESH_SECONDS
        inside = os.path.join(real(folder.parent), folder.name, "")
        # What a task has mounted there holds somebody's real files, and may never answer.
        if any(mount.startswith(inside) for mount in mounts):
            log.warning("a folder is not deleted while something is mounted in it", folder=folder)
        else:
            _delete(folder)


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
        # A copy or a dump that was just aborted may have added a last file.
        if folder.exists():
            time.sleep(_ABORT_SECONDS)
            shutil.rmtree(folder, ignore_errors=True)


def chosen_path(chosen: str | None, name: str) -> Path:
    """The default is not in the home, which is often on a network file system."""
    if chosen:
        return Path(chosen)
    digest = hashlib.sha256(os.fsencode(home())).hexdigest()[:12]
    return Path(f"/var/tmp/slacktide-{os.geteuid()}", f"{name}-{digest}")


def _own_folder(path: Path, mode: int) -> None:
    try:
        found = path.lstat()
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode)
        found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise Refused(
            f"{path} is not a folder of this account: remove it, or choose another --work-dir"
        )
    if stat.S_IMODE(found.st_mode) != mode:
        path.chmod(mode)
