"""Keeps a managed job's stream to the server open for as long as the job lasts."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Iterator

from slacktide._client.job import Job
from slacktide._rpc.connection import Connection
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.api.v1 import managers_pb2 as pb
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.api.v1.managers_pb2_grpc import ManagersStub
from slacktide.errors import Refused, SlacktideError, Unreachable

_PAUSE_SECONDS = 0.2
_WITHDRAWAL_SECONDS = 5.0


class ManagerStream:
    def __init__(self, connection: Connection, request: jobs_pb2.SubmitRequest) -> None:
        """Returns once the job is open."""
        self._connection = connection
        self._outgoing = queue.SimpleQueue[pb.ManagerMessage | None]()
        self.job = Job(connection, self._open(request))

    def say(self, message: pb.ManagerMessage) -> None:
        """It may be lost with the stream. An `opened` event says when to repeat what matters."""
        self._outgoing.put(message)

    def events(self) -> Iterator[pb.ManagerEvent]:
        """Until the job has ended. Raises if the server refuses something that was said."""
        attached = True
        while True:
            try:
                for event in self._events:
                    attached = True
                    yield event
                return
            except Unreachable:
                pass
            except Refused:
                if attached:
                    raise
                with contextlib.suppress(Unreachable):
                    if self.job.status().state.ended:
                        return
            finally:
                self._outgoing.put(None)
            time.sleep(_PAUSE_SECONDS)
            attached = False
            self._begin(pb.ManagerMessage(attach=self.job.id))

    def _open(self, request: jobs_pb2.SubmitRequest) -> int:
        while True:
            # A plain call waits for the server, and words its absence, as every command does.
            probe = cluster_pb2.ListQueuesRequest(without_backlog=True)
            self._connection.call(ClusterStub, lambda cluster: cluster.ListQueues, probe)
            self._begin(pb.ManagerMessage(open=request))
            try:
                return next(self._events).opened
            except KeyboardInterrupt:
                self._outgoing.put(None)
                # In a thread, so that a server that hangs cannot hold up Ctrl-C for long.
                withdrawal = threading.Thread(target=self._withdraw, args=[request], daemon=True)
                withdrawal.start()
                withdrawal.join(_WITHDRAWAL_SECONDS)
                raise
            except Exception as error:
                self._outgoing.put(None)
                if not isinstance(error, Unreachable):
                    raise
            time.sleep(_PAUSE_SECONDS)

    def _withdraw(self, request: jobs_pb2.SubmitRequest) -> None:
        """End the job that the request may have made. Repeating it reaches the same job."""
        self._begin(pb.ManagerMessage(open=request))
        self.say(pb.ManagerMessage(finish=pb.Finish(succeeded=False)))
        with contextlib.suppress(SlacktideError):
            for _ in self._events:
                pass
        self._outgoing.put(None)

    def _begin(self, first: pb.ManagerMessage) -> None:
        self._outgoing = queue.SimpleQueue()
        requests = itertools.chain([first], iter(self._outgoing.get, None))
        self._events = self._connection.converse(ManagersStub, lambda m: m.Manage, requests)
