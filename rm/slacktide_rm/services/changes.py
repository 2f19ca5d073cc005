"""This module retries and updates jobs, which needs the journal as well as the core."""

import asyncio
import heapq
from dataclasses import dataclass, replace

from slacktide._formats.indices import Indices
from slacktide._formats.stage_rules import check_sheet
from slacktide._rpc.specs import sheet_from_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import AccessDenied, NotFound, Refused
from slacktide.spec import Sheet, TaskState
from slacktide_jobmanager.corrections import any_was_placed, corrected_sheets
from slacktide_jobmanager.manager import ALL_TASKS, JobManager
from slacktide_jobmanager.records import StoredJob, Task
from slacktide_jobmanager.retries import Repair, reports_on
from slacktide_jobmanager.sizes import NewLimits
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.access import callers
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.explain.tasks import warnings
from slacktide_rm.core.jobs import updates
from slacktide_rm.journal import Reader
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup
from slacktide_scheduler.model.routing import Submitter

# Each is an object in memory until it has run again.
MAX_RETRIED = 100_000
_MAX_WARNINGS = 20
_ENDED = (TaskState.SUCCEEDED, *UNSUCCESSFUL)


@dataclass(frozen=True, slots=True)
class _Found:
    """These are the ended tasks that a retry may run again, as the journal has them."""

    unsuccessful: list[Task]
    # Of the stages that report on those, and the names of such stages that must not run twice.
    later: list[Task]
    once_only: list[str]
    correction: "_Correction | None" = None


@dataclass(frozen=True, slots=True)
class _Correction:
    """This is a corrected sheet, and what it comes to for the job as the journal had it."""

    given: Sheet
    job: StoredJob
    sheets: dict[int, Sheet]
    warnings: list[str]


async def update(runtime: Runtime, request: pb.UpdateRequest, by: Submitter) -> list[str]:
    """Returns warnings."""
    change = updates.JobUpdate(
        request.name if request.HasField("name") else None,
        request.queue if request.HasField("queue") else None,
        request.begin_at if request.HasField("begin_at") else None,
        request.stage,
        _limits(request),
    )
    with runtime.event() as cluster:
        manager, now = lookup.live_manager(runtime, request.job), runtime.now()
        warned = updates.update(cluster, manager, change, by, now)
        warned += warnings(cluster, manager, now, Asker(by))
    await runtime.durable()
    return warned


async def retry(runtime: Runtime, request: pb.RetryRequest, by: Submitter) -> pb.RetryResponse:
    with runtime.reader.one_moment() as reader:
        among = lookup.picked_tasks(reader, request.job, request.stage, request.tasks)
    sheet = await asyncio.to_thread(_sheet, request) if request.HasField("each_row") else None
    async with runtime.archive_lock:
        room = _room_to_retry(runtime, request.job)
        found = await _still_unsuccessful(runtime, request, among, room, sheet)
        runtime.cluster.jobs.check_may_return(lookup.current_record(runtime, request.job), by)
        if len(found.later) > room:
            raise Refused(f"more than {room:,} tasks that report on these would have to run again")
        taken = replace(found, unsuccessful=found.unsuccessful[:room])
        tasks, warned = _retry(runtime, request, among, taken)
        if not tasks:
            where = f"stage {request.stage} of job" if request.stage else "job"
            such = "such " if request.tasks else ""
            raise Refused(f"{where} {request.job} has no {such}task that can be retried")
        revived, unrevived = await _revive_dependants(runtime, request.job, by)
        warned += unrevived
        if len(found.unsuccessful) > room:
            warned.append(
                f"only the first {room:,} tasks were retried: "
                f"run `slacktide retry {request.job}` again for the rest"
            )
        if manager := runtime.cluster.jobs.managers.get(request.job):
            warned += warnings(runtime.cluster, manager, runtime.now(), Asker(by))
        await runtime.durable()
    return pb.RetryResponse(tasks=tasks, revived_jobs=revived, warnings=warned)


def _limits(request: pb.RetryRequest | pb.UpdateRequest) -> NewLimits:
    return NewLimits(
        request.millicores if request.HasField("millicores") else None,
        request.memory_bytes if request.HasField("memory_bytes") else None,
        request.time_limit_seconds if request.HasField("time_limit_seconds") else None,
    )


def _sheet(request: pb.RetryRequest) -> Sheet:
    check_sheet(sheet := sheet_from_wire(request.each_row))
    return sheet


def _room_to_retry(runtime: Runtime, job: int) -> int:
    manager = runtime.cluster.jobs.managers.get(job)
    waiting = sum(len(stage.requeued) for stage in manager.stages) if manager else 0
    if waiting >= MAX_RETRIED:
        raise Refused(
            f"job {job} has {waiting:,} tasks waiting to run again: "
            "retry the rest when they have run"
        )
    return MAX_RETRIED - waiting


