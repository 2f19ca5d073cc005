"""A task in a container, which the keeper controls through the runner that is its child.

The runner's standard input is a socket. It first gets a file with the container's plan, and then a
byte for each wish. The end of the stream means kill, so a container dies with its keeper. The
runner answers in lines of JSON: now and then a list of CPU seconds and peak bytes, and at last a
`Verdict`. It exits with 0 if the container is gone. The keeper thus never waits for the engine.
"""

import contextlib
import json
import signal
import socket
import time
from dataclasses import dataclass
from typing import Any

from slacktide_nodeagent.keeper.checkpoint import linux
from slacktide_nodeagent.keeper.process_tree import ProcessTree

# Any other byte is the number of a signal to pass on.
FREEZE, THAW, TERMINATE = b"FCT"
# How long a runner may wait for the engine to kill its container.
KILL_WAIT_SECONDS = 30.0


@dataclass
class ContainerVerdict:
    """A runner's last word on how its container ended."""

    # A value of `EndKind`.
    kind: str
    detail: str = ""
    exit_code: int | None = None
    # It came to its own end, with its output whole, even if the keeper has since wished it stopped.
    unprompted: bool = False


def open_channel(plan: dict[str, Any]) -> tuple[socket.socket, socket.socket]:
    """The keeper's end and the runner's."""
    ours, theirs = socket.socketpair()
    with open(linux.memory_file("plan"), "w+") as file:
        json.dump(plan, file)
        file.seek(0)
        socket.send_fds(ours, [b"P"], [file.fileno()])
    ours.setblocking(False)
    return ours, theirs


class Runner:
    """The keeper's handle on a runner, with the controls that a `ProcessTree` has."""

    def __init__(self, channel: socket.socket, process: ProcessTree) -> None:
        self.cpu_seconds: float | None = None
        self.peak_bytes: int | None = None
        self._verdict: ContainerVerdict | None = None
        self._unfinished = b""
        self._channel = channel
        self._process = process
        self._give_up_at: float | None = None
        # It was stopped with a signal that the runner takes for a mere warning.
        self._prompted = False

    @property
    def empty(self) -> bool:
        return self._process.empty

    @property
    def removed_container(self) -> bool:
        return self._process.exit_code == 0

    def freeze(self) -> None:
        self._send(FREEZE)

    def thaw(self) -> None:
        self._send(THAW)

    def warn(self, number: int) -> None:
        self._send(number)

    def terminate(self, number: int) -> None:
        self._prompted |= number != signal.SIGTERM
        self._send(TERMINATE if number == signal.SIGTERM else number)

    def kill(self) -> None:
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + KILL_WAIT_SECONDS
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)
        elif time.monotonic() > self._give_up_at:
            self._process.kill()

    def measure(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._channel.recv(65536):
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                for told in map(json.loads, lines):
                    if isinstance(told, list):
                        self.cpu_seconds, self.peak_bytes = told
                    else:
                        self._verdict = ContainerVerdict(**told)

    def verdict(self) -> ContainerVerdict:
        """Call this once, when the runner has ended."""
        with self._channel:
            self.measure()
        if self._verdict:
            self._verdict.unprompted &= not self._prompted
            return self._verdict
        code = self._process.exit_code or 0
        # A crash would happen again, so it must not lead to a requeue.
        kind = "evicted" if code > 128 else "start_failed"
        return ContainerVerdict(kind, f"its container's runner ended with code {code}")

    def _send(self, wish: int) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(bytes([wish]))
