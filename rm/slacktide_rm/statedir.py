"""This module finds and locks the folders that a server owns."""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil

from slacktide._host.home import exclusively, home, make_private_folder
from slacktide.errors import Refused

_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs4?|cifs|smb3|smbfs|9p|afs|beegfs|ceph|gfs2|gpfs|lustre|ocfs2|panfs|fuse\.(glusterfs|sshfs)"
)
_LOCK = "state.lock"


def chosen(state_dir: Path | None) -> Path:
    return state_dir or home() / "state"


def journal_file(state: Path) -> Path:
    return state / "journal.sqlite3"


def occupied(state: Path) -> AbstractContextManager[None]:
    """Make the folder if need be, and keep servers out of it."""
    _check_is_local(state)
    return locked(make_private_folder(state) / _LOCK)


def stopped(file: Path) -> AbstractContextManager[None]:
    """If this is a server's journal, keep that server from running."""
    state = file.resolve().parent
    if file.resolve() != journal_file(state) or not (state / _LOCK).exists():
        return nullcontext()
    return exclusively(state / _LOCK, f"a server is using {file}: stop it first")


def _check_is_local(folder: Path) -> None:
    """SQLite's write-ahead log needs shared memory, which a network file system cannot give."""
    path = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts on one point, the last one shows.
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    if mount and _NETWORK_FILE_SYSTEMS.fullmatch(mount.fstype):
        raise Refused(
            f"{folder} is on a network file system ({mount.fstype}), where the journal is not "
            "safe: give --state-dir a folder on a local disk"
        )


def locked(lock: Path) -> AbstractContextManager[None]:
    return exclusively(
        lock,
        f"another server is already using {lock.parent}: stop it, or set SLACKTIDE_HOME "
        "to another folder",
    )
