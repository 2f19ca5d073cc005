"""Finds jobs by name, user, queue, node and state, and controls many in few calls."""

from collections.abc import Iterable, Iterator, Sequence

from slacktide._client import batches
from slacktide._client.job import _filter
from slacktide._formats.names import suggestion
from slacktide._formats.text import quoted
from slacktide._rpc.connection import Connection
from slacktide._rpc.specs import JOB_STATES
from slacktide._submit import values
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.api.v1.jobs_pb2_grpc import JobsStub
from slacktide.errors import AccessDenied, InvalidInput, NotFound
from slacktide.spec import JobState

UNENDED = [JOB_STATES[state] for state in JobState if not state.ended]
_BATCH_JOBS = 1_000


def search(
    connection: Connection,
    user: str | None,
    state: str | Iterable[str],
    name: str | None,
    queue: str | None,
    node: str | None,
) -> jobs_pb2.ListJobsRequest:
    return jobs_pb2.ListJobsRequest(
        user=user or "",
        states=values.several(lambda word: JOB_STATES[values.choice(JobState, word)], state),
        name=name or "",
        queue=_queue_path(connection, queue) if queue else "",
        node=_known_node(connection, node) if node else "",
    )


def found(connection: Connection, request: jobs_pb2.ListJobsRequest) -> Iterator[jobs_pb2.Job]:
    for page in connection.pages(JobsStub, lambda jobs: jobs.ListJobs, request):
        yield from page.jobs


def caller(connection: Connection) -> str:
    """The name that the server knows this client by."""
    request = jobs_pb2.ListJobsRequest(page_size=1)
    return connection.call(JobsStub, lambda jobs: jobs.ListJobs, request).caller


def cancel_matching(
    connection: Connection,
    user: str | None,
    state: str | Iterable[str],
    name: str | None,
    queue: str | None,
    node: str | None,
    *,
    all_users: bool,
) -> dict[int, int]:
    for what, given in {"user": user, "name": name, "queue": queue, "node": node}.items():
        # An unset variable in a script must not come to mean all jobs.
        if given is not None and not given.strip():
            raise InvalidInput(f"the {what} is empty, so nothing was cancelled")
    request = search(connection, user, state, name, queue, node)
    if not (user or request.states or name or queue or node):
        raise InvalidInput("say which jobs to cancel: by name, user, queue, node or state")
    if user and all_users:
        raise InvalidInput("give either one user or all users, not both")
    if not set(request.states) <= set(UNENDED):
        raise InvalidInput("only a job that is pending or running can be cancelled")
    request.user = user or ("" if all_users else caller(connection))
    request.states[:] = request.states[:] or UNENDED
    jobs = [jobs_pb2.CancelRequest(job=job.id) for job in found(connection, request)]
    nodes = [node] if node else []
    return cancel_each(connection, jobs, nodes=nodes, states=request.states)


def cancel_listed(
    connection: Connection, ids: Iterable[int], stage: str | None = None, task: str | None = None
) -> dict[int, int]:
    """One mistyped id leaves all of the jobs as they were."""
    if stage == "":
        raise InvalidInput("the stage is empty, so nothing was cancelled")
    tasks = _filter(stage, task)
    newest_first = sorted(set(ids), reverse=True)
    if len(newest_first) > 1:
        batches.statuses(connection, newest_first)
    jobs = [jobs_pb2.CancelRequest(job=job, filter=tasks) for job in newest_first]
    return cancel_each(connection, jobs, must_exist=True)


def cancel_each(
    connection: Connection,
    jobs: Sequence[jobs_pb2.CancelRequest],
    *,
    nodes: Iterable[str] = (),
    states: Iterable["jobs_pb2.JobState.ValueType"] = (),
    must_exist: bool = False,
) -> dict[int, int]:
    """Give the newest first, so that none starts because one before it was cancelled.

    Jobs that are not the caller's to cancel are left, and raise once all others have been done.
    """
    lost: dict[int, int] = {}
    denied: list[AccessDenied] = []
    done, size = 0, _BATCH_JOBS
    while batch := jobs[done : done + size]:
        request = jobs_pb2.CancelManyRequest(jobs=batch, nodes=nodes, states=states)
        try:
            answers = connection.call(JobsStub, lambda stub: stub.CancelMany, request).jobs
        except (AccessDenied, NotFound) as error:
            if isinstance(error, AccessDenied):
                denied.append(error)
            elif must_exist:
                raise
            # The next is likely to be refused as well.
            done, size = done + 1, 1
            continue
        for asked, answer in zip(batch, answers, strict=False):
            lost[asked.job] = lost.get(asked.job, 0) + answer.tasks
        done, size = done + len(answers), _BATCH_JOBS
    if denied and len(jobs) > 1:
        raise AccessDenied(
            f"{denied[0]}: {len(denied):,} of the {len(jobs):,} jobs were left as they are"
        )
    if denied:
        raise denied[0]
    return lost


def set_held(connection: Connection, ids: Sequence[int], *, held: bool) -> Iterator[int]:
    """Yields each job once it is done, and raises at the first that is refused."""
    done = 0
    while batch := ids[done : done + _BATCH_JOBS]:
        request = jobs_pb2.SetHoldManyRequest(jobs=batch, held=held)
        answers = connection.call(JobsStub, lambda stub: stub.SetHoldMany, request).jobs
        done += len(answers)
        yield from answers


def _queue_path(connection: Connection, name: str) -> str:
    """As in a submit, the last part of a path is enough if only one queue has it."""
    request = cluster_pb2.ListQueuesRequest(without_backlog=True)
    reply = connection.call(ClusterStub, lambda cluster: cluster.ListQueues, request)
    paths = [queue.name for queue in reply.queues]
    alike = [name] if name in paths else [p for p in paths if p.rpartition(".")[2] == name]
    if len(alike) > 1:
        raise InvalidInput(f"several queues are named {name}: give one of {', '.join(alike)}")
    if alike:
        return alike[0]
    # Jobs outlive their queues.
    if not any(found(connection, jobs_pb2.ListJobsRequest(queue=name, page_size=1))):
        raise NotFound(f"there is no queue {quoted(name)}{suggestion(name, paths)}")
    return name


def _known_node(connection: Connection, name: str) -> str:
    request = cluster_pb2.ListNodesRequest()
    pages = connection.pages(ClusterStub, lambda cluster: cluster.ListNodes, request)
    if name not in (names := [node.name for page in pages for node in page.nodes]):
        raise NotFound(f"there is no node {quoted(name)}{suggestion(name, names)}")
    return name
