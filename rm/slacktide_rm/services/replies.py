"""Records of jobs and tasks as gRPC messages."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from slacktide._formats.output_files import names_a_file, output_path
from slacktide._rpc.specs import JOB_STATES, TASK_STATES
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.spec import Checkpoint, StageSpec, TaskState
from slacktide_jobmanager.records import JobRecord, StageRecord, Task
from slacktide_rm.core.explain.tasks import TaskExplanation
from slacktide_rm.services.log_sources import latest_run

# All the commands of a job together, so that the reply stays far below gRPC's limit.
_COMMAND_CHARACTERS = 400_000
_AFTER_BYTES = 1_000_000
_PLACES_BYTES = 500_000
_OFTEN_UNSET = (
    *("held", "begin_at", "started_at", "ended_at", "suspensions", "requeues", "moves"),
    *("useful_core_seconds", "wasted_core_seconds", "saved_core_seconds", "moved_core_seconds"),
)
_often_unset = attrgetter(*_OFTEN_UNSET)
_UNSET = _often_unset(JobRecord(0, "", "", "", 0, 0.0))


def job_to(record: JobRecord, make: Callable[..., pb.Job] = pb.Job) -> pb.Job:
    """`make` may be the `add` of a list of jobs, which spares a copy."""
    job = make(
        id=record.id,
        name=record.name,
        user=record.user,
        state=JOB_STATES[record.state],
        queue=record.queue,
        priority=record.priority,
        submitted_at=record.submitted_at,
    )
    counts = job.counts
    for state, count in record.counts.items():
        counts[state] = count
    # Most are unset in most jobs of a long listing, and each that is passed takes time.
    values = _often_unset(record)
    if values != _UNSET:
        for name, value, unset in zip(_OFTEN_UNSET, values, _UNSET, strict=True):
            if value != unset:
                setattr(job, name, value)
    return job


def job_with_stages_to(
    record: JobRecord, specs: Sequence[StageSpec], stages: Sequence[StageRecord], *, private: bool
) -> pb.Job:
    """`private` includes what only the job's owner may see."""
    job = job_to(record)
    after_bytes = sum(len("  ".join(spec.after).encode()) for spec in specs)
    places = (text for spec in specs for text in (spec.cwd or "", *spec.resources))
    places_fit = sum(len(text.encode()) + 10 for text in places) <= _PLACES_BYTES
    for spec, stage in zip(specs, stages, strict=True):
        job.stages.add(
            name=spec.name,
            counts=_counts(stage.counts),
            command=_shortened(spec.command, _COMMAND_CHARACTERS // len(specs)) if private else (),
            millicores=spec.millicores,
            nodes=spec.nodes,
            memory_bytes=spec.memory_bytes,
            estimate_seconds=spec.estimate_seconds,
            after=spec.after if after_bytes <= _AFTER_BYTES else (),
            resources=spec.resources if spec.resources and places_fit else None,
            cwd=spec.cwd if private and places_fit else None,
            time_limit_seconds=spec.time_limit_seconds,
            raised_memory_bytes=stage.raised_memory_bytes,
            peak_memory_bytes=stage.peak_memory_bytes,
            used_millicores=stage.used_millicores,
            longest_seconds=stage.longest_seconds,
            checkpoint=None if spec.checkpoint is Checkpoint.NONE else spec.checkpoint,
        )
    return job


def task_to(task: Task, stage: str, now: float, *, private: bool) -> pb.Task:
    message = pb.Task(
        stage=stage,
        index=task.index,
        state=TASK_STATES[task.state],
        attempts=task.attempts,
        exit_code=task.exit_code,
        ended_at=task.ended_at,
        item=task.item if private else "",
    )
    if task.cause:
        message.reason = task.cause.reason or ""
        message.detail = task.cause.detail if private else ""
    if task.moves:
        message.moves, message.kept_seconds = task.moves, task.kept_run_seconds
    if attempt := task.attempt:
        since = 0 if attempt.verdict else max(now - attempt.since, 0)
        message.node = attempt.node
        message.nodes.extend(member.node for member in attempt.members)
        message.run_seconds = task.run_seconds + since * (task.state is TaskState.RUNNING)
        message.suspended_seconds = attempt.suspended_seconds
        message.suspended_seconds += since * (task.state is TaskState.SUSPENDED)
        log_bytes = attempt.stdout_bytes + attempt.stderr_bytes
        if attempt.goes_on:
            log_bytes = sum(sum(log.sizes) for log in latest_run(task)[1])
        message.log_bytes = min(log_bytes, 2**63)
        if attempt.started_at is not None:
            message.started_at = attempt.started_at
        if (cpu_seconds := task.cpu_seconds) is not None:
            message.cpu_seconds = cpu_seconds
        if attempt.peak_memory_bytes is not None:
            message.peak_memory_bytes = max(m.peak_memory_bytes or 0 for m in attempt.members)
    return message


def add_output_files(
    message: pb.Task, task: Task, stage: StageSpec, variables: Mapping[str, str] = {}
) -> None:
    if task.attempt and task.attempts and (stage.stdout or stage.stderr):
        paths = output_files(task, stage, task.attempts, task.attempt.node, variables)
        message.stdout_file, message.stderr_file = paths


def output_files(
    task: Task, stage: StageSpec, attempt: int, node: str, variables: Mapping[str, str] = {}
) -> list[str]:
    """The paths of stdout and stderr. One is empty if that stream goes to the log, or nowhere."""
    if stage.checkpoint is Checkpoint.PROCESS and task.attempt:
        # Restored processes keep the files that the first attempt of their run opened.
        goes_on = attempt == task.attempts and task.attempt.goes_on
        for earlier in reversed(task.earlier):
            if goes_on or earlier.number == attempt:
                attempt, node, goes_on = earlier.number, earlier.node, earlier.goes_on
    return [
        output_path(
            pattern,
            job=task.job,
            stage=stage.name,
            task=task.index,
            attempt=attempt,
            node=node,
            variables=variables,
        )
        if pattern and names_a_file(pattern)
        else ""
        for pattern in (stage.stdout, stage.stderr)
    ]


def explanation_to(explanation: TaskExplanation, *, private: bool) -> pb.Explanation:
    message = pb.Explanation(
        stage=explanation.stage,
        tasks=explanation.tasks.describe(),
        count=len(explanation.tasks),
        state=TASK_STATES[explanation.state],
        reason=explanation.verdict.reason,
        summary=explanation.verdict.summary,
        remedy=explanation.verdict.remedy,
        node=explanation.node,
        chance=explanation.chance,
    )
    for node, chance, wait, expected in explanation.candidates:
        message.candidates.add(
            node=node, chance=chance, wait_seconds=wait, expected_seconds=expected
        )
    if private:
        for step in explanation.story:
            message.story.add(at=step.at, state=TASK_STATES[step.state], cause=step.cause)
    elif explanation.state.ended:
        # What a node said of a failure may quote the command or its paths.
        message.summary = explanation.verdict.reason.replace("_", " ")
    return message


def _counts(counts: Mapping[TaskState, int]) -> dict[str, int]:
    return {state.value: count for state, count in counts.items()}


def _shortened(command: Sequence[str], characters: int) -> list[str]:
    kept: list[str] = []
    for argument in command:
        if len(argument) >= characters:
            return [*kept, argument[:characters] + "..."]
        kept.append(argument)
        characters -= len(argument) + 1
    return kept
