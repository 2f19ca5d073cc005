"""Starts tasks outside the keeper, so that a file system that hangs holds up only its own task.

A *starter* is a fork of the keeper that takes one order at a time. For each it makes a *stand-in*,
a process that does all that `spawn.py` says, spawns the command and exits. The
stand-in is the keeper's child, and counts as the task until the command has taken its place.

A fork costs more than a whole tiny task. So the stand-in borrows the starter's memory, as after
vfork(2), while the starter sleeps. Its account, folder, files, limits and cgroup are its own. One
that is killed may leave that memory in any state, so its starter is not used again.
"""

import ctypes
import errno
import marshal
import mmap
import os
import resource
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from slacktide_nodeagent.keeper import offshoot, procfs
from slacktide_nodeagent.keeper.protocol import Spawn
from slacktide_nodeagent.keeper.spawn import CannotStart, Setting, own_limits, spawn
from slacktide_nodeagent.keeper.time_slice import shorten_time_slice

_CLONE_VM, _CLONE_VFORK, _CLONE_PARENT, _CLONE_PARENT_SETTID = 0x100, 0x4000, 0x8000, 0x100000
_FLAGS = _CLONE_VM | _CLONE_VFORK | _CLONE_PARENT | _CLONE_PARENT_SETTID | signal.SIGCHLD
_STACK_BYTES = 2**20
# The memory that the keeper shares with a starter begins with two pids. Then comes a text, which is
# the path that is being touched or else why the start failed, and then the order.
_STAND_IN, _COMMAND = range(2)
_TEXT, _ORDER, _SHARED_BYTES = 8, 16 * 1024, 8 * 2**20
# More starts at once would each need a fork, and be no quicker.
_AT_ONCE = 4
# A start that takes longer may never end, so others do not wait for it.
BRISK_SECONDS = 0.05


class Starter:
    def __init__(self, mark: int, open_files: int) -> None:
        self.killed = False
        self._shared = mmap.mmap(-1, _SHARED_BYTES)
        self._pids = memoryview(self._shared)[:_TEXT].cast("i")
        self._line, its_end = socket.socketpair()
        with its_end:
            self.pid = offshoot.fork(
                "slacktide-starter",
                its_end.fileno(),
                lambda: self._serve(its_end, mark, open_files),
            )
        self._shared.madvise(mmap.MADV_DONTFORK)

    @property
    def stand_in(self) -> int:
        """Its pid, or 0. The kernel writes it before the stand-in runs."""
        return self._pids[_STAND_IN]

    @property
    def command(self) -> int:
        """Its pid, or 0."""
        return self._pids[_COMMAND]

    @property
    def path(self) -> str:
        """What the stand-in is touching, of all that the user named."""
        return self._text()

    @property
    def failure(self) -> CannotStart:
        """Why a stand-in that exited by itself spawned no command."""
        kind, code, detail = self._text().split(" ", 2)
        return CannotStart(kind, detail, int(code) or None)

    def begin(self, order: Spawn, setting: Setting, streams: Sequence[int]) -> None:
        message = marshal.dumps((vars(order), vars(setting)))
        if len(message) > _SHARED_BYTES - _ORDER:
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
        self._shared[: _TEXT + 1] = bytes(_TEXT + 1)
        self._shared[_ORDER : _ORDER + len(message)] = message
        socket.send_fds(self._line, [b"!"], streams)

    def kill(self) -> None:
        """Not once it has been reaped."""
        self.killed = True
        os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self._line.close()

    def _text(self) -> str:
        return os.fsdecode(self._shared[_TEXT : self._shared.find(b"\0", _TEXT, _ORDER)])

    def _tell(self, text: str) -> None:
        data = text.encode(errors="surrogateescape")[: _ORDER - _TEXT - 1] + b"\0"
        self._shared[_TEXT : _TEXT + len(data)] = data

    def _serve(self, line: socket.socket, mark: int, open_files: int) -> None:
        procfs.set_own_mark(mark)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, most_files))
        shorten_time_slice()
        limits, orders = own_limits(), memoryview(self._shared)[_ORDER:]

        def stand_in(_: object) -> int:
            try:
                # Or the keeper's writes would not fail once the starter is dead.
                os.close(line.fileno())
                order, setting = marshal.loads(orders)
                self._pids[_COMMAND] = spawn(
                    Spawn(**order), Setting(**setting), streams, limits, self._tell
                )
            except CannotStart as failure:
                self._tell(f"{failure.kind} {failure.exit_code or 0} {failure.detail}")
            except Exception as error:
                self._tell(f"start_failed 0 the node cannot start a process: {error!r}")
            return 0

        stack = mmap.mmap(-1, _STACK_BYTES, mmap.MAP_PRIVATE)
        top = ctypes.byref(ctypes.c_char.from_buffer(stack), _STACK_BYTES)
        pid = ctypes.byref(ctypes.c_int.from_buffer(self._shared))
        entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(stand_in)
        clone = ctypes.CDLL(None).clone
        while (received := socket.recv_fds(line, 1, 3))[0]:
            streams = received[1]
            if clone(entry, top, _FLAGS, None, pid, None, None) < 0:
                return
            for descriptor in streams:
                os.close(descriptor)


@dataclass
class _Idle:
    starter: Starter
    since: float


class Starters:
    """The pool of starters. It grows as it must, and shrinks to one."""

    def __init__(self, mark: int, open_files: int) -> None:
        # Those that have not been reaped.
        self.by_pid: dict[int, Starter] = {}
        self._mark = mark
        self._open_files = open_files
        self._idle: list[_Idle] = []
        self._busy_since: dict[Starter, float] = {}

    @property
    def crowded(self) -> bool:
        """Each slow start makes room for two more, so that many that hang cause little delay."""
        if len(self._busy_since) < _AT_ONCE:
            return False
        lately = time.monotonic() - BRISK_SECONDS
        brisk = sum(since > lately for since in self._busy_since.values())
        return brisk >= _AT_ONCE + len(self._busy_since) - brisk

    def begin(self, order: Spawn, setting: Setting, streams: Sequence[int]) -> Starter:
        while True:
            used = bool(self._idle)
            starter = self._idle.pop().starter if used else Starter(self._mark, self._open_files)
            self.by_pid[starter.pid] = starter
            try:
                starter.begin(order, setting, streams)
            except OSError as error:
                starter.kill()
                if not (used and isinstance(error, ConnectionError)):
                    raise
            else:
                self._busy_since[starter] = time.monotonic()
                return starter

    def give_back(self, starter: Starter, *, sound: bool) -> None:
        del self._busy_since[starter]
        if self.by_pid.get(starter.pid) is not starter:
            return
        if sound and not starter.killed:
            self._idle.append(_Idle(starter, time.monotonic()))
        else:
            starter.kill()

    def reaped(self, pid: int) -> Starter | None:
        if starter := self.by_pid.pop(pid, None):
            starter.close()
            self._idle = [idle for idle in self._idle if idle.starter is not starter]
        return starter

    def tidy(self) -> None:
        while len(self._idle) > 1 and self._idle[0].since < time.monotonic() - 1:
            self._idle.pop(0).starter.kill()
