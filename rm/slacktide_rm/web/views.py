"""These are the data of the views of the cluster. Every list is a page of a bounded size."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice

from slacktide._rpc.replies import node_status, queue_status
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.spec import TaskState
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.nodes.membership import Member
from slacktide_rm.services.cluster import node_to
from slacktide_rm.web.job_views import PAGE, job, jobs, list_jobs, live_task, task
from slacktide_rm.web.series import DAY_SECONDS, StepSeries
from slacktide_rm.web.trends import CapacityTrend
from slacktide_rm.web.visit import Data, Visit

_NODE_PAGE = 24
_FEW = 6
_WIDE_POINTS, _NARROW_POINTS = 300, 100
_LEAST_WINDOW_SECONDS = 60


async def overview(visit: Visit) -> Data:
    capacity, savings = await visit.trends.capacity(), await visit.trends.savings()
    cluster, now = visit.site.runtime.cluster, visit.now
    members, table = cluster.members.by_name.values(), cluster.scheduler.nodes
    # A task that spans nodes has an attempt on each, and counts once.
    lives = {live.task: live for live in cluster.attempts.by_id.values()}.values()
    suspended = [live for live in lives if live.task.state is TaskState.SUSPENDED]
    latest = heapq.nlargest(_FEW, suspended, key=lambda live: live.task.story[-1].at)
    start, cores = _window_start(visit, capacity.total, now), table.total_millicores()
    shown = heapq.nsmallest(_FEW, members, key=_by_trouble(visit))
    data: Data = {
        "cores": cores / 1000,
        "used_cores": sum(table.used_millicores().values()) / 1000,
        "node_states": Counter(map(cluster.members.state_of, members)),
        "running_tasks": sum(live.task.state is TaskState.RUNNING for live in lives),
        "suspended_tasks": len(suspended),
        "suspended": [live_task(visit, live) for live in latest],
        "live_jobs": len(cluster.jobs.managers),
        "savings": savings,
        "chart": _chart(capacity.total, visit.site.sampler.used.total, start, now, _WIDE_POINTS),
        "shrinks": [
            s for s in islice(reversed(capacity.shrinks), _FEW) if s.at >= now - DAY_SECONDS
        ],
        "nodes": _node_cards(visit, capacity, sorted(shown, key=_by_name), start, now),
    }
    recent = await list_jobs(visit, jobs_pb2.ListJobsRequest(page_size=_FEW))
    return {**data, **recent, **await _queue_tree(visit)}


async def nodes(visit: Visit) -> Data:
    capacity, cluster = await visit.trends.capacity(), visit.site.runtime.cluster
    now = visit.now

    def by_shrinks(member: Member) -> tuple[object, ...]:
        return -len(capacity.shrinks_of(member.record.name, now)), _by_name(member)

    def matches(member: Member) -> bool:
        record = member.record
        labels = (f"{key}={value}" for key, value in record.labels.items())
        words = (record.name, record.rack, cluster.members.state_of(member), *labels)
        return any(sought in word.lower() for word in words)

    sought, skipped = visit.text("find").strip().lower(), visit.number("page") * _NODE_PAGE
    found = [m for m in cluster.members.by_name.values() if not sought or matches(m)]
    orders = {"trouble": _by_trouble(visit), "shrinks": by_shrinks}
    found.sort(key=orders.get(visit.text("order"), _by_name))
    start, shown = _window_start(visit, capacity.total, now), found[skipped : skipped + _NODE_PAGE]
    return {
        "total": len(found),
        "page_size": _NODE_PAGE,
        "nodes": _node_cards(visit, capacity, shown, start, now),
    }


async def node(visit: Visit) -> Data:
    site, name, capacity = visit.site, visit.text("name"), await visit.trends.capacity()
    request = cluster_pb2.ExplainNodeRequest(node=name)
    reply = await visit.call("Cluster", site.cluster.ExplainNode, request)
    steps, now = capacity.by_node.get(name, StepSeries()), visit.now
    start, lives = _window_start(visit, steps, now), site.runtime.cluster.attempts.on(name)
    shrinks = capacity.shrinks_of(name, now)
    return {
        "node": node_status(reply.node),
        "reasons": list(reply.reasons),
        "chart": _chart(steps, site.sampler.used.of(name), start, now, _WIDE_POINTS),
        "shrinks": shrinks[::-1][:_FEW],
        "shrink_count": len(shrinks),
        "total": len(lives),
        "tasks": [live_task(visit, live) for live in heapq.nsmallest(PAGE, lives, _by_state)],
    }


async def queues(visit: Visit) -> Data:
    request = cluster_pb2.GetUsageRequest(since=visit.now - 7 * DAY_SECONDS)
    reply = await visit.call("Cluster", visit.site.cluster.GetUsage, request)
    shares, used = (
        {row.user: row.recent_share for row in reply.usage},
        defaultdict[str, float](float),
    )
    for row in reply.usage:
        used[row.user] += row.core_seconds
    users = [
        {"name": name, "core_seconds": used[name], "recent_share": shares[name]}
        for name in heapq.nlargest(PAGE, used, key=lambda name: (shares[name], used[name]))
    ]
    return {**await _queue_tree(visit), "users": users, "user_count": len(used)}


async def _queue_tree(visit: Visit) -> Data:
    request = cluster_pb2.ListQueuesRequest()
    reply = await visit.call("Cluster", visit.site.cluster.ListQueues, request)
    return {"queues": [queue_status(q, reply.order, reply.placement) for q in reply.queues]}


BY_PATH: dict[str, Callable[[Visit], Awaitable[Data]]] = {
    f"/page/{view.__name__}": view for view in (overview, nodes, node, queues, jobs, job, task)
}


def _window_start(visit: Visit, steps: StepSeries, now: float) -> float:
    """With no window asked for, an hour, or as much of it as there is history."""
    known = now - steps.times[0] if steps.times else 0
    return now - max(visit.number("window", DAY_SECONDS) or min(known, 3600), _LEAST_WINDOW_SECONDS)


def _chart(cores: StepSeries, used: StepSeries, start: float, end: float, points: int) -> Data:
    return {
        "start": start,
        "end": end,
        "cores": cores.lows(start, end, points),
        "used": used.at_ends(start, end, points),
    }


def _by_name(member: Member) -> tuple[object, ...]:
    # So that n2 comes before n10.
    name = member.record.name
    return name.rstrip("0123456789"), len(name), name


def _by_trouble(visit: Visit) -> Callable[[Member], tuple[object, ...]]:
    members = visit.site.runtime.cluster.members

    def key(member: Member) -> tuple[object, ...]:
        record, well = member.record, members.state_of(member) == "ready"
        return not member.node, well, record.millicores - record.peak_millicores, _by_name(member)

    return key


def _node_cards(
    visit: Visit, capacity: CapacityTrend, members: Iterable[Member], start: float, now: float
) -> list[Data]:
    cards: list[Data] = []
    for member in members:
        name = member.record.name
        cores = capacity.by_node.get(name, StepSeries())
        used = visit.site.sampler.used.of(name)
        status = node_status(node_to(visit.site.runtime.cluster, member, now))
        chart, shrinks = (
            _chart(cores, used, start, now, _NARROW_POINTS),
            capacity.shrinks_of(name, now),
        )
        cards.append({"node": status, "chart": chart, "shrink_count": len(shrinks)})
    return cards


def _by_state(live: LiveAttempt) -> tuple[object, ...]:
    return (
        live.task.state is not TaskState.SUSPENDED,
        live.task.job,
        live.task.stage,
        live.task.index,
    )
