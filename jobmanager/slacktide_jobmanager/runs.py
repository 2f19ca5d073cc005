"""This module keeps the books of a run, which is the attempts of a task that checkpoints join."""

from msgspec import structs

from slacktide_jobmanager.records import (
    EARLIER_ATTEMPTS_KEPT,
    RUN_ATTEMPTS_KEPT,
    Attempt,
    EarlierAttempt,
    JobRecord,
    Task,
)


def begin(task: Task, attempt: Attempt) -> None:
    """Call this before `attempt` takes the place of the task's latest one."""
    if not (last := task.attempt):
        return
    attempt.goes_on = task.saved is not None
    if last.started_at is not None:
        sizes = last.stdout_bytes, last.stderr_bytes
        lost = task.end_is_lost
        earlier = EarlierAttempt(task.attempts, last.id, last.node, *sizes, last.goes_on, lost)
        task.earlier = _trimmed((*task.earlier, earlier), goes_on=attempt.goes_on)
    if not attempt.goes_on:
        task.kept_run_seconds = task.kept_cpu_seconds = task.kept_core_seconds = 0.0
        task.forgiven_seconds = task.moved_core_seconds = 0.0
        return
    attempt.peak_memory_bytes = last.peak_memory_bytes
    if seconds := last.checkpointed_seconds:
        task.kept_run_seconds += seconds
        task.kept_core_seconds += last.checkpointed_core_seconds
        part = seconds / max(last.run_seconds, seconds)
        task.kept_cpu_seconds += part * (last.all_cpu_seconds or 0.0)


def count_move(job: JobRecord, task: Task) -> float:
    """It has gone on from its checkpoint. Returns the work that no earlier move had kept."""
    work = task.kept_core_seconds - task.moved_core_seconds
    task.moved_core_seconds = task.kept_core_seconds
    task.moves += 1
    job.moves += 1
    job.moved_core_seconds += work
    return work


def held_work(task: Task) -> float:
    """The core-seconds that its checkpoint holds."""
    if not (task.saved and task.attempt):
        return 0.0
    return task.kept_core_seconds + task.attempt.checkpointed_core_seconds


def waste(job: JobRecord, task: Task, core_seconds: float) -> None:
    """If the run is over, its moves have kept nothing after all."""
    job.wasted_core_seconds += core_seconds
    if task.saved is None:
        job.moved_core_seconds = max(job.moved_core_seconds - task.moved_core_seconds, 0.0)
        task.moved_core_seconds = 0.0


def _trimmed(earlier: tuple[EarlierAttempt, ...], *, goes_on: bool) -> tuple[EarlierAttempt, ...]:
    """A run has one log, so its attempts are kept far longer than others."""
    in_run = 0
    while goes_on and in_run < len(earlier):
        in_run += 1
        goes_on = earlier[-in_run].goes_on
    if in_run <= RUN_ATTEMPTS_KEPT:
        return earlier[-max(in_run, EARLIER_ATTEMPTS_KEPT) :]
    first, *rest = earlier[-RUN_ATTEMPTS_KEPT:]
    return (structs.replace(first, goes_on=False), *rest)
