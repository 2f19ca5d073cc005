"""These are the data of each of the page's views. Every list is a page of a bounded size."""

import heapq
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import groupby, islice, pairwise

from slacktide._formats.indices import Indices
from slacktide._rpc.replies import explanation, job_status, node_status, queue_status, task_status
from slacktide._rpc.specs import JOB_STATES, TASK_STATES
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.errors import InvalidInput, NotFound
from slacktide.spec import JobState, TaskState
from slacktide_jobmanager.records import Task
from slacktide_rm.access import callers
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.nodes.membership import Member
from slacktide_rm.journal import Reader
from slacktide_rm.services import lookup, replies
from slacktide_rm.services.cluster import node_to
from slacktide_rm.web.series import StepSeries
from slacktide_rm.web.trends import DAY_SECONDS, CapacityTrend, Shrink
from slacktide_rm.web.visit import Visit

Data = dict[str, object]

PAGE = 50
_NODE_PAGE = 24
_FEW = 6
_EXPLANATIONS = 3
_WIDE_POINTS, _NARROW_POINTS = 300, 100
_LEAST_WINDOW_SECONDS = 60
_UNDER_WAY = (TaskState.SUSPENDED, TaskState.RUNNING, TaskState.ASSIGNED)
_JOB_FILTERS = {
    "": (),
    "live": (JobState.PENDING, JobState.RUNNING),
    **{state.value: (state,) for state in JobState},
}
_TASK_FILTERS = {"": (), "placed": _UNDER_WAY, **{state.value: (state,) for state in TaskState}}


async def overview(visit: Visit) -> Data:
    capacity, savings = await visit.trends.capacity(), await visit.trends.savings()
    cluster, now = visit.site.runtime.cluster, visit.now
    members, table = cluster.members.by_name.values(), cluster.scheduler.nodes
    lives = cluster.attempts.by_id.values()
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
        "suspended": [_live_task(visit, live) for live in latest],
        "live_jobs": len(cluster.jobs.managers),
        "savings": savings,
        "chart": _chart(capacity.total, visit.site.used.total, start, now, _WIDE_POINTS),
        "shrinks": list(islice(reversed(capacity.shrinks), _FEW)),
        "nodes": _node_cards(visit, capacity, sorted(shown, key=_by_name), start, now),
    }
    recent = await _list_jobs(visit, jobs_pb2.ListJobsRequest(page_size=_FEW))
    return {**data, **recent, **await queues(visit)}


async def nodes(visit: Visit) -> Data:
    capacity, cluster = await visit.trends.capacity(), visit.site.runtime.cluster
    now = visit.now

    def by_shrinks(member: Member) -> tuple[object, ...]:
        rate = cluster.scheduler.nodes.shrinks_per_day(member.node, now)
        return -(rate or 0), member.record.name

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
    recent = pairwise(zip(steps.times[-200:], steps.millicores[-200:], strict=True))
    falls = [Shrink(at, name, a / 1000, b / 1000) for (_, a), (at, b) in recent if b < a]
    return {
        "node": node_status(reply.node),
        "reasons": list(reply.reasons),
        "chart": _chart(steps, site.used.by_node.get(name, StepSeries()), start, now, _WIDE_POINTS),
        "shrinks": falls[::-1][:_FEW],
        "total": len(lives),
        "tasks": [_live_task(visit, live) for live in heapq.nsmallest(PAGE, lives, _by_state)],
    }


async def queues(visit: Visit) -> Data:
    request = cluster_pb2.ListQueuesRequest()
    reply = await visit.call("Cluster", visit.site.cluster.ListQueues, request)
    return {"queues": [queue_status(q, reply.order, reply.placement) for q in reply.queues]}


async def jobs(visit: Visit) -> Data:
    if (states := _JOB_FILTERS.get(visit.text("state"))) is None:
        raise InvalidInput("no job has such a state")
    request = jobs_pb2.ListJobsRequest(
        user=visit.text("user").strip(),
        states=[JOB_STATES[state] for state in states],
        page_size=PAGE,
        page_token=visit.text("from"),
    )
    return await _list_jobs(visit, request)


async def job(visit: Visit) -> Data:
    service, number = visit.site.jobs, visit.number("job")
    found = await visit.call("Jobs", service.GetJob, jobs_pb2.GetJobRequest(job=number))
    stage_count, picked = len(found.stages), jobs_pb2.TaskFilter(stage=visit.text("stage"))
    del found.stages[2 * PAGE :]
    state = visit.text("state")
    # The first tasks of a long array ended long ago, and those with a place are the news.
    if not state and sum(found.counts.values()) > PAGE and found.counts.keys() & _UNDER_WAY:
        state = "placed"
    if (states := _TASK_FILTERS.get("" if state == "all" else state)) is None:
        raise InvalidInput("no task has such a state")
    if states and set(states) <= set(_UNDER_WAY):
        page = _placed_tasks(visit, number, picked.stage, states)
    else:
        page = await _stored_tasks(visit, number, picked, states)
    data = {"job": job_status(found), "stage_count": stage_count, "state": state or "all"}
    return {**data, **page, **await _why(visit, number, picked)}


