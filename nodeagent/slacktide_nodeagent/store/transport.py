"""Carries a blob's bytes: straight to or from the store's folder, or else through the server.

`slacktide_rm/store/port_process.py` describes what is said at the server's port.
"""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field

from slacktide._formats.blobs import BlobLost, Sealer, StoreFailed, Unsealer
from slacktide._host.blob_folder import BlobFolder
from slacktide_nodeagent.store.write_behind import write_behind

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 60
_MAX_ANSWER_BYTES = 1_000


class Interrupted(StoreFailed):
    """The server went away, so another try may do better."""


@dataclass(frozen=True, slots=True)
class Route:
    """A route is what `BlobAccess` of store.proto says, with the host that said it."""

    key: str
    size: int
    secret_hex: str = field(repr=False)
    folder: str = field(repr=False)
    host: str
    port: int
    ticket: str = field(repr=False)


@contextlib.contextmanager
def writing(route: Route, *, sync: bool) -> Iterator[Sealer]:
    with contextlib.ExitStack() as stack:
        file = None
        if route.folder:
            with contextlib.suppress(StoreFailed):
                file = stack.enter_context(BlobFolder(route.folder).writing(route.key, sync=sync))
        sink = file or stack.enter_context(contextlib.closing(_Line(route, sync=sync)))
        with write_behind(sink.write) as write:
            yield (sealer := Sealer(bytes.fromhex(route.secret_hex), write))
            sealer.finish()
        if isinstance(sink, _Line):
            sink.expect_ok()


@contextlib.contextmanager
def reading(route: Route) -> Iterator[Unsealer]:
    """Only the server can say that a blob is gone, since this node may just lack the folder."""
    with contextlib.ExitStack() as stack:
        file = None
        if route.folder:
            with contextlib.suppress(StoreFailed):
                file = stack.enter_context(BlobFolder(route.folder).reading(route.key, route.size))
        source = file or stack.enter_context(contextlib.closing(_Line(route, sync=False)))
        yield Unsealer(bytes.fromhex(route.secret_hex), source.readinto, route.size)


class _Line:
    """A line is a connection to the store's port, at which a ticket has been accepted."""

    def __init__(self, route: Route, *, sync: bool) -> None:
        self._address = f"{route.host}:{route.port}"
        try:
            self._socket = socket.create_connection(
                (route.host.strip("[]"), route.port), _CONNECT_SECONDS
            )
        except OSError as error:
            raise StoreFailed(
                f"the node cannot reach the server's store at {self._address} "
                f"({error.strerror or error}): an admin must open that port to nodes"
            ) from None
        self._socket.settimeout(_SILENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            self.write(f"{route.ticket} {int(sync)}\n".encode())
            self.expect_ok()
        except StoreFailed:
            self.close()
            raise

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
