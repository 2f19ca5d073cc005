"""Starts and ends a command's process in the same way for `slacktide` and for Slurm's commands."""

import gc
import importlib
import io
import os
import signal
import sys
from types import ModuleType


def prepare_standard_streams() -> None:
    """A closed one becomes /dev/null, or the next file or socket would take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name, mode = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))[descriptor]
        setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def keep_freed_memory() -> None:
    """Or glibc hands each large message's memory back to the kernel, and faults it in again.

    After it has freed a block, it keeps up to twice as much: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(4 * 2**20)


def import_for_good(module: str) -> ModuleType:
    """Imports make no garbage, so spare the collector their objects, now and at exit."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def stays_ignored(number: int, *, has_terminal: bool) -> bool:
    """As SIGHUP does under nohup. With a terminal it never does, since the way out sends it."""
    is_way_out = has_terminal and number == signal.SIGHUP
    return signal.getsignal(number) == signal.SIG_IGN and not is_way_out


def drop_output() -> None:
    """After a failed write, the interpreter would try it again as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
