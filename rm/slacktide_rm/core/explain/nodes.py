"""This module words the answer of `why --node`."""

from collections.abc import Iterator
from itertools import islice

from slacktide._formats.units import counted, format_duration
from slacktide.results import NodeState
from slacktide.spec import Checkpoint
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.explain import moves
from slacktide_rm.core.explain.advice import Asker, run
from slacktide_rm.core.explain.obstacles import Question, declined, in_words, reopen
from slacktide_rm.core.nodes.membership import Member
from slacktide_rm.core.phrases import amount, cores, some_of
from slacktide_rm.core.records import NodeRecord
from slacktide_scheduler.model.nodes import Node
from slacktide_scheduler.model.resources import CORES, SEATS

_JOBS_EXPLAINED = 10


def reasons(cluster: Cluster, member: Member, now: float, asker: Asker) -> list[str]:
    said = _state(cluster, member, now, asker)
    if member.node:
        said.append(moves.about_node(member.record))
    if remedy := reopen(member, asker):
        said.append(f"to let it take tasks, {remedy}")
    elif member.record.planned_end:
        said.append(f"to keep it, {asker.as_admin(run(f'undrain {member.record.name}'))}")
    return said


def _state(cluster: Cluster, member: Member, now: float, asker: Asker) -> list[str]:
    record, node = member.record, member.node
    state = cluster.members.state_of(member)
    if node is None:
        gone = f"it has been gone for {format_duration(now - (record.lost_at or now))}"
        return [gone, *_drains(record, now, has_tasks=False)]
    cluster.scheduler.settle(now)
    said = []
    if state is NodeState.SILENT:
        left = format_duration(max((cluster.members.lost_at.get(record.name) or now) - now, 0))
        said.append(f"its agent is not connected, and it counts as lost in {left}")
    said += _drains(record, now, has_tasks=bool(node.allocations))
    said += _quarantine(record, now)
    if node.allocations:
        said.append(_occupants(node, record.millicores))
    if not record.millicores:
        said.append("it has no cores at the moment")
    elif state is NodeState.READY and cluster.scheduler.nodes.free(node, CORES):
        said += _why_idle(cluster, node, now, asker)
    return said


def _drains(record: NodeRecord, now: float, *, has_tasks: bool) -> Iterator[str]:
    if eviction := record.eviction:
        yield f"it had an {eviction.reason}; it takes tasks again once that is over"
    if fault := record.fault:
        yield f"{fault.reason}; it takes tasks again once that is mended"
    if (end := record.end) and end.at > now:
        why = f" ({end.reason})" if end.reason else ""
        takes = (
            "is being emptied" if end.closed else "takes only tasks that will finish or can move"
        )
        yield f"it ends in {format_duration(end.at - now)}{why}, and {takes}"
    elif record.own_end:
        yield f"it has reached its end ({record.own_end.reason})"
    if drain := record.drain:
        why = f" ({drain.reason})" if drain.reason else ""
        yield f"it is drained{why}"
        if has_tasks and drain.deadline is not None and drain.deadline > now:
            yield f"tasks still there in {format_duration(drain.deadline - now)} are requeued"


def _quarantine(record: NodeRecord, now: float) -> Iterator[str]:
    if term := record.quarantined:
        yield f"it is quarantined: {term.reason}"
        yield f"it is tried again in {format_duration(max(term.until - now, 0))}"
    elif record.quarantine:
        yield "it is on probation after a quarantine, until a task succeeds there"


def _occupants(node: Node, millicores: int) -> str:
    allocations = node.allocations.values()
    used = sum(a.shape.millicores for a in allocations if not a.suspended)
    jobs = some_of(list(dict.fromkeys(a.job.id for a in allocations)))
    suspended = sum(a.suspended for a in allocations)
    return (
        f"it holds {counted(len(allocations), 'task')} of job {jobs}, using {cores(used)} of "
        f"{cores(millicores)}" + (f"; {suspended:,} suspended" if suspended else "")
    )


def _why_idle(cluster: Cluster, node: Node, now: float, asker: Asker) -> list[str]:
    idle = cores(cluster.scheduler.nodes.free(node, CORES))
    wanting = [job for job in cluster.scheduler.queues.root.jobs.values() if job.requests]
    if not wanting:
        return [f"it has {idle} free, and no task is waiting to start"]
    said = [f"it has {idle} free, which no waiting task can use"]
    for job in islice(wanting, _JOBS_EXPLAINED):
        manager = cluster.jobs.managers[job.id]
        stage = manager.stages[next(iter(job.requests)).stage]
        question = Question(cluster, manager, stage, asker, now)
        said.append(f"job {job.id}: {_why_not_here(node, question)}")
    if len(wanting) > _JOBS_EXPLAINED:
        said.append(f"and {counted(len(wanting) - _JOBS_EXPLAINED, 'more job')}")
    return said


def _why_not_here(node: Node, question: Question) -> str:
    scheduler, request = question.cluster.scheduler, question.stage.request
    if (until := question.manager.record.withheld_until) is not None:
        return f"it is not to begin for another {format_duration(max(until - question.now, 0))}"
    if not request.shape.allows(node.name):
        return "its choice of nodes leaves this one out"
    if scheduler.nodes.free(node, SEATS) < request.shape.seats:
        exclusive = request.shape.exclusive
        return "it needs a node to itself" if exclusive else "an exclusive task has this node"
    for name, value in request.shape.labels:
        if node.labels.get(name) != value:
            return f"it requires the label {name}={value}"
    for resource, wanted in request.shape.amounts:
        if (free := scheduler.nodes.free(node, resource)) < wanted:
            needs, has = amount(resource, wanted), amount(resource, free)
            return f"it needs {needs}, and the node has {has} free"
    if not scheduler.nodes.would_last(node, request):
        return "it might not finish before this node ends, and cannot move"
    if request.saved and not _may_restore(node, question):
        return "its checkpoint cannot be restored on this node"
    if node.name in request.refusals.get(None, ()):
        return declined([node.name], question).summary
    return in_words(scheduler.diagnose(request, question.now), question).summary


def _may_restore(node: Node, question: Question) -> bool:
    request = question.stage.request
    if question.stage.spec.checkpoint is Checkpoint.PROCESS and not node.checkpoints:
        return False
    return any(node.name not in request.refusals.get(index, ()) for index in request.saved)
