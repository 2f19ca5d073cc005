"""This brings a task's processes to a standstill, and tells who they are."""

import os
import signal
import time
from collections.abc import Callable, Iterator

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove

_SETTLE_SECONDS = 1.0
_POLL_SECONDS = 0.002


def facts(pid: int) -> dict[str, list[str]]:
    text = os.fsdecode(procfs.read(f"/proc/{pid}/status"))
    lines = (line.partition(":") for line in text.split("\n"))
    return {name: value.split() for name, _, value in lines if name}


def parent(pid: int) -> int:
    return status.parent if (status := procfs.status(pid)) else 0


def ancestors(pid: int) -> Iterator[int]:
    while pid := parent(pid):
        yield pid


def is_live(pid: int) -> bool:
    return bool(procfs.live_threads([pid]))


def stop(members: Callable[[], list[int]], deadline: float) -> list[int]:
    """Returns the members once every thread of theirs has stopped."""
    settle_by = time.monotonic() + _SETTLE_SECONDS
    while True:
        pids = members()
        running = [pid for pid in pids if _states([pid]) - {"T"}]
        if not running and pids == members():
            return pids
        if time.monotonic() > deadline:
            raise CannotMove("it did not stop in time: it waits for a disk, or a debugger holds it")
        if time.monotonic() > settle_by:
            # A parent in vfork cannot stop until its child has run on.
            children = (child for pid in running for child in procfs.children(pid))
            procfs.signal_each(children, signal.SIGCONT)
            settle_by = time.monotonic() + _SETTLE_SECONDS
        procfs.signal_each(running, signal.SIGSTOP)
        time.sleep(_POLL_SECONDS)


def switches_at_rest(pids: list[int], deadline: float) -> dict[str, int]:
    """Call this when CRIU has let go of them, and they are on their way back to a stop."""
    while states := _states(pids) - {"T"}:
        if "S" in states or time.monotonic() > deadline:
            raise CannotMove("it was continued while it was being saved")
        time.sleep(_POLL_SECONDS)
    for thread in procfs.live_threads(pids):
        # A thread is shown as stopped before it has left its core. This read waits until it has.
        procfs.read(f"/proc/{thread}/syscall")
    return procfs.switches(pids)


def _states(pids: list[int]) -> set[str]:
    return {thread.state for thread in procfs.live_threads(pids).values()}
