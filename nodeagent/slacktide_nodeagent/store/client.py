"""Puts an attempt's folders in the store as a checkpoint, and gets them back."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from slacktide._formats.blobs import BlobLost, StoreFailed
from slacktide._rpc.store_line import Interrupted
from slacktide.api.v1 import store_pb2 as pb
from slacktide.api.v1.files_pb2 import HeldAttempt
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.store.calls import PATIENCE_SECONDS, RETRY_SECONDS, StoreCalls
from slacktide_nodeagent.store.folders import Folder
from slacktide_nodeagent.threads import in_thread

__all__ = ["Blob", "BlobLost", "Folder", "StoreClient", "StoreFailed"]

_HELPER = (sys.executable, "-P", "-X", "utf8", "-m", "slacktide_nodeagent.store.folder_process")
# Or glibc would hand each frame's memory back to the kernel, and fault it in again.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**25), "MALLOC_MMAP_THRESHOLD_": str(2**22)}
_ERRORS = {kind.__name__: kind for kind in (StoreFailed, BlobLost, Interrupted)}
# One that hangs in a file system may not even die when it is killed.
_DYING_SECONDS = 2.0


class Blob(NamedTuple):
    key: str
    size_bytes: int


class StoreClient:
    """Cancel a call to abort it. Each raises StoreFailed, whose words are for the job's owner."""

    def __init__(self, membership: Membership, incarnation: Callable[[], str]) -> None:
        self._membership = membership
        self._incarnation = incarnation

    async def put(
        self,
        attempt: int,
        folders: Mapping[str, Folder],
        *,
        sync: bool = False,
        ready: Callable[[], Awaitable[object]] | None = None,
    ) -> Blob:
        """Nothing may write in the folders meanwhile. With `sync`, it outlasts a power cut.

        The folders are not looked at until `ready` has returned, so the helper can start up while
        they are being written.
        """
        request = pb.BeginPutRequest(checkpoint=self._held(attempt))
        give_up_at = None
        while True:
            try:
                async with (
                    contextlib.aclosing(StoreCalls(self._membership)) as calls,
                    _helper(folders, put=True, sync=sync) as ask,
                ):
                    if ready:
                        await ready()
                    request.bytes = (await ask("measure"))["size"]
                    async with calls.putting(request) as route:
                        await ask(asdict(route))
                return Blob(route.key, route.size)
            except Interrupted:
                give_up_at = give_up_at or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def get(self, attempt: int, key: str, folders: Mapping[str, Folder]) -> None:
        """Fills these empty folders, which are of no use after an error such as BlobLost."""
        request = pb.BeginGetRequest(held=self._held(attempt), key=key)
        async with (
            contextlib.aclosing(StoreCalls(self._membership)) as calls,
            _helper(folders, put=False) as ask,
        ):
            await ask(asdict(await calls.begin_get(request)))

    def _held(self, attempt: int) -> HeldAttempt:
        return HeldAttempt(incarnation=self._incarnation(), attempt=attempt)


@contextlib.asynccontextmanager
async def _helper(
    folders: Mapping[str, Folder], **order: object
) -> AsyncIterator[Callable[[object], Awaitable[dict[str, Any]]]]:
    """Yields a function that says something to the process, and has its answer."""

    async def ask(message: object) -> dict[str, Any]:
        writer.write(json.dumps(message).encode() + b"\n")
        line = b""
        with contextlib.suppress(ConnectionError):
            line = await reader.readline()
        if not line.endswith(b"\n"):
            raise StoreFailed("the process that copies it ended early")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise _ERRORS[answer["kind"]](answer["error"])
        return answer

    order["folders"] = {name: asdict(folder) for name, folder in folders.items()}
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            process = _start(theirs)
        except OSError as error:
            writer.close()
            raise StoreFailed(f"the node cannot start a process ({error.strerror})") from None
    try:
        writer.write(json.dumps(order).encode() + b"\n")
        yield ask
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        writer.close()
        await asyncio.wait([in_thread(process.wait)], timeout=_DYING_SECONDS)


def _start(channel: socket.socket) -> subprocess.Popen[bytes]:
    """It has the agent's environment, where fsspec finds the credentials for a URL."""
    # With no `user`, this is a vfork, which is safe beside gRPC's threads.
    return subprocess.Popen(
        _HELPER,
        stdin=channel.fileno(),
        stdout=channel.fileno(),
        env=os.environ | _KEEP_FREED_MEMORY,
        start_new_session=True,
    )
