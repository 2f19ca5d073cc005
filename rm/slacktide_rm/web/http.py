"""Accepts connections for uvicorn, which by itself bounds neither their number nor their age."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.web.app import Application
from slacktide_rm.web.site import Site

MAX_CONNECTIONS = 128
# To shake hands, or to send a request and be answered.
_PATIENCE_SECONDS = 30.0
_MAX_HEAD_BYTES = 16_384
# Longer than the gap between requests, so that those of closed connections cannot pile up.
_ACCEPT_GAP_SECONDS = 0.005


class _Connection(H11Protocol):
    def __init__(self, config: Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self.closed = False
        self.stirred = asyncio.Event()

    def on_response_complete(self) -> None:
        self.stirred.set()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.stirred.set()
        super().connection_lost(exc)


async def serve(listening: socket.socket, site: Site, *, encrypted: bool) -> None:
    # It would log each malformed request, in a format of its own.
    logging.getLogger("uvicorn.error").disabled = True
    config = Config(
        Application(site, encrypted=encrypted),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
    )
    config.load()
    tls, state = _tls_context(site.tls) if encrypted else None, ServerState()
    # Oldest first. It makes room, so that idle connections cannot shut everybody out.
    held: dict[asyncio.Task[None], None] = {}
    try:
        while True:
            # Such as when the process has no descriptor to spare.
            with contextlib.suppress(OSError):
                client, _ = await asyncio.get_running_loop().sock_accept(listening)
                if len(held) >= MAX_CONNECTIONS:
                    next(iter(held)).cancel()
                task = asyncio.create_task(_hold(client, _Connection(config, state), tls))
                held[task] = None
                task.add_done_callback(held.pop)
            await asyncio.sleep(_ACCEPT_GAP_SECONDS)
    finally:
        for task in (*held, *state.tasks):
            task.cancel()


async def _hold(client: socket.socket, connection: _Connection, tls: ssl.SSLContext | None) -> None:
    loop = asyncio.get_running_loop()
    # A timeout is an OSError too.
    with contextlib.suppress(OSError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_PATIENCE_SECONDS) as patience:
            transport, _ = await loop.connect_accepted_socket(lambda: connection, client, ssl=tls)
            try:
                while not connection.closed:
                    await connection.stirred.wait()
                    connection.stirred.clear()
                    patience.reschedule(loop.time() + _PATIENCE_SECONDS)
            finally:
                if not connection.closed:
                    transport.abort()


def _tls_context(identity: ServerIdentity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # `ssl` reads keys only from files, and this one is never on a disk.
    with open(os.memfd_create("tls"), "wb", buffering=0) as file:
        file.write(b"".join(identity.key_and_chain_pem()))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
