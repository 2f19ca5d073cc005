"""The short cuts of a pass on a large cluster, on the scheduler alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from slacktide_scheduler.decisions import Grant, Requeue, ResumeTask
from slacktide_scheduler.invariants import validate, validate_decisions
from slacktide_scheduler.model import shortcuts
from slacktide_scheduler.model.resources import Shape
from slacktide_scheduler.model.work import JobEntry, Request
from slacktide_scheduler.passes import run
from slacktide_scheduler.passes.granting import Granter
from slacktide_scheduler.reports.diagnosis import Starting, diagnose
from slacktide_scheduler.scheduler import Scheduler
from slacktide_scheduler.settings import Absolute, PlacementName, Policy, QueueSettings
from slacktide_simulator.generate import DAY, HOUR, generate_capacity

GIB = 2**30
NODES = 600


class Pool:
    def __init__(self, cores=4, nodes=NODES, queue=None, **settings):
        self.scheduler = Scheduler(Policy(queues=(queue or QueueSettings(name="all"),), **settings))
        self.state, self.now, self.jobs = self.scheduler._state, 0.0, 0
        self.nodes = [self.scheduler.add_node(f"n{number}") for number in range(nodes)]
        for node in self.nodes:
            self.scheduler.set_node_state(node, connected=True, draining=False)
            self.resize(node, cores)

    def resize(self, node, cores):
        self.scheduler.resize_node(node, cores * 1000, 64 * GIB)
        self.scheduler.record_cores(node, cores * 1000, self.now)

    def submit(self, tasks=1, cores=1, memory=GIB, estimate=HOUR, user="ann", labels=None):
        self.jobs += 1
        job = JobEntry(self.jobs, user, self.state.queues.by_name["all"], 3)
        self.scheduler.add_job(job)
        request = Request(job, 0, Shape.of(int(cores * 1000), memory, {}, labels or {}), estimate)
        self.scheduler.ask(request, tasks, tasks, self.now)
        return job

    def settle(self):
        decisions = self.scheduler.plan(self.now)
        while self.scheduler.wake_at <= self.now:
            decisions += self.scheduler.plan(self.now)
        validate(self.state)
        validate_decisions(self.state, decisions)
        return decisions

    def end_one_on(self, node):
        self.scheduler.release(next(iter(node.allocations.values())), self.now)

    def shrink_to_nothing(self, node):
        self.resize(node, 0)
        for each in node.allocations.values():
            self.scheduler.observe(each, self.now, suspended=True, preempted=False, progress=1.0)


def unsteady_pool(nodes, placement):
    pool = Pool(40, nodes, placement=placement)
    traces = generate_capacity(nodes, 0, DAY, seed=1).nodes.values()
    changes = [(step, slot) for slot, steps in enumerate(traces) for step in steps[:-1]]
    for step, slot in sorted(changes):
        pool.now = step.time
        pool.resize(pool.nodes[slot], step.millicores // 1000)
    return pool


@pytest.mark.parametrize("placement", [PlacementName.LEVELS, PlacementName.SLACKSCHED])
def test_rough_runs_lose_at_most_one_percent_more_than_full_scores(placement, monkeypatch):
    """Both are judged by the full score. The percent is of the tasks' length."""

    def mean_loss(choose):
        pool, losses = unsteady_pool(NODES, placement), []
        state = pool.state
        for estimate in (HOUR, 4 * HOUR, 600) * 2:
            (request,) = pool.submit(16, cores=8, estimate=estimate).requests
            state.placement.begin_pass(pool.now)
            for node in choose(state, request):
                only = state.nodes.mask_of([node.slot])
                losses.append(state.placement.preview(request, only, None).loss_seconds / estimate)
                state.allocations.grant(request, [node], pool.now)
        assert len(losses) == 6 * 16
        return sum(losses) / len(losses)

    def roughly(state, request):
        return state.placement.choose_roughly(
            request, state.nodes.fits_now(request.shape), 16
        ).nodes

    def in_full(state, request):
        for _ in range(16):
            yield state.placement.choose(request, state.nodes.fits_now(request.shape), None).node

    def blindly(state, request):
        for _ in range(16):
            slot = rng.choice(state.nodes.fits_now(request.shape).nonzero()[0])
            yield state.nodes.at(slot)

    rng = random.Random(1)
    rough, blind = mean_loss(roughly), mean_loss(blindly)
    monkeypatch.setattr("slacktide_scheduler.placement.matching._SHORTLIST", NODES)
    full = mean_loss(in_full)
    assert rough <= full + 0.01
    assert rough - full < (blind - full) / 10


