"""The legal moves of a task, and the story that they leave."""

from slacktide.spec import TaskState
from slacktide_jobmanager.records import Cause, StoryStep, Task

_STORY_LENGTH = 20

_ENDINGS = {TaskState.SUCCEEDED, TaskState.FAILED, TaskState.CANCELLED, TaskState.LOST}

LEGAL: dict[TaskState, set[TaskState]] = {
    # A task fails without a place when every node has declined it, or its whole stage.
    TaskState.BLOCKED: {TaskState.PENDING, TaskState.FAILED, TaskState.CANCELLED},
    TaskState.PENDING: {TaskState.ASSIGNED, TaskState.FAILED, TaskState.CANCELLED},
    # A quick task may end before its start is reported. Going back to pending is a requeue.
    TaskState.ASSIGNED: {TaskState.RUNNING, TaskState.SUSPENDED, TaskState.PENDING, *_ENDINGS},
    TaskState.RUNNING: {TaskState.SUSPENDED, TaskState.PENDING, *_ENDINGS},
    TaskState.SUSPENDED: {TaskState.RUNNING, TaskState.ASSIGNED, TaskState.PENDING, *_ENDINGS},
    TaskState.SUCCEEDED: set(),
    # Only `retry` leaves these three.
    TaskState.FAILED: {TaskState.PENDING, TaskState.BLOCKED},
    TaskState.CANCELLED: {TaskState.PENDING, TaskState.BLOCKED},
    TaskState.LOST: {TaskState.PENDING},
}


def move(task: Task, state: TaskState, cause: Cause, now: float) -> None:
    assert state in LEGAL[task.state], f"{task.state} -> {state}"
    task.state = state
    task.cause = cause if cause.reason else None
    task.ended_at = now if state.ended else None
    task.story.append(StoryStep(now, state, cause.detail))
    del task.story[:-_STORY_LENGTH]
