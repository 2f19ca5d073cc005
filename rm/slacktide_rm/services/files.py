"""The Files and Transfers services store paths and bytes, and never make a file of them."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import structlog

from slacktide._formats.blobs import BlobLost
from slacktide._formats.bundles import (
    CHUNK_BYTES,
    MAX_BUNDLES_PER_CALL,
    SMALL_BUNDLE_BYTES,
    NoStorage,
    check_amount,
    size_of,
)
from slacktide._formats.indices import Indices, parse_selection
from slacktide._formats.units import format_size
from slacktide._rpc.specs import JOB_STATES, entries_from_wire, entries_to_wire
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1 import files_pb2_grpc, store_pb2, store_pb2_grpc
from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide_jobmanager.records import Reason
from slacktide_rm.access import callers
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.access.tokens import Role
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.journal import Journal, JournalError, Reader
from slacktide_rm.journal.archive import largest_jobs
from slacktide_rm.journal.files import FileReader, FileWriter, Origin, StoredBundle, WholeBundle
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup
from slacktide_rm.store.keys import Key
from slacktide_rm.store.parts import PartStore

_SWEEP_EVERY_SECONDS = 600.0
_NOTE_CHARACTERS = 1_000
_LARGEST_JOBS = 20
_MAX_BYTES_WITH_NO_STORE = 256 * 2**20

T = TypeVar("T")
log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class _Readable:
    """These are the bundles that a caller may read."""

    job: int
    user: str
    # Those collected by these stages, whose names go by their numbers.
    stages: Mapping[int, str]
    # And this one, which came with the job.
    sent: int | None = None
    # And what the task of this index collected, in the stages that are paired with its own.
    partners: Mapping[int, str] = field(default_factory=dict)
    task: int = 0
    # What a task that failed left is for its owner to look at, and not for a later stage to use.
    failed_too: bool = True

    def check(self, files: FileReader, bundle: int) -> StoredBundle:
        origin = (stored := files.find(bundle)).origin
        paired = origin.stage in self.partners and origin.task == self.task
        collected = origin.job == self.job and (origin.stage in self.stages or paired)
        if not collected and (bundle, origin) != (self.sent, Origin(self.user)):
            raise AccessDenied(f"bundle {bundle} is not for this job or attempt")
        return stored


class _InPart(NamedTuple):
    """The bytes that were asked for begin this far into a part in the store."""

    key: Key
    skip: int


class FilesService(files_pb2_grpc.FilesServicer, store_pb2_grpc.TransfersServicer):
    def __init__(self, runtime: Runtime, guard: AccessGuard, parts: PartStore) -> None:
        self._runtime = runtime
        self._guard = guard
        self._parts = parts
        self._large_discards = 0
        # However many transfers there are, a commit or a listing waits for one chunk at most.
        self._writing = asyncio.Lock()
        self._reading = asyncio.Lock()

    async def BeginUpload(
        self, request: pb.BeginUploadRequest, context: Context
    ) -> pb.BeginUploadResponse:
        origin = self._uploader(request.held, context)
        check_amount(len(request.entries), 0)
        check_amount(0, size := sum(entry.bytes for entry in request.entries))
        in_store = self._goes_to_store(size)
        if size > _MAX_BYTES_WITH_NO_STORE and not in_store:
            raise Refused(
                f"the files are above {format_size(_MAX_BYTES_WITH_NO_STORE)}, which is the limit "
                "with a journal in PostgreSQL until an admin sets `checkpoint_store`"
            )

        def begin(journal: Journal) -> tuple[int, bool]:
            entries, note = entries_from_wire(request.entries), request.note[:_NOTE_CHARACTERS]
            return journal.files.begin(origin, entries, note, self._runtime.now(), in_store)

        # The attempt may be given up while this waits, and must then not replace its successor's.
        async with self._writing:
            self._uploader(request.held, context)
            bundle, complete = await self._runtime.write(begin)
        if complete and size > SMALL_BUNDLE_BYTES:
            keys = await self._read(lambda reader: reader.files.parts(bundle))
            if not await self._parts.has_all(keys):
                await self._write(lambda files: files.stop_reusing(bundle))
                return await self.BeginUpload(request, context)
        elif in_store:
            try:
                await self._parts.check_room(size)
            except NoStorage:
                await self._write(lambda files: files.abandon(bundle))
                raise
        return pb.BeginUploadResponse(bundle=bundle, complete=complete)

    async def Upload(self, request: pb.UploadRequest, context: Context) -> pb.UploadResponse:
        bundle, offset, data = request.bundle, request.offset, request.data
        stored = self._own_bundle(request.held, bundle, context)
        if stored.takes(offset, len(data)):
            if self._goes_to_store(stored.size):
                await self._record(self._parts.putting(bundle, offset, data))
            else:
                now = self._runtime.now()
                await self._write(lambda files: files.append(bundle, offset, data, now))
        return pb.UploadResponse()

    async def BeginPart(
        self, request: store_pb2.BeginPartRequest, context: Context
    ) -> store_pb2.BlobAccess:
        stored = self._own_bundle(request.held, request.bundle, context)
        if not (self._goes_to_store(stored.size) and stored.takes(request.offset, request.bytes)):
            return store_pb2.BlobAccess()
        return await self._parts.grant(request.bundle, request.offset, request.bytes)

    async def EndPart(
        self, request: store_pb2.EndPartRequest, context: Context
    ) -> pb.UploadResponse:
        if request.offset >= self._own_bundle(request.held, request.bundle, context).received:
            await self._record(self._parts.written(request.bundle, request.offset, request.key))
        return pb.UploadResponse()

    async def Deliver(
        self, request: store_pb2.DeliverRequest, context: Context
    ) -> store_pb2.DeliverResponse:
        if len(request.bundles) > MAX_BUNDLES_PER_CALL:
            raise InvalidInput(f"a delivery may have at most {MAX_BUNDLES_PER_CALL:,} bundles")
        check_amount(sum(len(each.listing.entries) for each in request.bundles), 0)
        wanted = list[tuple[Origin, store_pb2.DeliverRequest.Whole]]()

        def add(journal: Journal) -> None:
            journal.files.add_whole([_whole(*each) for each in wanted], self._runtime.now())

        async with self._writing:
            for each in request.bundles:
                with contextlib.suppress(AccessDenied):
                    wanted.append((self._uploader(each.listing.held, context), each))
            if wanted:
                await self._runtime.write(add)
        return store_pb2.DeliverResponse(attempts=[each.listing.held.attempt for _, each in wanted])

    async def ListBundles(
        self, request: pb.ListBundlesRequest, context: Context
    ) -> pb.ListBundlesResponse:
        view = self._view(
            request.held, request.job, request.filter.stage, context, "list its files"
        )
        among = parse_selection(request.filter.tasks)
        return await self._read(lambda reader: _page(reader.files, view, among, request.page_token))

    async def Download(self, request: pb.DownloadRequest, context: Context) -> pb.DownloadResponse:
        return pb.DownloadResponse(data=await self._bytes_of(await self._find(request, context)))

    async def Fetch(self, request: pb.DownloadRequest, context: Context) -> store_pb2.FetchResponse:
        found = await self._find(request, context)
        if isinstance(found, _InPart) and not found.skip:
            return store_pb2.FetchResponse(part=self._parts.access("get", found.key))
        return store_pb2.FetchResponse(data=await self._bytes_of(found))

    async def AskForRoom(
        self, request: store_pb2.AskForRoomRequest, context: Context
    ) -> store_pb2.AskForRoomResponse:
        runtime = self._runtime
        async with self._writing:
            origin = self._uploader(request.held, context)
            live = runtime.cluster.attempts.by_id[request.held.attempt]
            if live.attempt.stop and live.attempt.stop.cause.reason is Reason.DRAIN:
                raise AccessDenied("its drain is over, and the server still has no room")
            live.manager.asked_bytes = request.bytes
            # One that followed another has no place to free until its node has reported it.
            if not (live.attempt.awaits_room or live.attempt.follows):
                with runtime.event() as cluster:
                    cluster.attempts.await_room(live, runtime.now())
            now, in_store = runtime.now(), self._goes_to_store(request.bytes)
            await runtime.write(lambda j: j.files.make_room(origin, request.bytes, now, in_store))
        if in_store:
            await self._parts.check_room(request.bytes)
        return store_pb2.AskForRoomResponse()

    async def GetStorage(
        self, request: pb.GetStorageRequest, context: Context
    ) -> pb.GetStorageResponse:
        caller, holdings = self._guard.caller(context), self._runtime.holdings
        others = holdings.users() if caller.role is Role.ADMIN else []
        reply = pb.GetStorageResponse(quota_bytes=holdings.quota_bytes)
        for user in dict.fromkeys([caller.name, *others]):
            held = reply.users.add(user=user, bytes=holdings.of(user))
            await self._read(partial(_add_largest_jobs, held))
        return reply

    async def DeleteJob(
        self, request: pb.DeleteJobRequest, context: Context
    ) -> pb.DeleteJobResponse:
        runtime = self._runtime
        async with runtime.archive_lock:
            record = lookup.current_record(runtime, request.job)
            callers.check_owns(self._guard.caller(context), record, "delete")
            if not record.state.ended:
                raise Refused(f"job {record.id} has not ended: wait for it, or cancel it first")
            while runtime.cluster.jobs.record_of(record.id):
                await runtime.durable()
            await runtime.delete(lookup.current_record(runtime, record.id))
        while await self._write(lambda files: files.discard_unneeded(runtime.now())):
            pass
        return pb.DeleteJobResponse()

    async def sweep_for_ever(self) -> None:
        runtime = self._runtime
        while True:
            try:
                more, discards = await self._write(
                    lambda files: (files.sweep(runtime.now()), files.large_discards)
                )
                if discards != self._large_discards:
                    self._large_discards = discards
                    self._parts.untidy.set()
            except JournalError as error:
                more = False
                log.error("deleting old files failed", cause=str(error))
            if not more:
                await self._until_there_is_garbage()

    async def _until_there_is_garbage(self) -> None:
        """What has been discarded counts for nobody's quota, so it must not pile up."""
        runtime = self._runtime
        deadline = runtime.now() + min(_SWEEP_EVERY_SECONDS, runtime.config.keep_jobs_seconds)
        while runtime.now() < deadline:
            await asyncio.sleep(1)
            if runtime.files_to_erase:
                return

    async def _record(self, part: contextlib.AbstractAsyncContextManager[Key]) -> None:
        async with part as key:
            if not await self._write(lambda files: files.append_part(key, self._runtime.now())):
                self._parts.untidy.set()

    async def _find(self, request: pb.DownloadRequest, context: Context) -> bytes | _InPart:
        view = self._view(request.held, request.job, "", context, "download its files")
        if len(request.bundles) > MAX_BUNDLES_PER_CALL:
            raise InvalidInput(f"a download may name at most {MAX_BUNDLES_PER_CALL:,} bundles")
        return await self._read(lambda reader: _next_bytes(reader.files, view, request))

    async def _bytes_of(self, found: bytes | _InPart) -> bytes:
        if isinstance(found, bytes):
            return found
        try:
            return await self._parts.read(*found)
        except BlobLost as error:
            await self._write(lambda files: files.stop_reusing(found.key.job))
            raise Refused(str(error)) from None

    async def _write(self, change: Callable[[FileWriter], T]) -> T:
        async with self._writing:
            return await self._runtime.write(lambda journal: change(journal.files))

    async def _read(self, query: Callable[[Reader], T]) -> T:
        async with self._reading:
            return await self._runtime.read(query)

    def _goes_to_store(self, size: int) -> bool:
        return size > SMALL_BUNDLE_BYTES and self._parts.is_usable

    def _own_bundle(self, held: pb.HeldAttempt, bundle: int, context: Context) -> StoredBundle:
        origin = self._uploader(held, context)
        with self._runtime.reader.one_moment() as reader:
            stored = reader.files.find(bundle)
        if stored.origin != origin:
            raise AccessDenied(f"bundle {bundle} is somebody else's")
        return stored

    def _held(self, held: pb.HeldAttempt, context: Context) -> LiveAttempt | None:
        """None if the caller is a person."""
        caller = self._guard.caller(context)
        if caller.role is not Role.NODE:
            if held.attempt:
                raise AccessDenied("only a node holds attempts")
            return None
        return callers.held_attempt(caller, held, self._runtime)

    def _uploader(self, held: pb.HeldAttempt, context: Context) -> Origin:
        live = self._held(held, context)
        if live is None:
            return Origin(self._guard.caller(context).name)
        # One that is only to be requeued has done its work, and may as well deliver it.
        cancelled = live.attempt.stop and not live.attempt.stop.requeue
        if cancelled or not live.stage.spec.collect:
            raise AccessDenied(f"no files are wanted from attempt {held.attempt}")
        task = live.task
        return Origin(live.manager.record.user, task.job, task.stage, task.index, live.attempt.id)

    def _view(
        self, held: pb.HeldAttempt, job: int, stage: str, context: Context, action: str
    ) -> _Readable:
        if live := self._held(held, context):
            record, spec = live.manager.record, live.stage.spec
            whole = (*live.stage.upstream, *live.stage.follows)
            earlier = {s.record.number: s.spec.name for s in whole if s.spec.collect}
            paired = {s.record.number: s.spec.name for s in live.stage.partners if s.spec.collect}
            return _Readable(
                record.id,
                record.user,
                earlier,
                spec.bundle,
                paired,
                live.task.index,
                failed_too=False,
            )
        with self._runtime.reader.one_moment() as reader:
            record = lookup.stored_record(reader, job)
            callers.check_may_read(self._guard.caller(context), record, action)
            stages = lookup.stages_named(reader, job, stage)
        return _Readable(job, record.user, {each.number: each.name for each in stages})


