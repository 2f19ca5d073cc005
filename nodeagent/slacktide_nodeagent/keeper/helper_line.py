"""This is the keeper's line to a helper that saves or restores a task. It never blocks."""

import json
import socket
import time
from collections.abc import Callable
from typing import Any

from slacktide_nodeagent.keeper.poller import Poller

# A helper keeps to its own deadline, unless a file system holds it up.
_SPARE_SECONDS = 5.0


class HelperLine:
    """This line carries one order out and one answer back. Silence counts as a failure."""

    def __init__(self, order: bytes, timeout_seconds: float) -> None:
        self.answer: dict[str, Any] | None = None
        self._socket, its_end = socket.socketpair()
        # Whoever starts the helper closes this.
        self.its_end = its_end.detach()
        self._socket.setblocking(False)
        self._unsent, self._received = order, b""
        self._timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds + _SPARE_SECONDS
        self._poller: Poller | None = None

    def listen(self, poller: Poller, on_answer: Callable[[], None]) -> None:
        self._poller, self._on_answer = poller, on_answer
        poller.watch(self._socket.fileno(), self.check)
        self.check()

    def check(self) -> None:
        if self.answer is None and (answer := self.read()) is not None:
            self.answer = answer
            self.close()
            self._on_answer()

    def read(self) -> dict[str, Any] | None:
        """Returns None while the answer may yet come."""
        try:
            if self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            while data := self._socket.recv(2**16):
                self._received += data
                if data.endswith(b"\n"):
                    return dict(json.loads(self._received))
        except BlockingIOError:
            if time.monotonic() < self._deadline:
                return None
            return _silence(f"CRIU did not finish in {self._timeout_seconds:g} s")
        except ConnectionError:
            pass
        return _silence("the process that ran CRIU was killed")

    def close(self) -> None:
        if self._poller:
            self._poller.ignore(self._socket.fileno())
        self._socket.close()


def _silence(cause: str) -> dict[str, Any]:
    return {"failure": cause, "damaged": True}
