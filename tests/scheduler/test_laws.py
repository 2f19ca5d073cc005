"""The laws of docs/scheduling.md that hold at every moment, on random clusters and events."""

import math
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slacktide.spec import Checkpoint
from slacktide_scheduler.decisions import Grant, Preempt, ResumeTask
from slacktide_scheduler.granted.node_reservations import Reservation
from slacktide_scheduler.model.queues import Limit
from slacktide_scheduler.model.resources import CORES, MEMORY
from slacktide_scheduler.model.work import BetterNodeWait, InputWait
from slacktide_scheduler.passes import run
from slacktide_scheduler.reports.diagnosis import Declined, NoRoom, NotAdmitted, Starting, diagnose
from slacktide_scheduler.settings import Absolute, Fraction, Order, Policy, QueueSettings, Weight
from tests import strategies
from tests.strategies import PICK, PRIORITIES, STAGE_FIELDS, USERS, examples, one_of, pick
from tests.virtual import VirtualCluster, cluster_of, stage

pytestmark = pytest.mark.usefixtures("each_cluster_size")

# Tasks as short as this form convoys.
TINY = 0.01


@st.composite
def stages_that_may_move(draw):
    fields, checkpoint = (
        draw(STAGE_FIELDS),
        draw(one_of(None, None, *Checkpoint, Checkpoint.PROCESS)),
    )
    if not (checkpoint is Checkpoint.SELF and fields["at_most_once"]):
        fields["checkpoint"] = checkpoint
    return fields


SUBMIT = st.tuples(
    st.just("submit"),
    st.lists(stages_that_may_move(), min_size=1, max_size=2),
    PICK,
    USERS,
    PRIORITIES,
    one_of(20, 3, 200),
    one_of(1, 1, 3),
)
EVENTS = st.lists(
    st.one_of(
        SUBMIT,
        SUBMIT.map(tuple),
        st.tuples(st.just("burst"), one_of(1, 1, 8, 24), PICK, USERS, PRIORITIES),
        st.tuples(st.just("advance"), one_of(1, 7, 16, 70, TINY)),
        st.tuples(st.just("resize"), PICK, one_of(4, 0, 1, 2, 8)),
        st.tuples(st.just("prioritise"), PICK, PRIORITIES),
        st.tuples(st.just("saves"), PICK, one_of(5, 0), one_of("", "", "it has a socket")),
    ),
    min_size=6,
    max_size=20,
)
SCENARIOS = st.tuples(strategies.policies(), strategies.NODES, EVENTS)
# Every law is also tried on this: a convoy meets urgent work, a shrink and a change of priority.
CONVOYS = (
    Policy(queues=(QueueSettings(name="a"), QueueSettings(name="b"))),
    [{"cores": 2}],
    [
        ("burst", 30, 0, "ann", 3),
        ("submit", [{}], 1, "bob", 5, 3, 1),
        ("advance", TINY),
        ("resize", 0, 1),
        ("resize", 0, 4),
        ("burst", 30, 1, "cy", 3),
        ("prioritise", 0, 4),
        ("advance", 7),
    ],
)


def play(scenario, *, each_pass=None, once_settled=None):
    policy, nodes, events = scenario
    cluster = VirtualCluster(policy)
    if each_pass:
        cluster.on_pass = lambda decisions: each_pass(cluster, decisions)
    for number, node in enumerate(nodes):
        cluster.add_node(f"n{number}", checkpoint_obstacle="no CRIU" * (number == 2), **node)
    for event in events:
        match event:
            case "submit", fields, queue, user, priority, takes, copies:
                stages = [stage(f"s{number}", **each) for number, each in enumerate(fields)]
                queue = pick(strategies.leaves(policy.queues), queue)
                with cluster.at_once():
                    for _ in range(copies):
                        cluster.submit(
                            *stages, queue=queue, user=user, priority=priority, takes=takes
                        )
            case "burst", tasks, queue, user, priority:
                queue = pick(strategies.leaves(policy.queues), queue)
                cluster.submit(tasks=tasks, queue=queue, user=user, priority=priority, takes=TINY)
                # The next event meets its convoys under way.
                cluster.advance(4.5 * TINY)
            case "advance", seconds:
                cluster.advance(seconds)
            case "resize", node, cores:
                cluster.resize(pick(cluster.agents, node), cores)
            case "saves", node, seconds, failure:
                agent = cluster.agents[pick(cluster.agents, node)]
                agent.save_seconds, agent.save_failure = seconds, failure
            case "prioritise", job, priority if cluster.core.jobs.managers:
                cluster.prioritise(pick(cluster.core.jobs.managers, job), priority)
        if once_settled:
            once_settled(cluster)
    return cluster


