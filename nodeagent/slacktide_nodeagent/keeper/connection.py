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
# The fields of an order, with None for those that have no default.
_BLANK = vars(protocol.Spawn("", [], {}, "")) | dict.fromkeys(("key", "command", "env", "cwd"))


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
        self._model = _BLANK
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
                    commands.append(self._like_model(fields, env))
                case protocol.Model(spawn):
                    self._model = self._model | spawn
                case _:
                    commands.append(command)
        return commands

    def _like_model(self, fields: dict[str, Any], env: dict[str, str]) -> protocol.Spawn:
        """A call with so many keywords would take ten times as long."""
        order = object.__new__(protocol.Spawn)
        order.__dict__ = values = self._model | fields
        if len(values) != len(_BLANK) or None in (order.key, order.command, order.env, order.cwd):
            raise TypeError("an order has too few fields, or too many")
        order.own_env = env
        return order

    def send(self, event: protocol.Event, within_seconds: float) -> None:
        self._batch.append(event)
        if (due := time.monotonic() + within_seconds) < self.flush_at:
            self.flush_at = due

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
