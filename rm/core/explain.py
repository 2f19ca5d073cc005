"""What `why` says of a job's tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jobmanager.manager import JobManager
from jobmanager.records import JobRecord, Reason, StageRecord, Task, Transition
from jobmanager.stage import Stage, from_runs
from rm.core.attempts import Live
from rm.core.cluster import Cluster
from rm.core.jobs import select_stages
from rm.core.obstacles import Verdict, in_words, kept_off, limit_in_words
from rm.core.phrases import cores, some_of
from scheduler import diagnosis
from scheduler.resources import CORES
from scheduler.work import BetterNodeWait
from slacktide._indices import Indices
from slacktide._units import counted, format_duration
from slacktide._validation import stage_indices
from slacktide.spec import StageSpec, TaskState

_MAX_WARNINGS = 5
_MAX_PLACED = 100

_REMEDIES = {
    Reason.EXIT_CODE: "see `slacktide logs {job}`, then run `slacktide retry {job}`",
    Reason.TIME_LIMIT: "run `slacktide retry {job} --time-limit DURATION`",
    Reason.OUT_OF_MEMORY: "run `slacktide retry {job} --memory SIZE`",
    Reason.DEPENDENCY: "retrying what it depends on revives it",
}


@dataclass(slots=True)
class Explanation:
    stage: str
    tasks: Indices
    state: TaskState
    verdict: Verdict
    node: str = ""
    chance: float | None = None
    candidates: Sequence[tuple[str, float, float, float]] = ()
    story: Sequence[Transition] = ()


def warnings(cluster: Cluster, manager: JobManager, now: float) -> list[str]:
    """What its submitter should know now, and not after a night of waiting."""
    books, job = cluster.scheduler.books, manager.job
    said: dict[str, None] = {}
    for stage in {
        stage.request.shape: stage for stage in manager.stages if stage.unplaced
    }.values():
        obstacle: diagnosis.Obstacle | None = diagnosis.never_fits(books, stage.request.shape)
        if obstacle := obstacle or diagnosis.above_queue_max(books, stage.request):
            verdict = in_words(obstacle, job, books, now)
            what = f"stage {stage.spec.name}" if len(manager.stages) > 1 else "the job"
            said[f"{what} cannot start yet: {verdict.summary}"] = None
    if manager.record.dependency_failed:
        said["the job is cancelled, since a job that it comes after did not succeed"] = None
    return list(said)[:_MAX_WARNINGS]


def unended(
    cluster: Cluster, manager: JobManager, stage_name: str, among: Indices, now: float
) -> list[Explanation]:
    """Waiting tasks first, then suspended ones, then the rest."""
    cluster.scheduler.books.settle(now)
    stages = select_stages(manager, stage_name)
    waiting = [e for stage in stages for e in _waiting(cluster, manager, stage, among, now)]
    placed = [task for stage in stages for task in stage.placed.values() if task.index in among]
    placed.sort(key=lambda task: (task.state is not TaskState.SUSPENDED, task.stage, task.index))
    lives = cluster.attempts.of(placed[:_MAX_PLACED])
    return waiting + [_placed(cluster, live, now) for live in lives]


def ended(task: Task, stage: str) -> Explanation:
    reason = task.cause.reason if task.cause else None
    remedy = _remedy(reason, task.job) if reason else ""
    summary = f"{task.item}: {task.story[-1].cause}" if task.item else task.story[-1].cause
    verdict = Verdict(reason or task.state, summary, remedy)
    attempt = task.attempt
    node, chance = (attempt.node, attempt.chance) if attempt else ("", None)
    indices = Indices.of([task.index])
    return Explanation(stage, indices, task.state, verdict, node, chance, story=task.story)


def unstarted(stage: StageRecord, among: Indices) -> Iterator[Explanation]:
    for batch in stage.unstarted:
        if (indices := from_runs(batch.runs).within(among.runs)) and (why := batch.cause.reason):
            verdict = Verdict(why, batch.cause.detail, _remedy(why, stage.job))
            yield Explanation(stage.name, indices, batch.state, verdict)


def indices_of(outline: StageSpec, stage: StageRecord) -> Indices:
    """All of a stage's tasks, from a spec that may have been read without its inputs and rows."""
    if outline.array is not None:
        return stage_indices(outline)[0]
    return Indices([range(1, sum(stage.counts.values()) + 1)])


def _remedy(reason: Reason, job: int) -> str:
    return _REMEDIES.get(reason, "run `slacktide retry {job}`").format(job=job)


def _waiting(
    cluster: Cluster, manager: JobManager, stage: Stage, among: Indices, now: float
) -> Iterator[Explanation]:
    if own := _waiting_as_a_stage(cluster, manager, stage, among, now):
        yield own
    if awaiting := stage.awaiting.within(among.runs):
        verdict = _behind_partners(stage, awaiting)
        yield Explanation(stage.spec.name, awaiting, TaskState.BLOCKED, verdict)


def _behind_partners(stage: Stage, indices: Indices) -> Verdict:
    if len(indices) > 1:
        partners = [_progress(partner) for partner in stage.partners if not partner.succeeded]
        return Verdict(
            "dependency",
            f"each comes after its own task in stage {some_of(partners)}",
            "each starts when that has succeeded, without waiting for the others",
        )
    [index] = indices
    names = [partner.spec.name for partner in stage.partners if partner.has_not_ended(index)]
    return Verdict(
        "dependency",
        f"it comes after task {index} of stage {some_of(names)}",
        "it starts when that has succeeded: "
        f"see `slacktide why {stage.record.job} --stage {names[0]} --task {index}`",
    )


def _progress(stage: Stage) -> str:
    done = stage.record.counts.get(TaskState.SUCCEEDED, 0)
    return f"{stage.spec.name} ({done:,} of {stage.size:,} done)"


