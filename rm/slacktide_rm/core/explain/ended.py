"""Words the remedy that `why` gives for tasks that ended without success."""

import re
from dataclasses import dataclass

from slacktide._formats.units import format_duration, parse_duration
from slacktide.errors import AccessDenied, Refused
from slacktide.spec import StageSpec
from slacktide_jobmanager.records import Cause, JobRecord, Reason
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.explain.advice import Asker, advice_in, run, size_argument
from slacktide_rm.core.phrases import amount
from slacktide_scheduler.model.queues import Queue
from slacktide_scheduler.model.resources import MEMORY, Shape

_UPSTREAM = re.compile(r"(job|stage) (\S+) did not succeed$")
# What must come before a retry, which would otherwise fail in the same way.
_FIRST = {
    Reason.START_FAILED: "mend what kept it from starting",
    Reason.INPUT_FAILED: "see to it that its input can be fetched",
    Reason.COLLECT_FAILED: "mend what kept its files from being collected",
}


@dataclass(frozen=True, slots=True)
class TaskFailure:
    """A failure is how some tasks of one stage ended."""

    stage: StageSpec
    cause: Cause
    # The most that it reserved or used.
    memory_bytes: int = 0
    # It may have done part of its work, and was not to run twice.
    lost: bool = False


def remedy(
    cluster: Cluster,
    job: JobRecord,
    failure: TaskFailure,
    asker: Asker,
    *,
    alone: bool,
    deleted: int | None,
) -> str:
    """`alone` says that the job has no other stage. `deleted` is a job that it still needs."""
    if deleted and not job.managed:
        again = asker.as_owner(job, "submit it again")
        return f"it depends on job {deleted}, which is deleted, so no retry can revive it: {again}"
    reason, queues = failure.cause.reason, cluster.scheduler.queues
    queue = queues.by_name.get(job.queue, queues.leaves[0])
    upstream = reason is Reason.DEPENDENCY and _UPSTREAM.search(failure.cause.detail)
    if upstream and not deleted:
        picked = upstream[2] if upstream[1] == "job" else f"{job.id} --stage {upstream[2]}"
        return f"retrying what it depends on revives it: see `slacktide why {picked}`"
    if job.managed:
        more = " with more memory for each task" if reason is Reason.OUT_OF_MEMORY else ""
        again = asker.as_owner(job, f"start the program again{more}")
        return f"only the program that manages the job can rerun it: {again}"
    if refusal := _retry_refusal(cluster, job, asker):
        return f"it cannot be retried at present, since {refusal}"
    # A new limit is for this stage only.
    picked = str(job.id) if alone else f"{job.id} --stage {failure.stage.name}"
    retry = run(f"retry {job.id}")
    match reason:
        case Reason.EXIT_CODE | Reason.MAX_FAILURES:
            return asker.as_owner(job, f"see `slacktide logs {job.id}`, then {retry}")
        case Reason.TIME_LIMIT:
            return _more_time(job, queue, failure.stage.time_limit_seconds or 0, asker, picked)
        case Reason.OUT_OF_MEMORY:
            return _more_memory(cluster, job, queue, failure, asker, picked)
        case Reason.DECLINED if asker.owns(job):
            _, advice = advice_in(failure.cause.detail.partition(" says: ")[2])
            return f"{advice}. Once a node can run it, {retry}"
        case Reason.DECLINED:
            # What a node said may quote the job's paths.
            return f"ask {job.user}, who can see the cause"
        case Reason.JOB_TIME_LIMIT:
            again, longer = asker.as_owner(job, retry), asker.raise_setting("max_job_time", queue)
            return f"to give it as long again, {again}; or {longer}, then {again}"
        case _ if reason in _FIRST:
            return asker.as_owner(job, f"{_FIRST[reason]}, then {retry}")
        case _ if failure.lost:
            return asker.as_owner(job, f"check that it is safe to run again, then {retry}")
        case _:
            return asker.as_owner(job, retry)


def _more_time(job: JobRecord, queue: Queue, had: float, asker: Asker, picked: str) -> str:
    settings, wanted = queue.settings, max(2 * had, 60)
    rules = {
        "max_time_limit": settings.max_time_limit_seconds,
        "max_job_time": settings.max_job_seconds,
    }
    most = min([wanted, *filter(None, rules.values())])
    seconds = most if most > had else wanted
    # In words it is rounded, perhaps to more than the queue allows.
    longer = format_duration(seconds)
    if seconds < wanted and parse_duration(longer) > seconds:
        longer = f"{int(seconds)}s"
    in_the_way = [key for key, limit in rules.items() if limit and limit < seconds]
    steps = [asker.raise_setting(key, queue) for key in in_the_way]
    steps.append(asker.as_owner(job, run(f"retry {picked} --time-limit {longer}")))
    return ", then ".join(steps)


def _retry_refusal(cluster: Cluster, job: JobRecord, asker: Asker) -> str:
    if job.verdict and not job.state.ended:
        return "the job is still being cancelled: ask again when it has ended"
    try:
        if asker.owns(job):
            cluster.jobs.check_may_return(job, asker.rights)
    except (AccessDenied, Refused) as error:
        return str(error)
    return ""


def _more_memory(
    cluster: Cluster, job: JobRecord, queue: Queue, failure: TaskFailure, asker: Asker, picked: str
) -> str:
    """Twice as much, or else the most that its queue allows and a node has."""
    spec = failure.stage
    shape = Shape.of(spec.millicores, 0, spec.resources, spec.require)
    wanted = 2 * failure.memory_bytes
    largest = cluster.scheduler.nodes.most_memory_ever(shape, spec.nodes) or wanted
    allowed = (queue.settings.max_task_memory_bytes or 0) // spec.nodes or wanted

    def retry(size: int) -> str:
        return asker.as_owner(job, run(f"retry {picked} --memory {size_argument(size)}"))

    if (size := min(wanted, largest, allowed)) >> 20 > failure.memory_bytes >> 20:
        return retry(size)
    first = []
    if largest < wanted:
        first.append(asker.as_admin(f"add a node with {amount(MEMORY, wanted)}"))
    if allowed < wanted:
        first.append(asker.raise_setting("max_task_memory", queue))
    return ", then ".join([*first, retry(wanted)])
