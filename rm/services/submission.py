"""Submitting and retrying: the two changes that need the journal as well as the core."""

import heapq

from jobmanager.manager import JobManager, NewLimits
from jobmanager.records import StoredJob, Task
from rm.core import explain
from rm.runtime import Runtime
from rm.services import lookup
from scheduler.routing import Submitter
from slacktide._validation import MAX_LISTED, MAX_NAME, MAX_STAGES
from slacktide._wire import job_from_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput, NotFound, Refused


async def submit(
    runtime: Runtime, request: pb.SubmitRequest, submitter: Submitter, *, managed: bool = False
) -> pb.SubmitResponse:
    if len(request.request_id) > MAX_NAME:
        raise InvalidInput(f"a request id may have at most {MAX_NAME} characters")
    if bundles := {stage.bundle for stage in request.spec.stages[:MAX_STAGES] if stage.bundle}:
        now = runtime.now()
        await runtime.write(lambda journal: journal.files.claim(submitter.name, bundles, now))
    job = _submitted_before(runtime, submitter.name, request.request_id)
    warnings = []
    if job is None:
        spec = job_from_wire(request.spec)
        ended = lookup.ended_states(runtime, spec.after[:MAX_LISTED])
        with runtime.event() as cluster:
            manager = cluster.jobs.submit(
                spec,
                submitter,
                runtime.now(),
                request_id=request.request_id or None,
                ended=ended,
                managed=managed,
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
        await runtime.durable()
        unsuccessful = await runtime.read(lambda reader: reader.unsuccessful_tasks(request.job))
        runtime.cluster.jobs.check_may_return(lookup.current_record(runtime, request.job), by)
        tasks = _retry(runtime, request.job, request.stage, unsuccessful, limits)
        if not tasks:
            where = f"stage {request.stage} of job" if request.stage else "job"
            raise Refused(f"{where} {request.job} has no task that can be retried")
        revived = _revive_dependants(runtime, request.job)
        warnings = []
        if manager := runtime.cluster.jobs.managers.get(request.job):
            warnings = explain.warnings(runtime.cluster, manager, runtime.now())
        await runtime.durable()
    return pb.RetryResponse(tasks=tasks, revived_jobs=revived, warnings=warnings)


def _submitted_before(runtime: Runtime, user: str, request_id: str) -> int | None:
    if not request_id:
        return None
    with runtime.reader.one_moment() as reader:
        known = runtime.cluster.jobs.submitted_as(user, request_id)
        return known or reader.submitted_as(user, request_id)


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


def _revive_dependants(runtime: Runtime, retried: int) -> list[int]:
    """In order of id, so each is looked at after all the jobs that it comes after."""
    revived: list[int] = []
    candidates = [retried]
    while candidates:
        job = heapq.heappop(candidates)
        if job == retried or _revive(runtime, job):
            revived.append(job)
            with runtime.reader.one_moment() as reader:
                for dependant in reader.dependants(job):
                    heapq.heappush(candidates, dependant)
    return revived[1:]


def _revive(runtime: Runtime, job: int) -> bool:
    try:
        failed = lookup.current_record(runtime, job).dependency_failed
        return failed and _retry(runtime, job, "", [], NewLimits()) > 0
    except (NotFound, Refused):
        # It also comes after another job that failed, or it has been pruned.
        return False
