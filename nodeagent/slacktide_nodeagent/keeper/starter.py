"""Starts tasks outside the keeper, so that a file system that hangs holds up only its own task.

A *starter* is a fork of the keeper that takes one order at a time. For each it makes a *stand-in*,
a process that takes the steps in `spawn.py` and then execs the command. The stand-in is the
keeper's child, and counts as the task from its first moment.

Until the exec it borrows the starter's memory, while the starter sleeps. Its account, folder,
files, limits and cgroup are its own. If it is killed too early, its starter is not used again.
"""

import array
import ctypes
import errno
import functools
import marshal
import mmap
import operator
import os
import resource
import signal
import socket
import time
from collections.abc import Sequence
from itertools import compress

from slacktide_nodeagent.keeper import cgroup, offshoot, procfs
from slacktide_nodeagent.keeper.protocol import Spawn
from slacktide_nodeagent.keeper.spawn import CannotStart, Setting, Steps, exec_failure
from slacktide_nodeagent.keeper.vfork import ExecArguments, Vfork

# The memory that the keeper shares with a starter begins with three integers: the stand-in's pid,
# whether it has come to its exec, and its pid again once it has let go of the starter's memory.
_STAND_IN, _AT_EXEC, _RELEASED = range(3)
# Then comes a text, the path that is being touched or else why the start failed, and the order.
_TEXT, _ORDER, _SHARED_BYTES = 12, 16 * 1024, 8 * 2**20
_RIGHTS_BYTES = socket.CMSG_SPACE(3 * 4)
_OOM_SCORE_ADJ = "/proc/self/oom_score_adj"
# More starts at once would each need a fork, and be no quicker.
_AT_ONCE = 4
# A start that takes longer may never end, so others do not wait for it.
BRISK_SECONDS = 0.05


class Starter:
    """The keeper's handle on one starter. `_serve` is what that process itself runs."""

    def __init__(self, mark: int, open_files: int) -> None:
        self.killed = False
        # The fields of its last order. Only those that have changed are sent.
        self._sent: list[object] = [...] * len(Spawn.__match_args__)
        self._shared = mmap.mmap(-1, _SHARED_BYTES)
        self._numbers = memoryview(self._shared)[:_TEXT].cast("i")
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
        return self._numbers[_STAND_IN]

    @property
    def reached_exec(self) -> bool:
        return bool(self._numbers[_AT_EXEC])

    @property
    def command_runs(self) -> bool:
        """A starter that has died cannot say that the exec is over, so that is assumed."""
        pid, at_exec, released = self._numbers
        return bool(at_exec) and (released == pid or self.killed)

    @property
    def path(self) -> str:
        """What the stand-in is touching, of all that the user named."""
        return os.fsdecode(self._shared[_TEXT : self._shared.find(b"\0", _TEXT, _ORDER)])

    @property
    def failure(self) -> CannotStart:
        """Why a stand-in exited by itself before it was a command."""
        kind, exit_code, detail = self.path.split(" ", 2)
        return CannotStart(kind, detail, int(exit_code) or None)

    def begin(self, order: Spawn, setting: Setting, streams: Sequence[int]) -> None:
        fields = vars(order)
        values = [*fields.values()]
        changes = dict(compress(fields.items(), map(operator.is_not, values, self._sent)))
        self._sent = values
        message = marshal.dumps((changes, *setting))
        if len(message) > _SHARED_BYTES - _ORDER:
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
        self._shared[: _TEXT + 1] = bytes(_TEXT + 1)
        self._shared[_ORDER : _ORDER + len(message)] = message
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", streams)
        self._line.sendmsg([b"!"], [rights])

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """Call this once it has been reaped."""
        self.killed = True
        self._line.close()

    def _tell(self, text: str) -> None:
        data = text.encode("utf-8", "surrogateescape")[: _ORDER - _TEXT - 1] + b"\0"
        self._shared[_TEXT : _TEXT + len(data)] = data

    def _serve(self, line: socket.socket, mark: int, open_files: int) -> None:
        procfs.set_own_mark(mark)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, most_files))
        # Python ignores these, and a task must not.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        steps, orders = Steps(self._tell), memoryview(self._shared)[_ORDER:]
        order = Spawn("", [], {}, "")
        keepers_score = score = int(procfs.read(_OOM_SCORE_ADJ) or 0)

        def prepare() -> ExecArguments | None:
            try:
                # Or the keeper's writes would not fail once the starter is dead.
                os.close(line.fileno())
                arguments = steps.take(order, setting, streams)
            except CannotStart as failure:
                self._fail(failure)
            except Exception as error:
                self._fail(CannotStart.on_this_node(repr(error)))
            else:
                self._numbers[_AT_EXEC] = True
                return arguments
            return None

        make_stand_in = Vfork(
            prepare,
            lambda number: self._fail(exec_failure(self.path, number)),
            ctypes.c_int.from_buffer(self._shared),
        )
        while rights := line.recvmsg(1, _RIGHTS_BYTES)[1]:
            streams = array.array("i", rights[0][2])
            changes, *decided = marshal.loads(orders)
            vars(order).update(changes)
            setting = Setting(*decided)
            wanted = keepers_score if setting.oom_score_adj is None else setting.oom_score_adj
            if wanted != score:
                # Stand-ins inherit it. A starter that the kernel kills for it is replaced.
                cgroup.try_write(_OOM_SCORE_ADJ, score := wanted)
            if (pid := make_stand_in()) < 0:
                return
            self._numbers[_RELEASED] = pid
            # Nobody waits for news of a follower's start, so the keeper sees it at its next look.
            if not order.behind:
                os.kill(os.getppid(), signal.SIGCHLD)
            for descriptor in streams:
                os.close(descriptor)

    def _fail(self, failure: CannotStart) -> None:
        self._numbers[_AT_EXEC] = False
        self._tell(f"{failure.kind} {failure.exit_code or 0} {failure.detail}")


class Starters:
    """The pool of starters. It grows as it must, and shrinks to one."""

    def __init__(self, mark: int, open_files: int) -> None:
        # Those that have not been reaped.
        self.by_pid: dict[int, Starter] = {}
        self._new_starter = functools.partial(Starter, mark, open_files)
        self._idle_since: dict[Starter, float] = {}
        self._busy_since: dict[Starter, float] = {}

    @property
    def crowded(self) -> bool:
        """Each slow start makes room for two more, so that many that hang cause little delay."""
        if len(self._busy_since) < _AT_ONCE:
            return False
        lately = time.monotonic() - BRISK_SECONDS
        busy = [since for starter, since in self._busy_since.items() if not starter.command_runs]
        brisk = sum(since > lately for since in busy)
        return brisk >= _AT_ONCE + len(busy) - brisk

    def begin(self, order: Spawn, setting: Setting, streams: Sequence[int]) -> Starter:
        while True:
            used = bool(self._idle_since)
            starter = self._idle_since.popitem()[0] if used else self._new_starter()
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
        if sound and not starter.killed:
            self._idle_since[starter] = time.monotonic()
        else:
            starter.kill()

    def reaped(self, pid: int) -> Starter | None:
        if starter := self.by_pid.pop(pid, None):
            starter.close()
            self._idle_since.pop(starter, None)
        return starter

    def tidy(self) -> None:
        for starter, since in list(self._idle_since.items())[:-1]:
            if since < time.monotonic() - 1:
                del self._idle_since[starter]
                starter.kill()
