"""This table lists the states to which a task may go from each state."""

from slacktide.spec import TaskState

_ENDINGS = {TaskState.SUCCEEDED, TaskState.FAILED, TaskState.CANCELLED, TaskState.LOST}

LEGAL: dict[TaskState, set[TaskState]] = {
    # A task fails without a place when every node has declined it, or its whole stage.
    TaskState.BLOCKED: {TaskState.PENDING, TaskState.FAILED, TaskState.CANCELLED},
    # One that runs at most once is lost with the checkpoint that it waits with.
    # A retry of the stages that it comes after blocks it again.
    TaskState.PENDING: {TaskState.ASSIGNED, TaskState.BLOCKED, *_ENDINGS - {TaskState.SUCCEEDED}},
    # A quick task may end before its start is reported. Going back to pending is a requeue.
    TaskState.ASSIGNED: {TaskState.RUNNING, TaskState.SUSPENDED, TaskState.PENDING, *_ENDINGS},
    TaskState.RUNNING: {TaskState.SUSPENDED, TaskState.PENDING, *_ENDINGS},
    TaskState.SUSPENDED: {TaskState.RUNNING, TaskState.ASSIGNED, TaskState.PENDING, *_ENDINGS},
    # Only `retry` leaves these four, and the first only for a report that it puts out of date.
    TaskState.SUCCEEDED: {TaskState.PENDING},
    TaskState.FAILED: {TaskState.PENDING, TaskState.BLOCKED},
    TaskState.CANCELLED: {TaskState.PENDING, TaskState.BLOCKED},
    TaskState.LOST: {TaskState.PENDING},
}
