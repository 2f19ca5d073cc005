"""A file worker is a helper process of one account, together with a connection to the server.

Starting either takes far longer than a small transfer, so those that fall idle are used again.
"""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import asdict
from typing import Any, TypeVar

from slacktide._formats.text import quoted
from slacktide._host.home import Credentials
from slacktide._rpc.connection import Connection
from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.helpers import start_helper
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.threads import start_thread

SILENCE_SECONDS = 300.0
_MAX_ANSWER_BYTES = 16 * 2**20
_IDLE_SECONDS = 5.0
_MAX_IDLE = 4

T = TypeVar("T")


class FileWorker:
    """Its calls block. They raise OSError if the process dies or falls silent."""

    def __init__(self, account: Account | None, credentials: Credentials) -> None:
        self.made_for = account, credentials
        self._socket, theirs = socket.socketpair()
        try:
            self._process = start_helper("files.pack_process", theirs)
        except OSError:
            self._socket.close()
            raise
        self._answers = self._socket.makefile("rb")
        # Not the agent's own, so that no heartbeat queues behind a chunk.
        self.connection = Connection(credentials)
        # Whoever gives it an order sets this again, once all of the answer has been read.
        self.is_ready = True

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def order(self, folder: str, patience: float = SILENCE_SECONDS, **fields: object) -> None:
        """The folder is opened here, since the task's account may be unable to pass its parents."""
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise Refused(f"{quoted(folder)}: {error.strerror}") from None
        try:
            self.is_ready, account = False, self.made_for[0]
            if patience != self._socket.gettimeout():
                self._socket.settimeout(patience)
            line = json.dumps({**fields, "account": account and asdict(account)}).encode() + b"\n"
            if rest := line[socket.send_fds(self._socket, [line], [descriptor]) :]:
                self.send(rest)
        finally:
            os.close(descriptor)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def hear(self) -> dict[str, Any]:
        line = self._answers.readline(_MAX_ANSWER_BYTES)
        if not line.endswith(b"\n"):
            raise OSError("the process that moves them ended early")
        answer: dict[str, Any] = json.loads(line)
        return answer

    def read(self, size: int) -> bytes:
        if len(data := self._answers.read(size)) < size:
            raise OSError("they changed while they were being sent")
        return data

    def abort(self) -> None:
        """Makes a thread that is using it return soon."""
        self._process.kill()
        self.connection.close()

    def close(self) -> None:
        self.abort()
        self._answers.close()
        self._socket.close()
        self._process.wait()


class FileWorkers:
    def __init__(self, membership: Membership, threads: Executor) -> None:
        self._membership = membership
        self._threads = threads
        # Each with the timer that will end it, oldest first.
        self._idle: dict[FileWorker, asyncio.TimerHandle] = {}

    async def run(self, account: Account | None, job: Callable[[FileWorker], T]) -> T:
        """Runs it in a thread. Cancel this to abort it."""
        worker = self._take(account, await self._membership.credentials())
        running = asyncio.get_running_loop().run_in_executor(self._threads, job, worker)
        try:
            return await asyncio.shield(running)
        finally:
            if running.done():
                self._put_back(worker)
            else:
                worker.abort()
                # It ends with an error that nobody waits for.
                running.add_done_callback(lambda done: done.exception())
                running.add_done_callback(lambda _: self._retire(worker))

    def close(self) -> None:
        for worker in list(self._idle):
            self._retire(worker)

    def _take(self, account: Account | None, credentials: Credentials) -> FileWorker:
        for worker in reversed(self._idle):
            if worker.made_for == (account, credentials) and worker.is_alive:
                self._idle.pop(worker).cancel()
                # The server may since have gone, and its successor may have another address.
                worker.connection.has_answered = False
                return worker
        return FileWorker(account, credentials)

    def _put_back(self, worker: FileWorker) -> None:
        if not worker.is_ready:
            self._retire(worker)
            return
        loop = asyncio.get_running_loop()
        self._idle[worker] = loop.call_later(_IDLE_SECONDS, self._retire, worker)
        if len(self._idle) > _MAX_IDLE:
            self._retire(next(iter(self._idle)))

    def _retire(self, worker: FileWorker) -> None:
        if timer := self._idle.pop(worker, None):
            timer.cancel()
        worker.abort()
        # One that hangs in a file system may not die when it is killed.
        start_thread(worker.close)
