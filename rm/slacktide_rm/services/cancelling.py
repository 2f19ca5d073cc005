"""This module cancels many jobs in one commit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from slacktide._formats.indices import Indices
from slacktide.api.v1 import jobs_pb2 as pb
from slacktide.spec import JobState
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_rm.access import callers
from slacktide_rm.core.jobs.registry import select_stages
from slacktide_rm.runtime import Runtime
from slacktide_rm.services import batches, lookup
from slacktide_scheduler.model.routing import Submitter

# Indices of tasks, by their job and the number of their stage.
_Placed = Mapping[tuple[int, int], Collection[int]]


async def cancel_many(
    runtime: Runtime, request: pb.CancelManyRequest, states: Collection[JobState], by: Submitter
) -> pb.CancelManyResponse:
    batches.check_count(len(request.jobs))
    placed = _placed_on(runtime, request.nodes) if request.nodes else None
    reply = pb.CancelManyResponse()
    with batches.until_refused(reply.jobs):
        for one in batches.for_one_turn(request.jobs):
            reply.jobs.add(tasks=_cancel(runtime, one, states, placed, by))
    await runtime.durable()
    return reply


def _placed_on(runtime: Runtime, nodes: Iterable[str]) -> _Placed:
    placed = defaultdict(set)
    for node in set(nodes):
        for live in runtime.cluster.attempts.on(node):
            placed[live.task.job, live.task.stage].add(live.task.index)
    return placed


def _cancel(
    runtime: Runtime,
    request: pb.CancelRequest,
    states: Collection[JobState],
    placed: _Placed | None,
    by: Submitter,
) -> int:
    among, stage = ALL_TASKS, request.filter.stage
    if request.filter.tasks:
        with runtime.reader.one_moment() as reader:
            among = lookup.picked_tasks(reader, request.job, stage, request.filter.tasks)
    record = lookup.current_record(runtime, request.job)
    callers.check_controls(by, record, runtime.cluster.scheduler.queues, "cancel")
    if record.state.ended or (states and record.state not in states):
        return 0
    with runtime.event() as cluster:
        manager, now = cluster.jobs.managers[request.job], runtime.now()
        if placed is None:
            return cluster.jobs.cancel(manager, stage, among, by.name, now)
        tasks = 0
        for each in select_stages(manager, stage):
            there = placed.get((record.id, each.record.number), ())
            if indices := sorted(index for index in there if index in among):
                chosen = Indices.of(indices)
                tasks += cluster.jobs.cancel(manager, each.spec.name, chosen, by.name, now)
        return tasks
