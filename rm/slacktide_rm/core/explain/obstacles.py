"""This module words what holds a task back: the limit, its numbers, and what would lift it."""

from dataclasses import dataclass
from typing import assert_never

from slacktide._formats.units import counted, format_cores, format_duration
from slacktide_jobmanager.manager import JobManager
from slacktide_jobmanager.records import Reason
from slacktide_jobmanager.stage import Stage
from slacktide_rm.core.cluster import Cluster
from slacktide_rm.core.explain.advice import Asker, Verdict, Wait, advice_in, run, size_argument
from slacktide_rm.core.nodes.membership import Member
from slacktide_rm.core.phrases import amount, cores, some_of
from slacktide_scheduler.granted.node_reservations import Reservation
from slacktide_scheduler.model.queues import Limit
from slacktide_scheduler.model.resources import ALL_SEATS, CORES, MEMORY, SEATS
from slacktide_scheduler.model.work import NORMAL_PRIORITY, Allocation, BetterNodeWait, InputWait
from slacktide_scheduler.passes.preemption import may_reclaim
from slacktide_scheduler.reports import diagnosis
from slacktide_scheduler.settings import Fraction

# Advice to fit into the time that a node has left allows for the time that following it takes.
_SHORTER_BY = 0.8


@dataclass(frozen=True, slots=True)
class Question:
    """Somebody asks why the ready tasks of one stage have not started."""

    cluster: Cluster
    manager: JobManager
    stage: Stage
    asker: Asker
    now: float

    def prioritise(self, priority: int) -> str:
        return self.asker.prioritise(self.manager.record, self.manager.job.queue, priority)

    def release(self) -> str:
        return self.asker.release(self.manager.record, self.manager.job.queue)

    def submit_again(self, how: str) -> str:
        job = self.manager.record
        again = "start its program again" if job.managed else "submit it again"
        return self.asker.as_owner(job, f"{run(f'cancel {job.id}')} and {again} {how}")


def in_words(obstacle: diagnosis.Obstacle, question: Question) -> Verdict:
    asker, queue, now = question.asker, question.manager.job.queue, question.now
    match obstacle:
        case diagnosis.Held() if (job := question.manager.record).awaits_room and not job.held:
            summary = f"the server has no room for more of {job.user}'s files and records"
            # The shell adds the remedy, since only the journal knows what could be deleted.
            return Verdict(Reason.STORAGE, summary)
        case diagnosis.Held():
            return Verdict(Wait.HELD, "the job is on hold", question.release())
        case diagnosis.NoNodes():
            remedy = asker.as_admin("start `slacktide agent` on a machine")
            return Verdict(Wait.NO_NODES, "the cluster has no nodes", remedy)
        case diagnosis.NoSuchLabel(name, value):
            labels = question.stage.request.shape.labels
            flags = " ".join(f"--label {label}={wanted}" for label, wanted in labels)
            return Verdict(
                Wait.NO_SUCH_LABEL,
                f"it requires {name}={value}, and no node has all the labels that it requires",
                f"{question.submit_again(f'without --require {name}={value}')}; "
                f"or {asker.as_admin(f'start an agent with {flags}')}",
            )
        case diagnosis.NoSuchNode():
            return _no_such_node(obstacle, question)
        case diagnosis.TooLarge():
            return _too_large(obstacle, question)
        case diagnosis.NodesClosed(names):
            members = (question.cluster.members.by_name[name] for name in names)
            remedies = (reopen(member, asker) for member in members)
            return Verdict(
                Wait.NODES_AWAY,
                f"every suitable node is silent, draining, faulty or quarantined: {some_of(names)}",
                next(filter(None, remedies), "it starts when one is back, or another node joins"),
            )
        case diagnosis.NodesEnding():
            return _nodes_ending(obstacle, question)
        case diagnosis.NotAdmitted(ahead):
            return Verdict(
                Wait.MAX_ACTIVE_JOBS,
                f"queue {queue.name} has {counted(queue.active_jobs, 'active job')}, and allows "
                f"{queue.max_active_jobs:,}; {ahead:,} waiting will be admitted first",
                "it is admitted when others end; "
                f"or {asker.raise_setting('max_active_jobs', queue)}",
            )
        case Limit():
            return _limit(obstacle, question)
        case diagnosis.Declined(names):
            return declined(names, question)
        case diagnosis.NoRoom():
            return _no_room(obstacle, question)
        case diagnosis.TooFewNodes():
            return _too_few_nodes(obstacle, question)
        case diagnosis.NoRoomForGang():
            return _no_room_for_gang(obstacle, question)
        case Reservation(node=node, holder=holder, backfill_until=until):
            remedy = "it starts after that job's task has"
            if until > now:
                gap = format_duration(until - now)
                remedy += f"; only a task with an --estimate under {gap} may go before it"
            is_moving = isinstance(holder, Allocation) and holder.stopping
            why = "whose task is moving there" if is_moving else "which has waited longer"
            if (holder.request if isinstance(holder, Allocation) else holder).nodes > 1:
                why = "whose task needs several nodes at once"
            summary = f"the room on {node.name} is kept for job {holder.job.id}, {why}"
            return Verdict(Wait.RESERVATION, summary, remedy)
        case InputWait(until=until, network_load=load, holders=holders):
            threshold = question.cluster.scheduler.policy.locality_load
            return Verdict(
                Wait.LOCALITY,
                f"its input is on {some_of(holders)}, which has no room, and the network is "
                f"{load:.0%} loaded (the threshold is {threshold:.0%})",
                f"it starts there, or on any node in {format_duration(until - now)}",
            )
        case BetterNodeWait(node=name, since=since):
            left = format_duration(since + question.stage.request.estimate - now)
            return Verdict(
                Wait.BETTER_NODE,
                f"it should finish sooner by waiting for {name} than on any node that is free now",
                f"it starts there, or on any node in {left}; "
                f"or to start it now, {question.prioritise(NORMAL_PRIORITY + 1)}",
            )
        case diagnosis.Starting():
            return Verdict(Wait.STARTING, "a node has room, and it is about to start")
        case _:
            assert_never(obstacle)


