"""Defines `Client`, which does from Python what the commands do."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self, Unpack

from slacktide._client import batches, selection
from slacktide._client.job import Job
from slacktide._client.usage import fetch_usage, parse_period
from slacktide._formats.begin import read_begin
from slacktide._formats.dates import Moment
from slacktide._host.home import CLIENT_FILE, load_credentials
from slacktide._host.home import home as default_home
from slacktide._rpc import replies
from slacktide._rpc.connection import Connection, NoAnswer
from slacktide._submit import values
from slacktide._submit.options import Duration, PathLike, SubmitOptions
from slacktide._submit.prepare import Submission, Work, prepare
from slacktide.api.v1 import cluster_pb2, files_pb2
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.api.v1.files_pb2_grpc import FilesStub
from slacktide.errors import InvalidInput, NotFound, Unreachable
from slacktide.results import (
    DryRun,
    JobStatus,
    NodeExplanation,
    NodeStatus,
    QueueStatus,
    Storage,
    Usage,
)


class Client:
    """A client talks to the cluster whose credentials are in `home`. Threads may share one.

    `home` defaults to SLACKTIDE_HOME, or else ~/.slacktide. Failures raise the errors of
    `slacktide.errors`.
    """

    def __init__(self, *, home: PathLike | None = None) -> None:
        self._connection = connect(home)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. Jobs go on."""
        self._connection.close()

    def submit(self, command: Work = None, **options: Unpack[SubmitOptions]) -> Job:
        """Queue a list of arguments, the Path of a job file, a JobSpec, or `shell="..."`.

        Options are named as the flags of `slacktide submit` are, and override a file or a spec.
        The job is durable when this returns, and there is only one however often it was sent.
        """
        return send(self._connection, prepare(command, options))

    def dry_run(self, command: Work = None, **options: Unpack[SubmitOptions]) -> DryRun:
        """Raise or warn as `submit` would now, but store and upload nothing."""
        return batches.dry_run(self._connection, prepare(command, options))

    def submit_many(self, commands: Iterable[Work], **options: Unpack[SubmitOptions]) -> list[Job]:
        """A separate job for each, in order, far faster than a `submit` for each.

        The options apply to all. PartlySubmitted says which jobs were made before a failure, and
        any other error means that none was.
        """
        return batches.submit_many(self._connection, commands, options)

    def wait_all(self, jobs: Iterable[Job], timeout: Duration | None = None) -> list[JobStatus]:
        """Their statuses, in order, once all have ended, however they ended. Or TimeoutError."""
        seconds = None if timeout is None else values.seconds(timeout)
        return batches.wait_all(self._connection, [job.id for job in jobs], seconds)

    def job(self, id: int) -> Job:
        """A handle on an earlier job. The server is not asked until it is used."""
        if not 0 < id < 2**63:
            raise NotFound(f"there is no job {id}: ids count from 1")
        return Job(self._connection, id)

    def jobs(
        self,
        *,
        user: str | None = None,
        state: str | Iterable[str] = (),
        name: str | None = None,
        queue: str | None = None,
        node: str | None = None,
    ) -> Iterator[JobStatus]:
        """Newest first, fetched as they are needed. `name` is a whole name."""
        request = selection.search(self._connection, user, state, name, queue, node)
        yield from map(replies.job_status, selection.found(self._connection, request))

    def cancel(
        self,
        jobs: Iterable[Job] | None = None,
        *,
        user: str | None = None,
        state: str | Iterable[str] = (),
        name: str | None = None,
        queue: str | None = None,
        node: str | None = None,
        all_users: bool = False,
    ) -> dict[int, int]:
        """Cancel these jobs, or else those that match, which are yours unless you say whose.

        With `node`, only their tasks on that node. Returns how many tasks each job lost, by its id.
        """
        filters = user, state, name, queue, node
        if jobs is None:
            return selection.cancel_matching(self._connection, *filters, all_users=all_users)
        if all_users or any(given not in (None, (), []) for given in filters):
            raise InvalidInput("give either the jobs or what selects them, not both")
        return selection.cancel_listed(self._connection, [job.id for job in jobs])

    def nodes(self) -> list[NodeStatus]:
        request = cluster_pb2.ListNodesRequest()
        pages = self._connection.pages(ClusterStub, lambda cluster: cluster.ListNodes, request)
        return [replies.node_status(node) for page in pages for node in page.nodes]

    def why_node(self, node: str) -> NodeExplanation:
        """Why a node is idle, or what it is busy with."""
        request = cluster_pb2.ExplainNodeRequest(node=node)
        reply = self._connection.call(ClusterStub, lambda cluster: cluster.ExplainNode, request)
        return replies.read(NodeExplanation, reply)

    def queues(self) -> list[QueueStatus]:
        """Parents come before their children."""
        request = cluster_pb2.ListQueuesRequest()
        reply = self._connection.call(ClusterStub, lambda cluster: cluster.ListQueues, request)
        return [replies.queue_status(q, reply.order, reply.placement) for q in reply.queues]

    def usage(self, *, since: Moment | None = None, until: Moment | None = None) -> list[Usage]:
        """Core-hours by user and queue, by default of the last 30 days.

        Each end is a datetime, a date, which is included whole, or text as for `slacktide usage`.
        """
        return fetch_usage(self._connection, parse_period(since, until))

    def storage(self) -> list[Storage]:
        """What you keep on the server. An admin gets an entry for each user."""
        request = files_pb2.GetStorageRequest()
        reply = self._connection.call(FilesStub, lambda files: files.GetStorage, request)
        return [replies.read(Storage, user, quota_bytes=reply.quota_bytes) for user in reply.users]

    def drain(
        self,
        node: str,
        *,
        reason: str = "",
        deadline: Duration | None = None,
        at: str | datetime | timedelta | None = None,
    ) -> NodeStatus:
        """Start no more tasks on a node, and requeue those still there after `deadline`.

        With `at`, it is empty by that time, and until then takes what will finish or can move.
        """
        seconds = None if deadline is None else values.seconds(deadline)
        request = cluster_pb2.DrainRequest(node=node, reason=reason, deadline_seconds=seconds)
        if at is not None:
            request.at = read_begin(at)
        reply = self._connection.call(ClusterStub, lambda cluster: cluster.Drain, request)
        return replies.node_status(reply)

    def undrain(self, node: str) -> NodeStatus:
        request = cluster_pb2.UndrainRequest(node=node)
        reply = self._connection.call(ClusterStub, lambda cluster: cluster.Undrain, request)
        return replies.node_status(reply)

    def reload(self) -> str:
        """Have the server read its configuration again. Returns the file's path on its host."""
        request = cluster_pb2.ReloadRequest()
        reply = self._connection.call(ClusterStub, lambda cluster: cluster.Reload, request)
        return reply.path


def connect(home: PathLike | None = None) -> Connection:
    folder = default_home() if home is None else Path(home).expanduser()
    file = folder / CLIENT_FILE
    try:
        return Connection(load_credentials(file), stored_in=file)
    except FileNotFoundError:
        raise Unreachable(
            f"no cluster is set up in {folder}: start one with `slacktide up`, "
            "or join one with `slacktide login INVITE`"
        ) from None


def send(connection: Connection, submission: Submission) -> Job:
    try:
        return batches.submit_one(connection, submission)
    except NoAnswer as error:
        raise Unreachable(
            f"{error}\nThe job may have been recorded. To be sure of just one, submit it again "
            f"with --request-id {submission.request_id}"
        ) from None
