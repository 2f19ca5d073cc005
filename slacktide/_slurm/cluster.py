"""Asks the server for the jobs, queues and nodes that Slurm's commands show."""

import contextlib
import functools
import os
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from slacktide._client.selection import caller, found
from slacktide._formats.indices import parse_array
from slacktide._host.account import account_name
from slacktide._rpc import replies
from slacktide._rpc.connection import Connection
from slacktide._rpc.specs import JOB_STATES_BY_NUMBER, TASK_STATES
from slacktide._slurm.options import Given, listed
from slacktide._slurm.records import JobSize, SlurmJob, bracketed
from slacktide._slurm.values import JobId, parse_job_id, split_list
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import NotFound
from slacktide.results import NodeStatus, TaskStatus
from slacktide.spec import TaskState

# The names of a job's one stage.
ARRAY, BATCH, STEP = "array", "batch", "step"
# Slurm's MinJobAge: how long squeue can still show a job that has ended.
RECENT_SECONDS = 300

_MOST_SEARCHED = 4
_IDS_AT_ONCE = 1_000
_ACTIVE = [state for state in TaskState if not state.ended]


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSelection:
    """A selection picks jobs for squeue, sacct and scancel. An empty field picks all."""

    ids: Sequence[JobId] = ()
    users: Collection[str] = ()
    names: Collection[str] = ()
    partitions: Collection[str] = ()
    # The job has a task on one of these now. It only narrows the search: ids pass it by.
    nodes: Collection[str] = ()
    # Does not apply to jobs that are picked by id.
    ended_after: float = 0.0
    # The job is running. Like `nodes`, it only narrows the search.
    running: bool = False


class Found(NamedTuple):
    """This is a job that a selection picked."""

    job: jobs_pb2.Job
    # The indices that were asked for.
    tasks: str = ""


def read_selection(
    given: Given, ids: str, ended_after: float, nodes: Collection[str] = ()
) -> JobSelection:
    return JobSelection(
        ids=[parse_job_id(text) for text in split_list(ids)],
        users=[account_name()] if "me" in given else listed(given.get("user", "")),
        names=listed(given.get("name", "")),
        partitions=listed(given.get("partition", "")),
        nodes=nodes,
        ended_after=ended_after,
    )


def partitions(connection: Connection) -> list[str]:
    return [queue.name for queue in leaf_queues(connection)]


def leaf_queues(connection: Connection) -> list[cluster_pb2.Queue]:
    """The queues that take jobs."""
    request = cluster_pb2.ListQueuesRequest(without_backlog=True)
    queues = connection.call(ClusterStub, lambda cluster: cluster.ListQueues, request).queues
    parents = {queue.parent for queue in queues}
    return [queue for queue in queues if queue.name not in parents]


def queue_named(partition: str, queues: Sequence[str]) -> str | None:
    """By its full path or, as the server allows, by a last part that only one has."""
    found = [queue for queue in queues if queue.rpartition(".")[2] == partition]
    return partition if partition in queues else found[0] if len(found) == 1 else None


def nodes(connection: Connection) -> list[NodeStatus]:
    request = cluster_pb2.ListNodesRequest()
    pages = connection.pages(ClusterStub, lambda cluster: cluster.ListNodes, request)
    return [replies.node_status(node) for page in pages for node in page.nodes]


def feature(label: str, value: str) -> str:
    """What --constraint calls a node's label."""
    return label if value == "true" else value


def model(node: NodeStatus, resource: str) -> str | None:
    """A label with a resource's name states its model, as `gpu=h100` does."""
    label = node.labels.get(resource)
    return label if resource in node.resources and label != "true" else None


def jobs(connection: Connection, selection: JobSelection, *, tasks: bool = True) -> list[Found]:
    """Oldest first. Unknown ids are left out. Without `tasks`, a search brings no details."""
    users = {_user(connection, name) for name in selection.users}
    queues = _queues(connection, selection.partitions)
    by_id = {
        each.job.id: each
        for each in _candidates(connection, selection, users, queues, tasks)
        if (not users or each.job.user in users)
        and (not selection.names or each.job.name in selection.names)
        and (not queues or each.job.queue in queues)
    }
    return [by_id[job] for job in sorted(by_id)]


def records(
    connection: Connection, selection: JobSelection, *, expand: bool = False, active: bool = False
) -> Iterator[SlurmJob]:
    """`expand` gives each task that has not started a record. `active` spares the ended ones."""
    for job, picked in jobs(connection, selection):
        if job.HasField("sole_task") and job.stages and not picked:
            task = _status_of(job.sole_task.SerializeToString())
            if not (active and task.state.ended):
                indices = _index_of(task, expand) if task.stage == ARRAY else None
                yield SlurmJob(job, task, indices, functools.partial(JobSize, job.stages[0]))
            continue
        # It may have been pruned since it was listed.
        with contextlib.suppress(NotFound):
            yield from _JobReader(connection, job, picked).records(expand, active)


def script(size: JobSize) -> str:
    """What Slurm calls the job's command."""
    command = size.stage.command[:4]
    is_ours = size.stage.name in (ARRAY, BATCH, STEP) and command[:2] == ["/bin/bash", "-pc"]
    return "".join(command[3:] if is_ours else command[:1]) or "(null)"