def reopen(member: Member, asker: Asker) -> str:
    """What would let the node take tasks. Empty if it does, or if that is up to its provider."""
    record, steps = member.record, []
    if record.eviction or (record.own_end and record.own_end.closed):
        return ""
    if not member.listens:
        steps.append(f"start the agent of {record.name} again")
    if record.fault:
        steps.append(f"see to {record.name}, which says that {record.fault.reason}")
    if record.quarantined:
        steps.append(f"repair {record.name}")
    if record.drain or record.quarantined:
        steps.append(run(f"undrain {record.name}"))
    return asker.as_admin(", and ".join(steps)) if steps else ""


def declined(names: list[str], question: Question) -> Verdict:
    manager, stage = question.manager, question.stage
    if avoided := question.cluster.members.quarantines.avoided_by(manager, stage):
        return Verdict(
            Wait.NODE_DOUBTED,
            f"it is kept off {some_of(avoided)}, where tasks like it have been failing",
            "it starts when another node has room, which will show whether the node or the work "
            "fails",
        )
    summary = f"it has room on {some_of(names)}, but was declined there"
    remedy = "it starts when another node has room"
    if not question.asker.owns(manager.record):
        # What a node said may quote the job's paths.
        remedy += f"; or ask {manager.record.user}, who can see the cause"
    elif node := next((name for name in names if name in stage.declined_for), None):
        cause, advice = advice_in(stage.declined_for[node])
        summary += f"; {node} says: {cause}"
        remedy += f"; or {advice}. Once {node} can run it, {question.release()}"
    return Verdict(Reason.DECLINED, summary, remedy)


def limit_in_words(limit: Limit, asker: Asker) -> Verdict:
    used, allowed = amount(limit.resource, limit.used), amount(limit.resource, limit.allowed)
    queue = limit.queue
    if limit.kept_for is not None:
        whose = "" if limit.user is None else f"{limit.user} in "
        return Verdict(
            Wait.RESERVATION,
            f"{whose}queue {queue.name} uses {used} of a maximum of {allowed}, and the rest is "
            f"kept for job {limit.kept_for}, which has waited longer",
            "it starts after that job's task has",
        )
    if limit.user is None:
        return Verdict(
            Wait.QUEUE_MAX,
            f"queue {queue.name} uses {used}, and this would take it past its maximum of {allowed}",
            f"it starts when tasks in that queue end; or {asker.raise_setting('max', queue)}",
        )
    key = "user_max" if queue.user_caps.get(limit.resource) == limit.allowed else "user_min"
    return Verdict(
        Wait.USER_MAX,
        f"{limit.user} uses {used} in queue {queue.name}, where one user may have {allowed}",
        f"it starts when other tasks of {limit.user} end; or {asker.raise_setting(key, queue)}",
    )


