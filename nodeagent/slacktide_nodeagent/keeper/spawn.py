"""The steps by which a stand-in becomes its task, up to the exec of the command.

It opens all that the user named with that user's rights. Any such step may block for ever, so none
of this runs in the keeper itself, and each path is announced before it is touched.
"""

import copy
import errno
import fcntl
import functools
import itertools
import os
import resource
import stat
import termios
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.console_protocol import TERMINAL
from slacktide_nodeagent.keeper.protocol import Spawn
from slacktide_nodeagent.keeper.rights import rights_of
from slacktide_nodeagent.keeper.variables import with_usable_paths
from slacktide_nodeagent.keeper.vfork import ExecArguments, ExecEncoder

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_EXEC_HINTS = {
    errno.ENOEXEC: "it is not a program for this machine, nor a script that starts with #!",
    errno.ENOENT: "the interpreter on its #! line is missing, or its lines end in CRLF",
}
_FIRST_LINE_BYTES = 256


@dataclass
class CannotStart(Exception):
    """A task's command could not be run. `kind` is a value of `EndKind`."""

    kind: str
    detail: str
    exit_code: int | None = None

    @classmethod
    def on_this_node(cls, cause: object) -> "CannotStart":
        return cls("start_failed", f"the node cannot start a process: {cause}")


class Setting(NamedTuple):
    """What the keeper has decided for a task, beside what the agent ordered."""

    mark: int
    # The files through which it enters its cgroup.
    entrances: list[str]
    # None leaves it the keeper's.
    oom_score_adj: int | None
    # The numbers that the task has the keeper's pipes and sockets under.
    streams: list[int]


class Steps:
    """One starter's way to turn its stand-ins into tasks. It remembers what they have in common."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._encoder = ExecEncoder()
        numbers = {name: getattr(resource, name) for name in dir(resource) if "RLIMIT_" in name}
        self._own_limits = {
            name.removeprefix("RLIMIT_").lower(): (number, *resource.getrlimit(number))
            for name, number in numbers.items()
        }
        self._wanted_limits: Mapping[str, int] = {}
        self._changed_limits: list[tuple[int, tuple[int, int]]] = []

    def take(self, order: Spawn, setting: Setting, streams: Sequence[int]) -> ExecArguments:
        """The last path that it announces is the program's."""
        _join(setting)
        for number, descriptor in zip(setting.streams, streams, strict=True):
            if order.uid is not None and not order.channel:
                # Or the task could not open /dev/stdout.
                os.fchown(descriptor, order.uid, -1)
            _move(descriptor, number)
        if order.interactive == TERMINAL:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.umask(order.umask)
        if order.folders:
            # CRIU saves one tree of processes.
            procfs.adopt_orphans()
        if order.container:
            with rights_of(order):
                env = self._enter(order)
                self._open_outputs(order)
            # The runner has more rights than the owner of the task's folder.
            os.chdir("/")
            self._announce(order.command[0])
            return self._encode(order.command[0], order, env)
        _become(order)
        env = self._enter(order)
        if order.pid_variables or order.needs:
            order = self._completed(order)
        program, found = self._find_program(order, env)
        if order.stdout or order.stderr:
            self._open_outputs(order)
            self._announce(program)
        version = order.uid, found.st_dev, found.st_ino, found.st_ctime_ns
        if interpreter := _interpreter_of(program, version):
            self._announce(interpreter)
            os.access(interpreter, os.X_OK)
            self._announce(program)
        arguments = self._encode(program, order, env)
        # Last, since a limit on memory binds the stand-in too.
        self._set_limits(order.limits)
        return arguments

    def _enter(self, order: Spawn) -> dict[str, str]:
        """Returns the environment, without the paths that the account cannot use."""
        self._announce(order.cwd)
        try:
            os.chdir(order.cwd)
        except OSError as error:
            detail = f"cannot enter the directory {order.cwd}: {error.strerror}"
            advice = "use --scratch, or a --cwd that the nodes have"
            raise CannotStart("unsuitable", f"{detail}; {advice}") from None
        for path in order.inputs:
            self._announce(path)
            if not os.access(path, os.R_OK, effective_ids=True):
                cause = "is not readable" if os.path.exists(path) else "was not found"
                raise CannotStart("input_missing", f"the input {path} {cause}")
        env = order.env
        for name, need in order.path_variables.items():
            self._announce(env.get(name, ""))
            env = with_usable_paths(env, {name: need})
        return env

    def _completed(self, order: Spawn) -> Spawn:
        """With what only the task's own process can know."""
        pid, completed = os.getpid(), copy.copy(order)
        pids = {name: f"{text}{pid}" for name, text in order.pid_variables.items()}
        completed.own_env = order.own_env | pids
        if not all(map(self._can_run, order.needs)):
            completed.command = order.fallback
        return completed

    def _can_run(self, path: str) -> bool:
        self._announce(path)
        return os.access(path, os.X_OK)

    def _find_program(self, order: Spawn, env: Mapping[str, str]) -> tuple[str, os.stat_result]:
        name = order.command[0]
        candidates = _candidates(name, order.own_env.get("PATH", env.get("PATH", _DEFAULT_PATH)))
        for path in candidates:
            self._announce(path)
            try:
                if os.access(path, os.X_OK) and stat.S_ISREG((found := os.stat(path)).st_mode):
                    return path, found
            except OSError:
                continue
        for path in filter(os.path.exists, candidates):
            cause = "it is a directory" if os.path.isdir(path) else "try chmod +x"
            raise CannotStart("start_failed", f"the command {path} is not executable: {cause}", 126)
        hint = "; a whole command line needs --shell" if " " in name else ""
        raise CannotStart("start_failed", f"command not found: {name}{hint}", 127)

    def _open_outputs(self, order: Spawn) -> None:
        """Only the task's own streams are open, so /dev/fd/N means what it does in a shell."""
        for number, path in ((1, order.stdout), (2, order.stderr)):
            if path:
                self._announce(path)
                try:
                    _move(_open_output(path, order), number)
                except OSError as error:
                    detail = f"cannot write the output file {path}: {error.strerror}"
                    raise CannotStart("start_failed", detail) from None

    def _encode(self, program: str, order: Spawn, env: Mapping[str, str]) -> ExecArguments:
        try:
            return self._encoder.encode(program, order.command, env, order.own_env)
        except ValueError as error:
            raise CannotStart("start_failed", f"cannot run {program}: {error}", 126) from None

    def _set_limits(self, wanted: Mapping[str, int]) -> None:
        if wanted is not self._wanted_limits:
            self._wanted_limits, self._changed_limits = wanted, [*self._limits_to_change(wanted)]
        for number, limits in self._changed_limits:
            resource.setrlimit(number, limits)

    def _limits_to_change(self, wanted: Mapping[str, int]) -> Iterator[tuple[int, tuple[int, int]]]:
        for name, value in wanted.items():
            if name in self._own_limits and value != self._own_limits[name][1]:
                number, _, hard = self._own_limits[name]
                # Unlimited is negative.
                finite = [limit for limit in (value, hard) if limit >= 0]
                yield number, (min(finite, default=resource.RLIM_INFINITY), hard)


