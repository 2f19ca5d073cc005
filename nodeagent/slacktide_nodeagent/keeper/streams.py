"""The pipes and sockets between the keeper and a task. The user's own files are not among them."""

import os
import socket

from slacktide_nodeagent.keeper import container
from slacktide_nodeagent.keeper.capture import Capture
from slacktide_nodeagent.keeper.checkpoint.orders import order_line
from slacktide_nodeagent.keeper.console_ends import INPUT, ConsoleEnds
from slacktide_nodeagent.keeper.console_protocol import TERMINAL
from slacktide_nodeagent.keeper.helper_line import HelperLine
from slacktide_nodeagent.keeper.protocol import Spawn, socket_address

_LEAST_RESTORE_SECONDS = 300.0
_SLOWEST_BYTES_PER_SECOND = 20 * 2**20


class TaskStreams:
    def __init__(self) -> None:
        self.stdout: Capture | None = None
        self.stderr: Capture | None = None
        # Those of the two that it has.
        self.captures: list[Capture] = []
        # The socket to the task, if that is a container's runner.
        self.runner: socket.socket | None = None
        # The line to the helper that restores the task.
        self.restorer: HelperLine | None = None
        # What an interactive task's client reads and writes.
        self.console: ConsoleEnds | None = None
        # The task's ends, by the numbers that it has them under.
        self.given: dict[int, int] = {}

    def open(self, order: Spawn, entrances: list[str]) -> None:
        if order.channel:
            self.given[0] = _open_channel(order)
            self.given[1] = os.dup(self.given[0])
        elif order.container:
            self.runner, its_end = container.open_channel(order.container)
            self.given[0] = its_end.detach()
        elif order.image:
            self.restorer = _open_restorer(order, entrances)
            self.given[0] = self.restorer.its_end
        elif order.interactive:
            terminal = order.interactive == TERMINAL
            self.console = ConsoleEnds([INPUT], terminal=terminal, given=self.given)
            if terminal:
                self.console.resize(*order.terminal_size or (24, 80))
                return
        # Even for a stream that goes to a file, whose path may lead back here, as /dev/stdout does.
        if not order.channel:
            self.stdout = self._capture(order, 1, ".out")
        self.stderr = self._capture(order, 2, ".err")

    def close_given(self) -> None:
        while self.given:
            os.close(self.given.popitem()[1])

    def close_kept(self) -> None:
        for end in (*self.captures, self.runner, self.restorer, self.console):
            if end:
                end.close()

    def _capture(self, order: Spawn, number: int, suffix: str) -> Capture:
        path = order.log and order.log + suffix
        capture = Capture(path, order.log_limit_bytes, order.unread_limit_bytes)
        self.given[number] = capture.write_end
        self.captures.append(capture)
        return capture


def _open_channel(order: Spawn) -> int:
    with socket.socket(socket.AF_UNIX) as channel:
        channel.setblocking(False)
        with socket_address(order.channel) as address:
            channel.connect(address)
        channel.send(order.key.encode() + b"\n")
        channel.setblocking(True)
        return channel.detach()


def _open_restorer(order: Spawn, entrances: list[str]) -> HelperLine:
    seconds = _LEAST_RESTORE_SECONDS + order.reserved_memory_bytes // _SLOWEST_BYTES_PER_SECOND
    line = order_line(
        *(order.uid, order.gid, order.groups),
        timeout_seconds=seconds,
        image=order.image,
        entrances=entrances,
        folders=order.folders,
    )
    return HelperLine(line, seconds)
