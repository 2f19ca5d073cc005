"""The server's replies, as the dataclasses of `slacktide.results`."""

import enum
from collections.abc import Mapping
from typing import TypeVar

from slacktide import results
from slacktide._rpc.specs import JOB_STATES_BY_NUMBER, TASK_STATES_BY_NUMBER
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.spec import JobState, TaskState

_NODE_STATES = {
    cluster_pb2.NodeState.Value(f"NODE_STATE_{state.name}"): state for state in results.NodeState
}

State = TypeVar("State", bound=enum.StrEnum)


def _unknown(kind: type[State]) -> State:
    """Stands for any state that a newer server has added, and equals no member of the enum."""
    state = str.__new__(kind, "unknown")
    state._name_, state._value_ = "UNKNOWN", "unknown"
    return state


_TASK_STATES = tuple(TaskState)
_UNKNOWN_JOB_STATE = _unknown(JobState)
_UNKNOWN_TASK_STATE = _unknown(TaskState)
_UNKNOWN_NODE_STATE = _unknown(results.NodeState)


def job_status(job: jobs_pb2.Job) -> results.JobStatus:
    return results.JobStatus(
        id=job.id,
        name=job.name,
        user=job.user,
        state=JOB_STATES_BY_NUMBER.get(job.state, _UNKNOWN_JOB_STATE),
        queue=job.queue,
        priority=job.priority,
        held=job.held,
        submitted_at=job.submitted_at,
        started_at=job.started_at if job.HasField("started_at") else None,
        ended_at=job.ended_at if job.HasField("ended_at") else None,
        counts=_counts(job.counts),
        stages=tuple(
            results.StageStatus(
                name=stage.name,
                counts=_counts(stage.counts),
                command=tuple(stage.command),
                cores=_cores(stage.millicores),
            )
            for stage in job.stages
        ),
        useful_core_seconds=job.useful_core_seconds,
        wasted_core_seconds=job.wasted_core_seconds,
        saved_core_seconds=job.saved_core_seconds,
        suspensions=job.suspensions,
        requeues=job.requeues,
    )


def task_status(task: jobs_pb2.Task) -> results.TaskStatus:
    return results.TaskStatus(
        stage=task.stage,
        index=task.index,
        item=task.item or None,
        state=TASK_STATES_BY_NUMBER.get(task.state, _UNKNOWN_TASK_STATE),
        node=task.node or None,
        attempts=task.attempts,
        exit_code=task.exit_code if task.HasField("exit_code") else None,
        reason=task.reason or None,
        detail=task.detail or None,
        started_at=task.started_at if task.HasField("started_at") else None,
        ended_at=task.ended_at if task.HasField("ended_at") else None,
        run_seconds=task.run_seconds,
        suspended_seconds=task.suspended_seconds,
        cpu_seconds=task.cpu_seconds if task.HasField("cpu_seconds") else None,
        peak_memory_bytes=task.peak_memory_bytes if task.HasField("peak_memory_bytes") else None,
        stdout_file=task.stdout_file or None,
        stderr_file=task.stderr_file or None,
        log_missing_bytes=task.log_missing_bytes if task.HasField("log_missing_bytes") else None,
    )


def explanation(message: jobs_pb2.Explanation) -> results.Explanation:
    return results.Explanation(
        stage=message.stage,
        tasks=message.tasks,
        count=message.count,
        state=TASK_STATES_BY_NUMBER.get(message.state, _UNKNOWN_TASK_STATE),
        reason=message.reason or None,
        summary=message.summary,
        remedy=message.remedy or None,
        node=message.node or None,
        chance=message.chance if message.HasField("chance") else None,
        candidates=tuple(
            results.Candidate(
                node=candidate.node,
                chance=candidate.chance,
                wait_seconds=candidate.wait_seconds,
                expected_seconds=candidate.expected_seconds,
            )
            for candidate in message.candidates
        ),
        story=tuple(
            results.Transition(
                at=step.at,
                state=TASK_STATES_BY_NUMBER.get(step.state, _UNKNOWN_TASK_STATE),
                cause=step.cause,
            )
            for step in message.story
        ),
    )


def node_status(node: cluster_pb2.Node) -> results.NodeStatus:
    return results.NodeStatus(
        name=node.name,
        state=_NODE_STATES.get(node.state, _UNKNOWN_NODE_STATE),
        cores=_cores(node.capacity.millicores),
        memory_bytes=node.capacity.memory_bytes,
        resources=dict(sorted(node.capacity.resources.items())),
        used=_amount(node.used),
        peak_cores=_cores(node.peak_millicores),
        running_tasks=node.running_tasks,
        suspended_tasks=node.suspended_tasks,
        shrinks_per_day=node.shrinks_per_day if node.HasField("shrinks_per_day") else None,
        network_load=node.network_load,
        fetched_bytes=node.fetched_bytes,
        rack=node.rack or None,
        labels=dict(sorted(node.labels.items())),
        version=node.version,
        isolation=node.isolation or None,
        drain_reason=node.drain_reason or None,
        quarantine_reason=node.quarantine_reason or None,
    )


def queue_status(queue: cluster_pb2.Queue, order: str, placement: str) -> results.QueueStatus:
    return results.QueueStatus(
        name=queue.name,
        parent=queue.parent or None,
        guarantee=_amount(queue.guarantee),
        max=_amount(queue.max),
        used=_amount(queue.used),
        borrowed_cores=_cores(queue.borrowed_millicores),
        lent_cores=_cores(queue.lent_millicores),
        active_jobs=queue.active_jobs,
        unadmitted_jobs=queue.unadmitted_jobs,
        waiting_tasks=queue.waiting_tasks,
        waiting_cores=_cores(queue.waiting_millicores),
        stopped=queue.stopped,
        order=order,
        placement=placement,
    )


def _amount(amount: cluster_pb2.Amount) -> results.Amount:
    return results.Amount(
        cores=_cores(amount.millicores),
        memory_bytes=amount.memory_bytes,
        resources=dict(sorted(amount.resources.items())),
    )


def _counts(counts: Mapping[str, int]) -> dict[TaskState, int]:
    given = {name: counts[name] for name in counts}
    known = {state: given[state] for state in _TASK_STATES if state in given}
    others = sum(given.values()) - sum(known.values())
    return {**known, _UNKNOWN_TASK_STATE: others} if others else known


def _cores(millicores: int) -> float:
    return millicores / 1000 if millicores % 1000 else millicores // 1000
