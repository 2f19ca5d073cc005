"""The process that moves blobs into and out of the store, so that the RM's loop never has to.

Its standard input brings one line of JSON, and ends when the server does. A caller connects, and
sends a line: its ticket, a space, and 1 or 0 for whether a blob that it puts must be flushed to
disk. The answer is a line too: `ok`, or `lost` or `failed` and a cause. The blob's bytes follow,
and after a put another answer. They are sealed, so the connection needs no TLS.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

from slacktide._formats.blobs import BlobLost, StoreFailed, Unsealer
from slacktide._host.blob_folder import BlobFolder
from slacktide_rm.store.keys import BlobKind, Key, parse_key, signed_words
from slacktide_rm.store.part_folder import PartFolder

_NICENESS = 5
_TICKET_SECONDS = 10
_MAX_TICKET_BYTES = 400
_SILENCE_SECONDS = 60
_BUFFER_BYTES = 2**18
_LOOK_AT_DISK_EVERY_BYTES = 16 * 2**20


class _Port:
    def __init__(self, folder: str, secret: str, parts: list[str], spare_bytes: int) -> None:
        self._blobs = BlobFolder(folder)
        self._parts = PartFolder(parts[0], bytes.fromhex(parts[1]))
        self._secret = bytes.fromhex(secret)
        self._spare_bytes = spare_bytes

    async def serve(self, listening: socket.socket) -> None:
        loop, greeting = asyncio.get_running_loop(), set[asyncio.Task[None]]()
        loop.add_reader(0, os._exit, 0)
        listening.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listening)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            greeting.add(task := asyncio.create_task(self._greet(connection)))
            task.add_done_callback(greeting.discard)

    async def _greet(self, connection: socket.socket) -> None:
        """Only a caller with a ticket gets a thread."""
        loop, line = asyncio.get_running_loop(), b""
        with connection, contextlib.suppress(OSError):
            async with asyncio.timeout(_TICKET_SECONDS):
                while not line.endswith(b"\n"):
                    if not (data := await loop.sock_recv(connection, _MAX_TICKET_BYTES)):
                        return
                    if len(line := line + data) > _MAX_TICKET_BYTES:
                        return
            ticket, _, sync = line.decode(errors="replace").strip().partition(" ")
            match signed_words(self._secret, ticket):
                case [("put" | "get") as verb, name, until] if (
                    key := parse_key(name)
                ) and time.time() < int(until):
                    order = connection.dup(), verb, key, sync == "1"
                    threading.Thread(target=self._transfer, args=order, daemon=True).start()
                case _:
                    connection.send(b"failed the store does not know this ticket\n")

    def _transfer(self, connection: socket.socket, verb: str, key: Key, sync: bool) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_SILENCE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            is_sending = False
            try:
                if verb == "put":
                    self._receive(connection, key, sync)
                    return
                with self._folder_of(key).reading(str(key), key.size) as file:
                    connection.sendall(b"ok\n")
                    is_sending = True
                    connection.sendfile(file)
            except StoreFailed as error:
                # Words among the blob's bytes would look like damage.
                if not is_sending:
                    verdict = "lost" if isinstance(error, BlobLost) and verb == "get" else "failed"
                    connection.sendall(f"{verdict} {error}\n".encode())

    def _receive(self, connection: socket.socket, key: Key, sync: bool) -> None:
        folder, done, look_at = self._folder_of(key), 0, 0
        pieces = _pieces(connection, key.size)
        if key.kind is BlobKind.PART:
            # A result cannot be made again, so damage on its way must show before it is recorded.
            blob = Unsealer(self._parts.secret_of(key), connection.recv_into, key.size)
            pieces, sync = blob.checked_frames(), True
        with folder.writing(str(key), sync=sync) as file:
            connection.sendall(b"ok\n")
            for piece in pieces:
                if done >= look_at:
                    look_at += _LOOK_AT_DISK_EVERY_BYTES
                    free = folder.free_bytes()
                    if free is not None and free < self._spare_bytes:
                        raise StoreFailed("the store's disk is nearly full")
                file.write(piece)
                done += len(piece)
        connection.sendall(b"ok\n")

    def _folder_of(self, key: Key) -> BlobFolder:
        return self._parts if key.kind is BlobKind.PART else self._blobs


def _pieces(connection: socket.socket, left: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_BUFFER_BYTES))
    while left:
        if not (size := connection.recv_into(buffer[:left])):
            raise StoreFailed("the node stopped sending")
        left -= size
        yield buffer[:size]


def main() -> None:
    # The server's terminal may send this to both, and the server decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    order = json.loads(sys.stdin.readline() or sys.exit())
    listening = socket.socket(fileno=order.pop("descriptor"))
    asyncio.run(_Port(**order).serve(listening))


if __name__ == "__main__":
    main()
