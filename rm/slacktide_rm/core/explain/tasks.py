"""This module words what `why` says of a job's tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slacktide._formats.indices import Indices
from slacktide._formats.stage_rules import stage_indices
from slacktide._formats.units import counted, format_duration
from slacktide.spec import Checkpoint, StageSpec, TaskState
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import JobRecord, Reason, StageRecord, StoryStep, Task
from slacktide_jobmanager.stage import Stage, from_runs
from slacktide_rm.core.attempts import hung_paths
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.explain import moves
from slacktide_rm.core.explain.advice import Asker, Verdict, Wait, run
from slacktide_rm.core.explain.ended import TaskFailure
from slacktide_rm.core.explain.gang_members import telling_member
from slacktide_rm.core.explain.obstacles import Question, in_words, limit_in_words
from slacktide_rm.core.jobs.registry import select_stages
from slacktide_rm.core.phrases import cores, some_of
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.model.work import BetterNodeWait
from slacktide_scheduler.reports import diagnosis

_MAX_WARNINGS = 5
_MAX_PLACED = 100


@dataclass(slots=True)
class TaskExplanation:
    stage: str
    tasks: Indices
    state: TaskState
    verdict: Verdict
    node: str = ""
    chance: float | None = None
    candidates: Sequence[tuple[str, float, float, float]] = ()
    story: Sequence[StoryStep] = ()
    # Of tasks that have ended without success. `explain_ended` makes their remedy from it.
    failure: TaskFailure | None = None


def warnings(
    cluster: Cluster,
    manager: JobManager,
    now: float,
    asker: Asker | None = None,
    *,
    remedies: bool = True,
) -> list[str]:
    """What its submitter should know now, and not after a night of waiting."""
    asker = asker or Asker.owner_of(manager.record)
    said: dict[str, None] = {}
    for stage in {
        stage.request.shape: stage for stage in manager.stages if stage.unplaced
    }.values():
        if obstacle := cluster.scheduler.lasting_obstacle(stage.request):
            verdict = in_words(obstacle, Question(cluster, manager, stage, asker, now))
            what = f"stage {stage.spec.name}" if len(manager.stages) > 1 else "the job"
            remedy = f". Remedy: {verdict.remedy}" if remedies else ""
            said[f"{what} cannot start yet: {verdict.summary}{remedy}"] = None
    if manager.record.dependency_failed:
        said["the job is cancelled, since a job that it comes after did not succeed"] = None
    return list(said)[:_MAX_WARNINGS]


def unended(
    cluster: Cluster,
    manager: JobManager,
    stage_name: str,
    among: Indices,
    now: float,
    asker: Asker | None = None,
) -> list[TaskExplanation]:
    """Waiting tasks first, then suspended ones, then the rest. By default the owner is asking."""
    cluster.scheduler.settle(now)
    stages, asker = select_stages(manager, stage_name), asker or Asker.owner_of(manager.record)
    questions = (Question(cluster, manager, stage, asker, now) for stage in stages)
    waiting = [e for question in questions for e in _waiting(question, among)]
    placed = [task for stage in stages for task in stage.placed.values() if task.index in among]
    placed.sort(key=lambda task: (task.state is not TaskState.SUSPENDED, task.stage, task.index))
    lives = cluster.attempts.of(placed[:_MAX_PLACED])
    return waiting + [_placed(cluster, live, asker, now) for live in lives]


def ended(task: Task, stage: StageSpec) -> TaskExplanation:
    reason = task.cause.reason if task.cause else None
    summary = f"{task.item}: {task.story[-1].cause}" if task.item else task.story[-1].cause
    verdict = Verdict(reason or task.state, summary + moves.about_ended(task))
    found = TaskExplanation(
        stage.name, Indices.of([task.index]), task.state, verdict, story=task.story
    )
    memory = 0
    if attempt := task.attempt:
        found.node, found.chance = attempt.node, attempt.chance
        memory = max(attempt.memory_bytes, attempt.peak_memory_bytes or 0)
    if task.cause and reason:
        found.failure = TaskFailure(stage, task.cause, memory, lost=task.state is TaskState.LOST)
    return found


def unstarted(stage: StageRecord, spec: StageSpec, among: Indices) -> Iterator[TaskExplanation]:
    for batch in stage.unstarted:
        if (indices := from_runs(batch.runs).within(among.runs)) and (why := batch.cause.reason):
            failure = TaskFailure(spec, batch.cause, lost=batch.state is TaskState.LOST)
            verdict = Verdict(why, batch.cause.detail)
            yield TaskExplanation(stage.name, indices, batch.state, verdict, failure=failure)


def indices_of(outline: StageSpec, stage: StageRecord) -> Indices:
    """All of a stage's tasks, from a spec that may have been read without its inputs and rows."""
    if outline.array is not None:
        return stage_indices(outline)[0]
    return Indices([range(1, sum(stage.counts.values()) + 1)])


