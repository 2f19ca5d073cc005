"""Reads the ends of users' output files, through the helper process in `file_end.py`.

The path is the user's, and its file system may hang. Starting a helper costs far more than a read,
so one that has answered is kept for a moment, in case the user's next file is wanted too.
"""

import asyncio
import contextlib
import json
import socket
from collections import defaultdict
from dataclasses import asdict

from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account, Accounts
from slacktide_nodeagent.helpers import start_helper
from slacktide_nodeagent.threads import in_thread

_LINGER_SECONDS = 3.0
# One that hangs in its file system may not even die when it is killed.
_MAX_READERS_OF_A_USER = 16


class _FileReader:
    def __init__(self, account: Account | None) -> None:
        self.account = account
        self._socket, theirs = socket.socketpair()
        try:
            self.process = start_helper("file_end", theirs)
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self._greeting = _line(account and asdict(account))
        self._lingering: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return self._lingering is not None

    async def ask(self, path: str) -> tuple[bytes, str]:
        self._stop_lingering()
        try:
            end, trouble = json.loads(await self._exchange(path))
        except BaseException:
            self._close()
            raise
        self._lingering = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._close)
        return bytes.fromhex(end), trouble

    async def _exchange(self, path: str) -> bytes:
        loop, said = asyncio.get_running_loop(), b""
        greeting, self._greeting = self._greeting, b""
        await loop.sock_sendall(self._socket, greeting + _line(path))
        while not said.endswith(b"\n"):
            if not (data := await loop.sock_recv(self._socket, 2**16)):
                raise Refused("it cannot be read")
            said += data
        return said

    def _stop_lingering(self) -> None:
        if self._lingering:
            self._lingering.cancel()
        self._lingering = None

    def _close(self) -> None:
        self._stop_lingering()
        self._socket.close()
        with contextlib.suppress(OSError):
            self.process.kill()
        in_thread(self.process.wait)


class FileReaders:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._living: defaultdict[str, list[_FileReader]] = defaultdict(list)

    async def end_of(self, path: str, user: str) -> tuple[bytes, str]:
        """The file's end, or else why it cannot be read. Cancel the call to give up."""
        account, living = self._accounts.of(user), self._living[user]
        living[:] = [reader for reader in living if reader.process.poll() is None]
        reader = next((each for each in living if each.is_idle and each.account == account), None)
        if reader is None:
            if len(living) >= _MAX_READERS_OF_A_USER:
                raise TimeoutError
            living.append(reader := _FileReader(account))
        return await reader.ask(path)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
