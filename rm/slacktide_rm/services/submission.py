"""This module submits and retries jobs, which needs the journal as well as the core."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from slacktide._formats.job_rules import MAX_STAGES, check_job
from slacktide._formats.names import MAX_NAME
from slacktide._formats.text import quoted
from slacktide._formats.units import format_size
from slacktide._rpc.specs import job_from_wire
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.errors import InvalidInput
from slacktide.spec import JobSpec, StageSpec
from slacktide_rm.config.notify import Notifier
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.explain.tasks import warnings
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import batches, lookup
from slacktide_scheduler.model.routing import Submitter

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
    job = await _checked_aside(request, env, managed)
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
    with batches.until_refused(reply.jobs):
        for job in takewhile(_is_light, batches.for_one_turn(request.jobs)):
            checked = _checked(job, env, False)
            reply.jobs.append(_admit(runtime, checked, submitter, recorded, in_batch=True))
    await runtime.durable()
    return reply


async def dry_run(
    runtime: Runtime, request: pb.DryRunRequest, submitter: Submitter
) -> pb.DryRunResponse:
    job = await _checked_aside(request.job, {}, False)
    user, jobs = submitter.name, runtime.cluster.jobs
    known = jobs.submitted_as(user, job.request_id)
    if known := known or _recorded(runtime, user, [request.job]).get(job.request_id):
        record = lookup.current_record(runtime, known)
        repeated = f"job {known} already has this request id, so no new job would be made"
        tasks = sum(record.counts.values())
        return pb.DryRunResponse(queue=record.queue, tasks=tasks, warnings=[repeated])
    spec, untold = _with_possible_messages(runtime.config.notifier, job.spec, user)
    ended, now = lookup.ended_states(runtime, (*spec.after, *spec.after_any)), runtime.now()
    with (
        runtime.event() as cluster,
        jobs.on_trial(spec, job.stages, submitter, now, ended) as trial,
    ):
        record = trial.record
        runtime.holdings.check(user, record.stored_bytes + request.file_bytes)
        # A remedy would name a job that does not exist.
        warned = warnings(cluster, trial, now, Asker(submitter), remedies=False)
    tasks = sum(record.counts.values())
    return pb.DryRunResponse(queue=record.queue, tasks=tasks, warnings=warned + untold)


def _with_possible_messages(
    notifier: Notifier | None, spec: JobSpec, user: str
) -> tuple[JobSpec, list[str]]:
    """A script from another cluster must still run, so what cannot be sent is only a warning."""
    if not spec.notify:
        return spec, []
    if not notifier:
        why = "this cluster has no notifier, which an admin can set up under [notify]"
    elif not (recipients := notifier.recipients(user, spec.notify_to)):
        why = "you have no address, which an admin can add under [notify]"
    else:
        return replace(spec, notify_to=tuple(recipients) if spec.notify_to else ()), [
            f"this cluster does not let you send to {quoted(address)}, so the message goes to "
            + ", ".join(recipients)
            for address in spec.notify_to
            if not notifier.allowed(user, address)
        ]
    return replace(spec, notify=(), notify_to=()), [f"no message will be sent: {why}"]


def _bundles(request: pb.SubmitRequest) -> set[int]:
    return {stage.bundle for stage in request.spec.stages[:MAX_STAGES] if stage.bundle}


def _is_light(request: pb.SubmitRequest) -> bool:
    """It can be taken with no await."""
    return request.ByteSize() <= _LARGE_BYTES and not _bundles(request)


async def _checked_aside(
    request: pb.SubmitRequest, env: Mapping[str, str], managed: bool
) -> _CheckedJob:
    if request.ByteSize() > _LARGE_BYTES:
        return await asyncio.to_thread(_checked, request, env, managed)
    return _checked(request, env, managed)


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
    spec, untold = _with_possible_messages(runtime.config.notifier, job.spec, submitter.name)
    with runtime.event() as cluster:
        now = runtime.now()
        manager = cluster.jobs.submit(
            spec,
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
    return pb.SubmitResponse(job=manager.record.id, warnings=warned + untold)


def _recorded(runtime: Runtime, user: str, requests: Iterable[pb.SubmitRequest]) -> dict[str, int]:
    """The jobs that the journal has for these requests, by request id."""
    if not (request_ids := [request.request_id for request in requests if request.request_id]):
        return {}
    with runtime.reader.one_moment() as reader:
        return reader.submitted_among(user, request_ids)
