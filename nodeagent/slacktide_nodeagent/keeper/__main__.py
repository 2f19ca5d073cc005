"""Runs the keeper. Its one argument is a folder that is private to the node's owner."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
import sys

from slacktide_nodeagent.keeper import console_protocol
from slacktide_nodeagent.keeper.cgroup_pool import files_for_counters
from slacktide_nodeagent.keeper.delegation import settle_in_own_scope
from slacktide_nodeagent.keeper.lockfile import Lockfile
from slacktide_nodeagent.keeper.protocol import LOCK_NAME, SOCKET_NAME, socket_address
from slacktide_nodeagent.keeper.server import Keeper
from slacktide_nodeagent.keeper.time_slice import shorten_time_slice

_WANTED_FILES = 32_768
_SPARE_FILES = 48
# Two pipes, and in cgroup v1 two alarms for a memory limit.
_FILES_PER_TASK = 4


def main(folder: str) -> None:
    _shed_inheritance()
    lock = os.open(os.path.join(folder, LOCK_NAME), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        # The last keeper is still on its way out. The agent tries again.
        return
    settle_in_own_scope()
    lockfile = Lockfile(lock)
    shorten_time_slice()
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    console_listener = _listen(os.path.join(folder, console_protocol.SOCKET_NAME))
    console_listener.setblocking(False)
    listener = _listen(os.path.join(folder, SOCKET_NAME))
    Keeper(listener, console_listener, lockfile, _max_processes(), open_files).run()


def _shed_inheritance() -> None:
    """Tasks must get neither the agent's files nor signals that its shell ignored."""
    # Not every build of Python can do this as it spawns. It fails if that was done already.
    with contextlib.suppress(PermissionError):
        os.setsid()
    os.chdir("/")
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _listen(path: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    os.chmod(path, 0o600)
    listener.listen(socket.SOMAXCONN)
    return listener


def _max_processes() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = max(soft, min(hard, _WANTED_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(1, (files - _SPARE_FILES - files_for_counters(files)) // _FILES_PER_TASK)


if __name__ == "__main__":
    main(sys.argv[1])
