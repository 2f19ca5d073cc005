"""The laws of docs/scheduling.md on random clusters where some tasks span nodes."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slacktide.spec import Checkpoint
from slacktide_scheduler.decisions import Grant, Ground, Preempt
from slacktide_scheduler.model.resources import CORES
from slacktide_scheduler.reports.diagnosis import NoRoomForGang, Starting, diagnose
from slacktide_scheduler.settings import Fraction, Policy
from tests import strategies
from tests.scheduler import test_laws as laws
from tests.strategies import PICK, PRIORITIES, STAGE_FIELDS, USERS, examples, one_of
from tests.virtual import GIB, cluster_of

pytestmark = pytest.mark.usefixtures("each_cluster_size")


@st.composite
def stages(draw):
    fields = draw(STAGE_FIELDS) | {
        "nodes": draw(one_of(2, 1, 2, 3)),
        "tasks": draw(one_of(1, 1, 2, 4)),
        "estimate": draw(one_of(5, None, 20, 100, 4000)),
        "only_nodes": (),
    }
    if not fields["at_most_once"]:
        fields["checkpoint"] = draw(one_of(None, None, Checkpoint.SELF))
    return fields


SUBMIT = st.tuples(
    st.just("submit"),
    st.lists(stages(), min_size=1, max_size=2),
    PICK,
    USERS,
    st.one_of(st.just(3), PRIORITIES),
    one_of(20, 3, 200),
    one_of(1, 1, 2),
)
EVENTS = st.lists(
    st.one_of(
        SUBMIT,
        SUBMIT.map(tuple),
        st.tuples(st.just("advance"), one_of(1, 7, 16, 70)),
        st.tuples(st.just("resize"), PICK, one_of(4, 0, 1, 2, 8)),
        st.tuples(st.just("prioritise"), PICK, PRIORITIES),
    ),
    min_size=6,
    max_size=14,
)
NODES = st.builds(lambda some: [*some, {"cores": 4}, {"cores": 2}], strategies.NODES)
SCENARIOS = st.tuples(strategies.policies(), NODES, EVENTS)


def gangs_of(cluster):
    allocations = (live.allocation for live in cluster.core.attempts.by_id.values())
    return {each.gang for each in allocations if each.gang and not each.gang.is_ending}


def check_gangs_are_whole(cluster, _):
    for gang in gangs_of(cluster):
        members = gang.held
        assert len({member.node for member in members}) == members[0].request.nodes
        assert len({member.suspended for member in members}) == 1


def check_preemptions(cluster, decisions):
    started = [d.allocation for d in decisions if isinstance(d, Grant)]
    members = [
        member for each in started for member in (each.gang.members if each.gang else [each])
    ]
    for victim in decisions:
        if isinstance(victim, Preempt):
            job, node = victim.allocation.job, victim.allocation.node
            assert job.priority <= victim.by.priority
            assert job.queue.settings.preemptible
            assert not (victim.stop and victim.allocation.request.at_most_once)
            if victim.ground is not Ground.TURN_OVER:
                assert job is not victim.by
                assert any((each.job, each.node) == (victim.by, node) for each in members)
    if all(d.reclaim for d in decisions if isinstance(d, Preempt)):
        laws.check_reclaims(cluster, decisions)


def check_each_pass(cluster, decisions):
    check_gangs_are_whole(cluster, decisions)
    check_preemptions(cluster, decisions)
    laws.check_maxima(cluster, decisions)
    laws.check_choices_of_nodes(cluster, decisions)


def check_nothing_idles(cluster):
    if any(agent.node.is_saving for agent in cluster.agents.values()):
        return
    for request in laws.ready_requests(cluster):
        obstacle = diagnose(cluster.scheduler_state, request, cluster.now)
        assert not isinstance(obstacle, Starting)
        if isinstance(obstacle, NoRoomForGang) and not request.shape.exclusive:
            fits = sum(laws.has_room(agent, request.shape) for agent in cluster.agents.values())
            assert fits < request.nodes
    for gang in gangs_of(cluster):
        first, members = gang.held[0], gang.held
        cores = first.shape.millicores
        if first.suspended and first.job.queue.settings.user_min == 1:
            agents = (cluster.agents[member.node.name] for member in members)
            has_room = all(agent.has_room_for([(CORES, cores)]) for agent in agents)
            whole = [(CORES, cores * len(members))]
            assert not (has_room and laws.may_take(cluster, first.job, whole))


@settings(max_examples=examples(15))
@given(SCENARIOS)
def test_a_gang_is_whole_and_within_the_maxima_and_leaves_no_core_idle_unexplained(scenario):
    laws.play(scenario, each_pass=check_each_pass, once_settled=check_nothing_idles)


def uncapped(queues):
    return tuple(
        replace(queue, max=Fraction(1), children=uncapped(queue.children)) for queue in queues
    )


@settings(max_examples=examples(6))
@given(SCENARIOS)
def test_gangs_never_wait_for_each_other_for_ever(scenario):
    """Whatever has happened, all that the nodes could hold ends once they are back."""
    policy, nodes, events = scenario
    cluster = laws.play((replace(policy, queues=uncapped(policy.queues)), nodes, events))
    for name in cluster.agents:
        cluster.resize(name, 8)

    def unfinished():
        requests = laws.ready_requests(cluster)
        possible = [each for each in requests if not cluster.core.scheduler.lasting_obstacle(each)]
        return possible or cluster.processes()

    for _ in range(200):
        if not unfinished():
            return
        cluster.advance(200)
    pytest.fail("some tasks never end")


@settings(max_examples=examples(4))
@given(
    span=one_of(4, 2, 3),
    priority=one_of(1, 3),
    rivals=st.lists(
        st.tuples(one_of(1, 2), one_of(1, 2), one_of(3, 5), one_of(40, 25, 2)),
        min_size=1,
        max_size=3,
    ),
)
def test_a_gang_starts_under_an_endless_stream_of_smaller_work(span, priority, rivals):
    """Some of that work is more urgent, and some gives an estimate far too low."""
    estimate, longest, age_after = 20, 40, 20
    policy = Policy(age_after_seconds=age_after, reserve_after_seconds=10, memory_bytes_per_core=1)
    cluster = cluster_of(2, 2, 2, 2, policy=policy)

    def top_up():
        for nodes, cores, urgency, claimed in rivals:
            if len(laws.ready_requests(cluster)) < 5:
                fields = {"nodes": nodes, "cores": cores, "estimate": claimed, "tasks": 2}
                cluster.submit(**fields, priority=urgency, takes=longest, user="bob")
        cluster.advance(7)

    for _ in range(4):
        top_up()
    fields = {"nodes": span, "cores": 2, "estimate": estimate, "memory_bytes": GIB}
    gang, began = cluster.submit(**fields, priority=priority), cluster.now
    ahead = 2 * 5
    bound = 10 * estimate + (6.1 - priority) * age_after + (ahead + 1) * 4 * longest
    while gang not in cluster.granted():
        assert cluster.now - began <= bound
        top_up()
