"""Forecasts of when jobs start and end, held against what the real core then does."""

import gc
from collections import deque

import pytest

from slacktide.spec import JobSpec
from slacktide_jobmanager.sizes import NewLimits
from slacktide_rm.core import outlook
from slacktide_rm.core.jobs.updates import JobUpdate, update
from slacktide_rm.core.outlook import Forecaster, Silence
from slacktide_scheduler.model.routing import Submitter
from slacktide_scheduler.outlook.trial import Trial
from slacktide_scheduler.outlook.trial_nodes import TrialJob, TrialNode, TrialStage, TrialTask
from slacktide_scheduler.settings import Fraction, Order, QueueSettings
from tests.virtual import ONE_QUEUE, cluster_of, stage

HOUR = 3600


def forecaster_of(cluster):
    forecaster = Forecaster(cluster.core, cluster.now)
    deque(forecaster.work_out(), maxlen=0)
    return forecaster


def ask(cluster, job):
    return forecaster_of(cluster).of(cluster.manager(job).record)


def assert_about(cluster, likely, seconds):
    assert likely.early <= cluster.now + seconds <= likely.late
    assert likely.middle - cluster.now == pytest.approx(seconds, rel=0.25)


def width(likely):
    return likely.late - likely.early


@pytest.fixture
def cluster():
    return cluster_of(2, 2, queues=ONE_QUEUE)


def test_a_running_job_has_an_end_and_no_start(cluster):
    job = cluster.submit(estimate=HOUR)
    cluster.advance(600)
    answer = ask(cluster, job)
    assert (answer.start, answer.silence) == (None, None)
    assert_about(cluster, answer.end, HOUR - 600)


@pytest.mark.parametrize("order", ["fifo", "short-first", "fair", "capacity"])
def test_who_goes_first_is_the_schedulers_choice(order):
    cluster = cluster_of(1, queues=ONE_QUEUE, order=Order(order), age_after_seconds=1e6)
    cluster.submit(estimate=100)
    long, short = cluster.submit(estimate=HOUR), cluster.submit(estimate=100)
    first, second = (short, long) if order == "short-first" else (long, short)
    assert_about(cluster, ask(cluster, first).start, 100)
    assert_about(cluster, ask(cluster, second).start, 200 if first == short else HOUR + 100)


def test_a_million_tasks_take_few_steps_to_foresee(cluster):
    job = cluster.submit(estimate=1, tasks=1_000_000)
    forecaster = Forecaster(cluster.core, cluster.now)
    assert sum(1 for _ in forecaster.work_out()) < 200_000
    assert_about(cluster, forecaster.of(cluster.manager(job).record).end, 250_000)


def test_stages_and_jobs_wait_for_those_before_them(cluster):
    first = cluster.submit(stage("a", estimate=HOUR), stage("b", estimate=HOUR, after=("a",)))
    second = cluster.submit(estimate=HOUR, after=(first,))
    assert_about(cluster, ask(cluster, first).end, 2 * HOUR)
    assert_about(cluster, ask(cluster, second).start, 2 * HOUR)
    assert_about(cluster, ask(cluster, second).end, 3 * HOUR)


def test_a_job_starts_at_its_begin_time(cluster):
    begin = cluster.now + 30 * 24 * HOUR
    spec = JobSpec(stages=(stage(estimate=HOUR),), begin_at=begin)
    answer = ask(cluster, cluster.core.jobs.submit(spec, Submitter("ann"), cluster.now).record.id)
    assert answer.start == (begin, begin, begin)
    assert begin < answer.end.early < begin + HOUR < answer.end.late < begin + 4 * HOUR


def test_a_gang_waits_for_the_last_of_its_nodes(cluster):
    cluster.submit(cores=2, estimate=100)
    cluster.submit(cores=2, estimate=HOUR)
    assert_about(cluster, ask(cluster, cluster.submit(cores=2, nodes=2, estimate=9)).start, HOUR)


def test_memory_and_a_queues_maximum_hold_tasks_back(cluster):
    job = cluster.submit(estimate=HOUR, tasks=20, memory_bytes=40 * 2**30)
    assert_about(cluster, ask(cluster, job).end, 10 * HOUR)
    capped = cluster_of(4, queues=(QueueSettings(name="main", max=Fraction(0.25)),))
    assert_about(capped, ask(capped, capped.submit(estimate=HOUR, tasks=8)).end, 8 * HOUR)


def test_a_queue_that_is_owed_cores_gets_them_soon():
    cluster = cluster_of(10)
    cluster.submit(estimate=10 * HOUR, tasks=10)
    job = cluster.submit(estimate=60)
    start = ask(cluster, job).start
    cluster.advance(20)
    assert cluster.manager(job).record.started_at == pytest.approx(start.middle, abs=2)


def test_a_node_that_keeps_shrinking_makes_the_end_later():
    steady, shaky = cluster_of(2, queues=ONE_QUEUE), cluster_of(2, queues=ONE_QUEUE)
    for cores in (0, 2) * 10:
        shaky.resize("n1", cores)
        shaky.advance(HOUR)
    calm, rough = (ask(each, each.submit(estimate=10 * HOUR)).end for each in (steady, shaky))
    assert_about(steady, calm, 10 * HOUR)
    assert_about(shaky, rough, 20 * HOUR)
    assert width(rough) > width(calm)


