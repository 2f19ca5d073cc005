"""The Files service stores paths and bytes, and never makes a file of them."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import structlog

from slacktide._formats.bundles import CHUNK_BYTES, MAX_BUNDLES_PER_READ, check_amount
from slacktide._formats.indices import Indices, parse_selection
from slacktide._rpc.specs import JOB_STATES, entries_from_wire, entries_to_wire
from slacktide.api.v1 import files_pb2 as pb
from slacktide.api.v1 import files_pb2_grpc
from slacktide.errors import AccessDenied, InvalidInput, Refused
from slacktide_jobmanager.records import Reason
from slacktide_rm.access import callers
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.access.tokens import Role
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.journal import Journal, JournalError, Reader
from slacktide_rm.journal.archive import largest_jobs
from slacktide_rm.journal.files import FileReader, FileWriter, Origin
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup

_SWEEP_EVERY_SECONDS = 600.0
_NOTE_CHARACTERS = 1_000
_LARGEST_JOBS = 20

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

    def check(self, files: FileReader, bundle: int) -> None:
        origin = files.find(bundle).origin
        paired = origin.stage in self.partners and origin.task == self.task
        collected = origin.job == self.job and (origin.stage in self.stages or paired)
        if not collected and (bundle, origin) != (self.sent, Origin(self.user)):
            raise AccessDenied(f"bundle {bundle} is not for this job or attempt")


class FilesService(files_pb2_grpc.FilesServicer):
    def __init__(self, runtime: Runtime, guard: AccessGuard) -> None:
        self._runtime = runtime
        self._guard = guard
        # However many transfers there are, a commit or a listing waits for one chunk at most.
        self._writing = asyncio.Lock()
        self._reading = asyncio.Lock()

    async def BeginUpload(
        self, request: pb.BeginUploadRequest, context: Context
    ) -> pb.BeginUploadResponse:
        origin, now = self._uploader(request.held, context), self._runtime.now()
        check_amount(len(request.entries), 0)

        def begin(journal: Journal) -> tuple[int, bool]:
            entries = entries_from_wire(request.entries)
            return journal.files.begin(origin, entries, request.note[:_NOTE_CHARACTERS], now)

        # The attempt may be given up while this waits, and must then not replace its successor's.
        async with self._writing:
            self._uploader(request.held, context)
            bundle, complete = await self._runtime.write(begin)
        return pb.BeginUploadResponse(bundle=bundle, complete=complete)

    async def Upload(self, request: pb.UploadRequest, context: Context) -> pb.UploadResponse:
        origin, now = self._uploader(request.held, context), self._runtime.now()
        with self._runtime.reader.one_moment() as reader:
            if reader.files.find(request.bundle).origin != origin:
                raise AccessDenied(f"bundle {request.bundle} is somebody else's")
        await self._write(lambda f: f.append(request.bundle, request.offset, request.data, now))
        return pb.UploadResponse()

    async def ListBundles(
        self, request: pb.ListBundlesRequest, context: Context
    ) -> pb.ListBundlesResponse:
        view = self._view(
            request.held, request.job, request.filter.stage, context, "list its files"
        )
        among = parse_selection(request.filter.tasks)
        return await self._read(lambda reader: _page(reader.files, view, among, request.page_token))

    async def Download(self, request: pb.DownloadRequest, context: Context) -> pb.DownloadResponse:
        view = self._view(request.held, request.job, "", context, "download its files")
        if len(request.bundles) > MAX_BUNDLES_PER_READ:
            raise InvalidInput(f"a download may name at most {MAX_BUNDLES_PER_READ:,} bundles")
        data = await self._read(lambda reader: _next_bytes(reader.files, view, request))
        return pb.DownloadResponse(data=data)

    async def AskForRoom(
        self, request: pb.AskForRoomRequest, context: Context
    ) -> pb.AskForRoomResponse:
        runtime = self._runtime
        async with self._writing:
            origin = self._uploader(request.held, context)
            live = runtime.cluster.attempts.by_id[request.held.attempt]
            if live.attempt.stop and live.attempt.stop.cause.reason is Reason.DRAIN:
                raise AccessDenied("its drain is over, and the server still has no room")
            live.manager.asked_bytes = request.bytes
            if not live.attempt.awaits_room:
                with runtime.event() as cluster:
                    cluster.attempts.await_room(live, runtime.now())
            now = runtime.now()
            await runtime.write(lambda j: j.files.make_room(origin, request.bytes, now))
        return pb.AskForRoomResponse()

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
                more = await self._write(lambda files: files.sweep(runtime.now()))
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

    async def _write(self, change: Callable[[FileWriter], T]) -> T:
        async with self._writing:
            return await self._runtime.write(lambda journal: change(journal.files))

    async def _read(self, query: Callable[[Reader], T]) -> T:
        async with self._reading:
            return await self._runtime.read(query)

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


def _next_bytes(files: FileReader, view: _Readable, request: pb.DownloadRequest) -> bytes:
    data = bytearray()
    for place, bundle in enumerate(request.bundles):
        view.check(files, bundle)
        for chunk in files.chunks(bundle, 0 if place else request.offset):
            data += chunk
            if len(data) >= CHUNK_BYTES:
                return bytes(data)
    return bytes(data)
