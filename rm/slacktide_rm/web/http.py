"""This module holds HTTP connections, bounded in number and in age. h11 speaks the protocol."""

import asyncio
import contextlib
import socket
import ssl
from http import HTTPStatus

import h11

from slacktide._host.descriptors import memory_file
from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.web.app import Application, HttpRequest, HttpResponse, refusal
from slacktide_rm.web.site import Site

MAX_CONNECTIONS = 128
# To shake hands, or to send a request and be answered.
_PATIENCE_SECONDS = 30.0
_MAX_HEAD_BYTES = 16_384
# A flood of connections must leave the event loop time to schedule.
_ACCEPT_GAP_SECONDS = 0.005


async def serve(listening: socket.socket, site: Site, *, encrypted: bool) -> None:
    app, tls = Application(site, encrypted=encrypted), _tls_context(site.tls) if encrypted else None
    # Oldest first. It makes room, so that idle connections cannot shut everybody out.
    held: dict[asyncio.Task[None], None] = {}
    try:
        while True:
            # Such as when the process has no descriptor to spare.
            with contextlib.suppress(OSError):
                client, _ = await asyncio.get_running_loop().sock_accept(listening)
                if len(held) >= MAX_CONNECTIONS:
                    next(iter(held)).cancel()
                task = asyncio.create_task(_hold(client, app, tls))
                held[task] = None
                task.add_done_callback(held.pop)
            await asyncio.sleep(_ACCEPT_GAP_SECONDS)
    finally:
        for task in held:
            task.cancel()


async def _hold(client: socket.socket, app: Application, tls: ssl.SSLContext | None) -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_MAX_HEAD_BYTES)
    connection = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
    # A timeout is an OSError too.
    with contextlib.suppress(OSError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_PATIENCE_SECONDS) as patience:
            transport, protocol = await loop.connect_accepted_socket(
                lambda: asyncio.StreamReaderProtocol(reader), client, ssl=tls
            )
            writer = asyncio.StreamWriter(transport, protocol, reader, loop)
            try:
                while (reply := await _reply(connection, reader, app)) and not writer.is_closing():
                    writer.write(reply)
                    await writer.drain()
                    if set(connection.states.values()) != {h11.DONE}:
                        break
                    connection.start_next_cycle()
                    patience.reschedule(loop.time() + _PATIENCE_SECONDS)
                writer.close()
                await writer.wait_closed()
            finally:
                transport.abort()


async def _reply(
    connection: h11.Connection, reader: asyncio.StreamReader, app: Application
) -> bytes:
    """The answer to the next request. It is empty if the client has hung up."""
    method = b""
    try:
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await reader.read(_MAX_HEAD_BYTES))
        if not isinstance(request, h11.Request):
            return b""
        method = request.method
        # The end of a request with no body. The application refuses any other.
        connection.next_event()
    except h11.RemoteProtocolError:
        return _encoded(connection, refusal("this is not valid HTTP", 400), method)
    headers = {name.decode(): value.decode("latin-1") for name, value in reversed(request.headers)}
    path, _, query = request.target.decode().partition("?")
    response = await app.answer(HttpRequest(method.decode(), path, query, headers))
    return _encoded(connection, response, method)


def _encoded(connection: h11.Connection, response: HttpResponse, method: bytes) -> bytes:
    status, headers, body = response
    fields = [*headers.items(), ("Content-Length", str(len(body)))]
    head = h11.Response(status_code=status, headers=fields, reason=HTTPStatus(status).phrase)
    data = h11.Data(b"" if method == b"HEAD" else body)
    return b"".join(connection.send(event) or b"" for event in (head, data, h11.EndOfMessage()))


def _tls_context(identity: ServerIdentity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # `ssl` reads keys only from files, and this one is never on a disk.
    with open(memory_file("tls"), "wb", buffering=0) as file:
        file.write(b"".join(identity.key_and_chain_pem()))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