def test_users_share_a_large_cluster_to_within_a_run():
    pool = Pool()
    jobs = [pool.submit(10_000, user=user) for user in ("ann", "bob", "cy")]
    pool.settle()
    held = [len(job.allocations) for job in jobs]
    assert sum(held) == 4 * NODES
    assert max(held) - min(held) <= NODES // 100


def test_users_share_the_few_nodes_that_have_a_label():
    pool = Pool()
    for node in pool.nodes[:2]:
        pool.scheduler.describe_node(node, "", {"disk": "ssd"}, {})
    jobs = [pool.submit(100, user=user, labels={"disk": "ssd"}) for user in ("ann", "bob")]
    pool.settle()
    assert [len(job.allocations) for job in jobs] == [4, 4]


@pytest.mark.parametrize("limit", ["max", "user_max"])
def test_a_run_stops_at_a_maximum(limit):
    pool = Pool(queue=QueueSettings(name="all", **{limit: Absolute(1_001_000)}))
    job = pool.submit(10_000)
    pool.settle()
    assert len(job.allocations) == 1_001


def test_admission_is_bounded_and_the_next_pass_follows_at_once(monkeypatch):
    fewer = replace(shortcuts.shortcuts_for(NODES), admitted_at_once=10)
    monkeypatch.setattr(shortcuts, "_ON_A_LARGE_CLUSTER", fewer)
    pool = Pool()
    jobs = [pool.submit() for _ in range(25)]
    assert len(pool.scheduler.plan(0.0)) == 10
    assert isinstance(diagnose(pool.state, *jobs[-1].requests, 0.0), Starting)
    assert len(pool.settle()) == 15


@pytest.mark.parametrize(
    ("setting", "cores", "limit"), [(None, 4, 10_000), (None, 40, 40 * NODES), (7, 40, 7)]
)
def test_by_default_a_queue_admits_enough_jobs_to_fill_the_cluster(setting, cores, limit):
    pool = Pool(cores, queue=QueueSettings(name="all", max_active_jobs=setting))
    pool.settle()
    assert pool.state.queues.by_name["all"].max_active_jobs == limit


def test_ranks_that_one_pass_left_are_raised_at_once_while_a_node_is_reserved(monkeypatch):
    monkeypatch.setattr("slacktide_scheduler.waiting.backlog._MAX_AGED_AT_ONCE", 3)
    pool = Pool(nodes=1)
    pool.submit(3)
    pool.settle()
    jobs = [pool.submit(cores=4, estimate=60 + number) for number in range(10)]
    for seconds in (0, 61, 700):
        pool.now = seconds
        pool.settle()
    assert pool.state.reservations.by_holder
    assert {job.rank for job in jobs} == {4}


def test_every_rank_rises_in_time_though_a_pass_raises_only_so_many(monkeypatch):
    monkeypatch.setattr("slacktide_scheduler.waiting.backlog._MAX_AGED_AT_ONCE", 3)
    pool = Pool(nodes=1)
    pool.submit(4)
    pool.settle()
    jobs = [pool.submit(estimate=60 + number) for number in range(10)]
    for seconds, rank in ((0, 3), (599, 3), (660, 4), (1_200, 5), (9_000, 6)):
        pool.now = seconds
        for _ in range(4):
            pool.settle()
        assert {job.rank for job in jobs} == {rank}