async def _still_unsuccessful(
    runtime: Runtime, request: pb.RetryRequest, among: Indices, room: int, sheet: Sheet | None
) -> _Found:
    """A quarantine may take failures back during the read, and those tasks may then succeed."""
    while True:
        pardons = lookup.current_record(runtime, request.job).pardons
        await runtime.durable()
        found = await runtime.read(lambda reader: _find(reader, request, among, room + 1))
        if sheet:
            job = await runtime.read(lambda r: r.whole_job(lookup.stored_record(r, request.job)))
            # Matching 100,000 rows takes over a second.
            matched = await asyncio.to_thread(
                corrected_sheets, job, request.stage, among, found.unsuccessful[:room], sheet
            )
            found = replace(found, correction=_Correction(sheet, job, *matched))
        if lookup.current_record(runtime, request.job).pardons == pardons:
            return found


def _find(reader: Reader, request: pb.RetryRequest, among: Indices, limit: int) -> _Found:
    found, failed = _Found([], [], []), []
    for stage in lookup.stages_named(reader, request.job, request.stage):
        if stage.counts.keys() & UNSUCCESSFUL:
            failed.append(stage.name)
            if (left := limit - len(found.unsuccessful)) > 0:
                found.unsuccessful.extend(reader.placed_tasks(stage, among, UNSUCCESSFUL, left))
    outlines = reader.stage_outlines(request.job)
    outdated = reports_on(outlines, failed)
    # The tasks of these may have been cancelled as they waited to run again.
    reports = reports_on(outlines, (spec.name for spec in outlines))
    for spec, stage in zip(outlines, reader.stages(request.job), strict=True) if reports else ():
        if spec.name in reports and (left := limit - len(found.later)) > 0:
            states = _ENDED if spec.name in outdated else (TaskState.CANCELLED,)
            found.later.extend(reader.placed_tasks(stage, ALL_TASKS, states, left))
        if spec.name in outdated and spec.at_most_once and TaskState.SUCCEEDED in stage.counts:
            found.once_only.append(spec.name)
    return found


def _retry(
    runtime: Runtime, request: pb.RetryRequest, among: Indices, found: _Found
) -> tuple[int, list[str]]:
    """Returns how many tasks will run again, and warnings."""
    job, stage, tasks = request.job, request.stage, found.unsuccessful
    with runtime.event() as cluster:
        cluster.jobs.settle(runtime.now())
        holder: JobManager | StoredJob | None
        if not (holder := cluster.jobs.managers.get(job) or cluster.jobs.just_ended(job)):
            with runtime.reader.one_moment() as reader:
                holder = reader.whole_job(lookup.stored_record(reader, job))
        stored = holder.stored() if isinstance(holder, JobManager) else holder
        sheets, warned = (fix.sheets, fix.warnings) if (fix := found.correction) else ({}, [])
        if fix and any_was_placed(fix.job, stored, sheets):
            sheets, warned = corrected_sheets(stored, stage, among, tasks, fix.given)
        ended = lookup.ended_states(runtime, holder.record.blocked_on)
        repair, limits = Repair(among, sheets, found.later), _limits(request)
        revived = cluster.jobs.retry(holder, stage, tasks, limits, ended, runtime.now(), repair)
    warned += (
        f"stage {name} runs at most once, so it stays out of date" for name in found.once_only
    )
    return revived, warned[:_MAX_WARNINGS]


async def _revive_dependants(
    runtime: Runtime, retried: int, by: Submitter
) -> tuple[list[int], list[str]]:
    """In order of id, so each is looked at after all the jobs that it comes after."""
    revived, warned = [], []
    candidates = _dependants(runtime, retried)
    while candidates:
        job = heapq.heappop(candidates)
        while candidates and candidates[0] == job:
            heapq.heappop(candidates)
        try:
            request, nothing = pb.RetryRequest(job=job), _Found([], [], [])
            if not (
                await _may_revive(runtime, job, by)
                and _retry(runtime, request, ALL_TASKS, nothing)[0]
            ):
                continue
        except (AccessDenied, NotFound, Refused) as error:
            warned.append(f"job {job} was not revived: {error}")
            continue
        revived.append(job)
        for dependant in _dependants(runtime, job):
            heapq.heappush(candidates, dependant)
    return revived, warned[:_MAX_WARNINGS]


def _dependants(runtime: Runtime, job: int) -> list[int]:
    with runtime.reader.one_moment() as reader:
        return sorted(reader.dependants(job))


async def _may_revive(runtime: Runtime, job: int, by: Submitter) -> bool:
    """Raises if it should be revived, but its queue would not take it from its owner now."""
    try:
        record = lookup.current_record(runtime, job)
    except NotFound:
        return False
    if not record.dependency_failed:
        return False
    owner = by
    if record.user != by.name:
        owner = await callers.as_submitter(Identity(Role.USER, record.user))
    runtime.cluster.jobs.check_may_revive(record, owner)
    return True
