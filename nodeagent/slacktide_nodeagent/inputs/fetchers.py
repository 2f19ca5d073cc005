"""This module has the keeper start fetcher processes, and talks to them."""

import asyncio
import contextlib
import functools
import json
import os
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from slacktide._protocol.messages import EndKind
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.helpers import helper_command, helper_environment
from slacktide_nodeagent.inherited import Corrected
from slacktide_nodeagent.inputs.sources import shown
from slacktide_nodeagent.keeper import protocol
from slacktide_nodeagent.keeper_link import KeeperLink

_MAX_AT_ONCE = 16
_START_SECONDS = 60
# One that makes no progress for this long gives up its turn, so that others need not wait for it.
_STALLED_SECONDS = 5

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class FetchFailed(Exception):
    detail: str
    kind: EndKind = EndKind.INPUT_FAILED


def cannot_fetch(source: str, cause: str, kind: EndKind = EndKind.INPUT_FAILED) -> FetchFailed:
    return FetchFailed(f"cannot fetch the input {shown(source)[:400]}: {cause}", kind)


@dataclass
class Fetcher:
    give_up_turn: Callable[[], None]
    connected: asyncio.Future[_Streams] = field(default_factory=asyncio.Future)
    exited: asyncio.Future[protocol.Exited] = field(default_factory=asyncio.Future)
    _stalled: asyncio.TimerHandle | None = None

    def note_progress(self) -> None:
        if self._stalled:
            self._stalled.cancel()
        self._stalled = asyncio.get_running_loop().call_later(_STALLED_SECONDS, self.give_up_turn)

    async def ask(self, **request: Any) -> dict[str, Any]:
        self.note_progress()
        either: list[asyncio.Future[Any]] = [self.connected, self.exited]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        line = b""
        if self.connected.done():
            reader, writer = self.connected.result()
            writer.write(json.dumps(request).encode() + b"\n")
            with contextlib.suppress(ConnectionError):
                line = await reader.readline()
        if not line.endswith(b"\n"):
            exited = await asyncio.shield(self.exited)
            cause = exited.detail or f"exit code {exited.exit_code}"
            raise FetchFailed(f"the process that fetches inputs failed: {cause}")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            kind = EndKind.INPUT_MISSING if answer["missing"] else EndKind.INPUT_FAILED
            raise cannot_fetch(request["source"], answer["error"], kind)
        return answer


class Fetchers:
    def __init__(self, keeper: KeeperLink, private_folder: Path) -> None:
        self._keeper = keeper
        self._socket = private_folder / "fetchers.sock"
        self._listening = contextlib.ExitStack()
        self._binding = asyncio.Lock()
        self._is_bound = False
        self._running: dict[str, Fetcher] = {}
        self._slots = asyncio.Semaphore(_MAX_AT_ONCE)

    async def listen(self) -> None:
        """Again only if the socket has been removed."""
        async with self._binding:
            if not (self._is_bound and self._socket.exists()):
                self._listening.close()
                self._socket.unlink(missing_ok=True)
                # asyncio uses the address again when it closes the server.
                address = self._listening.enter_context(protocol.socket_address(self._socket))
                server = await asyncio.start_unix_server(self._introduce, address)
                self._listening.callback(server.close)
                self._is_bound = True

    def close(self) -> None:
        self._listening.close()

    def exited(self, event: protocol.Exited) -> None:
        if fetcher := self._running.get(event.key):
            fetcher.exited.set_result(event)

    @contextlib.asynccontextmanager
    async def start(
        self, account: Account | None, variables: Corrected, sources: Sequence[str]
    ) -> AsyncIterator[Fetcher]:
        await self._slots.acquire()
        key = f"fetch-{uuid.uuid4().hex}"
        # The cache makes sure that the turn is given up only once.
        fetcher = self._running[key] = Fetcher(functools.cache(self._slots.release))
        try:
            self._keeper.send(self._spawn(key))
            user = asdict(account) if account else None
            try:
                async with asyncio.timeout(_START_SECONDS):
                    await fetcher.ask(account=user, sources=sources, **asdict(variables))
            except TimeoutError:
                raise FetchFailed("the process that fetches inputs did not start") from None
            yield fetcher
        finally:
            fetcher.give_up_turn()
            del self._running[key]
            self._keeper.send(protocol.Stop(key, EndKind.STOPPED))
            if fetcher.connected.done():
                fetcher.connected.result()[1].close()

    def _spawn(self, key: str) -> protocol.Spawn:
        return protocol.Spawn(
            key=key,
            command=helper_command("inputs.fetcher"),
            env=helper_environment(),
            cwd="/",
            stderr=os.devnull,
            channel=str(self._socket),
        )

    async def _introduce(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            if fetcher := self._running.get((await reader.readline()).decode().strip()):
                fetcher.connected.set_result((reader, writer))
                return
        writer.close()