# What follows judges by the settings and the nodes, and not by the scheduler's own sums.


def offered(agent):
    capacity = agent.hello.capacity
    return {CORES: capacity.millicores, MEMORY: capacity.memory_bytes, **agent.hello.resources}


def part_of(whole, part):
    if isinstance(part, Fraction):
        return {resource: amount * part.value for resource, amount in whole.items()}
    fixed = {CORES: part.millicores, MEMORY: part.memory_bytes, **dict(part.named)}
    return {name: min(amount, fixed.get(name) or math.inf) for name, amount in whole.items()}


def maxima(cluster, job):
    """The settings and maximum of the job's queue and each one above, from the top."""
    maximum = sum((Counter(offered(agent)) for agent in cluster.agents.values()), Counter())
    level = cluster.policy.queues
    while level:
        queue = next(q for q in level if f"{job.queue.name}.".startswith(f"{q.name}."))
        maximum, level = part_of(maximum, queue.max), queue.children
        yield queue, maximum


def held(cluster, *, queue=None, user=None, node=None, running_only=False):
    total = Counter()
    for live in cluster.core.attempts.by_id.values():
        allocation, job = live.allocation, live.allocation.job
        inside = queue is None or f"{job.queue.name}.".startswith(f"{queue}.")
        mine = user in (None, job.user) and node in (None, allocation.node.name)
        if inside and mine and allocation in cluster.scheduler_state.allocations:
            kept = () if running_only else allocation.shape.kept
            amounts = dict(kept if allocation.suspended else allocation.shape.amounts)
            if node is None and not allocation.suspended:
                amounts = dict(charged(cluster.agents[allocation.node.name], allocation.shape))
            total.update(amounts)
    return total


def charged(agent, shape):
    """What a running task counts for in its queue."""
    return [(CORES, offered(agent)[CORES]), *shape.kept] if shape.exclusive else shape.amounts


def within(used, amounts, most):
    return all(used[name] + amount <= most.get(name, 0) + 1e-3 for name, amount in amounts)


def may_take(cluster, job, amounts):
    limits = list(maxima(cluster, job))
    if not all(within(held(cluster, queue=queue.name), amounts, most) for queue, most in limits):
        return False
    leaf, most = limits[-1]
    mine = held(cluster, queue=leaf.name, user=job.user)
    return not mine[CORES] or within(mine, amounts, part_of(most, leaf.user_max))


def has_room(agent, shape):
    labelled = dict(shape.labels).items() <= agent.hello.labels.items()
    return labelled and agent.suits(shape) and agent.has_room_for(shape.amounts)


def ready_requests(cluster):
    managers = cluster.core.jobs.managers.values()
    return [stage.request for manager in managers for stage in manager.stages if stage.ready]


def check_maxima(cluster, decisions):
    for decision in decisions:
        if isinstance(decision, Grant | ResumeTask) and not decision.allocation.suspended:
            allocation, job = decision.allocation, decision.allocation.job
            if allocation.shape.exclusive and isinstance(decision, ResumeTask):
                continue
            taken = allocation.shape.amounts if isinstance(decision, Grant) else [(CORES, 0)]
            nothing_more = [(name, 0) for name, _ in taken]
            node = allocation.node.name
            assert within(held(cluster, node=node), nothing_more, offered(cluster.agents[node]))
            for queue, most in maxima(cluster, job):
                if queue.max != Fraction(1) and isinstance(queue.max, Fraction):
                    assert within(held(cluster, queue=queue.name), nothing_more, most)
                elif isinstance(queue.max, Absolute):
                    most = part_of(dict.fromkeys(most, math.inf), queue.max)
                    assert within(held(cluster, queue=queue.name), nothing_more, most)


@settings(max_examples=examples(20))
@example(scenario=CONVOYS)
@given(SCENARIOS)
def test_no_grant_or_resume_takes_a_node_or_queue_past_its_maximum(scenario):
    play(scenario, each_pass=check_maxima)


