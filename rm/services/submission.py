"""Submitting and retrying: the two changes that need the journal as well as the core."""

import asyncio
import contextlib
import heapq

from jobmanager.manager import ALL_TASKS, JobManager, NewLimits
from jobmanager.records import StoredJob, Task
from jobmanager.stage import UNSUCCESSFUL
from rm.access import callers
from rm.access.tokens import Identity, Role
from rm.core import explain
from rm.journal import Reader
from rm.runtime import Runtime
from rm.services import lookup
from scheduler.routing import Submitter
from slacktide._validation import MAX_NAME, MAX_STAGES, check_job
from slacktide._wire import job_from_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import AccessDenied, InvalidInput, NotFound, Refused
from slacktide.spec import JobSpec, StageSpec

# Each is an object in memory until it has run again.
MAX_RETRIED = 100_000
_MAX_WARNINGS = 20
# Checking a larger job would hold up every other request.
_LARGE_BYTES = 32 * 2**10


async def submit(
    runtime: Runtime, request: pb.SubmitRequest, submitter: Submitter, *, managed: bool = False
) -> pb.SubmitResponse:
    if len(request.request_id) > MAX_NAME:
        raise InvalidInput(f"a request id may have at most {MAX_NAME} characters")
    if bundles := {stage.bundle for stage in request.spec.stages[:MAX_STAGES] if stage.bundle}:
        now = runtime.now()
        await runtime.write(lambda journal: journal.files.claim(submitter.name, bundles, now))
    if request.ByteSize() > _LARGE_BYTES:
        spec, stages = await asyncio.to_thread(_checked, request, managed)
    else:
        spec, stages = _checked(request, managed)
    # No await from here to the event, or a repeated request could make two jobs.
    job = _submitted_before(runtime, submitter.name, request.request_id)
    warnings = []
    if job is None:
        earlier = (*spec.after, *spec.after_any)
        ended = lookup.ended_states(runtime, earlier) if earlier else {}
        with runtime.event() as cluster:
            manager = cluster.jobs.submit(
                spec,
                submitter,
                runtime.now(),
                request_id=request.request_id or None,
                ended=ended,
                managed=managed,
                checked=stages,
            )
            job, warnings = manager.record.id, explain.warnings(cluster, manager, runtime.now())
            if managed:
                cluster.managed.detach(job, runtime.now() + runtime.config.node_lease_seconds)
    await runtime.durable()
    return pb.SubmitResponse(job=job, warnings=warnings)


async def retry(runtime: Runtime, request: pb.RetryRequest, by: Submitter) -> pb.RetryResponse:
    limits = NewLimits(
        request.millicores if request.HasField("millicores") else None,
        request.memory_bytes if request.HasField("memory_bytes") else None,
        request.time_limit_seconds if request.HasField("time_limit_seconds") else None,
    )
    async with runtime.archive_lock:
        room = _room_to_retry(runtime, request.job)
        unsuccessful = await _still_unsuccessful(runtime, request, room + 1)
        runtime.cluster.jobs.check_may_return(lookup.current_record(runtime, request.job), by)
        tasks = _retry(runtime, request.job, request.stage, unsuccessful[:room], limits)
        if not tasks:
            where = f"stage {request.stage} of job" if request.stage else "job"
            raise Refused(f"{where} {request.job} has no task that can be retried")
        revived, warnings = await _revive_dependants(runtime, request.job, by)
        if len(unsuccessful) > room:
            warnings.append(
                f"only the first {room:,} tasks were retried: "
                f"run `slacktide retry {request.job}` again for the rest"
            )
        if manager := runtime.cluster.jobs.managers.get(request.job):
            warnings += explain.warnings(runtime.cluster, manager, runtime.now())
        await runtime.durable()
    return pb.RetryResponse(tasks=tasks, revived_jobs=revived, warnings=warnings)


def _checked(request: pb.SubmitRequest, managed: bool) -> tuple[JobSpec, list[StageSpec]]:
    spec = job_from_wire(request.spec)
    return spec, check_job(spec, managed=managed)


def _submitted_before(runtime: Runtime, user: str, request_id: str) -> int | None:
    if not request_id:
        return None
    with runtime.reader.one_moment() as reader:
        known = runtime.cluster.jobs.submitted_as(user, request_id)
        return known or reader.submitted_as(user, request_id)


def _room_to_retry(runtime: Runtime, job: int) -> int:
    manager = runtime.cluster.jobs.managers.get(job)
    waiting = sum(len(stage.requeued) for stage in manager.stages) if manager else 0
    if waiting >= MAX_RETRIED:
        raise Refused(
            f"job {job} has {waiting:,} tasks waiting to run again: "
            "retry the rest when they have run"
        )
    return MAX_RETRIED - waiting


async def _still_unsuccessful(runtime: Runtime, request: pb.RetryRequest, limit: int) -> list[Task]:
    """A quarantine may take failures back during the read, and those tasks may then succeed."""
    while True:
        pardons = lookup.current_record(runtime, request.job).pardons
        await runtime.durable()
        found = await runtime.read(lambda reader: _unsuccessful(reader, request, limit))
        if lookup.current_record(runtime, request.job).pardons == pardons:
            return found


def _unsuccessful(reader: Reader, request: pb.RetryRequest, limit: int) -> list[Task]:
    found: list[Task] = []
    for stage in lookup.stages_named(reader, request.job, request.stage):
        if len(found) < limit and stage.counts.keys() & UNSUCCESSFUL:
            found += reader.placed_tasks(stage, ALL_TASKS, UNSUCCESSFUL, limit - len(found))
    return found


def _retry(
    runtime: Runtime, job: int, stage: str, unsuccessful: list[Task], limits: NewLimits
) -> int:
    with runtime.event() as cluster:
        cluster.jobs.settle(runtime.now())
        found: JobManager | StoredJob | None
        if not (found := cluster.jobs.managers.get(job) or cluster.jobs.just_ended(job)):
            with runtime.reader.one_moment() as reader:
                found = reader.whole_job(lookup.stored_record(reader, job))
        ended = lookup.ended_states(runtime, found.record.blocked_on)
        return cluster.jobs.retry(found, stage, unsuccessful, limits, ended, runtime.now())


async def _revive_dependants(
    runtime: Runtime, retried: int, by: Submitter
) -> tuple[list[int], list[str]]:
    """In order of id, so each is looked at after all the jobs that it comes after."""
    revived, warnings = [], []
    candidates = _dependants(runtime, retried)
    while candidates:
        job = heapq.heappop(candidates)
        while candidates and candidates[0] == job:
            heapq.heappop(candidates)
        try:
            if not await _may_revive(runtime, job, by):
                continue
        except (AccessDenied, Refused) as error:
            warnings.append(f"job {job} was not revived: {error}")
            continue
        # It may also come after another job that failed.
        with contextlib.suppress(NotFound, Refused):
            if _retry(runtime, job, "", [], NewLimits()):
                revived.append(job)
                for dependant in _dependants(runtime, job):
                    heapq.heappush(candidates, dependant)
    return revived, warnings[:_MAX_WARNINGS]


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
    runtime.cluster.jobs.check_may_revive(record)
    runtime.cluster.jobs.check_may_return(record, owner)
    return True
