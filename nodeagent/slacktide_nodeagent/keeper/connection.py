"""The keeper's end of its connection to an agent. It never blocks."""

import contextlib
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper.poller import Poller

_PEER = struct.Struct("iII")


def credentials_of(peer: socket.socket) -> tuple[int, int]:
    """The pid and uid of the process at the other end."""
    pid, uid, _ = _PEER.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return pid, uid


class AgentConnection:
    def __init__(self, peer: socket.socket, poller: Poller, on_ready: Callable[[], None]) -> None:
        peer.setblocking(False)
        poller.watch(peer.fileno(), on_ready)
        self.flush_at = float("inf")
        self._peer = peer
        self._poller = poller
        self._decoder = protocol.Decoder()
        self._batch: list[protocol.Event] = []
        self._unsent = bytearray()
        self._model: dict[str, Any] = {}
        self._blocked = False

    def receive(self) -> list[protocol.Command] | None:
        """None once the agent has gone, or makes no sense. Neither may cost the tasks."""
        try:
            data = self._peer.recv(64 * 1024)
            return self._expand(self._decoder.feed(data)) if data else None
        except BlockingIOError:
            return []
        except (ConnectionError, ValueError, TypeError, KeyError, RecursionError):
            return None

    def _expand(self, received: list[protocol.Command]) -> list[protocol.Command]:
        commands: list[protocol.Command] = []
        for command in received:
            match command:
                case protocol.SpawnLike(fields, env):
                    fields["own_env"] = env
                    commands.append(protocol.Spawn(**self._model | fields))
                case protocol.Model(spawn):
                    self._model |= spawn
                case _:
                    commands.append(command)
        return commands

    def send(self, event: protocol.Event, within_seconds: float) -> None:
        self._batch.append(event)
        self.flush_at = min(self.flush_at, time.monotonic() + within_seconds)

    def flush_if_due(self) -> None:
        if not self._blocked and time.monotonic() < self.flush_at:
            return
        self.flush_at = float("inf")
        if self._batch:
            self._unsent += protocol.encode(*self._batch)
            self._batch.clear()
        # A broken connection is noticed when it is next read.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            del self._unsent[: self._peer.send(self._unsent)]
        if self._blocked != bool(self._unsent):
            self._blocked = bool(self._unsent)
            self._poller.wake_when_writable(self._peer.fileno(), self._blocked)

    def close(self) -> None:
        self._poller.ignore(self._peer.fileno())
        self._peer.close()