def check_what_runs_is_counted(cluster):
    for name, agent in cluster.agents.items():
        # A task that is being saved holds its cores, and does not run.
        if agent.node.is_saving:
            continue
        running = sum(p.amount(CORES) for p in agent.processes.values() if p.running)
        assert running == held(cluster, node=name)[CORES] <= offered(agent)[CORES]


@settings(max_examples=examples(10))
@example(scenario=CONVOYS)
@given(SCENARIOS)
def test_the_scheduler_counts_just_the_cores_that_run_even_in_a_convoy(scenario):
    play(scenario, once_settled=check_what_runs_is_counted)


def test_the_laws_meet_convoys():
    waiting = []
    cluster = play(CONVOYS, once_settled=lambda c: waiting.append(len(c.core.attempts.followers)))
    assert waiting[0] > 0
    assert cluster.agents["n0"].followers_started > 0
    assert all(job.state == "succeeded" for job in cluster.jobs.values())


def check_choices_of_nodes(cluster, _):
    for node in cluster.scheduler_state.nodes.by_name.values():
        for attempt in node.allocations:
            spec = cluster.core.attempts.by_id[attempt].stage.spec
            assert node.name in (spec.only_nodes or [node.name])
            assert node.name not in spec.exclude_nodes
            if spec.checkpoint is Checkpoint.PROCESS and node.allocations[attempt].kept_seconds:
                assert not cluster.agents[node.name].hello.checkpoint_obstacle
            assert len(node.allocations) == 1 or not spec.exclusive


@settings(max_examples=examples(15))
@example(scenario=CONVOYS)
@given(SCENARIOS)
def test_a_task_is_only_on_a_node_that_it_allows_and_alone_there_if_exclusive(scenario):
    play(scenario, each_pass=check_choices_of_nodes)


def is_held_back_for_others(obstacle, job):
    """By `user_min`, or for a starved task."""
    settings = job.queue.settings
    if isinstance(obstacle, Limit):
        return obstacle.kept_for or (obstacle.user and settings.user_min < 1)
    return isinstance(obstacle, NotAdmitted) and job.queue.active_jobs >= settings.max_active_jobs


def check_nothing_idles(cluster):
    # A node counts the room of a task that is being saved as free, and the server does not.
    if any(agent.node.is_saving for agent in cluster.agents.values()):
        return
    for request in ready_requests(cluster):
        job, shape = request.job, request.shape
        obstacle = diagnose(cluster.scheduler_state, request, cluster.now)
        fits = [agent for agent in cluster.agents.values() if has_room(agent, shape)]
        needs_criu = request.saving == "process" and len(request.saved) == request.count
        if needs_criu:
            fits = [agent for agent in fits if not agent.hello.checkpoint_obstacle]
        assert not isinstance(obstacle, Starting)
        assert needs_criu or not isinstance(obstacle, Declined)
        assert shape.exclusive or not (fits and isinstance(obstacle, NoRoom))
        if any(may_take(cluster, job, charged(agent, shape)) for agent in fits):
            waits = isinstance(obstacle, Reservation | InputWait | BetterNodeWait)
            assert waits or is_held_back_for_others(obstacle, job), obstacle
    for name, process in cluster.processes():
        job, cores = cluster.manager(process.launch.job).job, [(CORES, process.amount(CORES))]
        if not process.running and job.queue.settings.user_min == 1:
            assert not (cluster.agents[name].has_room_for(cores) and may_take(cluster, job, cores))


@pytest.mark.parametrize("jobs_per_pass", [run.MAX_JOBS_SKIPPED, 2])
@settings(max_examples=examples(20))
@example(scenario=CONVOYS)
@given(SCENARIOS)
def test_no_core_idles_while_a_task_fits_except_for_a_named_reason(jobs_per_pass, scenario):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "MAX_JOBS_SKIPPED", jobs_per_pass)
        play(scenario, once_settled=check_nothing_idles)


def test_a_task_is_found_behind_more_jobs_than_one_pass_looks_at():
    cluster = cluster_of(4)
    blocker = cluster.submit(cores=3)
    with cluster.at_once():
        for number in range(2 * run.MAX_JOBS_SKIPPED):
            cluster.submit(cores=2 + number / 1000, estimate=1)
        last = cluster.submit(estimate=1000)
    assert cluster.granted() == [blocker, last]


