"""Facts about processes. One that has gone has no children, no mark and no memory.

Reading a process's `stat` or `smaps_rollup` takes locks that it may hold while it waits for a file
system. Its `status` takes none, and so is asked first whether the process is in such a wait.
"""

import contextlib
import ctypes
import functools
import os
import re
import resource
import signal
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# RLIMIT_LOCKS. Linux has not enforced it since 2.4, yet every process inherits it, through setsid,
# a double fork and `env -i` alike. So its value can say which task a process belongs to.
MARK_LIMIT = 10
_MARK_LINE = re.compile(rb"^Max file locks +([0-9]+) ", re.MULTILINE)
_OWN_MEMORY = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss): +([0-9]+) kB", re.MULTILINE)
_PEAK_LINE = re.compile(rb"^VmHWM:\s+([0-9]+) kB", re.MULTILINE)
_STATUS = re.compile(
    rb"^State:\s+(.).*^PPid:\s+([0-9]+).*^NSsid:\s+([0-9]+).*^Threads:\s+([0-9]+)",
    re.MULTILINE | re.DOTALL,
)
_THREAD = re.compile(
    rb"^State:\s+(.).*^voluntary_ctxt_switches:\s+([0-9]+)\s+nonvoluntary_ctxt_switches:\s+([0-9]+)",
    re.MULTILINE | re.DOTALL,
)
_ANONYMOUS = re.compile(rb"^(?:RssAnon|RssShmem):\s+([0-9]+) kB", re.MULTILINE)
_PENDING = re.compile(rb"^ShdPnd:\s+([0-9a-f]+)", re.MULTILINE)
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Python makes a buffer of this size without the C library, and most counters and lists fit in it.
SHORT_BYTES = 448
_PF_EXITING = 0x4
_PR_SET_CHILD_SUBREAPER = 36
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class Status(NamedTuple):
    parent: int
    session: int
    zombie: bool


class ThreadStatus(NamedTuple):
    state: str
    # How often it has left a core.
    switches: int


def read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return _read_all(descriptor)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def _read_all(descriptor: int) -> bytes:
    content = b""
    while piece := os.pread(descriptor, 8192, len(content)):
        content += piece
    return content


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def status(pid: int) -> Status | None:
    if not (found := _STATUS.search(read(f"/proc/{pid}/status"))):
        return None
    # A process whose first thread has ended looks dead while its other threads run.
    return Status(int(found[2]), int(found[3]), found[1] in b"ZX" and int(found[4]) <= 1)


def session(pid: int) -> int:
    return found.session if (found := status(pid)) else 0


def adopt_orphans() -> None:
    """Those among this process's descendants become its children. That lasts through an exec."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def runs(process: int | str) -> bool:
    return b"\nState:\tR" in read(f"/proc/{process}/status")


def works(pid: int) -> bool:
    """One of its threads runs, or waits for a disk."""
    threads = (read(f"/proc/{pid}/task/{thread}/status") for thread in threads_of(pid))
    return any(b"\nState:\tR" in text or b"\nState:\tD" in text for text in threads)


def doomed(pid: int) -> bool:
    """It was killed or is exiting, and only waits, as for a file system that never answers."""
    threads = [read(f"/proc/{pid}/task/{thread}/status") for thread in threads_of(pid)]
    return all(
        b"\nState:\tR" not in thread
        and (
            b"\nVmSize:" not in thread
            or any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in _PENDING.findall(thread))
        )
        for thread in threads
    )


def _may_hold_locks(process: int | str) -> bool:
    text = read(f"/proc/{process}/status")
    return b"\nState:\tD" in text and b"\nVmSize:" in text


def exiting(pid: int) -> bool:
    """Its exit code is fixed. The kernel may yet take seconds to free its memory."""
    threads = threads_of(pid)
    stats = (stat_fields(f"{pid}/task/{thread}") for thread in threads)
    all_exit = all(fields and int(fields[6]) & _PF_EXITING for fields in stats)
    # The last thing that a thread did may have been to start another.
    return bool(threads) and all_exit and threads == threads_of(pid)


def stat_fields(process: int | str) -> list[bytes]:
    """Those that follow its name. A thread is given as PID/task/TID. Empty while it is blocked."""
    if _may_hold_locks(process):
        return []
    return read(f"/proc/{process}/stat").rpartition(b")")[2].split()


def threads_of(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def live_threads(pids: Iterable[int]) -> dict[str, ThreadStatus]:
    return {
        thread: ThreadStatus(found[1].decode(), int(found[2]) + int(found[3]))
        for pid in pids
        for thread in threads_of(pid)
        if (found := _THREAD.search(read(f"/proc/{pid}/task/{thread}/status")))
        and found[1] not in b"ZX"
    }


def switches(pids: Iterable[int]) -> dict[str, int]:
    """These stay the same for just as long as no thread of theirs runs."""
    threads = live_threads(pids).items()
    return {name: -1 if thread.state == "R" else thread.switches for name, thread in threads}


def own_children() -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return children(os.getpid())
    descriptor = _own_children_file()
    if len(text := os.pread(descriptor, SHORT_BYTES, 0)) == SHORT_BYTES:
        text = _read_all(descriptor)
    return [*map(int, text.split())]


@functools.cache
def _own_children_file() -> int:
    """It is read after every exit, and opening it costs more than reading it."""
    return os.open("/proc/thread-self/children", os.O_RDONLY)


def children(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return [other for other in pids() if (found := status(other)) and found.parent == pid]
    lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in threads_of(pid))
    return [int(child) for listed in lists for child in listed.split()]


def descend(roots: Iterable[int]) -> Iterator[int]:
    """The roots and all below them. A process is yielded before its children are looked up."""
    pending = list(roots)
    while pending:
        pid = pending.pop()
        yield pid
        pending += children(pid)


def set_own_mark(mark: int) -> None:
    # Some sandboxes refuse. Tasks are then known by session and ancestry alone.
    try:
        resource.setrlimit(MARK_LIMIT, (mark, resource.RLIM_INFINITY))
    except (OSError, ValueError):
        return


def mark(pid: int) -> int:
    found = _MARK_LINE.search(read(f"/proc/{pid}/limits"))
    return int(found[1]) if found else 0


def resident_bytes(pid: int) -> int:
    """Cheap, but counts shared pages in full. Mapped files are left out."""
    return sum(map(int, _ANONYMOUS.findall(read(f"/proc/{pid}/status")))) * 1024


def own_bytes(pids: Iterable[int]) -> int:
    """At least this much is theirs of the memory that the kernel could not simply drop."""
    shares = largest_blocked = 0
    for pid in pids:
        if any(_may_hold_locks(f"{pid}/task/{thread}") for thread in threads_of(pid)):
            largest_blocked = max(largest_blocked, resident_bytes(pid))
        elif b"Pss_Anon" in (rollup := read(f"/proc/{pid}/smaps_rollup")):
            shares += sum(map(int, _OWN_MEMORY.findall(rollup))) * 1024
        else:
            shares += resident_bytes(pid)
    return max(shares, largest_blocked)


def peak_resident_bytes(pid: int) -> int:
    found = _PEAK_LINE.search(read(f"/proc/{pid}/status"))
    return int(found[1]) * 1024 if found else 0


def cpu_seconds(pid: int) -> float:
    """With that of the children that it has reaped."""
    return sum(map(int, stat_fields(pid)[11:15])) / TICKS_PER_SECOND


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