def _user(connection: Connection, name: str) -> str:
    """Engines ask for their Unix account, which the server may know by another name."""
    if name not in (account_name(), str(os.geteuid())):
        return name
    return caller(connection) or name


def _queues(connection: Connection, asked: Collection[str]) -> set[str]:
    """A job for an unknown partition may be in any queue, so asking for one picks all."""
    known = partitions(connection) if asked else []
    queues = [queue_named(partition, known) for partition in asked]
    return set(filter(None, queues)) if all(queues) else set()


def _candidates(
    connection: Connection,
    selection: JobSelection,
    users: Collection[str],
    queues: Collection[str],
    details: bool,
) -> Iterator[Found]:
    def listed(**search: Any) -> Iterator[jobs_pb2.Job]:
        request = jobs_pb2.ListJobsRequest(sole_tasks=details, sole_stages=details, **search)
        return found(connection, request)

    picked: dict[int, list[str]] = {}
    for number, tasks in selection.ids:
        picked.setdefault(number, []).append(tasks)
    ids = list(picked)
    for first in range(0, len(ids), _IDS_AT_ONCE):
        for job in listed(jobs=ids[first : first + _IDS_AT_ONCE]):
            if parts := picked.get(job.id):
                yield Found(job, ",".join(parts) if all(parts) else "")
    # The server takes one value of each, so a long list is left for the caller to match.
    searched = (
        values if 0 < len(values) <= _MOST_SEARCHED else [""]
        for values in (users, selection.names, queues, selection.nodes)
    )
    since, states = selection.ended_after, [jobs_pb2.JOB_STATE_RUNNING] * selection.running
    for user, name, queue, node in () if picked else product(*searched):
        each = listed(
            user=user, name=name, queue=queue, node=node, ended_after=since, states=states
        )
        yield from map(Found, each)


def _get(connection: Connection, job: int) -> jobs_pb2.Job:
    return connection.call(JobsStub, lambda jobs: jobs.GetJob, jobs_pb2.GetJobRequest(job=job))


def _as_one_task(job: jobs_pb2.Job) -> jobs_pb2.Task:
    """Stands for a job of several stages, which Slurm has no way to show."""
    state = TaskState(JOB_STATES_BY_NUMBER[job.state])
    blocked = state is TaskState.PENDING and TaskState.PENDING not in job.counts
    return jobs_pb2.Task(
        state=TASK_STATES[TaskState.BLOCKED if blocked else state],
        reason="exit_code" if state is TaskState.FAILED else "",
        started_at=job.started_at or None,
        ended_at=job.ended_at or None,
        run_seconds=(job.ended_at or time.time()) - job.started_at if job.started_at else 0,
    )


@functools.lru_cache(maxsize=256)
def _status_of(task: bytes) -> TaskStatus:
    """The tasks of jobs that wait are alike, and can share one."""
    return replies.task_status(jobs_pb2.Task.FromString(task))


def _index_of(task: TaskStatus, expand: bool) -> str:
    return str(task.index) if task.attempts or expand else f"[{task.index}]"


class _JobReader:
    """A reader turns one job into the lines that Slurm would list for it."""

    def __init__(self, connection: Connection, job: jobs_pb2.Job, picked: str) -> None:
        self._connection, self._job, self._picked = connection, job, picked
        self._total = sum(job.counts.values())

    def records(self, expand: bool, active: bool) -> Iterator[SlurmJob]:
        if self._total != 1 and len(self._stages) != 1:
            yield self._record(_as_one_task(self._job), None)
            return
        unstarted: dict[tuple[int, str], tuple[jobs_pb2.Task, list[range]]] = {}
        for task in self._tasks(expand, _ACTIVE if active else []):
            if self._total == 1 and task.stage != ARRAY:
                yield self._record(task, None)
            elif task.attempts or expand:
                yield self._record(task, str(task.index))
            else:
                _, runs = unstarted.setdefault((task.state, task.reason), (task, []))
                runs += parse_array(task.indices or str(task.index))[0].runs
        for first, runs in unstarted.values():
            yield self._record(first, self._picked if self._picked.isdigit() else bracketed(runs))

    def _tasks(self, expand: bool, states: Sequence[TaskState]) -> Iterator[jobs_pb2.Task]:
        waiting = self._job.stages and self._job.stages[0].waiting_tasks
        if waiting and not (expand or self._picked):
            [state] = map(TaskState, self._job.counts)
            index = parse_array(waiting)[0].pop_first()
            yield jobs_pb2.Task(index=index, state=TASK_STATES[state], indices=waiting)
            return
        request = jobs_pb2.ListTasksRequest(
            job=self._job.id,
            filter=jobs_pb2.TaskFilter(tasks=self._picked),
            states=[TASK_STATES[state] for state in states],
            ranges=not expand,
        )
        for page in self._connection.pages(JobsStub, lambda jobs: jobs.ListTasks, request):
            yield from page.tasks

    def _record(self, task: jobs_pb2.Task, indices: str | None) -> SlurmJob:
        return SlurmJob(self._job, replies.task_status(task), indices, self._size)

    @functools.cached_property
    def _stages(self) -> Sequence[jobs_pb2.Stage]:
        return self._job.stages or _get(self._connection, self._job.id).stages

    def _size(self) -> JobSize:
        return JobSize(max(self._stages, key=lambda s: s.millicores, default=jobs_pb2.Stage()))