def _add_largest_jobs(held: pb.UserStorage, reader: Reader) -> None:
    for size, job in largest_jobs(reader.database, held.user, _LARGEST_JOBS):
        held.largest_jobs.add(id=job.id, name=job.name, state=JOB_STATES[job.state], bytes=size)


def _page(files: FileReader, view: _Readable, among: Indices, token: str) -> pb.ListBundlesResponse:
    page, size = pb.ListBundlesResponse(), 0

    def add(bundle: int, stage: str, task: int) -> int:
        entries, note = files.listing(bundle)
        return page.bundles.add(
            id=bundle, stage=stage, index=task, entries=entries_to_wire(entries), note=note
        ).ByteSize()

    if view.sent and not token:
        view.check(files, view.sent)
        size += add(view.sent, "", 0)
    for number, name in () if token else view.partners.items():
        for _, task, bundle in files.collected(view.job, (number, view.task), number, 1):
            if bundle and task == view.task:
                size += add(bundle, name, task)
    if not view.stages:
        return page
    stage, task = lookup.page_numbers(token, 2)
    first = max((stage, task), (min(view.stages), 0))
    rows = files.collected(
        view.job, first, max(view.stages), lookup.MAX_PAGE + 1, failed_too=view.failed_too
    )
    for place, (stage, task, bundle) in enumerate(rows):
        if place == lookup.MAX_PAGE or size >= CHUNK_BYTES:
            page.next_page_token = f"{stage}:{task}"
            break
        if bundle and stage in view.stages and task in among:
            size += add(bundle, view.stages[stage], task)
    return page


def _next_bytes(files: FileReader, view: _Readable, request: pb.DownloadRequest) -> bytes | _InPart:
    data = bytearray()
    for place, bundle in enumerate(request.bundles):
        stored, offset = view.check(files, bundle), 0 if place else request.offset
        for chunk in files.chunks(bundle, offset):
            data += chunk
            offset += len(chunk)
            if len(data) >= CHUNK_BYTES:
                return bytes(data)
        if offset < stored.size:
            key = None if data else files.part_at(bundle, offset)
            return _InPart(key, offset - key.attempt) if key else bytes(data)
    return bytes(data)


def _whole(origin: Origin, given: store_pb2.DeliverRequest.Whole) -> WholeBundle:
    entries, data = entries_from_wire(given.listing.entries), given.data
    if not size_of(entries) == len(data) <= CHUNK_BYTES:
        raise InvalidInput("a bundle that is delivered whole has the wrong size")
    return WholeBundle(origin, entries, given.listing.note[:_NOTE_CHARACTERS], data)