def _waiting(question: Question, among: Indices) -> Iterator[TaskExplanation]:
    stage = question.stage
    if own := _waiting_as_a_stage(question, among):
        yield own
    if awaiting := stage.awaiting.within(among.runs):
        verdict = _behind_partners(stage, awaiting)
        yield TaskExplanation(stage.spec.name, awaiting, TaskState.BLOCKED, verdict)


def _behind_partners(stage: Stage, indices: Indices) -> Verdict:
    if len(indices) > 1:
        partners = [_progress(partner) for partner in stage.partners if not partner.succeeded]
        return Verdict(
            Reason.DEPENDENCY,
            f"each comes after its own task in stage {some_of(partners)}",
            "each starts when that has succeeded, without waiting for the others",
        )
    [index] = indices
    names = [partner.spec.name for partner in stage.partners if partner.has_not_ended(index)]
    return Verdict(
        Reason.DEPENDENCY,
        f"it comes after task {index} of stage {some_of(names)}",
        "it starts when that has succeeded: "
        f"see `slacktide why {stage.record.job} --stage {names[0]} --task {index}`",
    )


def _progress(stage: Stage) -> str:
    done = stage.record.counts.get(TaskState.SUCCEEDED, 0)
    return f"{stage.spec.name} ({done:,} of {stage.size:,} done)"


def _waiting_as_a_stage(question: Question, among: Indices) -> TaskExplanation | None:
    cluster, manager, stage, now = question.cluster, question.manager, question.stage, question.now
    indices = stage.fresh.within(among.runs)
    requeued = [task for index, task in stage.requeued.items() if index in among]
    indices.add(Indices.of(task.index for task in requeued))
    if not indices:
        return None
    candidates: Sequence[tuple[str, float, float, float]] = ()
    if (begin_at := manager.record.begin_at) is not None:
        verdict = _before_its_time(question, max(begin_at - now, 0))
    elif manager.record.awaits_turn and not manager.record.blocked_on:
        verdict = _behind_singletons(cluster, manager.record)
    elif stage.record.blocked:
        verdict = _blocked(manager, stage)
    elif (not_before := manager.record.not_before) is not None:
        verdict = _restored(max(not_before - now, 0))
    elif not stage.ready:
        verdict = Verdict(
            Wait.ARRAY_LIMIT,
            f"the array runs at most {counted(stage.at_once or 0, 'task')} at once",
            "it starts when one of them ends",
        )
    else:
        obstacle = cluster.scheduler.diagnose(stage.request, now)
        saved = [task for task in requeued if task.saved]
        if isinstance(obstacle, diagnosis.Declined) and len(saved) == len(indices):
            verdict = moves.cannot_restore(obstacle.names, question, saved)
        else:
            verdict = in_words(obstacle, question)
        candidates = obstacle.candidates if isinstance(obstacle, BetterNodeWait) else ()
    verdict = moves.about_waiting(verdict, question, requeued, len(indices))
    story = requeued[0].story if len(indices) == len(requeued) == 1 else ()
    state = stage.fresh_state
    return TaskExplanation(stage.spec.name, indices, state, verdict, "", None, candidates, story)


def _before_its_time(question: Question, seconds_left: float) -> Verdict:
    job = question.manager.record
    return Verdict(
        Wait.BEGIN_TIME,
        f"it was asked not to begin for another {format_duration(seconds_left)}",
        question.asker.as_owner(job, f"to start it sooner, {run(f'update {job.id} --begin now')}"),
    )


def _restored(seconds_left: float) -> Verdict:
    return Verdict(
        Wait.RESTORED,
        "the cluster was restored from a backup, and its tasks may still run on nodes that "
        "have not heard of that",
        f"it starts in {format_duration(seconds_left)}, when their leases have ended",
    )