def test_a_pass_is_bounded_and_the_next_follows_at_once():
    pool = Pool()
    for number in range(run.MAX_TURNS + 1):
        pool.submit(estimate=HOUR + number)
    assert len(pool.scheduler.plan(0.0)) == run.MAX_TURNS
    assert pool.scheduler.wake_at == 0.0
    assert len(pool.scheduler.plan(0.0)) == 1


@pytest.mark.parametrize("large", [{"cores": 2}, {"memory": 40 * GIB}])
def test_a_task_that_fits_is_found_without_a_turn_for_each_that_does_not(large, monkeypatch):
    pool = Pool(cores=2)
    pool.submit(2 * NODES, memory=32 * GIB)
    pool.settle()
    for number in range(1_000):
        pool.submit(**{"memory": GIB, **large, "estimate": 60 + number / 10})
        pool.submit(cores=1.5 + number / 1000, memory=40 * GIB + number, estimate=60)
    last = pool.submit(estimate=DAY)
    pool.end_one_on(pool.nodes[0])
    if "memory" in large:
        pool.scheduler.resize_node(pool.nodes[0], 2000, 60 * GIB)
    turns, serve = [], Granter.serve
    monkeypatch.setattr(Granter, "serve", lambda *each: turns.append(each) or serve(*each))
    assert [grant.allocation.job for grant in pool.settle()] == [last]
    assert len(turns) < 20


@pytest.mark.parametrize("too_wide_for_now", [0, 20])
def test_wide_tasks_start_under_a_stream_of_narrow_ones(too_wide_for_now):
    pool = Pool(cores=2)
    pool.resize(pool.nodes[0], 8)
    pool.resize(pool.nodes[0], 2)
    for number in range(too_wide_for_now):
        pool.submit(cores=3 + number / 10, estimate=1, user=f"w{number}")
    pool.submit(10**6, estimate=300)
    pool.settle()
    wide = [pool.submit(cores=2, estimate=DAY, user=f"u{number}") for number in range(5)]
    for _ in range(4):
        pool.now += 150
        for node in pool.nodes:
            if len(node.allocations) == 2 or node in reserved(pool):
                pool.end_one_on(node)
                pool.scheduler.plan(pool.now)
    assert all(job.allocations for job in wide)


def reserved(pool):
    return [reservation.node for reservation in pool.state.reservations.by_holder.values()]


def test_frozen_tasks_resume_as_soon_as_their_node_has_room():
    pool = Pool()
    pool.submit(10_000)
    pool.settle()
    for node in pool.nodes[:20]:
        pool.shrink_to_nothing(node)
    assert pool.settle() == []
    pool.resize(pool.nodes[7], 4)
    assert Counter(map(type, pool.settle())) == {ResumeTask: 4}


def test_frozen_tasks_start_over_in_a_place_that_came_free_later():
    pool = Pool()
    pool.submit(4 * NODES)
    pool.settle()
    for node in pool.nodes[:5]:
        pool.shrink_to_nothing(node)
    assert pool.settle() == []
    pool.now += 600
    assert pool.settle() == []
    pool.resize(pool.nodes[-1], 24)
    decisions = pool.settle()
    assert pool.scheduler.wake_at <= pool.now + 120
    pool.now += 120
    assert Counter(map(type, decisions + pool.settle())) == {Requeue: 20}


def test_a_job_waits_for_nothing_once_the_only_node_that_could_hold_it_has_gone():
    pool = Pool(nodes=2)
    pool.resize(pool.nodes[0], 8)
    pool.resize(pool.nodes[0], 1)
    job = pool.submit(cores=8)
    pool.settle()
    assert job in pool.state.backlog.waiting
    pool.scheduler.remove_node(pool.nodes[0], pool.now)
    pool.settle()
    assert job in pool.state.backlog.parked
    pool.resize(pool.nodes[1], 8)
    assert list(map(type, pool.settle())) == [Grant]
