"""This module marks a task that waits for a file system, for as long as that lasts."""

from slacktide.spec import TaskState
from slacktide_jobmanager.records import Cause, Reason, Task
from slacktide_rm.core.attempts.live import LiveAttempt


def is_hung(task: Task) -> bool:
    return task.cause is not None and task.cause.reason is Reason.HUNG_PATH


def describe(path: str, node: str) -> str:
    return f"it waits for {path}, whose file system does not answer on {node}"


def note(live: LiveAttempt, path: str) -> None:
    """An empty path means that it waits for none."""
    task = live.task
    if (
        not path
        and live.gang
        and not (task.cause and task.cause.detail.endswith(f" {live.attempt.node}"))
    ):
        # Another member may still be waiting.
        return
    cause = None if is_hung(task) else task.cause
    if path and task.state is not TaskState.SUSPENDED:
        cause = Cause(Reason.HUNG_PATH, describe(path, live.attempt.node))
    if cause != task.cause:
        task.cause = cause
        live.manager.save_task(task)