async def task(visit: Visit) -> Data:
    number = visit.number("job")
    picked = jobs_pb2.TaskFilter(stage=visit.text("stage"), tasks=str(visit.number("index")))
    page = await _stored_tasks(visit, number, picked, ())
    if not page["tasks"]:
        raise NotFound(f"job {number} has no such task")
    record = lookup.current_record(visit.site.runtime, number)
    return {
        "job": job_status(replies.job_to(record)),
        "owns": callers.owns(visit.who, record),
        **page,
        **await _why(visit, number, picked),
    }


async def log(visit: Visit) -> Data:
    request = jobs_pb2.ReadLogRequest(
        job=visit.number("job"),
        stage=visit.text("stage"),
        index=visit.number("index"),
        attempt=visit.number("attempt", 2**31),
        cursor=jobs_pb2.LogCursor(
            attempt=visit.number("of", 2**31),
            stdout_offset=visit.number("stdout"),
            stderr_offset=visit.number("stderr"),
        ),
        file_ends=True,
    )
    reply = await visit.call("Jobs", visit.site.jobs.ReadLog, request)
    cursor = reply.cursor
    return {
        "stdout": reply.stdout,
        "stderr": reply.stderr,
        "files": {
            stream: {"path": file.path, "node": file.node, "end": file.end, "trouble": file.trouble}
            for file in reply.files
            for stream in ("stdout", "stderr")
            if getattr(file, stream)
        },
        "note": reply.note,
        "lost": reply.lost,
        "complete": reply.complete,
        "cursor": {
            "of": cursor.attempt,
            "stdout": cursor.stdout_offset,
            "stderr": cursor.stderr_offset,
        },
    }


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
        used = visit.site.used.by_node.get(name, StepSeries())
        status = node_status(node_to(visit.site.runtime.cluster, member, now))
        cards.append({"node": status, "chart": _chart(cores, used, start, now, _NARROW_POINTS)})
    return cards


async def _list_jobs(visit: Visit, request: jobs_pb2.ListJobsRequest) -> Data:
    reply = await visit.call("Jobs", visit.site.jobs.ListJobs, request)
    return {"jobs": list(map(job_status, reply.jobs)), "next": reply.next_page_token}


async def _why(visit: Visit, job: int, picked: jobs_pb2.TaskFilter) -> Data:
    request = jobs_pb2.ExplainRequest(job=job, filter=picked)
    reply = await visit.call("Jobs", visit.site.jobs.Explain, request)
    routine = (jobs_pb2.TASK_STATE_RUNNING, jobs_pb2.TASK_STATE_SUCCEEDED)
    telling = [why for why in reply.explanations if why.remedy or why.state not in routine]
    shown = telling[:_EXPLANATIONS] or reply.explanations[:1]
    return {"why": list(map(explanation, shown)), "more_why": len(telling) > len(shown)}


def _by_state(live: LiveAttempt) -> tuple[object, ...]:
    return (
        live.task.state is not TaskState.SUSPENDED,
        live.task.job,
        live.task.stage,
        live.task.index,
    )


def _live_task(visit: Visit, live: LiveAttempt) -> Data:
    record = live.manager.record
    private = callers.owns(visit.who, record)
    message = replies.task_to(live.task, live.stage.spec.name, visit.now, private=private)
    return {"job": record.id, "job_name": record.name, **_task_row(message, live.task)}


def _task_row(message: jobs_pb2.Task, task: Task | None) -> Data:
    """A timeline has times and states only. Their causes may quote a command."""
    timeline = [(step.at, step.state) for step in task.story] if task else []
    return {"task": task_status(message), "timeline": timeline}


def _placed_tasks(visit: Visit, job: int, stage: str, states: Sequence[TaskState]) -> Data:
    """From the core, since the journal would pass over every task that has ended to find them."""
    cluster = visit.site.runtime.cluster
    manager = cluster.jobs.managers.get(job)
    stages = [s for s in manager.stages if stage in ("", s.spec.name)] if manager else []
    [skipped] = lookup.page_numbers(visit.text("from"), 1)
    tasks = [task for s in stages for task in s.placed.values() if task.state in states]
    tasks.sort(key=lambda task: (task.state is not TaskState.SUSPENDED, task.stage, task.index))
    shown = cluster.attempts.of(tasks[skipped : skipped + PAGE])
    return {
        "tasks": [_live_task(visit, live) for live in shown],
        "next": str(skipped + PAGE) if len(tasks) > skipped + PAGE else "",
    }


async def _stored_tasks(
    visit: Visit, job: int, picked: jobs_pb2.TaskFilter, states: Sequence[TaskState]
) -> Data:
    request = jobs_pb2.ListTasksRequest(
        job=job,
        filter=picked,
        states=[TASK_STATES[state] for state in states],
        page_size=PAGE,
        page_token=visit.text("from"),
    )
    reply = await visit.call("Jobs", visit.site.jobs.ListTasks, request)

    def with_timelines(reader: Reader) -> list[Data]:
        rows: list[Data] = []
        for name, group in groupby(reply.tasks, lambda message: message.stage):
            messages, [stage] = list(group), lookup.stages_named(reader, job, name)
            among = Indices.of(message.index for message in messages)
            stored = {task.index: task for task in reader.placed_tasks(stage, among, (), PAGE)}
            rows += ({"job": job, **_task_row(m, stored.get(m.index))} for m in messages)
        return rows

    return {"tasks": await visit.site.runtime.read(with_timelines), "next": reply.next_page_token}
