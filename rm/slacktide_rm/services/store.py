"""The Store service, which says who may write and read each blob."""

import asyncio
import contextlib
import time
from pathlib import Path

import structlog

from slacktide._formats.blobs import StoreFailed
from slacktide._formats.bundles import NoStorage
from slacktide.api.v1 import store_pb2 as pb
from slacktide.api.v1 import store_pb2_grpc
from slacktide.errors import AccessDenied, NotFound, Refused
from slacktide_rm.access import callers
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.agents import AgentsService
from slacktide_rm.store.bulk import SPARE_BYTES, BulkStore, recorded_key
from slacktide_rm.store.keys import BlobKind, Key, derive, parse_key, sign, signed_words
from slacktide_rm.store.part_folder import PartFolder, parts_location, parts_secret
from slacktide_rm.store.parts import PartStore
from slacktide_rm.store.port import StorePort
from slacktide_rm.store.stored_logs import StoredLogs

_TICKET_SECONDS = 60
_MAX_BLOB_BYTES = 2**62

log = structlog.get_logger()


class StoreService(store_pb2_grpc.StoreServicer):
    def __init__(
        self,
        runtime: Runtime,
        guard: AccessGuard,
        agents: AgentsService,
        *,
        secret: bytes,
        state: Path,
        grpc_listen: str,
    ) -> None:
        """`secret` must be the same for every server of the cluster, and for all its life."""
        self._runtime, self._guard = runtime, guard
        self._store = BulkStore(runtime, state, derive(secret, "blobs"))
        self.logs = StoredLogs(runtime, self._store, derive(secret, "vouchers"), agents.tell)
        self._ticket_secret = derive(secret, "tickets")
        location = parts_location(runtime.config.checkpoint_store, state, runtime.incarnation)
        parts = PartFolder(location, parts_secret(secret))
        self.parts = PartStore(runtime, self._store, parts, self._admit)
        order = {
            "folder": self._store.folder.location,
            "secret": self._ticket_secret.hex(),
            "parts": [parts.location, parts.secret.hex()],
            "spare_bytes": SPARE_BYTES // 2,
        }
        self._port = StorePort(
            runtime.config.store_listen, grpc_listen, state / "store_port", order
        )

    async def run(self) -> None:
        async def revive_for_ever() -> None:
            while True:
                await asyncio.sleep(1)
                self._port.revive()

        with contextlib.closing(self._port):
            self._port.listen()
            async with asyncio.TaskGroup() as group:
                group.create_task(revive_for_ever())
                group.create_task(self.parts.tidy_for_ever())
                await self._store.sweep_for_ever()

    async def BeginPut(self, request: pb.BeginPutRequest, context: Context) -> pb.BlobAccess:
        size = min(request.bytes, _MAX_BLOB_BYTES)
        if request.HasField("log"):
            return await self._begin_log(request.log, size, context)
        live = callers.held_attempt(self._guard.caller(context), request.checkpoint, self._runtime)
        job, attempt = live.manager.record, live.attempt.id
        try:
            blob = await self._store.begin(BlobKind.CHECKPOINT, job.id, job.user, attempt, size)
        except (NoStorage, StoreFailed) as error:
            log.warning("a checkpoint is refused", job=job.id, cause=str(error))
            raise
        return self._access("put", blob.key)

    async def EndPut(self, request: pb.EndPutRequest, context: Context) -> pb.EndPutResponse:
        words = signed_words(self._ticket_secret, request.ticket)
        if not (words and words[0] == "put" and (key := parse_key(words[1]))):
            raise AccessDenied("the store does not know this ticket")
        inventory = await self._store.opened()
        blob = inventory.find(key)
        if blob and request.whole:
            inventory.finish(blob)
        elif blob and not blob.is_whole:
            inventory.drop(blob)
        if key.kind is BlobKind.LOG:
            self.logs.settled(key.attempt, failed=not request.whole)
        if request.whole and not blob:
            raise Refused("the server no longer wants it")
        return pb.EndPutResponse()

    async def BeginGet(self, request: pb.BeginGetRequest, context: Context) -> pb.BlobAccess:
        live = callers.held_attempt(self._guard.caller(context), request.held, self._runtime)
        if request.key != recorded_key(live.task) or not (key := parse_key(request.key)):
            raise AccessDenied(f"that is not the checkpoint of attempt {request.held.attempt}")
        if not (await self._store.opened()).find(key):
            raise NotFound("it is no longer in the store")
        return self._access("get", key)

    async def _begin_log(self, voucher: str, size: int, context: Context) -> pb.BlobAccess:
        vouched = self.logs.vouched(voucher)
        if not vouched or self._guard.caller(context).name not in ("", vouched[0]):
            raise AccessDenied("this node was not asked for that log")
        _, job, attempt = vouched
        try:
            stored = (await self._store.opened()).logs.get(attempt)
            record = self._runtime.reader.job(job)
            if not (size and record) or (stored and stored.is_whole):
                self.logs.settled(attempt)
                return pb.BlobAccess()
            blob = await self._store.begin(BlobKind.LOG, job, record.user, attempt, size)
            self.logs.begun(attempt)
            return self._access("put", blob.key)
        except (NoStorage, StoreFailed):
            self.logs.settled(attempt, failed=True)
            raise

    def _access(self, verb: str, key: Key) -> pb.BlobAccess:
        # Logs are small, and an agent need not load a driver of fsspec for them.
        is_direct = self._runtime.config.checkpoint_store and key.kind is BlobKind.CHECKPOINT
        port, ticket = self._admit(verb, key)
        if not (port or is_direct):
            raise StoreFailed(f"the server's store {self._port.fault}")
        return pb.BlobAccess(
            key=str(key),
            bytes=key.size,
            secret=self._store.secret_of(key),
            folder=self._store.folder.location if is_direct else "",
            port=port,
            ticket=ticket,
        )

    def _admit(self, verb: str, key: Key) -> tuple[int, str]:
        """The port, or 0 if there is none, and a ticket for it."""
        port = self._port.listen() or 0
        self._port.answer()
        return port, sign(self._ticket_secret, verb, key, int(time.time()) + _TICKET_SECONDS)
