"""Lets the keeper run as soon as it wakes, with no privilege and no larger share of the CPU."""

import ctypes
import os
import struct

# The C library has had no function for it until lately.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_ATTRIBUTES = struct.Struct("IIQiIQQQ")
_RESET_ON_FORK = 1
_SLICE_NANOSECONDS = 100_000


def shorten_time_slice() -> None:
    """From Linux 6.12, the shorter slice goes first. Tasks do not inherit it.

    Otherwise the keeper often waits for one tiny task to end, while another's core stands idle.
    """
    number, nice = _SCHED_SETATTR.get(os.uname().machine), os.getpriority(os.PRIO_PROCESS, 0)
    # What an operator has chosen must reach the tasks, and the reset would undo some of it.
    if number and nice >= 0 and os.sched_getscheduler(0) == os.SCHED_OTHER:
        wish = (os.SCHED_OTHER, _RESET_ON_FORK, nice, 0, _SLICE_NANOSECONDS, 0, 0)
        ctypes.CDLL(None).syscall(number, 0, _ATTRIBUTES.pack(_ATTRIBUTES.size, *wish), 0)
