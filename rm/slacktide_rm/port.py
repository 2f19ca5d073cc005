"""The port is the address that a server listens on, with the gRPC server that answers there."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar, cast

import grpc

from slacktide._formats.job_rules import MAX_JOB_BYTES
from slacktide._host.home import DEFAULT_PORT, split_address
from slacktide._rpc.channel import KEEPALIVE_OPTIONS
from slacktide.errors import Refused
from slacktide_rm.access.certificates import ServerIdentity

_LOOPBACK = "127.0.0.1"
_EVERYWHERE = ("0.0.0.0", "[::]")
_SERVER_OPTIONS: list[tuple[str, int | str]] = [
    *KEEPALIVE_OPTIONS,
    # Or the server drops clients for their keepalive pings.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    # Or two servers would silently share a port.
    ("grpc.so_reuseport", 0),
    # To size its windows, gRPC would ping in answer to heartbeats. A fixed window suits uploads.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * 2**20),
    ("grpc.max_receive_message_length", MAX_JOB_BYTES + 2**16),
]

T = TypeVar("T")


class Port:
    def __init__(self, listen: str | None, port_file: Path) -> None:
        """Chooses the port, and refuses one that is in use."""
        self._server: grpc.aio.Server | None = None
        self._host = split_address(listen)[0] if listen else _LOOPBACK
        # gRPC's own error would not say why an address is refused.
        remedy = "Choose another address with --listen"
        # Held until gRPC binds, or a server that starts meanwhile would choose the same port.
        self._placeholder = _bind_first(_addresses(listen, port_file), remedy)
        self._number: int = self._placeholder.getsockname()[1]
        port_file.write_text(f"{self._number}\n")

    @property
    def listen(self) -> str:
        return f"{self._host}:{self._number}"

    @property
    def outside(self) -> str:
        """How other machines probably reach it."""
        return f"{socket.gethostname() if self._host in _EVERYWHERE else self._host}:{self._number}"

    @property
    def inside(self) -> list[str]:
        """How those who share its home reach it."""
        loopback = [f"{_LOOPBACK}:{self._number}"] if self._host in _EVERYWHERE else []
        return [*loopback, self.outside]

    async def answer_with(self, server: grpc.aio.Server, tls: ServerIdentity) -> None:
        """Every call and connection of the one before ends."""
        await to_the_end(self._replace(server, tls))

    async def close(self) -> None:
        await to_the_end(self._stop())

    async def _replace(self, server: grpc.aio.Server, tls: ServerIdentity) -> None:
        await self._stop()
        try:
            server.add_secure_port(
                self.listen, grpc.ssl_server_credentials([tls.key_and_chain_pem()])
            )
        except RuntimeError:
            raise Refused(f"cannot listen on {self.listen}: something else has taken it") from None
        self._server = server
        await server.start()

    async def _stop(self) -> None:
        """If this were cancelled, gRPC would answer every later stop with that cancel."""
        self._placeholder.close()
        if self._server:
            await self._server.stop(grace=None)
            self._server = None


async def to_the_end(work: Awaitable[T]) -> T:
    """A cancel takes effect only once the work is done."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    finally:
        await asyncio.wait([future])


def new_server(*interceptors: grpc.aio.ServerInterceptor) -> grpc.aio.Server:
    return grpc.aio.server(interceptors=interceptors, options=_SERVER_OPTIONS)


def generic_only(server: grpc.aio.Server) -> grpc.aio.Server:
    """Generated code adds each service twice: as a generic handler, and method by method.

    This passes on only the first, since every call would pay for each method of the second.
    """
    front = SimpleNamespace(
        add_generic_rpc_handlers=server.add_generic_rpc_handlers,
        add_registered_method_handlers=lambda _service, _handlers: None,
    )
    return cast(grpc.aio.Server, front)


def bind_beside(
    grpc_listen: str, chosen: str | None, usual_port: int, port_file: Path, remedy: str
) -> socket.socket:
    """Listen on a further port. Only the server on the usual gRPC port asks for the usual one."""
    host, grpc_port = split_address(grpc_listen)
    ports = [usual_port] if grpc_port == DEFAULT_PORT else []
    with contextlib.suppress(OSError, ValueError):
        ports.append(int(port_file.read_text()) % 2**16)
    addresses = [split_address(chosen)] if chosen else [(host, port) for port in (*ports, 0)]
    listening = _bind_first(addresses, remedy)
    with contextlib.suppress(OSError):
        port_file.write_text(f"{listening.getsockname()[1]}\n")
    return listening


def _bind_first(addresses: Iterable[tuple[str, int]], remedy: str) -> socket.socket:
    """Listen on the first that is free. Raises Refused, with why the last was not."""
    cause = ""
    for host, port in addresses:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        try:
            return socket.create_server(
                (host.strip("[]"), port),
                family=family,
                backlog=socket.SOMAXCONN,
                # As gRPC does.
                dualstack_ipv6=host == "[::]" and socket.has_dualstack_ipv6(),
            )
        except OSError as error:
            cause = f"cannot listen on {host}:{port}: {error.strerror or error}"
    raise Refused(f"{cause}. {remedy}")


def _addresses(listen: str | None, port_file: Path) -> Iterator[tuple[str, int]]:
    """With no address given, keep to the last port, which is where clients will look."""
    if listen:
        yield split_address(listen)
        return
    with contextlib.suppress(FileNotFoundError, ValueError):
        yield _LOOPBACK, int(port_file.read_text())
    yield _LOOPBACK, DEFAULT_PORT
    yield _LOOPBACK, 0
