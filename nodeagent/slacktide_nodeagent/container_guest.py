"""This process stands for a guest that runs inside a task's container, through the Docker engine.

The keeper gives it the guest's streams and signals, and takes its exit code for the guest's.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from http import HTTPStatus
from io import BufferedReader
from typing import Any, cast

from docker import APIClient
from docker.errors import APIError

from slacktide.errors import Refused
from slacktide_nodeagent.containers import engine
from slacktide_nodeagent.containers.backlog import OutputBuffer, Piece
from slacktide_nodeagent.containers.plan import SCRATCH
from slacktide_nodeagent.keeper import procfs
from slacktide_nodeagent.keeper.console_protocol import ORDER_VARIABLE, GuestOrder

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.25
# Less than the keeper's, which can kill only this process.
_HANG_UP_GRACE_SECONDS = 3
_PIECE_BYTES = 256 * 1024
_FRAME = struct.Struct(">BxxxI")
_PASSED_ON = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT),
)
_FAILED_CODE = 255


class _Guest:
    """This is the process in the container."""

    def __init__(self, api: APIClient, container: str, order: GuestOrder) -> None:
        self._api = api
        self._id = _create(api, container, order)
        line = cast(Any, api.exec_start(self._id, tty=order.has_terminal, socket=True))
        self.input: socket.socket = line._sock
        self.input.settimeout(None)
        # The first output may have been read along with the headers, so the socket would lack it.
        self.output: BufferedReader = line._response.raw._fp.fp
        # The connection closes when this is dropped.
        self._line = line
        while not (facts := api.exec_inspect(self._id))["Pid"] and facts["ExitCode"] is None:
            time.sleep(_POLL_SECONDS)
        self._pid, self._container = facts["Pid"], facts["ContainerID"].encode()

    def send_signal(self, number: int) -> None:
        """Beside an engine in another PID namespace, its pid would be a stranger's."""
        if self._pid and self._container in procfs.read(f"/proc/{self._pid}/cgroup"):
            with contextlib.suppress(OSError):
                os.killpg(self._pid, number)

    def resize(self) -> None:
        with contextlib.suppress(*engine.ERRORS, termios.error):
            self._api.exec_resize(self._id, *termios.tcgetwinsize(0))

    def exit_code(self) -> int:
        while (code := self._api.exec_inspect(self._id)["ExitCode"]) is None:
            time.sleep(_POLL_SECONDS)
        return int(code)


def _create(api: APIClient, container: str, order: GuestOrder) -> str:
    """It waits for a container that has yet to start, or is paused."""
    while True:
        try:
            made = api.exec_create(
                container,
                order.command,
                stdin=order.has_input or order.has_terminal,
                tty=order.has_terminal,
                environment=order.env,
                workdir=os.path.join(SCRATCH, order.cwd),
            )
        except APIError as error:
            if error.status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            time.sleep(_RETRY_SECONDS)
        else:
            return str(made["Id"])


def _pieces(output: BufferedReader, *, has_terminal: bool) -> Iterator[Piece]:
    if has_terminal:
        while data := output.read1(_PIECE_BYTES):
            yield data, None
    else:
        while head := output.read(_FRAME.size):
            stream, size = _FRAME.unpack(head)
            yield (output.read(size), None) if stream == 1 else (None, output.read(size))


def _feed(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, _PIECE_BYTES):
            line.sendall(data)
        line.shutdown(socket.SHUT_WR)


def _pass_on_signals(guest: _Guest) -> None:
    def pass_on(number: int, _frame: object) -> None:
        guest.send_signal(number)
        if number == signal.SIGHUP:
            signal.alarm(_HANG_UP_GRACE_SECONDS)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    signal.signal(signal.SIGALRM, lambda *_: guest.send_signal(signal.SIGKILL))
    signal.signal(signal.SIGWINCH, lambda *_: guest.resize())


def _follow(guest: _Guest, order: GuestOrder) -> int:
    _pass_on_signals(guest)
    if order.has_terminal:
        guest.resize()
    if order.has_input or order.has_terminal:
        threading.Thread(target=_feed, args=(guest.input,), daemon=True).start()
    backlog: OutputBuffer = OutputBuffer(
        lambda: guest.send_signal(signal.SIGSTOP if backlog.is_long else signal.SIGCONT)
    )
    output = _pieces(guest.output, has_terminal=order.has_terminal)
    threading.Thread(target=backlog.fill, args=(output,), daemon=True).start()
    for out, err in backlog:
        stream = sys.stdout.buffer if out else sys.stderr.buffer
        try:
            stream.write(out or err or b"")
            stream.flush()
        except OSError:
            guest.send_signal(signal.SIGPIPE)
    if backlog.held_up_the_engine:
        raise Refused("the end of its output may be missing, since it could not be held back")
    return guest.exit_code()


def main(container: str) -> None:
    order = GuestOrder(**json.loads(os.environ[ORDER_VARIABLE]))
    if order.has_terminal:
        # The container's own terminal echoes, and acts on keys.
        tty.setraw(0, termios.TCSANOW)
    try:
        with engine.connected() as client:
            code = _follow(_Guest(client.api, container, order), order)
    except Refused as refusal:
        print(f"slacktide: {refusal}", file=sys.stderr, flush=True)
        code = _FAILED_CODE
    os._exit(code)


if __name__ == "__main__":
    main(sys.argv[1])