def _waiting_as_a_stage(
    cluster: Cluster, manager: JobManager, stage: Stage, among: Indices, now: float
) -> Explanation | None:
    indices = stage.fresh.within(among.runs)
    requeued = [task for index, task in stage.requeued.items() if index in among]
    indices.add(Indices.of(task.index for task in requeued))
    if not indices:
        return None
    candidates: Sequence[tuple[str, float, float, float]] = ()
    if manager.record.awaits_turn and not manager.record.blocked_on:
        verdict = _behind_namesakes(cluster, manager.record)
    elif stage.record.blocked:
        verdict = _blocked(manager, stage)
    elif (not_before := manager.record.not_before) is not None:
        verdict = _restored(max(not_before - now, 0))
    elif not stage.ready:
        verdict = Verdict(
            "array_limit",
            f"the array runs at most {counted(stage.at_once or 0, 'task')} at once",
            "it starts when one of them ends",
        )
    else:
        books = cluster.scheduler.books
        obstacle = diagnosis.diagnose(books, stage.request, now)
        verdict = in_words(obstacle, manager.job, books, now)
        if isinstance(obstacle, diagnosis.Declined):
            avoided = cluster.members.quarantines.avoided_by(manager, stage)
            verdict = kept_off(avoided) if avoided else verdict
        candidates = obstacle.candidates if isinstance(obstacle, BetterNodeWait) else ()
    story = requeued[0].story if len(indices) == len(requeued) == 1 else ()
    state = stage.fresh_state
    return Explanation(stage.spec.name, indices, state, verdict, "", None, candidates, story)


def _restored(seconds_left: float) -> Verdict:
    return Verdict(
        "restored",
        "the cluster was restored from a backup, and its tasks may still run on nodes that "
        "have not heard of that",
        f"it starts in {format_duration(seconds_left)}, when their leases have ended",
    )


def _behind_namesakes(cluster: Cluster, job: JobRecord) -> Verdict:
    first, ahead = cluster.jobs.namesakes.first(job), cluster.jobs.namesakes.ahead_of(job)
    others = f" and {ahead - 1:,} more" if ahead > 1 else ""
    return Verdict(
        "singleton",
        f"it is a singleton, behind job {first}{others} of the same name",
        f"it starts when {'they have' if others else 'that has'} ended: "
        f"see `slacktide why {first}`",
    )


def _blocked(manager: JobManager, stage: Stage) -> Verdict:
    if jobs := manager.record.blocked_on:
        needed = set(manager.spec.after)
        jobs = [job for job in jobs if job in needed] or jobs
        end = "succeeded" if jobs[0] in needed else "ended, in any way"
        return Verdict(
            "dependency",
            f"it comes after job {some_of(jobs)}",
            f"it starts when that has {end}: see `slacktide why {jobs[0]}`",
        )
    progress = [_progress(upstream) for upstream in stage.upstream if not upstream.succeeded]
    return Verdict(
        "dependency",
        f"it comes after stage {some_of(progress)}",
        "it starts when all have succeeded",
    )


def _placed(cluster: Cluster, live: Live, now: float) -> Explanation:
    task, attempt = live.task, live.attempt
    return Explanation(
        live.stage.spec.name,
        Indices.of([task.index]),
        task.state,
        _placed_verdict(cluster, live, now),
        attempt.node,
        attempt.chance,
        attempt.candidates,
        list(task.story),
    )


def _placed_verdict(cluster: Cluster, live: Live, now: float) -> Verdict:
    task, attempt = live.task, live.attempt
    if (lost_at := cluster.members.lost_at.get(attempt.node)) is not None:
        fate = "ends as lost" if live.stage.spec.at_most_once else "is requeued"
        return Verdict(
            "node_silent",
            f"{attempt.node} is silent, and may still be running it",
            f"it {fate} in {format_duration(max(lost_at - now, 0))} unless the node is back",
        )
    if attempt.stop:
        return Verdict("stopping", f"it is being stopped: {attempt.stop.cause.detail}")
    if task.state is TaskState.SUSPENDED:
        return _suspended(cluster, live, now)
    if live.awaits_command:
        return Verdict("granted", f"its place on {attempt.node} waits for the job's own manager")
    if attempt.follows:
        return Verdict(
            "queued",
            f"it is queued on {attempt.node} behind other short tasks",
            "it starts when they have ended, or is placed afresh if they take long",
        )
    if task.state is TaskState.ASSIGNED:
        return Verdict("assigned", f"{attempt.node} is fetching its inputs or making room for it")
    placing = (step.cause for step in reversed(task.story) if step.state is TaskState.ASSIGNED)
    ran = format_duration(live.allocation.progress(now))
    estimate = format_duration(live.stage.request.estimate)
    expected = f" of an estimated {estimate}" if live.stage.request.estimate_known else ""
    return Verdict("running", f"{next(placing, f'on {attempt.node}')}; it has run {ran}{expected}")


def _suspended(cluster: Cluster, live: Live, now: float) -> Verdict:
    allocation, books, cause = live.allocation, cluster.scheduler.books, live.task.cause
    assert cause
    assert cause.reason
    kept = format_duration(allocation.progress(now))
    summary = f"{cause.detail}; it is frozen with {kept} of progress"
    if limit := diagnosis.resume_limit(allocation):
        return Verdict(cause.reason, summary, f"it cannot resume: {limit_in_words(limit).summary}")
    free = max(int(books.nodes.free[CORES][allocation.node.slot]), 0)
    remedy = (
        f"it resumes when {allocation.node.name} has {cores(allocation.shape.millicores)} free "
        f"(it has {cores(free)})"
    )
    return Verdict(cause.reason, summary, remedy)