def _behind_singletons(cluster: Cluster, job: JobRecord) -> Verdict:
    first, ahead = cluster.jobs.singletons.first(job), cluster.jobs.singletons.ahead_of(job)
    others = f" and {ahead - 1:,} more" if ahead > 1 else ""
    return Verdict(
        Wait.SINGLETON,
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
            Reason.DEPENDENCY,
            f"it comes after job {some_of(jobs)}",
            f"it starts when that has {end}: see `slacktide why {jobs[0]}`",
        )
    progress = [_progress(upstream) for upstream in stage.upstream if not upstream.succeeded]
    unended = [_progress(other) for other in (*stage.follows, *stage.partners) if not other.ended]
    return Verdict(
        Reason.DEPENDENCY,
        f"it comes after stage {some_of(progress or unended)}",
        f"it starts when all have {'succeeded' if progress else 'ended, in any way'}",
    )


def _placed(cluster: Cluster, live: LiveAttempt, asker: Asker, now: float) -> TaskExplanation:
    task, attempt = live.task, live.attempt
    member = telling_member(cluster, live)
    verdict = _placed_verdict(cluster, member, asker, now)
    if task.moves or task.move_failure or live.stage.spec.checkpoint is Checkpoint.PROCESS:
        question = Question(cluster, live.manager, live.stage, asker, now)
        node = cluster.members.by_name[member.attempt.node].record
        verdict = moves.about_placed(verdict, question, task, node)
    return TaskExplanation(
        live.stage.spec.name,
        Indices.of([task.index]),
        task.state,
        verdict,
        attempt.node,
        attempt.chance,
        attempt.candidates,
        list(task.story),
    )


def _placed_verdict(cluster: Cluster, live: LiveAttempt, asker: Asker, now: float) -> Verdict:
    task, attempt = live.task, live.attempt
    if (lost_at := cluster.members.lost_at.get(attempt.node)) is not None:
        fate = "ends as lost" if live.stage.spec.at_most_once else "is requeued"
        return Verdict(
            Wait.NODE_SILENT,
            f"{attempt.node} is silent, and may still be running it",
            f"it {fate} in {format_duration(max(lost_at - now, 0))} unless the node is back",
        )
    if verdict := moves.under_way(live):
        return verdict
    if attempt.stop:
        return Verdict(Wait.STOPPING, f"it is being stopped: {attempt.stop.cause.detail}")
    if attempt.awaits_room:
        summary = f"it has finished, and its files wait on {attempt.node} for room on the server"
        return Verdict(Reason.STORAGE, summary)
    if hung_paths.is_hung(task):
        return _hung(Question(cluster, live.manager, live.stage, asker, now), live)
    if task.state is TaskState.SUSPENDED:
        return _suspended(cluster, live, asker, now)
    if live.awaits_command:
        return Verdict(Wait.GRANTED, f"its place on {attempt.node} waits for the job's own manager")
    if attempt.follows:
        return Verdict(
            Wait.QUEUED,
            f"it is queued on {attempt.node} behind other short tasks",
            "it starts when they have ended, or is placed afresh if they take long",
        )
    if task.state is TaskState.ASSIGNED:
        return Verdict(task.state, f"{attempt.node} is fetching its inputs or making room for it")
    placing = (step.cause for step in reversed(task.story) if step.state is TaskState.ASSIGNED)
    ran = format_duration(task.kept_run_seconds + live.allocation.progress(now))
    estimate = format_duration(live.stage.request.estimate)
    expected = f" of an estimated {estimate}" if live.stage.request.estimate_known else ""
    return Verdict(task.state, f"{next(placing, f'on {attempt.node}')}; it has run {ran}{expected}")


def _hung(question: Question, live: LiveAttempt) -> Verdict:
    node, cause = live.attempt.node, live.task.cause
    private = question.asker.owns(live.manager.record)
    return Verdict(
        Reason.HUNG_PATH,
        cause.detail if cause and private else hung_paths.describe("a path", node),
        f"{question.asker.as_admin(f'mend that file system on {node}')}; "
        f"or {question.submit_again('with another path')}",
    )


def _suspended(cluster: Cluster, live: LiveAttempt, asker: Asker, now: float) -> Verdict:
    allocation, cause = live.allocation, live.task.cause
    assert cause
    assert cause.reason
    kept = format_duration(live.task.kept_run_seconds + allocation.progress(now))
    summary = f"{cause.detail}; it is frozen with {kept} of progress"
    if limit := diagnosis.resume_limit(allocation):
        _, hindrance, remedy = limit_in_words(limit, asker)
        return Verdict(cause.reason, f"{summary}, and cannot resume: {hindrance}", remedy)
    free = cluster.scheduler.nodes.free(allocation.node, CORES)
    remedy = (
        f"it resumes when {allocation.node.name} has {cores(allocation.shape.millicores)} free "
        f"(it has {cores(free)} free now)"
    )
    return Verdict(cause.reason, summary, remedy)
