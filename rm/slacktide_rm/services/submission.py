"""This module submits and retries jobs, which needs the journal as well as the core."""

import asyncio
import contextlib
import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from slacktide._formats.job_rules import MAX_NAME, MAX_STAGES, check_job
from slacktide._formats.units import format_size
from slacktide._rpc.specs import job_from_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import AccessDenied, InvalidInput, NotFound, Refused, SlacktideError
from slacktide.spec import JobSpec, StageSpec
from slacktide_jobmanager.manager import ALL_TASKS, JobManager, NewLimits
from slacktide_jobmanager.records import StoredJob, Task
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.access import callers
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.explain.tasks import warnings
from slacktide_rm.journal import Reader
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import batches, lookup
from slacktide_scheduler.model.routing import Submitter

# Each is an object in memory until it has run again.
MAX_RETRIED = 100_000
_MAX_WARNINGS = 20
# Checking a larger job would hold up every other request.
_LARGE_BYTES = 32 * 2**10
_MAX_BATCH_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class _CheckedJob:
    spec: JobSpec
    stages: list[StageSpec]
    request_id: str
    managed: bool


async def submit(
    runtime: Runtime,
    request: pb.SubmitRequest,
    submitter: Submitter,
    *,
    env: Mapping[str, str] = {},
    managed: bool = False,
) -> pb.SubmitResponse:
    if bundles := _bundles(request):
        now = runtime.now()
        await runtime.write(lambda journal: journal.files.claim(submitter.name, bundles, now))
    if request.ByteSize() > _LARGE_BYTES:
        job = await asyncio.to_thread(_checked, request, env, managed)
    else:
        job = _checked(request, env, managed)
    reply = _admit(runtime, job, submitter, _recorded(runtime, submitter.name, [request]))
    await runtime.durable()
    return reply


async def submit_many(
    runtime: Runtime, request: pb.SubmitManyRequest, submitter: Submitter
) -> pb.SubmitManyResponse:
    """All that it takes goes into one commit, so a fault keeps all of those jobs or none."""
    batches.check_count(len(request.jobs))
    if request.ByteSize() > _MAX_BATCH_BYTES:
        raise InvalidInput(f"the batch is above the limit of {format_size(_MAX_BATCH_BYTES)}")
    env, reply = dict(request.env), pb.SubmitManyResponse()
    if not _is_light(first := request.jobs[0]):
        reply.jobs.append(await submit(runtime, first, submitter, env=env))
        return reply
    recorded = _recorded(runtime, submitter.name, request.jobs)
    for job in takewhile(_is_light, batches.for_one_turn(request.jobs)):
        try:
            checked = _checked(job, env, False)
            reply.jobs.append(_admit(runtime, checked, submitter, recorded, in_batch=True))
        except SlacktideError:
            # The caller sends it again as the first, and hears why then.
            if reply.jobs:
                break
            raise
    await runtime.durable()
    return reply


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
        revived, warned = await _revive_dependants(runtime, request.job, by)
        if len(unsuccessful) > room:
            warned.append(
                f"only the first {room:,} tasks were retried: "
                f"run `slacktide retry {request.job}` again for the rest"
            )
        if manager := runtime.cluster.jobs.managers.get(request.job):
            warned += warnings(runtime.cluster, manager, runtime.now(), Asker(by))
        await runtime.durable()
    return pb.RetryResponse(tasks=tasks, revived_jobs=revived, warnings=warned)


def _bundles(request: pb.SubmitRequest) -> set[int]:
    return {stage.bundle for stage in request.spec.stages[:MAX_STAGES] if stage.bundle}


def _is_light(request: pb.SubmitRequest) -> bool:
    """It can be taken with no await."""
    return request.ByteSize() <= _LARGE_BYTES and not _bundles(request)


def _checked(request: pb.SubmitRequest, env: Mapping[str, str], managed: bool) -> _CheckedJob:
    if len(request.request_id) > MAX_NAME:
        raise InvalidInput(f"a request id may have at most {MAX_NAME} characters")
    spec = job_from_wire(request.spec, env)
    return _CheckedJob(spec, check_job(spec, managed=managed), request.request_id, managed)


def _admit(
    runtime: Runtime,
    job: _CheckedJob,
    submitter: Submitter,
    recorded: Mapping[str, int],
    *,
    in_batch: bool = False,
) -> pb.SubmitResponse:
    """No await may lie between `_recorded` and this, or a repeated request could make two jobs."""
    in_core = runtime.cluster.jobs.submitted_as(submitter.name, job.request_id)
    if known := in_core or recorded.get(job.request_id):
        return pb.SubmitResponse(job=known)
    earlier = (*job.spec.after, *job.spec.after_any)
    ended = lookup.ended_states(runtime, earlier) if earlier else {}
    with runtime.event() as cluster:
        now = runtime.now()
        manager = cluster.jobs.submit(
            job.spec,
            submitter,
            now,
            request_id=job.request_id or None,
            ended=ended,
            managed=job.managed,
            checked=job.stages,
        )
        manager.in_batch = in_batch
        warned = warnings(cluster, manager, now, Asker(submitter))
        if job.managed:
            cluster.managed.detach(manager.record.id, now + runtime.config.node_lease_seconds)
    return pb.SubmitResponse(job=manager.record.id, warnings=warned)


def _recorded(runtime: Runtime, user: str, requests: Iterable[pb.SubmitRequest]) -> dict[str, int]:
    """The jobs that the journal has for these requests, by request id."""
    if not (request_ids := [request.request_id for request in requests if request.request_id]):
        return {}
    with runtime.reader.one_moment() as reader:
        return reader.submitted_among(user, request_ids)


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
    revived, warned = [], []
    candidates = _dependants(runtime, retried)
    while candidates:
        job = heapq.heappop(candidates)
        while candidates and candidates[0] == job:
            heapq.heappop(candidates)
        try:
            if not await _may_revive(runtime, job, by):
                continue
        except (AccessDenied, Refused) as error:
            warned.append(f"job {job} was not revived: {error}")
            continue
        # It may also come after another job that failed.
        with contextlib.suppress(NotFound, Refused):
            if _retry(runtime, job, "", [], NewLimits()):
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
