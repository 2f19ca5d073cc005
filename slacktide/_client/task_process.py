"""Defines `TaskProcess`, which runs a command inside a task and carries its standard streams.

The node keeps the process, so a stream that breaks is simply opened again. `consoles.proto` has
the messages.
"""

import contextlib
import fcntl
import math
import os
import select
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from slacktide._client.client import connect
from slacktide._client.console_sender import ConsoleSender
from slacktide._formats.stage_rules import check_command
from slacktide._formats.text import is_utf8
from slacktide._rpc.connection import Connection
from slacktide._rpc.task_login import connect_as_task
from slacktide._submit import values
from slacktide._submit.options import Duration, PathLike
from slacktide.api.v1 import consoles_pb2 as pb
from slacktide.api.v1.consoles_pb2_grpc import ConsolesStub
from slacktide.errors import InvalidInput, Refused, SlacktideError, Unreachable

if TYPE_CHECKING:
    from subprocess import CompletedProcess

Writer = Callable[[bytes], object]

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.02, 1.0
_FAREWELL_SECONDS = 3.0
_BULK_BYTES = 2**20
# Hundreds of calls at once would outlast their time limits, and each would then be made again.
_TURNS = threading.Semaphore(8)


@dataclass(frozen=True, slots=True)
class TaskAddress:
    """This names a task. What is left out means the caller's own, or the only one that runs."""

    job: int
    stage: str = ""
    index: int | None = None
    node: str = ""


class TerminalSize(NamedTuple):
    rows: int
    columns: int


class ProcessExit(NamedTuple):
    code: int
    # Why it could not start, or what ended it.
    detail: str = ""


def connect_for_job(job: int) -> Connection:
    """Within a task of that job this needs no login, and is good only for a `TaskProcess`."""
    return connect_as_task(job) or connect()


def _ignore(_: object) -> None:
    pass