def _limit(limit: Limit, question: Question) -> Verdict:
    shape, queue = question.stage.request.shape, limit.queue
    span = question.stage.request.nodes
    charged = question.cluster.scheduler.nodes.least_charged(shape).times(span)
    wanted = dict(charged.amounts)[limit.resource]
    whole_node = shape.exclusive and limit.resource == CORES
    note = "; an exclusive task counts for its whole node" if whole_node else ""
    if limit.user is not None or wanted <= limit.allowed:
        verdict = limit_in_words(limit, question.asker)
        return verdict._replace(summary=verdict.summary + note)
    grows = "it starts when the cluster grows" if isinstance(queue.settings.max, Fraction) else ""
    if span > 1 and (fewer := int(limit.allowed * span / wanted)):
        smaller = question.submit_again(f"with --nodes {fewer}")
    elif whole_node:
        smaller = question.submit_again("without --exclusive")
    else:
        smaller = _ask_for_less(limit.resource, int(limit.allowed / span), question)
    ways = grows, smaller, question.asker.raise_setting("max", queue)
    return Verdict(
        Wait.QUEUE_MAX,
        f"it needs {amount(limit.resource, wanted)}, which would take queue {queue.name} past its "
        f"maximum of {amount(limit.resource, limit.allowed)}{note}",
        "; or ".join(filter(None, ways)),
    )


def _nodes_ending(obstacle: diagnosis.NodesEnding, question: Question) -> Verdict:
    asker, request, name = question.asker, question.stage.request, obstacle.names[0]
    left = format_duration(obstacle.seconds_left)
    length = "its length is unknown"
    if request.estimate_known:
        length = f"it should take {format_duration(request.estimate)}"
    summary = f"{length}, and it cannot move from {name}, which stops its tasks in {left}"
    if len(obstacle.names) > 1:
        summary += f"; {some_of(obstacle.names[1:])} will end no later"
    ways = [
        "it starts when another node has room"
        if obstacle.has_others
        else asker.as_admin("start `slacktide agent` on a machine that stays")
    ]
    record = question.cluster.members.by_name[name].record
    if request.nodes == 1 and not record.own_end:
        ways.append(asker.as_admin(run(f"undrain {name}")))
    if request.nodes == 1 and (shorter := int(obstacle.seconds_left * _SHORTER_BY)):
        again = question.submit_again(f"with --estimate {format_duration(shorter)}")
        ways.append(f"if it needs no longer, {again}")
    return Verdict(Wait.NODE_ENDS, summary, "; or ".join(ways))


def _lighter_users(question: Question) -> str:
    """Says so if users who wait in its queue have used much less. Empty otherwise."""
    scheduler, job = question.cluster.scheduler, question.manager.job
    if not scheduler.policy.order.weighs_past_use or len(job.queue.waiting) < 2:
        return ""
    shares = scheduler.recent_shares(question.now)
    if not (lighter := diagnosis.lighter_users(job, shares)):
        return ""
    return (
        f"; {job.user} accounts for {shares[job.user]:.0%} of recent use, so the jobs of "
        f"{counted(lighter, 'lighter user')} may pass it"
    )


def _no_such_node(obstacle: diagnosis.NoSuchNode, question: Question) -> Verdict:
    labels = "".join(f" --label {k}={v}" for k, v in question.stage.request.shape.labels)
    if named := [name for name in obstacle.only if name not in obstacle.excluded]:
        summary = f"it may run only on {some_of(named)}, and no suitable node has that name"
        flag, node = "--nodelist", f"start an agent with --name {named[0]}{labels}"
    else:
        summary = f"it excludes {some_of(obstacle.excluded)}, and no other node suits it"
        flag = "--exclude"
        node = f"start an agent with{labels}" if labels else "start `slacktide agent` on another"
    ways = [question.submit_again(f"without {flag}")]
    # No new node helps a job that excludes all that it names.
    if named or not obstacle.only:
        ways.append(question.asker.as_admin(node))
    return Verdict(Wait.NO_SUCH_NODE, summary, "; or ".join(ways))


def _too_large(obstacle: diagnosis.TooLarge, question: Question) -> Verdict:
    resource = obstacle.resource
    wanted, most = amount(resource, obstacle.wanted), amount(resource, obstacle.most)
    if not obstacle.peak:
        return Verdict(
            Wait.NODES_SHRUNK,
            f"it needs {wanted}, and the largest suitable node has {most} at the moment",
            "it starts when a node grows back",
        )
    ways = (
        _ask_for_less(resource, obstacle.most, question),
        question.submit_again("without --nodelist")
        if question.stage.request.shape.only_nodes
        else question.asker.as_admin(f"add a node with {wanted}"),
    )
    return Verdict(
        Wait.TOO_LARGE,
        f"it needs {wanted}, and the most that any suitable node has had is {most}",
        "; or ".join(filter(None, ways)),
    )