def exec_failure(program: str, number: int) -> CannotStart:
    cause = _EXEC_HINTS.get(number, os.strerror(number))
    return CannotStart("start_failed", f"cannot run {program}: {cause}", 126)


def _join(setting: Setting) -> None:
    os.setsid()
    procfs.set_own_mark(setting.mark)
    try:
        for entrance in setting.entrances:
            descriptor = os.open(entrance, os.O_WRONLY)
            os.write(descriptor, b"0")
            os.close(descriptor)
    except OSError as error:
        detail = f"the node cannot put it in its cgroup: {error.strerror}"
        raise CannotStart("start_failed", detail) from None


def _move(descriptor: int, number: int) -> None:
    os.dup2(descriptor, number)
    os.close(descriptor)


def _become(order: Spawn) -> None:
    if order.uid is not None:
        assert order.gid is not None
        os.setgroups(order.groups)
        os.setgid(order.gid)
        os.setuid(order.uid)


@functools.lru_cache(maxsize=1)
def _candidates(name: str, folders: str) -> list[str]:
    return [name] if "/" in name else [f"{folder or '.'}/{name}" for folder in folders.split(":")]


@functools.lru_cache(maxsize=1)
def _interpreter_of(program: str, _version: object) -> str:
    """The kernel finds it too, but would not say which of the two it waits for."""
    try:
        descriptor = os.open(program, os.O_RDONLY)
        try:
            start = os.read(descriptor, _FIRST_LINE_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    words = start[2:].partition(b"\0")[0].split() if start.startswith(b"#!") else []
    return os.fsdecode(words[0]) if words else ""


def _open_output(path: str, order: Spawn) -> int:
    # Appending lets tasks and streams share a file. A FIFO that nobody reads is refused.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    # What an earlier attempt wrote is never erased, even if it cannot be renamed.
    if not order.append and (not order.earlier_suffix or _set_aside(path, order.earlier_suffix)):
        flags |= os.O_TRUNC
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _set_aside(path: str, suffix: str) -> bool:
    """Returns whether nothing that is worth keeping is left under that name."""
    # A link stays, so that the new output goes where it points.
    path = os.path.realpath(path)
    try:
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode) and found.st_size:
            if os.path.lexists(earlier := path + suffix):
                # It is another job's, or that of another task which shares the file.
                names = (f"{earlier}.{number}" for number in itertools.count(1))
                os.rename(earlier, next(itertools.filterfalse(os.path.lexists, names)))
            os.rename(path, earlier)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