class TaskProcess:
    """It starts in the background, and calls its callbacks on threads of its own."""

    def __init__(
        self,
        connection: Connection,
        address: TaskAddress,
        command: Sequence[str] | None,
        *,
        env: Mapping[str, str] | None = None,
        clear_env: bool = False,
        cwd: str = "",
        stdin: int | bytes | None = None,
        stdout: Writer = _ignore,
        stderr: Writer = _ignore,
        terminal: TerminalSize | None = None,
        on_input: Writer | None = None,
        on_notice: Callable[[str], object] = _ignore,
    ) -> None:
        """With no `command`, this is the command of an interactive job."""
        # It has started, can be reached, and is not frozen.
        self.is_running = False
        self._connection, self._address = connection, address
        self._attach = pb.AttachRequest()
        if command is not None:
            _check(command, env or {}, cwd)
            start = pb.GuestOrder(command=command, env=env, clear_env=clear_env, cwd=cwd)
            start.has_input, start.has_terminal = stdin is not None, terminal is not None
            self._attach = pb.AttachRequest(console=os.urandom(16).hex(), start=start)
        self._stdin, self._writers = stdin, {1: stdout, 2: stderr}
        self._on_input, self._on_notice = on_input or _ignore, on_notice
        self._sender, self._has_terminal = ConsoleSender(), terminal is not None
        self._trouble = ""
        self._has_started = False
        self._outcome: ProcessExit | Exception | None = None
        self._hung_up, self._over = threading.Event(), threading.Event()
        self._started_or_over = threading.Event()
        self._afterwards = contextlib.ExitStack()
        if terminal:
            self.resize(terminal)
        threading.Thread(target=self._follow, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def send_signal(self, number: int) -> None:
        self._sender.signal(number)

    def resize(self, size: TerminalSize) -> None:
        self._sender.resize(*size)

    def wait_for_start(self) -> bool:
        """False if it never will start."""
        self._started_or_over.wait()
        return self._has_started

    def wait(self, timeout: float | None = None) -> ProcessExit | None:
        """Returns once all its output has been passed on, or with None when the time is up."""
        if not self._over.wait(timeout):
            return None
        if isinstance(self._outcome, ProcessExit):
            return self._outcome
        raise self._outcome or Refused("the command was hung up")

    def close(self) -> None:
        """If it still runs it gets SIGHUP, and then SIGKILL."""
        self._hang_up()
        if self._attach.place.attempt:
            self._over.wait(_FAREWELL_SECONDS)

    def _hang_up(self) -> None:
        self._hung_up.set()
        self._sender.hang_up()

    def _follow(self) -> None:
        # Once glibc has freed a block this large it reuses smaller ones, and faults in no more.
        bytes(4 * _BULK_BYTES)
        with self._afterwards:
            self._afterwards.callback(self._started_or_over.set)
            self._afterwards.callback(self._over.set)
            try:
                self._locate()
                self._converse_to_the_end()
            except Exception as error:
                self._outcome = self._outcome or error
            self.is_running = False
            self._hang_up()

    def _locate(self) -> None:
        address = self._address
        request = pb.LocateRequest(
            job=address.job,
            stage=address.stage,
            index=address.index,
            node=address.node,
            of_command=not self._attach.console,
        )
        while not (self._attach.place.attempt or self._hung_up.is_set()):
            with _TURNS:
                place = self._connection.call(
                    ConsolesStub, lambda c: c.Locate, request, patience=math.inf
                )
            self._attach.place.CopyFrom(place)

    def _converse_to_the_end(self) -> None:
        pause, is_last = _FIRST_RETRY_SECONDS, not self._attach.place.attempt
        while not (is_last or self._outcome):
            # A stream that was open at a hang-up may have broken before it said so.
            is_last = self._hung_up.is_set()
            turn = contextlib.ExitStack()
            turn.enter_context(_TURNS)
            requests = self._sender.messages(self._attach)
            try:
                for told in self._connection.converse(ConsolesStub, lambda c: c.Attach, requests):
                    turn.close()
                    self._hear(told)
                    pause = pause if told.too_early else _FIRST_RETRY_SECONDS
            except SlacktideError as error:
                # gRPC has more names than one for a connection that broke.
                is_vague = type(error) is SlacktideError and self._has_started
                if self._connection._closed or not (is_vague or isinstance(error, Unreachable)):
                    raise
                if pause == _LAST_RETRY_SECONDS:
                    self._notice("the server or the node is away; waiting for it to come back")
            finally:
                turn.close()
                self._sender.end_stream()
            self.is_running = False
            self._hung_up.wait(0 if self._outcome else pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    def _hear(self, told: pb.FromConsole) -> None:
        if self._hung_up.is_set():
            return
        if told.failure:
            what = "was lost" if self._has_started else "cannot start"
            raise Refused(f"the command in job {self._address.job} {what}: {told.failure}")
        frozen = f"job {self._address.job} is suspended; waiting for it to resume"
        self._notice(frozen if told.frozen else "")
        if told.too_early:
            return
        self.is_running = not told.frozen
        self._sender.note(told)
        if not self._has_started:
            self._has_started = True
            self._attach.ClearField("start")
            self._started_or_over.set()
            self._start_feeding()
        if data := told.data:
            self._pass_on(told.stream, data)
        if told.HasField("exit_code"):
            self._outcome = ProcessExit(told.exit_code, told.detail)
            self._hang_up()

    def _pass_on(self, stream: int, data: bytes) -> None:
        try:
            self._writers[stream](data)
        except BrokenPipeError as error:
            if self._has_terminal:
                # A terminal has no SIGPIPE, so its command would write for ever.
                self._fail(error)
            self._writers[stream] = _ignore
            self._sender.stop_reading(stream)
        except Exception as error:
            self._fail(error)
        self._sender.confirm(len(data))

    def _fail(self, error: Exception) -> None:
        self._outcome = self._outcome or error
        self._hang_up()

    def _notice(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self._on_notice(trouble or "going on")

    def _start_feeding(self) -> None:
        if self._stdin is not None:
            ended, ending = os.pipe()
            self._afterwards.callback(os.close, ending)
            threading.Thread(target=self._feed, args=(self._stdin, ended), daemon=True).start()

    def _feed(self, source: int | bytes, ended: int) -> None:
        """`ended` wakes it, so that it takes no input that is meant for a later reader."""
        offset, readable = 0, select.poll()
        try:
            for descriptor in (ended, source) if isinstance(source, int) else ():
                readable.register(descriptor, select.POLLIN)
            while room := self._sender.wait_for_room():
                if isinstance(source, bytes):
                    data = source[offset : (offset := offset + room)]
                elif ended in dict(readable.poll()):
                    return
                else:
                    data = os.read(source, room)
                    if offset < _BULK_BYTES <= (offset := offset + len(data)):
                        _enlarge(source)
                self._on_input(data)
                self._sender.add_input(data)
                if not data:
                    return
        except OSError as error:
            # To end its input here would pass off a part as the whole.
            self._fail(error)
        finally:
            os.close(ended)


def _enlarge(pipe: int) -> None:
    """It may be no pipe."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _BULK_BYTES)


def run_to_its_end(
    connection: Connection,
    address: TaskAddress,
    command: Sequence[PathLike],
    stdin: bytes | None,
    timeout: Duration | None,
) -> "CompletedProcess[bytes]":
    from subprocess import CompletedProcess

    if isinstance(command, str | bytes):
        raise InvalidInput("a command is a list of arguments, not one string")
    if not isinstance(stdin, bytes | None):
        raise InvalidInput("the input must be bytes")
    words, out, err = values.texts(command), bytearray(), bytearray()
    seconds = None if timeout is None else values.seconds(timeout)
    with TaskProcess(
        connection, address, words, stdin=stdin, stdout=out.extend, stderr=err.extend
    ) as process:
        if not (ended := process.wait(seconds)):
            raise TimeoutError(f"the command in job {address.job} did not end in {seconds:g} s")
    if ended.detail:
        err += f"slacktide: {ended.detail}\n".encode()
    return CompletedProcess(list(words), ended.code, bytes(out), bytes(err))


def _check(command: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
    check_command(command, 0)
    for text in (cwd, *env, *env.values()):
        if "\0" in text or not is_utf8(text):
            raise InvalidInput("a folder or a variable must be UTF-8 text, with no NUL")
    if not all(name and "=" not in name for name in env):
        raise InvalidInput("the name of a variable must not be empty, or hold =")
