"""This shows a restored task its own files at their old paths, within its mount namespace.

The folder above each old path is covered with an empty one in memory. A mount on the old path
itself would vanish when the node removed that path, as it does after a move within one machine.
The covered folder must stay for the same reason, which a shared lock on it tells others.
"""

import fcntl
import os
from pathlib import Path

from slacktide_nodeagent.keeper.checkpoint import linux
from slacktide_nodeagent.keeper.checkpoint.image import ImageManifest
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove, RestoreOrder
from slacktide_nodeagent.keeper.rights import rights_of

_PLAIN = linux.MS_NOSUID | linux.MS_NODEV


def make_private() -> None:
    """This gives an init mounts of its own, and a /proc that shows its namespace."""
    linux.unshare(linux.CLONE_NEWNS)
    # Mounts that the node makes later, as an automounter does, still arrive.
    linux.mount("", "/", "", linux.MS_REC | linux.MS_SLAVE)
    linux.mount("proc", "/proc", "proc", _PLAIN | linux.MS_NOEXEC)


def arrange(order: RestoreOrder, manifest: ImageManifest) -> None:
    make_private()
    # All is opened first, since a cover may hide it.
    sources = {
        Path(old): os.open(order.folders[name], os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        for name, old in manifest.folders.items()
    }
    contents = [
        Path(order.image, f"carried-{n}").read_bytes() for n in range(len(manifest.carried))
    ]
    for parent in sorted({old.parent for old in sources}):
        _keep_in_being(parent)
        _cover(parent, "mode=755,size=64k")
    for old, source in sources.items():
        old.mkdir(exist_ok=True)
        linux.mount(f"/proc/self/fd/{source}", str(old), "", linux.MS_BIND)
        os.close(source)
    for parent in {Path(path).parent for path in manifest.carried}:
        with rights_of(order):
            parent.mkdir(0o755, exist_ok=True)
        _cover(parent, f"mode=755,size=64m,uid={order.uid},gid={order.gid}")
    with rights_of(order):
        for (path, mode), content in zip(manifest.carried.items(), contents, strict=True):
            Path(path).write_bytes(content)
            os.chmod(path, mode)


def _keep_in_being(folder: Path) -> None:
    """The lock lasts as long as the init. The acquirer heeds it, as does systemd-tmpfiles."""
    while True:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:
            return


def _cover(folder: Path, options: str) -> None:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != str(folder):
            raise CannotMove(f"the path {folder} leads through a symbolic link on this node")
        linux.mount("tmpfs", f"/proc/self/fd/{descriptor}", "tmpfs", _PLAIN, options)
    finally:
        os.close(descriptor)
