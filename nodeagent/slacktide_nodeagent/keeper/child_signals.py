"""Lets the keeper read SIGCHLD from a descriptor, which costs far less than a signal handler."""

import ctypes
import os
import signal

# The sizes of the C library's `sigset_t`, and of what one signal reads as.
_SET_BYTES = RECORD_BYTES = 128


def open_child_signals() -> int:
    """The signal is blocked from now on, so a fork must unblock it."""
    libc, wanted = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_SET_BYTES)
    libc.sigaddset(wanted, signal.SIGCHLD)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    if (descriptor := int(libc.signalfd(-1, wanted, os.O_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), "cannot watch for signals")
    return descriptor
