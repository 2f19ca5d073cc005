"""These are the data of the views of jobs and tasks. Every list is a page of a bounded size."""

from collections.abc import Sequence
from itertools import groupby

from slacktide._formats.indices import Indices
from slacktide._rpc.replies import explanation, job_status, read, task_status
from slacktide._rpc.specs import JOB_STATES, TASK_STATES
from slacktide.api.v1 import cluster_pb2, jobs_pb2
from slacktide.errors import InvalidInput, NotFound
from slacktide.results import JobForecast
from slacktide.spec import JobState, TaskState
from slacktide_jobmanager.records import Task
from slacktide_rm.access import callers
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.journal import Reader
from slacktide_rm.services import lookup, replies
from slacktide_rm.web.slurm_jobs import submitted_with_slurm
from slacktide_rm.web.visit import Data, Visit

PAGE = 50
# Of each kind: tasks that went wrong, and the others.
_EXPLANATIONS = 3
_LOG_BYTES = 200_000
_STREAMS = ("stdout", "stderr")
_UNDER_WAY = (TaskState.SUSPENDED, TaskState.RUNNING, TaskState.ASSIGNED)
_JOB_FILTERS = {
    "": (),
    "live": (JobState.PENDING, JobState.RUNNING),
    **{state.value: (state,) for state in JobState},
}
_TASK_FILTERS = {"": (), "placed": _UNDER_WAY, **{state.value: (state,) for state in TaskState}}


async def jobs(visit: Visit) -> Data:
    if (states := _JOB_FILTERS.get(visit.text("state"))) is None:
        raise InvalidInput("no job has such a state")
    request = jobs_pb2.ListJobsRequest(
        search=visit.text("find"),
        queue=visit.text("queue"),
        node=visit.text("node"),
        count=True,
        states=[JOB_STATES[state] for state in states],
        page_size=PAGE,
        page_token=visit.text("from"),
    )
    queues = await visit.call(
        "Cluster",
        visit.site.cluster.ListQueues,
        cluster_pb2.ListQueuesRequest(without_backlog=True),
    )
    return {**await list_jobs(visit, request), "queues": [queue.name for queue in queues.queues]}


async def job(visit: Visit) -> Data:
    service, number = visit.site.jobs, visit.number("job")
    found = await visit.call("Jobs", service.GetJob, jobs_pb2.GetJobRequest(job=number))
    stage_count, picked = len(found.stages), jobs_pb2.TaskFilter(stage=visit.text("stage"))
    counts = dict(next((s for s in found.stages if s.name == picked.stage), found).counts)
    del found.stages[2 * PAGE :]
    state = visit.text("state")
    # The first tasks of a long array ended long ago, and those with a place are the news.
    if not state and sum(counts.values()) > PAGE and counts.keys() & _UNDER_WAY:
        state = "placed"
    if (states := _TASK_FILTERS.get("" if state == "all" else state)) is None:
        raise InvalidInput("no task has such a state")
    if states and set(states) <= set(_UNDER_WAY):
        page = _placed_tasks(visit, number, picked.stage, states)
    else:
        page = await _stored_tasks(visit, number, picked, states)
    data = {
        "job": job_status(found),
        "slurm": await submitted_with_slurm(visit, found),
        "stage_count": stage_count,
        "state": state or "all",
        "counts": counts,
        "total": sum(n for each, n in counts.items() if not states or each in states),
    }
    return {**data, **page, **await _why(visit, number, picked)}


async def task(visit: Visit) -> Data:
    number = visit.number("job")
    picked = jobs_pb2.TaskFilter(stage=visit.text("stage"), tasks=str(visit.number("index")))
    page = await _stored_tasks(visit, number, picked, ())
    if not page["tasks"]:
        raise NotFound(f"job {number} has no such task")
    record = lookup.current_record(visit.site.runtime, number)
    found = await visit.call("Jobs", visit.site.jobs.GetJob, jobs_pb2.GetJobRequest(job=number))
    own_stage = [stage for stage in found.stages if picked.stage in ("", stage.name)][:1]
    del found.stages[:]
    found.stages.extend(own_stage)
    return {
        "job": job_status(found),
        "owns": callers.owns(visit.who, record),
        **page,
        **await _why(visit, number, picked),
    }


async def forecast(visit: Visit) -> Data:
    request = jobs_pb2.ForecastRequest(jobs=[visit.number("job")])
    reply = await visit.call("Jobs", visit.site.jobs.Forecast, request)
    return {"forecast": next((read(JobForecast, each) for each in reply.forecasts), None)}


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
        last_bytes=_LOG_BYTES,
    )
    reply = await visit.call("Jobs", visit.site.jobs.ReadLog, request)
    cursor = reply.cursor
    before = request.cursor if request.cursor.attempt == cursor.attempt else jobs_pb2.LogCursor()
    return {
        "skipped": {
            "stdout": cursor.stdout_offset - len(reply.stdout) > before.stdout_offset,
            "stderr": cursor.stderr_offset - len(reply.stderr) > before.stderr_offset,
        },
        "stdout": reply.stdout,
        "stderr": reply.stderr,
        "files": {
            stream: {"path": file.path, "node": file.node, "end": file.end, "trouble": file.trouble}
            for file in reply.files
            for stream in _STREAMS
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


async def list_jobs(visit: Visit, request: jobs_pb2.ListJobsRequest) -> Data:
    reply = await visit.call("Jobs", visit.site.jobs.ListJobs, request)
    return {
        "jobs": list(map(job_status, reply.jobs)),
        "total": reply.total,
        "newer": reply.newer,
        "previous": reply.previous_page_token,
        "next": reply.next_page_token,
    }


async def _why(visit: Visit, job: int, picked: jobs_pb2.TaskFilter) -> Data:
    request = jobs_pb2.ExplainRequest(job=job, filter=picked)
    reply = await visit.call("Jobs", visit.site.jobs.Explain, request)
    routine = (jobs_pb2.TASK_STATE_RUNNING, jobs_pb2.TASK_STATE_SUCCEEDED)
    telling = [why for why in reply.explanations if why.remedy or why.state not in routine]
    wrong = (jobs_pb2.TASK_STATE_FAILED, jobs_pb2.TASK_STATE_LOST)
    failures = [why for why in telling if why.state in wrong]
    others = [why for why in telling if why.state not in wrong]
    shown = failures[:_EXPLANATIONS] + others[:_EXPLANATIONS] or reply.explanations[:1]
    return {"why": list(map(explanation, shown)), "more_why": len(telling) > len(shown)}


def live_task(visit: Visit, live: LiveAttempt) -> Data:
    record = live.manager.record
    private = callers.owns(visit.who, record)
    message = replies.task_to(live.task, live.stage.spec.name, visit.now, private=private)
    if private and (sheet := live.stage.items.sheet):
        message.columns[:], message.cells[:] = sheet.columns, sheet.rows[live.task.index - 1]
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
        "tasks": [live_task(visit, live) for live in shown],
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
