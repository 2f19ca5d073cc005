"""The agent's connection to its keeper, which it starts if there is none."""

import asyncio
import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path

import structlog

from nodeagent.keeper import protocol
from slacktide.errors import Refused

log = structlog.get_logger()

_POLL_SECONDS = 0.01
_SLOW_START_SECONDS = 10
_QUIT_SECONDS = 10


class KeeperLink:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._child: int | None = None
        self._child_failed = False
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._decoder = protocol.Decoder()
        self._unsent: list[bytes] = []

    async def connect(self) -> list[protocol.Event]:
        """What the keeper has said so far, which includes its `Greeting`."""
        warn_at = time.monotonic() + _SLOW_START_SECONDS
        started = False
        while True:
            with contextlib.suppress(ConnectionError, FileNotFoundError):
                return await self._greet()
            if not self._child_lives():
                if started and self._child_failed:
                    raise Refused(f"the keeper cannot start: see {self._folder / 'keeper.log'}")
                self._start()
                started = True
            if time.monotonic() > warn_at:
                log.warning("waiting for the keeper, which first stops the tasks of the last one")
                warn_at = float("inf")
            await asyncio.sleep(_POLL_SECONDS)

    async def receive(self) -> list[protocol.Event]:
        """Raises ConnectionError once the keeper has gone."""
        assert self._streams
        data = await self._streams[0].read(2**20)
        if not data:
            raise ConnectionResetError
        return self._decoder.feed(data)

    def send(self, command: protocol.Command) -> None:
        """Commands sent in one turn of the loop travel together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(protocol.encode(command))

    async def detach(self) -> None:
        self._flush()
        if self._streams:
            self._streams[1].close()
            with contextlib.suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(self._streams[1].wait_closed(), _QUIT_SECONDS)

    async def quit(self) -> None:
        """Return once the keeper has killed what is left, and exited."""
        self.send(protocol.Quit())
        self._flush()
        deadline = time.monotonic() + _QUIT_SECONDS
        while self._child_lives() or self._locked():
            if time.monotonic() > deadline:
                log.warning(
                    "the keeper has not exited: a task's process may be stuck in the kernel"
                )
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _greet(self) -> list[protocol.Event]:
        if self._streams:
            self._streams[1].close()
            self._streams = None
        with protocol.socket_address(self._folder / protocol.SOCKET_NAME) as address:
            self._streams = await asyncio.open_unix_connection(address)
        self._decoder = protocol.Decoder()
        events: list[protocol.Event] = []
        while True:
            events += (batch := await self.receive())
            if any(isinstance(event, protocol.Greeting) for event in batch):
                return events

    def _flush(self) -> None:
        if self._streams and not self._streams[1].is_closing():
            self._streams[1].write(b"".join(self._unsent))
        self._unsent.clear()

    def _start(self) -> None:
        appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._child = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-X", "utf8", "-m", "nodeagent.keeper", str(self._folder)],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, self._folder / "keeper.log", appending, 0o600),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setsid=True,
        )

    def _child_lives(self) -> bool:
        if self._child is None:
            return False
        pid, status = os.waitpid(self._child, os.WNOHANG)
        if not pid:
            return True
        self._child, self._child_failed = None, status != 0
        return False

    def _locked(self) -> bool:
        try:
            with (self._folder / protocol.LOCK_NAME).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
