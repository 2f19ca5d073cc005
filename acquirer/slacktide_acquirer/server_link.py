"""These are the acquirer's calls to the RM. None waits for an RM that is away."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Sequence

from slacktide._client.client import connect
from slacktide._host import home
from slacktide._rpc.connection import Connection
from slacktide._rpc.invite import Invite, encode
from slacktide.api.v1 import access_pb2
from slacktide.api.v1 import cluster_pb2 as pb
from slacktide.api.v1.access_pb2_grpc import AccessStub
from slacktide.api.v1.cluster_pb2_grpc import ClusterStub
from slacktide.errors import AccessDenied, NotFound, Refused
from slacktide_acquirer.events import ClusterView, CoreChange, NodeView, PoolDemand
from slacktide_acquirer.policy import Sighting
from slacktide_acquirer.state import AcquirerState, ProvidedNode

_AWAY = (pb.NODE_STATE_SILENT, pb.NODE_STATE_LOST)


class ServerLink:
    def __init__(self) -> None:
        self._open: Connection | None = None
        self._cluster = ""

    def close(self) -> None:
        """The next call reads the credentials afresh, since a restarted server may have moved."""
        if self._open:
            self._open.close()
            self._open = None

    def look(self, state: AcquirerState, kinds: Sequence[ProvidedNode]) -> ClusterView:
        """Changes come before nodes, so that the nodes are never the older news."""
        demand = self._demand(kinds)
        is_same = state.cluster == self._cluster
        changes, sequence, now = self._changes(state, state.sequence if is_same else 0)
        nodes = {
            node.name: _view(node, now) for node in self._nodes() if node.name in state.machines
        }
        if not is_same and not nodes and state.alive():
            raise AccessDenied(
                f"the nodes of {state.prefix} joined another cluster than the one in "
                f"{home.home()}: correct SLACKTIDE_HOME, or delete them with --release"
            )
        state.cluster = self._cluster
        return ClusterView(nodes, demand, changes, sequence)

    def invite(self, seconds: float, address: str | None) -> str:
        request = access_pb2.InviteRequest(role=access_pb2.ROLE_NODE, expires_seconds=seconds)
        reply = self._connection.call(AccessStub, lambda rm: rm.Invite, request, patience=0)
        return encode(
            Invite(address or reply.address, reply.fingerprint, reply.secret, reply.server_name)
        )

    def drain(self, node: str, reason: str, seconds: float) -> None:
        request = pb.DrainRequest(node=node, reason=reason, deadline_seconds=max(seconds, 0))
        with contextlib.suppress(NotFound):
            self._connection.call(ClusterStub, lambda rm: rm.Drain, request, patience=0)

    def forget(self, node: str) -> bool:
        """Free a deleted node's tasks and withdraw its token. False while it is still connected."""
        remove, revoke = pb.RemoveNodeRequest(node=node), access_pb2.RevokeRequest(node=node)
        try:
            with contextlib.suppress(NotFound):
                self._connection.call(ClusterStub, lambda rm: rm.RemoveNode, remove, patience=0)
        except Refused:
            return False
        with contextlib.suppress(NotFound):
            self._connection.call(AccessStub, lambda rm: rm.Revoke, revoke, patience=0)
        return True

    @property
    def _connection(self) -> Connection:
        if self._open is None:
            self._open = connect()
            authority = self._open.credentials.authority
            self._cluster = hashlib.sha256(authority.encode()).hexdigest()
        return self._open

    def _demand(self, kinds: Sequence[ProvidedNode]) -> PoolDemand:
        request = pb.GetDemandRequest()
        for kind in kinds:
            capacity = pb.Amount(
                millicores=kind.millicores, memory_bytes=kind.memory_bytes, resources=kind.resources
            )
            request.kinds.add(capacity=capacity, labels=kind.labels)
        try:
            reply = self._connection.call(ClusterStub, lambda rm: rm.GetDemand, request, patience=0)
        except AccessDenied as error:
            raise AccessDenied(f"{error}\nThe acquirer must be logged in as an admin.") from None
        return PoolDemand(reply.tasks, reply.nodes, reply.held_by_fraction)

    def _changes(self, state: AcquirerState, after: int) -> tuple[list[CoreChange], int, float]:
        """With the last sequence, and the server's time."""
        changes: list[CoreChange] = []
        while True:
            request = pb.ListCapacityChangesRequest(after=after)
            reply = self._connection.call(
                ClusterStub, lambda rm: rm.ListCapacityChanges, request, patience=0
            )
            if not reply.changes:
                return changes, after, reply.now
            after = reply.changes[-1].sequence
            changes += (
                CoreChange(change.node, change.millicores, reply.now - change.at)
                for change in reply.changes
                if change.node in state.machines and change.HasField("millicores")
            )

    def _nodes(self) -> Iterator[pb.Node]:
        request = pb.ListNodesRequest()
        for page in self._connection.pages(
            ClusterStub, lambda rm: rm.ListNodes, request, patience=0
        ):
            yield from page.nodes


def _view(node: pb.Node, now: float) -> NodeView:
    capacity = node.capacity
    is_closed = node.state in (pb.NODE_STATE_DRAINING, pb.NODE_STATE_DRAINED)
    return NodeView(
        Sighting(
            millicores=capacity.millicores,
            # One that is draining with no task is still sending logs to the store.
            tasks=node.running_tasks + node.suspended_tasks
            or int(node.state == pb.NODE_STATE_DRAINING),
            movable=node.movable_tasks,
            draining=is_closed or bool(node.drain_reason),
            lost=node.state == pb.NODE_STATE_LOST,
            quarantined=bool(node.quarantine_reason),
            irreplaceable=node.at_most_once_tasks > 0,
            seconds_left=node.ends_at - now if node.HasField("ends_at") else math.inf,
        ),
        ProvidedNode(
            node.peak_millicores, capacity.memory_bytes, dict(capacity.resources), dict(node.labels)
        ),
        connected=node.state not in _AWAY,
        useful_core_seconds=node.useful_core_seconds,
    )
