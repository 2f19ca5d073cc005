"""The keeper's end of its connection to an agent. It never blocks."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable

from nodeagent.keeper import protocol
from nodeagent.keeper.poller import Poller

_PEER = struct.Struct("iII")
# A tiny task has ended by then, and its start and end travel together.
_START_DELAY_SECONDS = 0.01


def is_owner(peer: socket.socket) -> bool:
    _, uid, _ = _PEER.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return bool(uid == os.geteuid())


class Connection:
    def __init__(self, peer: socket.socket, poller: Poller, on_ready: Callable[[], None]) -> None:
        peer.setblocking(False)
        poller.watch(peer.fileno(), on_ready)
        self.flush_at = float("inf")
        self._peer = peer
        self._poller = poller
        self._decoder = protocol.Decoder()
        self._unsent = bytearray()
        self._blocked = False

    def receive(self) -> list[protocol.Command] | None:
        """None once the agent has gone."""
        try:
            data = self._peer.recv(64 * 1024)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        return self._decoder.feed(data) if data else None

    def send(self, event: protocol.Event) -> None:
        self._unsent += protocol.encode(event)
        delay = _START_DELAY_SECONDS if isinstance(event, protocol.Started) else 0.0
        self.flush_at = min(self.flush_at, time.monotonic() + delay)

    def flush_if_due(self) -> None:
        if not self._blocked and time.monotonic() < self.flush_at:
            return
        self.flush_at = float("inf")
        # A broken connection is noticed when it is next read.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self._unsent[: self._peer.send(self._unsent)]
        if self._blocked != bool(self._unsent):
            self._blocked = bool(self._unsent)
            self._poller.wake_when_writable(self._peer.fileno(), self._blocked)

    def close(self) -> None:
        self._poller.ignore(self._peer.fileno())
        self._peer.close()
