"""The Cluster service answers for nodes, queues and usage, and reloads the configuration."""

import asyncio
import contextlib
import heapq
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import structlog

from slacktide._formats.names import MAX_NAME
from slacktide._formats.units import MAX_SECONDS
from slacktide.api.v1 import cluster_pb2 as pb
from slacktide.api.v1 import cluster_pb2_grpc
from slacktide.errors import InvalidInput, Refused
from slacktide.spec import TaskState
from slacktide_rm import config
from slacktide_rm.access.guard import AccessGuard, Context
from slacktide_rm.core import records
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.explain import nodes
from slacktide_rm.core.nodes.membership import Member
from slacktide_rm.core.usage import MINUTE
from slacktide_rm.journal import JournalError, usage
from slacktide_rm.monitoring.monitor import Monitor
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import lookup, replies, why
from slacktide_rm.store.stored_logs import StoredLogs
from slacktide_scheduler.model.resources import CORES, MEMORY, UsedAmounts
from slacktide_scheduler.reports import shortfall

_MAX_CAPACITY_CHANGES = 10_000
_MAX_NODE_KINDS = 100
_NEED_A_RESTART = ("listen", "http_listen", "store_listen", "checkpoint_store", "journal", "tls")

log = structlog.get_logger()


class ClusterService(cluster_pb2_grpc.ClusterServicer):
    def __init__(
        self,
        runtime: Runtime,
        guard: AccessGuard,
        monitor: Monitor,
        logs: StoredLogs,
        config_path: Path | None,
    ) -> None:
        self._logs = logs
        self._monitor = monitor
        self._runtime = runtime
        self._guard = guard
        self._config_path = config_path

    async def ListNodes(
        self, request: pb.ListNodesRequest, context: Context
    ) -> pb.ListNodesResponse:
        members, size = self._runtime.cluster.members.by_name, lookup.page_size(request.page_size)
        names = heapq.nsmallest(size + 1, (name for name in members if name > request.page_token))
        return pb.ListNodesResponse(
            nodes=[self._node(members[name]) for name in names[:size]],
            next_page_token=names[size - 1] if len(names) > size else "",
        )

    async def ExplainNode(
        self, request: pb.ExplainNodeRequest, context: Context
    ) -> pb.ExplainNodeResponse:
        asker = await why.as_asker(self._guard.caller(context))
        cluster = self._runtime.cluster
        member = cluster.members.find(request.node)
        reasons = nodes.reasons(cluster, member, self._runtime.now(), asker)
        return pb.ExplainNodeResponse(node=self._node(member), reasons=reasons)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.Node:
        if len(request.reason) > MAX_NAME or not request.reason.isprintable():
            raise InvalidInput(f"a reason must be one line of at most {MAX_NAME} characters")
        if not 0 <= request.deadline_seconds <= MAX_SECONDS:
            raise InvalidInput("the deadline must be from 0 to 100 years")
        has_deadline = request.HasField("deadline_seconds")
        if request.HasField("at"):
            return await self._drain_at(request, context)
        deadline = self._runtime.now() + request.deadline_seconds if has_deadline else None
        return await self._set_drain(request.node, records.Drain(request.reason, deadline), context)

    async def Undrain(self, request: pb.UndrainRequest, context: Context) -> pb.Node:
        return await self._set_drain(request.node, None, context)

    async def RemoveNode(
        self, request: pb.RemoveNodeRequest, context: Context
    ) -> pb.RemoveNodeResponse:
        with self._runtime.event() as cluster:
            cluster.members.forget(request.node, self._runtime.now())
        await self._runtime.durable()
        log.info("node removed", node=request.node, by=self._guard.caller(context).name)
        return pb.RemoveNodeResponse()

    async def GetDemand(
        self, request: pb.GetDemandRequest, context: Context
    ) -> pb.GetDemandResponse:
        if len(request.kinds) > _MAX_NODE_KINDS:
            raise InvalidInput(f"a request may name at most {_MAX_NODE_KINDS} kinds of node")
        kinds = list(map(_kind, request.kinds))
        found = self._runtime.cluster.scheduler.shortfall(kinds, self._runtime.now())
        return pb.GetDemandResponse(
            tasks=found.tasks, nodes=found.nodes, held_by_fraction=found.held_by_fraction
        )

    async def ListCapacityChanges(
        self, request: pb.ListCapacityChangesRequest, context: Context
    ) -> pb.ListCapacityChangesResponse:
        reply = pb.ListCapacityChangesResponse()
        for sequence, change in await self._runtime.read(
            lambda reader: reader.capacity_changes(request.after, _MAX_CAPACITY_CHANGES)
        ):
            reply.changes.add(
                sequence=sequence,
                at=change.at,
                node=change.node,
                millicores=change.millicores,
                memory_bytes=change.memory_bytes,
            )
        reply.now = self._runtime.now()
        return reply

    async def ListQueues(
        self, request: pb.ListQueuesRequest, context: Context
    ) -> pb.ListQueuesResponse:
        scheduler = self._runtime.cluster.scheduler
        policy = scheduler.policy
        reply = pb.ListQueuesResponse(order=policy.order, placement=policy.placement)
        for figures in scheduler.queue_figures(self._runtime.now()):
            queue = figures.queue
            tasks, millicores = (0, 0) if request.without_backlog else figures.backlog
            reply.queues.add(
                name=queue.name,
                parent=queue.parent.name if queue.parent else "",
                guarantee=_amount(queue.guarantee),
                max=_amount(queue.max),
                used=_amount(queue.used),
                borrowed_millicores=round(figures.borrowed_millicores),
                lent_millicores=round(figures.lent_millicores),
                active_jobs=figures.active_jobs,
                unadmitted_jobs=figures.unadmitted_jobs,
                waiting_tasks=tasks,
                waiting_millicores=min(millicores, 2**63),
                stopped=queue.settings.stopped,
                default_time_limit_seconds=queue.settings.usual_time_limit_seconds,
                max_time_limit_seconds=queue.settings.max_time_limit_seconds,
                max_job_seconds=queue.settings.max_job_seconds,
            )
        return reply

    async def GetOverview(
        self, request: pb.GetOverviewRequest, context: Context
    ) -> pb.GetOverviewResponse:
        census = await self._monitor.census()
        cluster = self._runtime.cluster
        queues = cluster.scheduler.queues
        members = filter(None, map(cluster.members.by_name.get, census.first_nodes))
        jobs = filter(None, map(cluster.jobs.record_of, census.first_jobs))
        job_counts, task_counts = Counter[str](), Counter[str]()
        for counted in census.queues.values():
            job_counts.update(counted.jobs)
            task_counts.update({str(state): count for state, count in counted.tasks.items()})
        reply = pb.GetOverviewResponse(
            age_seconds=self._runtime.now() - census.at,
            node_counts={str(state): count for state, count in census.nodes.items()},
            job_counts=+job_counts,
            task_counts=+task_counts,
            millicores=census.millicores.total(),
            used_millicores=sum(queue.used[CORES] for queue in queues.leaves),
            nodes=map(self._node, members),
            jobs=map(replies.job_to, jobs),
        )
        for queue in queues.leaves:
            counted = census.queues[queue.name]
            reply.queues.add(
                name=queue.name,
                guaranteed_millicores=round(queue.guarantee.get(CORES, 0)),
                used_millicores=queue.used[CORES],
                jobs=sum(counted.jobs.values()),
                running_tasks=counted.tasks[TaskState.RUNNING],
                suspended_tasks=counted.tasks[TaskState.SUSPENDED],
                waiting_tasks=counted.waiting_tasks,
                longest_wait_seconds=counted.longest_wait_seconds,
            )
        return reply

    async def GetUsage(self, request: pb.GetUsageRequest, context: Context) -> pb.GetUsageResponse:
        now = self._runtime.now()
        edges = request.since, request.until if request.HasField("until") else math.inf
        if not edges[0] <= edges[1]:
            raise InvalidInput("the period must begin before it ends")
        since, until = (int(min(max(at, 0), now + MINUTE) // MINUTE) * MINUTE for at in edges)
        sums = await self._runtime.read(
            lambda reader: usage.core_seconds(reader.database, since, until, now)
        )
        shares = self._runtime.cluster.scheduler.recent_shares(self._runtime.now())
        return pb.GetUsageResponse(
            usage=[
                pb.Usage(
                    user=user,
                    queue=queue,
                    core_seconds=core_seconds,
                    recent_share=shares.get(user, 0.0),
                )
                for (user, queue), core_seconds in sorted(sums.items())
                if core_seconds > 0
            ]
        )

    async def Reload(self, request: pb.ReloadRequest, context: Context) -> pb.ReloadResponse:
        runtime, path = self._runtime, self._config_path
        if path is None:
            raise Refused("the server has no configuration file: restart it with --config FILE")
        try:
            new = await asyncio.to_thread(config.load_and_warn, path, log.warning)
        except InvalidInput as error:
            raise InvalidInput(f"{error}\nThe old configuration stays in force.") from None
        old = runtime.config
        if any(getattr(new, key) != getattr(old, key) for key in _NEED_A_RESTART):
            raise Refused(
                "`listen`, `http_listen`, `store_listen`, `checkpoint_store`, `journal` and [tls] "
                "need a restart: the old configuration stays in force"
            )
        with runtime.event() as cluster:
            cluster.reconfigure(new.policy, new.node_lease_seconds, runtime.now())
        runtime.config = new
        log.info("configuration reloaded", by=self._guard.caller(context).name, path=path)
        # The file is not in the journal, so it is in force even if this commit fails.
        with contextlib.suppress(JournalError):
            await runtime.durable()
        return pb.ReloadResponse(path=str(path))

    async def _drain_at(self, request: pb.DrainRequest, context: Context) -> pb.Node:
        name, now = request.node, self._runtime.now()
        if request.HasField("deadline_seconds"):
            raise InvalidInput("give --at or --deadline, not both: the node is empty by --at")
        if not now - MINUTE <= request.at <= now + MAX_SECONDS:
            raise InvalidInput("the time must lie ahead, by at most 100 years")
        with self._runtime.event() as cluster:
            cluster.members.drain_at(name, request.reason, request.at, now)
            member = cluster.members.find(name)
        await self._runtime.durable()
        by, reason = self._guard.caller(context).name, request.reason or None
        log.info("node given an end", node=name, ends_at=request.at, by=by, reason=reason)
        return self._node(member)

    async def _set_drain(self, name: str, drain: records.Drain | None, context: Context) -> pb.Node:
        with self._runtime.event() as cluster:
            cluster.members.drain(name, drain)
            # One that has long been lost is forgotten as soon as it is undrained.
            member = cluster.members.find(name)
        await self._runtime.durable()
        action = "node drained" if drain else "node undrained"
        reason = drain.reason if drain else None
        log.info(action, node=name, by=self._guard.caller(context).name, reason=reason or None)
        return self._node(member)

    def _node(self, member: Member) -> pb.Node:
        node = node_to(self._runtime.cluster, member, self._runtime.now())
        # Whoever waits for a drain is about to take the machine away.
        if node.state == pb.NODE_STATE_DRAINED and self._logs.are_coming(node.name):
            node.state = pb.NODE_STATE_DRAINING
        return node


def node_to(cluster: Cluster, member: Member, now: float) -> pb.Node:
    record, node = member.record, member.node
    allocations = node.allocations.values() if node else ()
    used = UsedAmounts()
    for allocation in allocations:
        used.add(allocation.held_amounts)
    suspended = sum(allocation.suspended for allocation in allocations)
    capacity = {CORES: record.millicores, MEMORY: record.memory_bytes, **record.resources}
    end = record.end if record.end and record.end.at > now else None
    return pb.Node(
        name=record.name,
        state=pb.NodeState.Value(f"NODE_STATE_{cluster.members.state_of(member).name}"),
        capacity=_amount(capacity if node else {}),
        used=_amount(used),
        peak_millicores=record.peak_millicores,
        running_tasks=len(allocations) - suspended,
        suspended_tasks=suspended,
        at_most_once_tasks=sum(
            live.stage.spec.at_most_once for live in cluster.attempts.on(record.name)
        ),
        movable_tasks=sum(allocation.can_move for allocation in allocations),
        network_load=member.network_load,
        rack=record.rack,
        labels=record.labels,
        version=record.version,
        drain_reason=record.closed_by.reason if record.closed_by else "",
        quarantine_reason=record.quarantined.reason if record.quarantined else "",
        isolation=record.isolation,
        checkpoint_obstacle=record.checkpoint_obstacle,
        shrinks_per_day=cluster.scheduler.nodes.shrinks_per_day(node, now),
        fetched_bytes=member.fetched_bytes,
        remarks=member.remarks,
        ends_at=end.at if end else None,
        end_reason=end.reason if end else "",
        useful_core_seconds=record.useful_core_seconds,
    )


def _kind(kind: pb.NodeKind) -> shortfall.NodeKind:
    capacity = kind.capacity
    amounts = {**capacity.resources, CORES: capacity.millicores, MEMORY: capacity.memory_bytes}
    known = {resource: amount for resource, amount in amounts.items() if amount}
    return shortfall.NodeKind(known, dict(kind.labels))


def _amount(amounts: Mapping[str, float]) -> pb.Amount:
    whole = {resource: min(round(amount), 2**63) for resource, amount in amounts.items() if amount}
    return pb.Amount(
        millicores=whole.pop(CORES, 0), memory_bytes=whole.pop(MEMORY, 0), resources=whole
    )