def check_preemptions(cluster, decisions):
    victims = []
    for decision in decisions:
        if isinstance(decision, Preempt):
            victims.append(decision)
        elif victims:
            assert isinstance(decision, Grant)
            check_victims(cluster, victims, decision.allocation)
            victims = []
    assert not victims


def check_victims(cluster, victims, started):
    for victim in victims:
        job, asker = victim.allocation.job, victim.by
        assert (started.job, started.node) == (asker, victim.allocation.node)
        assert job is not asker
        assert job.queue.settings.preemptible
        assert not (victim.stop and victim.allocation.request.at_most_once)
        if victim.reclaim:
            assert job.queue is not asker.queue
            assert job.priority <= asker.priority
        else:
            assert cluster.policy.order is Order.SHORT_FIRST
            assert job.priority < asker.priority >= 3


@settings(max_examples=examples(20))
@example(scenario=CONVOYS)
@given(SCENARIOS)
def test_preemption_starts_a_task_and_spares_the_asker_and_higher_priorities(scenario):
    play(scenario, each_pass=check_preemptions)


@settings(max_examples=examples(25))
@example(scenario=CONVOYS)
@given(SCENARIOS)
def test_preemption_settles(scenario):
    """With no task ending, it stops of its own accord and stays stopped."""
    clusters = []
    play(scenario, once_settled=clusters.append)
    cluster = clusters[0]
    cluster.durations.clear()
    for _ in range(60):
        before = len(cluster.decisions)
        cluster.advance(200)
        if not any(isinstance(decision, Preempt) for decision in cluster.decisions[before:]):
            return
    pytest.fail("tasks are still being preempted")


def check_reclaims(cluster, decisions):
    reclaimed = [d for d in decisions if isinstance(d, Preempt) and d.reclaim]
    # Priority may take a queue below its guarantee, later in the same pass.
    if any(isinstance(d, Preempt) and not d.reclaim for d in decisions):
        return
    for decision in reclaimed:
        for queue in set(decision.allocation.job.queue.lineage) - set(decision.by.queue.lineage):
            running = held(cluster, queue=queue.name, running_only=True)
            guarantee = queue.guarantee
            assert not any(guarantee.values()) or any(
                0 < running[name] >= amount - 1e-3 for name, amount in guarantee.items()
            )


@settings(max_examples=examples(20))
@example(scenario=CONVOYS)
@given(
    st.tuples(strategies.policies([Order.SHORT_FIRST, Order.CAPACITY]), strategies.NODES, EVENTS)
)
def test_a_reclaim_never_pushes_a_queue_below_its_guarantee(scenario):
    play(scenario, each_pass=check_reclaims)


@st.composite
def whole_core_trees(draw):
    """Queues whose guarantees are whole cores, however they are written, and those numbers."""
    groups = draw(
        st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=2), min_size=2, max_size=3)
    )
    total = sum(map(sum, groups))

    def shares(parts):
        form = draw(
            one_of(Weight, lambda n: Fraction(n / sum(parts)), lambda n: Absolute(n * 1000))
        )
        return [form(part) for part in parts]

    top, owed = [], {}
    for name, group, share in zip("abc", groups, shares([*map(sum, groups)]), strict=False):
        names = [f"{name}.{name}{number}" for number in range(len(group))]
        owed |= zip(names, group, strict=True)
        children = tuple(
            QueueSettings(name=child, share=part)
            for child, part in zip(names, shares(group), strict=True)
        )
        maximum = draw(one_of(Fraction(1), Absolute(sum(group) * 1000)))
        top.append(QueueSettings(name=name, share=share, max=maximum, children=children))
    first = draw(st.integers(1, total))
    return tuple(top), owed, [first, total - first]


@settings(max_examples=examples(15))
@given(whole_core_trees(), one_of(Order.SHORT_FIRST, Order.CAPACITY), st.data())
def test_a_queue_has_its_guarantee_back_after_the_grace_time(tree, order, data):
    queues, owed, cores = tree
    policy = Policy(queues=queues, order=order, memory_bytes_per_core=1)
    cluster = cluster_of(*cores, policy=policy)
    jobs = {}
    for queue in data.draw(st.permutations(list(owed))):
        jobs[queue] = cluster.submit(tasks=40, queue=queue, user=data.draw(USERS))
        cluster.advance(policy.reclaim_after_seconds)
        assert all(cluster.running(job) >= owed[name] for name, job in jobs.items())
