"""Starts one process, opening all that its user named with that user's rights."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nodeagent.keeper import container
from nodeagent.keeper.capture import Capture
from nodeagent.keeper.cells import Cell, Cells
from nodeagent.keeper.cgroup import Cgroup
from nodeagent.keeper.protocol import Spawn, socket_address

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
# Python ignores two. Naming all spares the child from asking the kernel about each.
_ALL_SIGNALS = tuple(map(int, signal.valid_signals()))
_OWN_RIGHTS = contextlib.nullcontext()
_EXEC_HINTS = {
    errno.ENOEXEC: "it is not a program for this machine, nor a script that starts with #!",
    errno.ENOENT: "the interpreter on its #! line is missing, or its lines end in CRLF",
}


@dataclass
class CannotStart(Exception):
    kind: str
    detail: str
    exit_code: int | None = None


@dataclass
class Child:
    pid: int
    stdout: Capture | None
    stderr: Capture | None
    # The socket to it, if it is a container's runner.
    runner: socket.socket | None = None
    # From before the process began, since the keeper may not run again until much later.
    since: float = 0.0


def spawn(order: Spawn, cells: Cells | None, cell: Cell | None) -> Child:
    child = Child(0, None, None)
    # The child's ends, which the keeper must not keep.
    opened: list[int] = []
    try:
        program, streams = _prepare(order, child, opened)
        child.since = time.monotonic()
        if cells and cell and not cell.limited:
            try:
                cell.cgroup.enter()
                child.pid = _execute(program, order, streams)
            finally:
                cells.come_home()
        else:
            # Within a memory limit, the kernel might kill the keeper for what the task takes.
            child.pid = _execute(program, order, streams, cell.cgroup if cell else None)
    except (OSError, ValueError) as error:
        raise CannotStart("start_failed", f"the node cannot start a process: {error}") from None
    finally:
        os.chdir("/")
        for descriptor in opened:
            os.close(descriptor)
        if not child.pid:
            for end in (child.stdout, child.stderr, child.runner):
                if end:
                    end.close()
    return child


def _prepare(order: Spawn, child: Child, opened: list[int]) -> tuple[str, tuple[int, int, int]]:
    """Gives `child` the keeper's end of each stream. Returns the program, and its own ends."""
    with _OWN_RIGHTS if order.uid is None else _rights_of(order):
        _enter(order)
        program = order.command[0] if order.container else _find_program(order)
        stdout = _open_output(order.stdout, opened)
        stderr = _open_output(order.stderr, opened)
    if stdout and stderr and os.path.sameopenfile(stdout, stderr):
        stderr = stdout
    stdin = 0
    if order.channel:
        opened.append(stdin := _open_channel(order))
        stdout = stdin
    elif order.container:
        # The runner has more rights than the owner of the task's folder.
        os.chdir("/")
        child.runner, its_end = container.open_channel(order.container)
        opened.append(stdin := its_end.detach())
    if not stdout:
        child.stdout = _capture(order, ".out", opened)
        stdout = child.stdout.write_end
    if not stderr:
        child.stderr = _capture(order, ".err", opened)
        stderr = child.stderr.write_end
    return program, (stdin, stdout, stderr)


def _capture(order: Spawn, suffix: str, opened: list[int]) -> Capture:
    path = order.log and order.log + suffix
    capture = Capture(path, order.log_limit_bytes, order.unread_limit_bytes)
    opened.append(capture.write_end)
    if order.uid is not None:
        # Or the task could not open /dev/stdout.
        os.fchown(capture.write_end, order.uid, -1)
    return capture


@contextlib.contextmanager
def _rights_of(order: Spawn) -> Iterator[None]:
    """Only the effective ids change, so that the user cannot signal the keeper meanwhile."""
    assert order.uid is not None
    assert order.gid is not None
    uid, gid, groups = os.geteuid(), os.getegid(), os.getgroups()
    try:
        os.setgroups(order.groups)
        os.setegid(order.gid)
        os.seteuid(order.uid)
        yield
    finally:
        os.seteuid(uid)
        os.setegid(gid)
        os.setgroups(groups)


