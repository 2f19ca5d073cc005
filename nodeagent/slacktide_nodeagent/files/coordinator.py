"""This module holds back an attempt's start for its files, and its end for their upload."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any

import structlog

from slacktide._formats.bundles import NoStorage
from slacktide._protocol.messages import Ending, EndKind, Launch
from slacktide._rpc.connection import Connection
from slacktide._rpc.transfer import Transfers
from slacktide.api.v1.files_pb2 import HeldAttempt
from slacktide.errors import (
    AccessDenied,
    InvalidInput,
    NotFound,
    Refused,
    SlacktideError,
    Unreachable,
)
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.core.node import NodeCore
from slacktide_nodeagent.files import transfer
from slacktide_nodeagent.files.cache import SentFileCache
from slacktide_nodeagent.files.pending_uploads import (
    KEPT_DAYS,
    PendingUpload,
    PendingUploads,
    keep_folder,
    surplus,
)
from slacktide_nodeagent.files.workers import FileWorker, FileWorkers
from slacktide_nodeagent.keeper.protocol import Exited, Kept
from slacktide_nodeagent.membership import Membership
from slacktide_nodeagent.workdir import WorkDir, discard

log = structlog.get_logger()

_AT_ONCE = 4
_TRIES = 3
_PAUSE_SECONDS = 0.5
# While the agent's own stream is down, only every so many pauses end in a try.
_PAUSES_WHILE_AWAY = 30
_EXPIRE_EVERY_SECONDS = 3600
# The pauses between questions about room grow to this.
_LONGEST_PAUSE_SECONDS = 10.0
# A task that needs files waits so long for a store that is out of order.
_STORE_OUTAGE_SECONDS = 600.0
# The command ran to its own end. What one that failed has left may show why it did.
_COLLECTED_AFTER = (EndKind.EXITED, EndKind.TIME_LIMIT, EndKind.OUT_OF_MEMORY)

OnEnd = Callable[[Exited], None]


class FileCoordinator:
    def __init__(
        self,
        settings: AgentSettings,
        work: WorkDir,
        membership: Membership,
        node: NodeCore,
        settle: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._kept = work.kept
        self._kept_more = asyncio.Event()
        self._membership = membership
        self._node = node
        self._settle = settle
        self._uploads = PendingUploads(work.pending_uploads)
        self._cache = SentFileCache(work.sent_files)
        self._threads = ThreadPoolExecutor(2 * _AT_ONCE + 1, "files")
        self._workers = FileWorkers(membership, self._threads)
        # The attempts whose files are yet to be tried together, as most are light.
        self._untried: dict[int, tuple[Exited, PendingUpload]] = {}
        self._trying: asyncio.Task[None] | None = None
        self._incoming = asyncio.Semaphore(_AT_ONCE)
        self._outgoing = asyncio.Semaphore(_AT_ONCE)
        self._work: dict[int, asyncio.Task[None]] = {}
        # For each attempt whose command has ended: what reports that, given a kind and a detail.
        self._held_back: dict[int, Callable[[str, str], None]] = {}
        self._stops: dict[int, tuple[str, str]] = {}
        self._stopped = asyncio.Event()

    async def expire_for_ever(self) -> None:
        while True:
            self._kept_more.clear()
            total_bytes = self._settings.uncollected_total
            for folder in await asyncio.to_thread(surplus, self._kept, total_bytes):
                discard(folder)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXPIRE_EVERY_SECONDS):
                    await self._kept_more.wait()

    async def close(self) -> None:
        tasks = [*self._work.values(), *filter(None, [self._trying])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._workers.close()

    def adopt(
        self, kept: Sequence[Kept], exits: Sequence[Exited], on_end: OnEnd
    ) -> tuple[list[Kept], list[Exited]]:
        """The same, except that a task whose files are still to be delivered has not ended."""
        self._uploads.load({task.key for task in kept} | {exited.key for exited in exits})
        live, ended = list(kept), []
        for exited in exits:
            upload = self._uploads.by_key.get(exited.key)
            if upload and upload.verdict:
                if upload.keep:
                    keep_folder(upload)
                ended.append(replace(exited, kind=upload.verdict[0], detail=upload.verdict[1]))
            elif upload and self.collect(exited, on_end):
                live.append(Kept(exited.key, upload.note, exited.run_seconds, stopping=False))
            else:
                ended.append(exited)
        return live, ended

    def deliver(
        self,
        attempt: int,
        scratch: str,
        account: Account | None,
        then: Callable[[], None],
        *,
        umask: int = 0o022,
    ) -> None:
        """Fill the scratch folder and call `then`, or else end the attempt."""
        into = transfer.Destination(scratch, umask)

        def unpack(worker: FileWorker) -> str:
            return transfer.unpack(worker, self._held(attempt), into, self._cache)

        async def fetch() -> None:
            async with self._incoming:
                await self._persist(account, unpack)

        async def fill() -> None:
            try:
                await _despite_store_outage(fetch)
            except SlacktideError as error:
                detail = f"cannot put the job's files in its scratch folder: {error}"
                self._node.ended(attempt, Ending(EndKind.INPUT_FAILED, detail=detail))
            else:
                then()
            self._settle()

        self._start(attempt, fill())

    def expect(self, launch: Launch, account: Account | None, note: dict[str, Any]) -> None:
        """Call this before the task is spawned."""
        if patterns := list(launch.stage.collect):
            name = f"job-{launch.job}-{os.path.basename(note['scratch'])}"
            task = launch.job, launch.stage.name, launch.index
            upload = PendingUpload(patterns, account, str(self._kept / name), note, *task)
            self._uploads.save(str(launch.attempt), upload)

    def collect(self, exited: Exited, on_end: OnEnd) -> bool:
        """False if there is nothing to collect. Otherwise `on_end` follows, unless released."""
        attempt, upload = int(exited.key), self._uploads.by_key.get(exited.key)
        if not (upload and exited.started and exited.kind in _COLLECTED_AFTER):
            return False
        if attempt not in self._held_back:
            if exited.successor:
                upload.vacate()
                self._node.pass_on(attempt, int(exited.successor))
                exited = replace(exited, successor="")
            self._held_back[attempt] = functools.partial(self._conclude, exited, upload, on_end)
            self._untried[attempt] = exited, upload
            if not self._trying or self._trying.done():
                self._trying = asyncio.create_task(self._try_together())
        return True

    def stop(self, attempt: int, kind: EndKind, detail: str) -> None:
        """Work that is done should not be done again, so a delivery goes on while it can."""
        if str(attempt) in self._uploads.by_key:
            self._stops[attempt] = kind, detail
            self._stopped.set()
            self._stopped.clear()

    def hurry(self) -> None:
        """The node is leaving, so deliveries get as long as its tasks do."""
        asyncio.get_running_loop().call_later(self._settings.kill_grace, self._give_up)

    def release(self, attempt: int) -> None:
        self._held_back.pop(attempt, None)
        self._untried.pop(attempt, None)
        self._stops.pop(attempt, None)
        if task := self._work.pop(attempt, None):
            task.cancel()

    def forget(self, attempts: Iterable[int]) -> None:
        for attempt in attempts:
            self._uploads.delete(str(attempt))

    def _start(self, attempt: int, work: Coroutine[None, None, None]) -> None:
        self._work[attempt] = asyncio.create_task(work)

    def _give_up(self) -> None:
        for attempt in list(self._held_back):
            if conclude := self._held_back.get(attempt):
                conclude(*self._stops.get(attempt, (EndKind.EVICTED, "the node left the cluster")))
                self._settle()
        # For a task that was at its time limit, and has yet to be reaped.
        asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._give_up)

    async def _try_together(self) -> None:
        """Those that end during one delivery share the next. Any that it leaves go one by one."""
        while self._untried:
            account = next(iter(self._untried.values()))[1].account
            alike = (key for key, (_, each) in self._untried.items() if each.account == account)
            attempts = list(islice(alike, transfer.MAX_DELIVERED_TOGETHER))
            batch = {attempt: self._untried.pop(attempt) for attempt in attempts}
            job = functools.partial(
                transfer.deliver_light,
                incarnation=self._node.incarnation,
                uploads={attempt: upload for attempt, (_, upload) in batch.items()},
            )
            delivered = {}
            with contextlib.suppress(OSError, SlacktideError):
                delivered = await self._workers.run(account, job)
            for attempt, (exited, upload) in batch.items():
                if attempt in self._held_back and attempt in delivered:
                    self._judge(exited, upload, unmatched=delivered[attempt])
                elif attempt in self._held_back:
                    self._start(attempt, self._collect(exited, upload))
            self._settle()

    async def _collect(self, exited: Exited, upload: PendingUpload) -> None:
        attempt = int(exited.key)
        try:
            unmatched = await self._send(attempt, upload)
        except AccessDenied as error:
            # The server no longer wants the attempt, whether or not its order has arrived.
            self._held_back[attempt](*self._stops.get(attempt, (EndKind.EVICTED, str(error))))
        except SlacktideError as error:
            self._judge(exited, upload, trouble=str(error))
        else:
            self._judge(exited, upload, unmatched=unmatched)
        self._settle()

    def _judge(
        self, exited: Exited, upload: PendingUpload, *, unmatched: str = "", trouble: str = ""
    ) -> None:
        succeeded = exited.kind == EndKind.EXITED and not exited.exit_code
        kind, detail = exited.kind, exited.detail
        if trouble := trouble or (unmatched if succeeded else ""):
            upload.keep = True
            task = {"job": upload.job, "stage": upload.stage, "task": upload.index}
            log.warning("files were not collected", **task, kept_in=upload.refuge)
            refusal = (
                f"cannot collect its files: {trouble}. They stay on {self._settings.name} for "
                f"up to {KEPT_DAYS} days, in {upload.refuge}"
            )
            if succeeded:
                kind, detail = EndKind.COLLECT_FAILED, refusal
            else:
                detail = f"{detail or f'exited with code {exited.exit_code}'}; {refusal}"
        self._held_back[int(exited.key)](kind, detail)

    async def _send(self, attempt: int, upload: PendingUpload) -> str:
        """Waits for room on the server, however long."""

        def pack(worker: FileWorker) -> str:
            return transfer.pack(worker, self._held(attempt), upload)

        while True:
            try:
                async with self._outgoing:
                    return await self._persist(upload.account, pack)
            except transfer.TooHeavy as refusal:
                self._vacate(attempt, upload)
                await self._until_there_is_room(attempt, refusal.weight)

    def _vacate(self, attempt: int, upload: PendingUpload) -> None:
        task = {"job": upload.job, "stage": upload.stage, "task": upload.index}
        log.info("files wait for room on the server", **task)
        upload.vacate()
        with contextlib.suppress(OSError):
            self._uploads.save(str(attempt), upload)
        self._node.vacate(attempt)
        self._settle()

    async def _until_there_is_room(self, attempt: int, weight: int) -> None:
        pause, has_room = _PAUSE_SECONDS, False
        while not has_room:
            with contextlib.suppress(NoStorage, Unreachable):
                async with self._outgoing:
                    credentials = await self._membership.credentials()
                    with contextlib.closing(Connection(credentials)) as connection:
                        ask = Transfers(connection, held=self._held(attempt)).ask_for_room
                        await asyncio.get_running_loop().run_in_executor(self._threads, ask, weight)
                has_room = True
            # Also after a yes, since a disk that fails its writes can say yes again and again.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PAUSE_SECONDS if has_room else pause):
                    await self._stopped.wait()
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)

    def _conclude(
        self, exited: Exited, upload: PendingUpload, on_end: OnEnd, kind: str, detail: str
    ) -> None:
        """The next agent goes by the exit alone, unless another verdict is stored first."""
        upload.verdict = kind, detail
        # Without it the next agent finds no folder to collect, and the task fails.
        with contextlib.suppress(OSError):
            if (kind, detail) == (exited.kind, exited.detail):
                self._uploads.delete(exited.key)
            else:
                self._uploads.save(exited.key, upload)
        if upload.keep:
            keep_folder(upload)
            self._kept_more.set()
        on_end(replace(exited, kind=kind, detail=detail))

    async def _persist(self, account: Account | None, job: Callable[[FileWorker], str]) -> str:
        """Waits out the server's absence, however long. Other faults get a few tries."""
        faults = 0
        while True:
            try:
                return await self._workers.run(account, job)
            except Unreachable:
                pass
            except InvalidInput:
                raise
            # A ValueError means that the helper's answer made no sense.
            except (OSError, NotFound, ValueError) as error:
                if (faults := faults + 1) == _TRIES:
                    raise Refused(getattr(error, "strerror", None) or str(error)) from None
            for _ in range(_PAUSES_WHILE_AWAY):
                await asyncio.sleep(_PAUSE_SECONDS)
                if self._node.connected:
                    break

    def _held(self, attempt: int) -> HeldAttempt:
        return HeldAttempt(incarnation=self._node.incarnation, attempt=attempt)


async def _despite_store_outage(fetch: Callable[[], Awaitable[None]]) -> None:
    pause, deadline = _PAUSE_SECONDS, time.monotonic() + _STORE_OUTAGE_SECONDS
    while True:
        try:
            return await fetch()
        except NoStorage:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
