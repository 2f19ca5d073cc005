"""Forks the keeper's own small processes: its starters and its guard."""

import ctypes
import gc
import os
import signal
import traceback
from collections.abc import Callable

from slacktide_nodeagent.keeper import procfs

# Where a process's arguments begin and end in its memory, among the fields of /proc/PID/stat.
_ARGUMENTS = slice(45, 47)


def fork(title: str, keep: int, work: Callable[[], None]) -> int:
    """Returns the pid. Of the keeper's files, the process has only standard error and `keep`."""
    if pid := os.fork():
        return pid
    try:
        # The finalizer of one of the keeper's objects could close a descriptor that is reused.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.closerange(3, keep)
        os.closerange(keep + 1, os.sysconf("SC_OPEN_MAX"))
        _set_title(title)
        work()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _set_title(title: str) -> None:
    """The keeper is found by its command line, so no other process may have the same."""
    start, end = map(int, procfs.stat_fields("self")[_ARGUMENTS])
    if size := end - start:
        ctypes.memmove(start, title.encode()[: size - 1].ljust(size, b"\0"), size)