def _enter(order: Spawn) -> None:
    try:
        os.chdir(order.cwd)
    except OSError as error:
        detail = f"cannot enter the directory {order.cwd}: {error.strerror}"
        advice = "use --scratch, or a --cwd that the nodes have"
        raise CannotStart("unsuitable", f"{detail}; {advice}") from None
    for path in order.inputs:
        if not os.access(path, os.R_OK, effective_ids=True):
            cause = "is not readable" if os.path.exists(path) else "was not found"
            raise CannotStart("input_missing", f"the input {path} {cause}")


def _find_program(order: Spawn) -> str:
    name = order.command[0]
    if "/" in name:
        candidates = [name]
    else:
        folders = order.env.get("PATH", _DEFAULT_PATH).split(":")
        candidates = [f"{folder or '.'}/{name}" for folder in folders]
    for path in candidates:
        if os.access(path, os.X_OK, effective_ids=True) and os.path.isfile(path):
            return path
    for path in filter(os.path.exists, candidates):
        cause = "it is a directory" if os.path.isdir(path) else "try chmod +x"
        raise CannotStart("start_failed", f"the command {path} is not executable: {cause}", 126)
    hint = "; a whole command line needs --shell" if " " in name else ""
    raise CannotStart("start_failed", f"command not found: {name}{hint}", 127)


def _open_output(path: str, opened: list[int]) -> int:
    """0 if the stream is to be captured."""
    # The last two would be the keeper's own.
    if path in ("", "/dev/stdout", "/dev/stderr"):
        return 0
    # A FIFO that nobody reads would block the keeper.
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    except OSError as error:
        detail = f"cannot write the output file {path}: {error.strerror}"
        raise CannotStart("start_failed", detail) from None
    opened.append(descriptor)
    os.set_blocking(descriptor, True)
    return descriptor


def _open_channel(order: Spawn) -> int:
    with socket.socket(socket.AF_UNIX) as channel:
        channel.setblocking(False)
        with socket_address(order.channel) as address:
            channel.connect(address)
        channel.send(order.key.encode() + b"\n")
        channel.setblocking(True)
        return channel.detach()


def _execute(
    program: str, order: Spawn, streams: tuple[int, int, int], cgroup: Cgroup | None = None
) -> int:
    try:
        if cgroup or (order.uid is not None and not order.container):
            return _fork(program, order, streams, cgroup)
        return os.posix_spawn(
            program,
            order.command,
            order.env,
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate(streams) if fd],
            setsid=True,
            setsigdef=_ALL_SIGNALS,
        )
    except OSError as error:
        cause = _EXEC_HINTS.get(error.errno or 0, error.strerror)
        raise CannotStart("start_failed", f"cannot run {program}: {cause}", 126) from None
    except ValueError as error:
        raise CannotStart("start_failed", f"cannot run {program}: {error}", 126) from None
    except subprocess.SubprocessError:
        raise CannotStart("start_failed", "the node cannot put it in its cgroup") from None


def _fork(program: str, order: Spawn, streams: tuple[int, int, int], cgroup: Cgroup | None) -> int:
    """posix_spawn is quicker, but can change neither account nor cgroup."""

    def enter_and_become() -> None:
        assert cgroup
        cgroup.enter()
        if order.uid is not None and order.gid is not None:
            os.setgroups(order.groups)
            os.setgid(order.gid)
            os.setuid(order.uid)

    # Popen would give up root before it called the function.
    account = {"user": order.uid, "group": order.gid, "extra_groups": order.groups}
    becoming: dict[str, Any] = {"preexec_fn": enter_and_become} if cgroup else account
    process = subprocess.Popen(
        order.command,
        executable=program,
        env=order.env,
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        start_new_session=True,
        **becoming,
    )
    # The keeper reaps it, so Popen must not.
    process.returncode = 0
    return process.pid
