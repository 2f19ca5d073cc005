"""This restores a task below a small init, in new PID, mount and time namespaces.

The helper stays as the keeper's child, and exits with the command's code when that ends. The init
stays until the task's last process has gone. Neither heeds or passes on a signal, since the keeper
signals each process of a task itself.
"""

import contextlib
import itertools
import os
import resource
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.checkpoint import criu, image, linux, mounts, processes
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove, RestoreOrder

# CRIU and the processes that it starts for its own checks take fewer pids than this.
_PIDS_FOR_CRIU = 100
_KILLED_CODE = 128 + signal.SIGKILL


@dataclass(frozen=True)
class RestoredTask:
    """This is a task that has been restored, and is stopped."""

    # The task's command, by the pid that the keeper sees.
    pid: int
    # Its folders, by the paths that it knows them under.
    folders: dict[str, str]
    _from_init: TextIO

    def wait(self) -> int:
        """Returns the command's exit code, or 128 and the signal that ended it."""
        return int(self._from_init.readline() or _KILLED_CODE)


def take_streams(order: RestoreOrder) -> list[int]:
    """The helper is started with the task's output and error, and must not keep them open."""
    pipes = [os.dup(1), os.dup(2)]
    for number, pipe in enumerate(pipes, 1):
        # Or the task could not open /dev/stdout.
        os.fchown(pipe, order.uid, -1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), number)
    return pipes


def restore(order: RestoreOrder, pipes: list[int]) -> RestoredTask:
    """Call this in a process of its own, which cannot start another afterwards."""
    deadline = time.monotonic() + order.timeout_seconds
    manifest = _check(order)
    # The clock reads differently within the namespaces.
    seconds = deadline - time.monotonic()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    linux.unshare(linux.CLONE_NEWPID | linux.CLONE_NEWTIME)
    _set_clocks(manifest.clocks_ns)
    read_end, write_end = os.pipe()
    if not (init := os.fork()):
        os.close(read_end)
        _be_init(order, manifest, pipes, seconds, write_end)
    for descriptor in {write_end, *pipes}:
        os.close(descriptor)
    from_init = os.fdopen(read_end, errors="replace")
    if (line := from_init.readline()) != "\n":
        os.waitpid(init, 0)
        raise CannotMove(line + from_init.read() or "its init was killed")
    for pid in procfs.children(init):
        if processes.facts(pid).get("NSpid", [])[-1:] == [str(manifest.pid)]:
            return RestoredTask(pid, manifest.folders, from_init)
    os.kill(init, signal.SIGKILL)
    os.waitpid(init, 0)
    raise CannotMove("it was killed as it was restored")


def _check(order: RestoreOrder) -> image.ImageManifest:
    folder = Path(order.image)
    facts = folder.stat()
    if facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise CannotMove("the folder of its checkpoint is open to other accounts")
    manifest = image.ImageManifest.read(folder)
    if manifest.account != [order.uid, order.gid, *sorted(order.groups)]:
        raise CannotMove("its account or groups are not the same on this node")
    if {*manifest.folders} != {*order.folders}:
        raise CannotMove("it was saved with other folders")
    if order.uid:
        image.refuse_capabilities(folder)
    manifest.needs.require(order)
    return manifest


def _set_clocks(clocks_ns: dict[str, int]) -> None:
    """The task's clocks go on from where they stood when it was saved."""
    offsets = Path("/proc/self/timens_offsets")
    lines = []
    for name, seconds, nanoseconds in map(str.split, offsets.read_text().splitlines()):
        ours_ns = int(seconds) * 10**9 + int(nanoseconds)
        offset_ns = ours_ns + clocks_ns[name] - time.clock_gettime_ns(linux.CLOCKS[name])
        lines.append(f"{name} {offset_ns // 10**9} {offset_ns % 10**9}\n")
    offsets.write_text("".join(lines))


def _be_init(
    order: RestoreOrder,
    manifest: image.ImageManifest,
    pipes: list[int],
    seconds: float,
    report: int,
) -> NoReturn:
    """Its exit ends every process in the namespace, so a failed restore leaves none."""
    try:
        _run_criu(order, manifest, pipes, seconds)
        _pass_on_mark(order)
        # The keeper waits for the end of the task's streams, and of the helper's answer.
        for descriptor in {0, 1, *pipes}:
            os.close(descriptor)
        os.write(report, b"\n")
        _reap(manifest.pid, report)
    except (CannotMove, OSError) as error:
        os.write(report, os.fsencode(str(error)))
    finally:
        os._exit(0)


def _run_criu(
    order: RestoreOrder, manifest: image.ImageManifest, pipes: list[int], seconds: float
) -> None:
    taken = image.thread_ids(Path(order.image))
    folder = os.open(f"{order.image}/criu", os.O_RDONLY)
    os.umask(0o022)
    mounts.arrange(order, manifest)
    # CRIU must not itself be given a pid that the task needs.
    starts = itertools.count(1, _PIDS_FOR_CRIU)
    free = next(n for n in starts if taken.isdisjoint(range(n, n + _PIDS_FOR_CRIU)))
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(free))
    arguments = ["restore", "--restore-detached"]
    for pipe, inode in zip(pipes, manifest.pipes, strict=True):
        arguments.append(f"--inherit-fd=fd[{pipe}]:pipe:[{inode}]")
    criu.run(order, arguments, folder, seconds, pipes, order.entrances)
    os.close(folder)


def _pass_on_mark(order: RestoreOrder) -> None:
    """With the old keeper's mark, the task would be killed when that keeper was replaced."""
    # Without CAP_SYS_RESOURCE, only the same real account may set a process's limits.
    os.setresgid(order.gid, -1, -1)
    os.setresuid(order.uid, -1, -1)
    for pid in filter(processes.is_live, procfs.descend(procfs.children(os.getpid()))):
        resource.prlimit(pid, procfs.MARK_LIMIT, resource.getrlimit(procfs.MARK_LIMIT))
    os.setresuid(os.geteuid(), -1, -1)
    os.setresgid(os.getegid(), -1, -1)


def _reap(command: int, report: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command:
                code = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(BrokenPipeError):
                    os.write(report, b"%d\n" % (code if code >= 0 else 128 - code))
