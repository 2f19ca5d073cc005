"""The store's port: a socket that the server holds, and the process that answers there."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import structlog

from slacktide.errors import Refused
from slacktide_rm.config.values import DEFAULT_STORE_PORT
from slacktide_rm.port import bind_beside

_PROCESS = (sys.executable, "-P", "-m", "slacktide_rm.store.port_process")

log = structlog.get_logger()


class StorePort:
    """A port that is taken does not stop the server. It is tried again at each use."""

    def __init__(
        self, chosen: str | None, grpc_listen: str, port_file: Path, order: Mapping[str, object]
    ) -> None:
        self._chosen, self._grpc_listen, self._port_file = chosen, grpc_listen, port_file
        self._order = order
        self._socket: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self.fault = ""

    def listen(self) -> int | None:
        """Returns the port's number, or else leaves the cause in `fault`."""
        if self._socket is None:
            try:
                self._socket = bind_beside(
                    self._grpc_listen,
                    self._chosen,
                    DEFAULT_STORE_PORT,
                    self._port_file,
                    "See `store_listen`",
                )
                log.info("store", port=self._socket.getsockname()[1])
            except Refused as error:
                if str(error) != self.fault:
                    log.error("nodes cannot reach the store", cause=str(error))
                self.fault = str(error)
        return self._socket.getsockname()[1] if self._socket else None

    def answer(self) -> None:
        """Start the process, unless it runs. A cluster that stores nothing never has one."""
        if self._socket is None or (self._process and self._process.poll() is None):
            return
        self._end_process()
        descriptor = self._socket.fileno()
        try:
            # This is a vfork, which is safe beside gRPC's threads.
            self._process = subprocess.Popen(
                _PROCESS, bufsize=0, stdin=subprocess.PIPE, pass_fds=[descriptor]
            )
            assert self._process.stdin
            order = {**self._order, "descriptor": descriptor}
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
        except OSError as error:
            log.error("the store's process did not start", cause=error.strerror)

    def revive(self) -> None:
        if self._process:
            self.answer()

    def close(self) -> None:
        self._end_process()
        if self._socket:
            self._socket.close()

    def _end_process(self) -> None:
        if process := self._process:
            assert process.stdin
            process.stdin.close()
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
