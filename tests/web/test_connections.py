"""What the HTTP listener does with a connection, whatever its client sends."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest
import uvloop

from slacktide_rm.web import http

GET = b"GET /style.css HTTP/1.1\r\nHost: localhost\r\n\r\n"
LAST = b"GET /icon.svg HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


def with_client(talk):
    async def main():
        faults = []
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
        site = SimpleNamespace(
            runtime=None,
            sessions=SimpleNamespace(token_of=str),
            tokens=SimpleNamespace(identify=lambda _: None),
        )
        with socket.create_server(("127.0.0.1", 0)) as listening:
            listening.setblocking(False)
            serving = asyncio.create_task(http.serve(listening, site, encrypted=False))
            reader, writer = await asyncio.open_connection(*listening.getsockname())
            with contextlib.closing(writer):
                async with asyncio.timeout(20):
                    result = await talk(reader, writer)
            serving.cancel()
        assert not faults
        return result

    return uvloop.run(main())


def all_that_comes_for(sent):
    async def talk(reader, writer):
        writer.write(sent)
        return await reader.read()

    return with_client(talk)


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (GET + GET + LAST, [200, 200, 200]),
        (b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n", [200]),
        (GET + b"hello\r\n\r\n", [200, 400]),
        (b"GET /\xff HTTP/1.1\r\nHost: localhost\r\n\r\n", [400]),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nCookie: " + b"x" * 17_000, [400]),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nabc", [413]),
        (b"HEAD / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n", [400]),
        (b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n" + LAST, [401, 200]),
        (GET[:-2] + b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n" + LAST, [200, 200]),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_each_request_is_answered_in_order_until_one_ends_the_connection(sent, statuses):
    replies = all_that_comes_for(sent).split(b"HTTP/1.1 ")[1:]
    assert [int(reply[:3]) for reply in replies] == statuses
    assert all(b"Content-Security-Policy" in reply for reply in replies)


def test_the_answer_to_head_has_no_body():
    reply = all_that_comes_for(LAST.replace(b"GET", b"HEAD"))
    assert reply.startswith(b"HTTP/1.1 401")
    assert reply.endswith(b"\r\n\r\n")


@pytest.mark.parametrize("sent", [b"", GET[:20], GET], ids=["silent", "half way", "answered"])
def test_a_connection_that_stalls_is_closed(monkeypatch, sent):
    monkeypatch.setattr(http, "_PATIENCE_SECONDS", 0.2)
    assert all_that_comes_for(sent).count(b"HTTP/1.1 ") <= sent.count(b"\r\n\r\n")


def test_a_client_that_never_reads_is_cut_off(monkeypatch):
    monkeypatch.setattr(http, "_PATIENCE_SECONDS", 0.2)

    async def ask_for_ever(_reader, writer):
        while True:
            writer.write(GET * 1000)
            await writer.drain()

    with pytest.raises(ConnectionError):
        with_client(ask_for_ever)