def test_it_learns_that_estimates_are_too_short(cluster):
    for _ in range(20):
        job = cluster.submit(estimate=100)
        cluster.advance(300)
        cluster.finish(job)
    assert_about(cluster, ask(cluster, cluster.submit(estimate=1000)).end, 3000)


def test_a_task_that_has_outlived_its_estimate_ends_ahead_and_within_its_limit(cluster):
    job = cluster.submit(estimate=10, time_limit_seconds=HOUR)
    cluster.advance(3000)
    end = ask(cluster, job).end
    assert cluster.now < end.early <= end.middle <= cluster.now + 601


def test_it_says_why_nothing_can_be_said(cluster):
    unknown = cluster.submit(cores=2, tasks=2)
    behind = cluster.submit(cores=2, estimate=60)
    huge = cluster.submit(cores=64, estimate=60)
    held = cluster.submit(estimate=60)
    cluster.hold(held)
    after_held = cluster.submit(estimate=60, after=(held,))
    after_that = cluster.submit(estimate=60, after=(after_held,))
    silences = {
        unknown: Silence.NO_ESTIMATE,
        behind: Silence.UNKNOWN_AHEAD,
        huge: Silence.NEVER_FITS,
        held: Silence.HELD,
        after_held: Silence.DEPENDENCY,
        after_that: Silence.DEPENDENCY,
    }
    assert {job: ask(cluster, job) for job in silences} == {
        job: (None, None, silence) for job, silence in silences.items()
    }


def test_a_job_for_drained_nodes_gets_no_range(cluster):
    cluster.drain("n1")
    cluster.drain("n2")
    assert ask(cluster, cluster.submit(estimate=60)) == (None, None, Silence.TOO_FAR)


def test_too_large_a_cluster_is_not_pictured(cluster, monkeypatch):
    monkeypatch.setattr(outlook, "MAX_PICTURED", 3)
    assert ask(cluster, cluster.submit(estimate=60, tasks=4)).silence is Silence.TOO_LARGE


@pytest.mark.parametrize("pause", range(1, 40, 3))
def test_the_cluster_may_change_at_any_step(cluster, pause):
    jobs = [cluster.submit(stage("a", estimate=9, tasks=3), stage("b", after=("a",), estimate=9))]
    jobs += [cluster.submit(estimate=60, tasks=2) for _ in range(3)]
    forecaster = Forecaster(cluster.core, cluster.now)
    steps = forecaster.work_out()
    for _ in range(pause):
        next(steps)
    cluster.finish(jobs[0])
    cluster.leave("n1")
    cluster.add_node("n3", 2)
    late = cluster.submit(estimate=60)
    deque(steps, maxlen=0)
    for job in (*jobs, late):
        record = cluster.manager(job).record
        if forecaster.knows(record):
            answer = forecaster.of(record)
            assert answer.end.early >= forecaster.now if answer.end else answer.silence
    cluster.core.scheduler.validate(cluster.core.attempts.by_id.keys())


def test_a_node_that_will_end_too_soon_is_not_counted_on(cluster):
    state = cluster.scheduler_state
    state.ends.set(state.nodes.by_name["n1"], cluster.now + 60)
    job = cluster.submit(cores=2, estimate=HOUR, tasks=8)
    assert_about(cluster, ask(cluster, job).end, 8 * HOUR)


def test_a_forecast_no_longer_holds_for_a_job_that_was_updated(cluster):
    manager = cluster.manager(cluster.submit(cores=64, estimate=60))
    forecaster = forecaster_of(cluster)
    assert forecaster.knows(manager.record)
    smaller = JobUpdate(limits=NewLimits(millicores=32_000))
    update(cluster.core, manager, smaller, Submitter("ann"), cluster.now)
    assert not forecaster.knows(manager.record)


@pytest.mark.parametrize("steps", [5, 10_000])
def test_trials_leave_nothing_of_their_jobs_to_the_garbage_collector(cluster, monkeypatch, steps):
    monkeypatch.setattr("slacktide_scheduler.outlook.ranges._STEPS_PER_TRIAL", steps)
    first = cluster.submit(stage("a", estimate=9, tasks=9), stage("b", after=("a",), estimate=9))
    cluster.submit(estimate=60, after=(first,))
    gc.collect()
    gc.disable()
    try:
        forecaster_of(cluster)
        left = set(map(type, gc.get_objects(generation=0)))
    finally:
        gc.enable()
    assert left.isdisjoint({Trial, TrialJob, TrialStage, TrialTask, TrialNode})


def test_trials_that_ended_at_once_teach_nothing_about_estimates():
    cluster = cluster_of(1, queues=ONE_QUEUE)
    for _ in range(3):
        cluster.submit(estimate=60, takes=0.01)
        cluster.advance(1)
    cluster.advance(2 * 24 * HOUR)
    assert_about(cluster, ask(cluster, cluster.submit(estimate=HOUR)).end, HOUR)
