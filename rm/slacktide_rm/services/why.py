"""This module answers `why` for a job: from the core for live tasks, else from the journal."""

from dataclasses import replace

from slacktide._formats.indices import Indices
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.spec import TaskState
from slacktide_jobmanager.records import JobRecord, Reason
from slacktide_jobmanager.stage import UNSUCCESSFUL
from slacktide_rm.access import callers
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.core.explain import ended, tasks
from slacktide_rm.core.explain.advice import Asker
from slacktide_rm.core.explain.tasks import TaskExplanation
from slacktide_rm.journal import Reader
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup, replies, room

_MAX_EXPLANATIONS = 100
# More of them would only bury what the caller is asking about.
_FEW_SUCCESSES = 3


async def as_asker(caller: Identity) -> Asker:
    return Asker(await callers.as_submitter(caller), is_viewer=caller.role is Role.VIEWER)


async def explain_job(
    runtime: Runtime, request: pb.ExplainRequest, among: Indices, caller: Identity
) -> pb.ExplainResponse:
    asker = await as_asker(caller)
    job = lookup.current_record(runtime, request.job)
    explanations: list[TaskExplanation] = []
    if manager := runtime.cluster.jobs.managers.get(request.job):
        explanations += tasks.unended(
            runtime.cluster, manager, request.filter.stage, among, runtime.now(), asker
        )
    over, chosen, stages = await runtime.read(lambda reader: _ended(reader, request, among))
    deleted = None
    if job.blocked_on and job.state.ended:
        deleted = await runtime.read(lambda reader: _deleted_upstream(reader, job))
    # A retry gives all of a stage one size, so tasks that failed alike get one remedy.
    failures = sorted((e.failure for e in over if e.failure), key=lambda f: f.memory_bytes)
    most_memory = {(f.stage.name, f.cause.reason): f.memory_bytes for f in failures}
    for each in over[:_MAX_EXPLANATIONS]:
        if failure := each.failure:
            failure = replace(failure, memory_bytes=most_memory[each.stage, failure.cause.reason])
            remedy = ended.remedy(
                runtime.cluster, job, failure, asker, alone=stages == 1, deleted=deleted
            )
            each.verdict = each.verdict._replace(remedy=remedy)
    if short := [each for each in explanations if each.verdict.reason is Reason.STORAGE]:
        remedy = await room.remedy(runtime, job, asker)
        for each in short:
            each.verdict = each.verdict._replace(remedy=remedy)
    # A task may have ended between the two looks.
    seen = {(e.stage, e.tasks.describe()) for e in over}
    explanations = [e for e in explanations if (e.stage, e.tasks.describe()) not in seen]
    # However many tasks are under way, they leave room for those that went wrong.
    kept_free = min(sum(e.state in UNSUCCESSFUL for e in over), _MAX_EXPLANATIONS // 2)
    shown = [*explanations[: _MAX_EXPLANATIONS - kept_free], *over][:_MAX_EXPLANATIONS]
    return pb.ExplainResponse(
        explanations=[replies.explanation_to(e, private=asker.owns(job)) for e in shown],
        omitted_tasks=max(chosen - sum(len(e.tasks) for e in shown), 0),
    )


def _deleted_upstream(reader: Reader, job: JobRecord) -> int | None:
    """A job that must succeed before this one can run, however indirectly, and that is gone."""
    waiting, seen = [job], set[int]()
    while waiting:
        record = waiting.pop()
        if not (spec := reader.job_spec(record.id)):
            continue
        for needed in sorted(set(spec.after).intersection(record.blocked_on) - seen):
            seen.add(needed)
            if not (upstream := reader.job(needed)):
                return needed
            if upstream.blocked_on and upstream.state.ended:
                waiting.append(upstream)
    return None


def _ended(
    reader: Reader, request: pb.ExplainRequest, among: Indices
) -> tuple[list[TaskExplanation], int, int]:
    """Failures first. Also counts all the tasks that the filter picks, and the job's stages."""
    outlines = reader.stage_outlines(request.job)
    failures: list[TaskExplanation] = []
    successes: list[TaskExplanation] = []
    chosen = 0
    for stage in lookup.stages_named(reader, request.job, request.filter.stage):
        spec = outlines[stage.number]
        chosen += len(tasks.indices_of(spec, stage).within(among.runs))
        failures += tasks.unstarted(stage, spec, among)
        for found, states in ((failures, UNSUCCESSFUL), (successes, (TaskState.SUCCEEDED,))):
            if (left := _MAX_EXPLANATIONS - len(found)) > 0 and stage.counts.keys() & states:
                placed = reader.placed_tasks(stage, among, states, left)
                found += (tasks.ended(task, spec) for task in placed)
    return failures + successes[:_FEW_SUCCESSES], chosen, len(outlines)
