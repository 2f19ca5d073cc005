"""Starts one process, opening all that its user named with that user's rights."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from nodeagent.keeper import container
from nodeagent.keeper.capture import Capture
from nodeagent.keeper.protocol import Spawn, socket_address

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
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


def spawn(order: Spawn) -> Child:
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        always.callback(os.chdir, "/")

        def capture(suffix: str) -> Capture:
            made = Capture(order.log and order.log + suffix, order.log_limit_bytes)
            always.callback(os.close, made.write_end)
            on_failure.callback(made.close)
            if order.uid is not None:
                # Or the task could not open /dev/stdout.
                os.fchown(made.write_end, order.uid, -1)
            return made

        try:
            with _rights_of(order):
                _enter(order)
                program = order.command[0] if order.container else _find_program(order)
                stdout = _open_output(order.stdout, always)
                stderr = _open_output(order.stderr, always)
            if stdout and stderr and os.path.sameopenfile(stdout, stderr):
                stderr = stdout
            runner = None
            if order.channel:
                stdin = stdout = _open_channel(order, always)
            elif order.container:
                # The runner has more rights than the owner of the task's folder.
                os.chdir("/")
                runner, its_end = container.open_channel(order.container)
                on_failure.enter_context(runner)
                stdin = always.enter_context(its_end).fileno()
            else:
                stdin = 0
            out = None if stdout else capture(".out")
            err = None if stderr else capture(".err")
        except (OSError, ValueError) as error:
            raise CannotStart("start_failed", f"the node cannot start a process: {error}") from None
        streams = (stdin, out.write_end if out else stdout, err.write_end if err else stderr)
        pid = _execute(program, order, streams)
        on_failure.pop_all()
        return Child(pid, out, err, runner)


@contextlib.contextmanager
def _rights_of(order: Spawn) -> Iterator[None]:
    """Only the effective ids change, so that the user cannot signal the keeper meanwhile."""
    if order.uid is None or order.gid is None:
        yield
        return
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


def _open_output(path: str, opened: contextlib.ExitStack) -> int:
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
    opened.callback(os.close, descriptor)
    os.set_blocking(descriptor, True)
    return descriptor


def _open_channel(order: Spawn, opened: contextlib.ExitStack) -> int:
    channel = opened.enter_context(socket.socket(socket.AF_UNIX))
    channel.setblocking(False)
    with socket_address(order.channel) as address:
        channel.connect(address)
    channel.send(order.key.encode() + b"\n")
    channel.setblocking(True)
    return channel.fileno()


def _execute(program: str, order: Spawn, streams: tuple[int, int, int]) -> int:
    try:
        if order.uid is None or order.container:
            return os.posix_spawn(
                program,
                order.command,
                order.env,
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate(streams) if fd],
                setsid=True,
                setsigdef=_IGNORED_BY_PYTHON,
            )
        # posix_spawn is quicker, but cannot change the account.
        process = subprocess.Popen(
            order.command,
            executable=program,
            env=order.env,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            start_new_session=True,
            user=order.uid,
            group=order.gid,
            extra_groups=order.groups,
        )
    except OSError as error:
        cause = _EXEC_HINTS.get(error.errno or 0, error.strerror)
        raise CannotStart("start_failed", f"cannot run {program}: {cause}", 126) from None
    except ValueError as error:
        raise CannotStart("start_failed", f"cannot run {program}: {error}", 126) from None
    # The keeper reaps it, so Popen must not.
    process.returncode = 0
    return process.pid