def _ask_for_less(resource: str, most: int, question: Question) -> str:
    job, stage = question.manager.record, question.stage
    if resource not in (CORES, MEMORY):
        flag = f"--resource {resource}"
        return question.submit_again(f"with {flag}={most}" if most else f"without {flag}")
    if not most:
        return ""
    if job.managed:
        return question.submit_again(f"with at most {amount(resource, most)} for each task")
    size = format_cores(most) if resource == CORES else size_argument(most)
    picked = f"{job.id} --stage {stage.spec.name}" if len(question.manager.stages) > 1 else job.id
    action = run(f"update {picked} --{resource} {size}")
    return f"if less will do, {question.asker.as_owner(job, action)}"


def _no_room(obstacle: diagnosis.NoRoom, question: Question) -> Verdict:
    scheduler, now = question.cluster.scheduler, question.now
    resource, queue, policy = obstacle.resource, question.manager.job.queue, scheduler.policy
    suitable = f"the {counted(obstacle.nodes, 'node')} that could hold it"
    if resource != SEATS:
        summary = (
            f"it needs {amount(resource, obstacle.wanted)}, and the most free on any of "
            f"{suitable} is {amount(resource, obstacle.most_free)}"
        )
    elif obstacle.wanted == ALL_SEATS:
        summary = f"it needs a node to itself, and other tasks are on {suitable}"
    else:
        summary = "every node with room for it is held by an exclusive task"
    if obstacle.jobs_ahead:
        summary += f"; {counted(obstacle.jobs_ahead, 'job')} in queue {queue.name} will go first"
    summary += _lighter_users(question)
    remedy = "it starts when enough tasks end"
    if reservation := obstacle.reservation:
        remedy = f"{reservation.node.name} is reserved for it, and it starts when tasks there end"
    elif queue.deprived_since is not None and not may_reclaim(queue, policy, now):
        due = format_duration(max(queue.deprived_since + policy.reclaim_after_seconds - now, 0))
        guarantee = cores(queue.guarantee.get(CORES, 0))
        remedy += f"; in {due} queue {queue.name} may take back its guarantee of {guarantee}"
    elif priority := scheduler.priority_to_preempt(question.stage.request, now):
        remedy += f"; or to start it now in place of other work, {question.prioritise(priority)}"
    elif obstacle.jobs_ahead and (
        priority := diagnosis.priority_to_lead(question.manager.job, policy)
    ):
        remedy += f"; to put it first in its queue, {question.prioritise(priority)}"
    return Verdict(Wait.NO_ROOM, summary, remedy)


def _too_few_nodes(obstacle: diagnosis.TooFewNodes, question: Question) -> Verdict:
    spans = f"it spans {obstacle.wanted:,} nodes, and only {obstacle.most:,}"
    ways = [question.submit_again(f"with --nodes {obstacle.most}")]
    if obstacle.peak:
        more = counted(obstacle.wanted - obstacle.most, "more node")
        if not question.stage.request.shape.only_nodes:
            ways.append(question.asker.as_admin(f"add {more} like {obstacle.example}"))
        return Verdict(Wait.TOO_LARGE, f"{spans} could ever hold its part", "; or ".join(ways))
    summary = f"{spans} could hold its part at the moment"
    if obstacle.most + len(obstacle.closed) < obstacle.wanted:
        ways.insert(0, "it starts when enough nodes are back at their size")
        return Verdict(Wait.NODES_SHRUNK, summary, "; or ".join(ways))
    members = (question.cluster.members.by_name[name] for name in obstacle.closed)
    remedies = [remedy for member in members if (remedy := reopen(member, question.asker))]
    if remedies and obstacle.wanted - obstacle.most == 1:
        ways.insert(0, remedies[0])
    else:
        ways.insert(0, "it starts when enough are back, or other nodes join")
    away = f"silent, draining, faulty or quarantined: {some_of(obstacle.closed)}"
    return Verdict(Wait.NODES_AWAY, f"{summary}; others are {away}", "; or ".join(ways))


def _no_room_for_gang(obstacle: diagnosis.NoRoomForGang, question: Question) -> Verdict:
    request, now = question.stage.request, question.now
    summary = (
        f"it needs room on {obstacle.wanted:,} nodes at once, and has it on {obstacle.ready:,}"
    )
    remedy = "it starts when enough tasks end"
    if obstacle.gatherer is request:
        summary += f"; {some_of(obstacle.gathered)} are kept for it as they come free"
        if obstacle.ready_at > now:
            remedy += f", in about {format_duration(obstacle.ready_at - now)} by their estimates"
    elif obstacle.gatherer:
        summary += f"; job {obstacle.gatherer.job.id} is gathering nodes before it"
    if priority := question.cluster.scheduler.priority_to_preempt(request, now):
        remedy += f"; or to start it now in place of other work, {question.prioritise(priority)}"
    return Verdict(Wait.NO_ROOM, summary, remedy)
