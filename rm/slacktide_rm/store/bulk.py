"""Gives out room in the store, and deletes what the RM's records no longer need."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import structlog

from slacktide._formats.blobs import StoreFailed
from slacktide._formats.bundles import NoStorage
from slacktide._formats.units import format_size
from slacktide._host.blob_folder import BlobFolder
from slacktide.errors import SlacktideError
from slacktide_jobmanager.records import Task
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.journal import Reader
from slacktide_rm.runtime import PRUNED, Runtime
from slacktide_rm.store.inventory import Inventory, StoredBlob
from slacktide_rm.store.keys import BlobKind, Key, derive, parse_key
from slacktide_rm.store.part_folder import cluster_folder

# The journal may share the disk, and must always find room there.
SPARE_BYTES = 2**30
# The defaults of the two bounds: parts of a disk's room, or else amounts.
_CHECKPOINTS_PART, _CHECKPOINTS_AT_A_URL_BYTES = 0.5, 200 * 2**30
_LOGS_PART, _LOGS_BYTES = 0.1, 10 * 2**30
_SWEEP_EVERY_SECONDS = 1.0
_LIST_EVERY_SECONDS = 3600.0
_LOG_UPLOAD_SECONDS = 600.0
_SILENCE_SECONDS = 20.0
LISTING_SECONDS = 600.0
_THREADS = 8

T = TypeVar("T")
log = structlog.get_logger()


def recorded_key(task: Task) -> str:
    return task.saved.key if task.saved else ""


def unused_checkpoints(inventory: Inventory, cluster: Cluster) -> set[StoredBlob]:
    recorded = set[str]()
    for job in {key.job for key in inventory.checkpoints}:
        if manager := cluster.jobs.managers.get(job):
            for stage in manager.stages:
                tasks = chain(stage.placed.values(), stage.requeued.values())
                recorded.update(map(recorded_key, tasks))
    return set(inventory.unused_checkpoints(recorded, cluster.attempts.by_id))


class BulkStore:
    def __init__(self, runtime: Runtime, state: Path, secret: bytes) -> None:
        self._runtime = runtime
        self._secret = secret
        location = cluster_folder(runtime.config.checkpoint_store, state, runtime.incarnation)
        self.folder = BlobFolder(location)
        self.inventory = Inventory()
        self._threads = ThreadPoolExecutor(_THREADS, "store")
        self._tidying = asyncio.Lock()
        self._is_open, self._list_at = asyncio.Event(), 0.0
        self._free_bytes: int | None = None
        self._trouble = ""

    def secret_of(self, key: Key) -> bytes:
        return derive(self._secret, str(key))

    async def off_loop(self, call: Callable[[], T], seconds: float = _SILENCE_SECONDS) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.get_running_loop().run_in_executor(self._threads, call)
        except TimeoutError:
            raise StoreFailed("the store does not answer") from None

    async def opened(self) -> Inventory:
        """The inventory, once it holds what earlier servers left."""
        if not (self._is_open.is_set() or self._trouble):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await self._is_open.wait()
        if not self._is_open.is_set():
            raise StoreFailed(self._trouble or "the store does not answer")
        return self.inventory

    async def begin(
        self, kind: BlobKind, job: int, user: str, attempt: int, size: int
    ) -> StoredBlob:
        """Raises NoStorage if there is no room."""
        inventory = await self.opened()
        try:
            await self._check_room(kind, user, size)
        except NoStorage:
            await self._sweep()
            await self._check_room(kind, user, size)
        key = Key(kind, job, attempt, int(self._runtime.now() * 1000), size, secrets.token_hex(8))
        inventory.add(blob := StoredBlob(key, user))
        try:
            await self.off_loop(partial(self.folder.create, str(key)))
        except BaseException:
            inventory.drop(blob)
            raise
        return blob

    async def sweep_for_ever(self) -> None:
        runtime = self._runtime
        with runtime.watch(PRUNED) as pruned, contextlib.ExitStack() as stack:
            stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
            while True:
                try:
                    if runtime.now() >= self._list_at:
                        async with self._tidying:
                            await self._list()
                    if pruned.is_set():
                        pruned.clear()
                        await self._drop_logs_of_deleted_jobs()
                    await self._sweep()
                    self._trouble = ""
                except SlacktideError as error:
                    if self._trouble != str(error):
                        log.error("the store cannot be tidied", cause=str(error))
                    self._trouble = str(error)
                await asyncio.sleep(_SWEEP_EVERY_SECONDS)

    @property
    def _room_bytes(self) -> float:
        assert self._free_bytes is not None
        return max(self._free_bytes + self.inventory.whole_bytes - SPARE_BYTES, 0)

    @property
    def _quota_bytes(self) -> int:
        if chosen := self._runtime.config.checkpoint_quota_bytes:
            return chosen
        if self._free_bytes is None:
            return _CHECKPOINTS_AT_A_URL_BYTES
        return int(self._room_bytes * _CHECKPOINTS_PART)

    @property
    def _logs_total_bytes(self) -> int:
        if (chosen := self._runtime.config.logs_total_bytes) is not None:
            return chosen
        if self._free_bytes is None:
            return _LOGS_BYTES
        return min(int(self._room_bytes * _LOGS_PART), _LOGS_BYTES)

    async def _check_room(self, kind: BlobKind, user: str, size: int) -> None:
        free = self._free_bytes = await self.off_loop(self.folder.free_bytes)
        if free is not None and free - self.inventory.unfinished_bytes - size < SPARE_BYTES:
            raise NoStorage(
                f"the store has no room for {format_size(size)}: its disk has {format_size(free)} "
                f"free, and {format_size(SPARE_BYTES)} must stay so"
            )
        if kind is BlobKind.CHECKPOINT:
            self.inventory.check_checkpoint_fits(user, size, self._quota_bytes)
        elif size > self._logs_total_bytes:
            raise NoStorage(
                f"it is larger than `logs_total`, {format_size(self._logs_total_bytes)}"
            )

    async def _list(self) -> None:
        """Take in the files that the inventory lacks. What is not named like a blob stays."""
        inventory = self.inventory

        def look() -> list[tuple[Key, int]]:
            keys = ((parse_key(name), size) for name, size in self.folder.sizes().items())
            return sorted(((k, size) for k, size in keys if k), key=lambda f: f[0].made_at_ms)

        found = await self.off_loop(look, LISTING_SECONDS)
        users = await self._runtime.read(partial(_owners, {key.job for key, _ in found}))
        dropped = {blob.key for blob in inventory.dropped}
        for key, size in found:
            if inventory.find(key) or key in dropped:
                continue
            blob = StoredBlob(key, users.get(key.job, ""), is_whole=size == key.size)
            # After the first listing, only a node that wrote too late can have left a new one.
            inventory.add(blob, dropped=self._is_open.is_set() or key.job not in users)
        self._is_open.set()
        self._list_at = self._runtime.now() + _LIST_EVERY_SECONDS

    async def _drop_logs_of_deleted_jobs(self) -> None:
        if jobs := {blob.key.job for blob in self.inventory.logs.values()}:
            gone = jobs - (await self._runtime.read(partial(_owners, jobs))).keys()
            for blob in [each for each in self.inventory.logs.values() if each.key.job in gone]:
                self.inventory.drop(blob)

    async def _sweep(self) -> None:
        runtime, inventory = self._runtime, self.inventory
        async with self._tidying:
            too_old_ms = (runtime.now() - _LOG_UPLOAD_SECONDS) * 1000
            for blob in list(inventory.unfinished):
                if blob.key.kind is BlobKind.LOG and blob.key.made_at_ms < too_old_ms:
                    inventory.drop(blob)
            inventory.trim_logs(self._logs_total_bytes)
            unused = unused_checkpoints(inventory, runtime.cluster)
            if not (unused or inventory.dropped):
                return
            # A crash must not bring back a record that names a deleted blob.
            await runtime.durable()
            if runtime.config.journal:
                # Only a commit shows that no other server has taken over the store.
                await runtime.write(lambda journal: journal.commit([]))
            for blob in unused & unused_checkpoints(inventory, runtime.cluster):
                inventory.drop(blob)
            for blob in list(inventory.dropped):
                await self.off_loop(partial(self.folder.delete, str(blob.key)))
                inventory.deleted(blob)


def _owners(jobs: Collection[int], reader: Reader) -> dict[int, str]:
    return {job: record.user for job in jobs if (record := reader.job(job))}
