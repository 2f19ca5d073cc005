"""Just enough HTTP/2 for one gRPC stream on a connection of its own.

Thousands of gRPC's own channels would need more CPU than the server that they are to measure.
"""

import contextlib
import socket
import ssl
import struct
from collections.abc import Iterator

from slacktide._host.home import Credentials, split_address

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ACK = _END_STREAM = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = 4
_WINDOW = 2**30
_FRAME_HEAD, _MESSAGE_HEAD = 9, 5


def tls_context(credentials: Credentials) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=credentials.authority)
    context.set_alpn_protocols(["h2"])
    return context


class Stream:
    """It never waits for room to send: a node says far less in a run than one window holds."""

    def __init__(self, credentials: Credentials, context: ssl.SSLContext, method: str) -> None:
        plain = socket.create_connection(split_address(credentials.addresses[0]))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = context.wrap_socket(plain, server_hostname=credentials.server_name)
        self.socket.setblocking(False)
        self._frames = self._messages = b""
        headers = {
            ":method": "POST",
            ":scheme": "https",
            ":path": method,
            ":authority": credentials.server_name,
            "te": "trailers",
            "content-type": "application/grpc",
            "authorization": f"Bearer {credentials.token}",
        }
        block = b"".join(b"\0" + _text(name) + _text(value) for name, value in headers.items())
        self.socket.sendall(
            _PREFACE
            + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW))
            + _frame(_WINDOW_UPDATE, 0, 0, _WINDOW.to_bytes(4))
            + _frame(_HEADERS, _END_HEADERS, 1, block)
        )

    def send(self, message: bytes) -> None:
        self.socket.sendall(_frame(_DATA, 0, 1, len(message).to_bytes(_MESSAGE_HEAD) + message))

    def ping(self) -> None:
        self.socket.sendall(_frame(_PING, 0, 0, bytes(8)))

    def receive(self) -> Iterator[bytes]:
        """The messages that have come. Raises ConnectionError once the server ends the stream."""
        with contextlib.suppress(ssl.SSLWantReadError):
            if not (data := self.socket.recv(2**16)):
                raise ConnectionError("the server hung up")
            self._frames += data
        while len(data := self._frames) >= (end := _FRAME_HEAD + int.from_bytes(data[:3])):
            self._take(data[3], data[4], data[_FRAME_HEAD:end])
            self._frames = data[end:]
        while len(data := self._messages) >= (end := _MESSAGE_HEAD + int.from_bytes(data[1:5])):
            self._messages = data[end:]
            yield data[_MESSAGE_HEAD:end]

    def _take(self, kind: int, flags: int, payload: bytes) -> None:
        if kind == _DATA:
            self._messages += payload
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self.socket.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif kind in (_RESET, _GO_AWAY) or (kind == _HEADERS and flags & _END_STREAM):
            raise ConnectionError(f"the server ended the stream: {payload!r}")


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _text(text: str) -> bytes:
    """HPACK's plain form of a short string."""
    assert len(text) < 127
    return bytes([len(text)]) + text.encode()
