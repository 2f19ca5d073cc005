"""A connection to the store's port. `slacktide_rm/store/port_process.py` has what is said there."""

import contextlib
import socket

from slacktide._formats.blobs import BlobLost, StoreFailed

_CONNECT_SECONDS = 10.0
_SILENCE_SECONDS = 60
# A firewall may drop a connection without a word, and a proxy may accept one that leads nowhere.
_HASTY_SECONDS = 0.5, 3.0
_MAX_ANSWER_BYTES = 1_000


class Interrupted(StoreFailed):
    """The server went away, so another try may do better."""


class StoreLine:
    """A line is a connection to the store's port, at which a ticket has been accepted."""

    def __init__(
        self, host: str, port: int, ticket: str, *, sync: bool, hasty: bool = False
    ) -> None:
        """Be `hasty` if there is another way."""
        self._address = f"{host}:{port}"
        to_connect, to_answer = _HASTY_SECONDS if hasty else (_CONNECT_SECONDS, _SILENCE_SECONDS)
        try:
            self._socket = socket.create_connection((host.strip("[]"), port), to_connect)
        except OSError as error:
            raise StoreFailed(
                f"the node cannot reach the server's store at {self._address} "
                f"({error.strerror or error}): an admin must open that port to nodes"
            ) from None
        self._socket.settimeout(to_answer)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            self.write(f"{ticket} {int(sync)}\n".encode())
            self.expect_ok()
        except StoreFailed:
            self.close()
            raise
        self._socket.settimeout(_SILENCE_SECONDS)

    def close(self) -> None:
        self._socket.close()

    def write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except TimeoutError:
            raise self._broken() from None
        except OSError:
            # A server that gives up says why first.
            self.expect_ok()
            raise self._broken() from None

    def readinto(self, buffer: memoryview) -> int:
        with contextlib.suppress(OSError):
            if size := self._socket.recv_into(buffer):
                return size
        raise self._broken()

    def expect_ok(self) -> None:
        said, byte = bytearray(), memoryview(bytearray(1))
        while not said.endswith(b"\n") and len(said) < _MAX_ANSWER_BYTES:
            self.readinto(byte)
            said += byte
        verdict, _, cause = said.decode(errors="replace").strip().partition(" ")
        if verdict == "lost":
            raise BlobLost(cause)
        if verdict == "failed":
            raise StoreFailed(cause)
        if verdict != "ok":
            raise StoreFailed(f"what answers at {self._address} is not the server's store")

    def _broken(self) -> Interrupted:
        return Interrupted(f"the connection to the server's store at {self._address} broke")
