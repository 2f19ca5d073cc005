"""Queues give tasks a default and a greatest time limit, and refuse what could never finish."""

import math

import pytest

from slacktide._protocol.messages import EndKind
from slacktide.errors import InvalidInput, Refused
from slacktide_jobmanager.sizes import NewLimits
from slacktide_rm.config.describe import describe
from slacktide_rm.config.server import from_table
from slacktide_rm.core.jobs.updates import JobUpdate, update
from tests.virtual import ADMIN, cluster_of, stage

HOUR = 3600


def policy(**queues):
    return from_table({"queue": queues}, "the test").policy


def with_queues(**queues):
    return cluster_of(4, policy=policy(**queues))


def limit_of(cluster, job):
    return cluster.manager(job).stages[0].spec.time_limit_seconds


def change(cluster, job, queue=None, **limits):
    wanted = JobUpdate(queue=queue, limits=NewLimits(**limits))
    update(cluster.core, cluster.manager(job), wanted, ADMIN, cluster.now)
    cluster.settle()


@pytest.mark.parametrize(
    ("queue", "given", "gets"),
    [
        ({}, None, None),
        ({"default_time_limit": "1h"}, None, HOUR),
        ({"default_time_limit": "1h"}, 9 * HOUR, 9 * HOUR),
        ({"max_time_limit": "2h"}, None, 2 * HOUR),
        ({"max_time_limit": "2h"}, 2 * HOUR, 2 * HOUR),
        ({"default_time_limit": "3h", "leaf": {"max_time_limit": "2h"}}, None, 2 * HOUR),
    ],
)
def test_a_task_is_launched_with_its_own_limit_or_else_its_queues(queue, given, gets):
    cluster = with_queues(a=queue)
    [(_, process)] = cluster.processes(cluster.submit(time_limit_seconds=given))
    assert process.launch.stage.time_limit_seconds == gets


def test_a_default_above_the_maximum_is_an_error_and_config_check_shows_both():
    with pytest.raises(InvalidInput, match=r"queue\.a\.default_time_limit is above"):
        policy(a={"default_time_limit": "3h", "max_time_limit": "2h"})
    text = describe(policy(a={"default_time_limit": "1h", "max_time_limit": "2h"}))
    assert "default_time_limit 1h, max_time_limit 2h" in text


def test_a_queues_limit_is_no_estimate():
    cluster = with_queues(short={"default_time_limit": "1d"}, long={})
    job = cluster.submit()
    cluster.advance(30)
    assert cluster.jobs[job].queue == "short"
    assert not cluster.manager(job).stages[0].request.estimate_known


def test_a_task_that_the_default_would_cut_short_must_give_a_limit():
    cluster = with_queues(a={"default_time_limit": "30m"})
    with pytest.raises(Refused, match="would stop a task after 30m"):
        cluster.submit(estimate=HOUR)
    assert cluster.running(cluster.submit(estimate=HOUR, time_limit_seconds=2 * HOUR))


def test_submit_update_and_retry_cannot_pass_the_maximum():
    cluster = with_queues(a={"max_time_limit": "2h"})
    for fields in ({"time_limit_seconds": 3 * HOUR}, {"estimate": 3 * HOUR}):
        with pytest.raises(Refused, match="may run for at most 2h"):
            cluster.submit(**fields)
    job = cluster.submit(time_limit_seconds=60)
    with pytest.raises(Refused, match="at most 2h"):
        change(cluster, job, time_limit_seconds=3 * HOUR)
    change(cluster, job, time_limit_seconds=math.inf)
    assert limit_of(cluster, job) == 2 * HOUR
    cluster.finish(job, kind=EndKind.TIME_LIMIT)
    with pytest.raises(Refused, match="at most 2h"):
        cluster.retry(job, time_limit_seconds=3 * HOUR)
    cluster.retry(job, time_limit_seconds=math.inf)
    assert limit_of(cluster, job) == 2 * HOUR


@pytest.mark.parametrize(
    ("stages", "fits"),
    [
        ([stage(estimate=5 * HOUR)], False),
        ([stage(time_limit_seconds=5 * HOUR)], True),
        ([stage(time_limit_seconds=5 * HOUR, estimate=HOUR)], True),
        ([stage(estimate=HOUR, array="1-100")], True),
        ([stage(estimate=HOUR, array="1-9%2")], False),
        ([stage("b", estimate=2 * HOUR, after=("a",)), stage("a", estimate=3 * HOUR)], False),
        ([stage("a", estimate=3 * HOUR), stage("b", estimate=2 * HOUR)], True),
    ],
)
def test_a_job_that_could_never_meet_max_job_time_is_refused(stages, fits):
    cluster = with_queues(a={"max_job_time": "4h"})
    if fits:
        assert cluster.running(cluster.submit(*stages))
    else:
        with pytest.raises(Refused, match="ends a job after 4h"):
            cluster.submit(*stages)


def test_a_job_that_changes_queue_takes_the_new_default_but_keeps_a_limit_of_its_own():
    cluster = with_queues(a={"default_time_limit": "9h"}, b={"max_time_limit": "2h"}, c={})
    plain = cluster.submit(queue="a", cores=9)
    own = cluster.submit(queue="a", cores=9, time_limit_seconds=60)
    for queue, limit in (("b", 2 * HOUR), ("c", None), ("a", 9 * HOUR)):
        change(cluster, plain, queue)
        change(cluster, own, queue)
        assert (limit_of(cluster, plain), limit_of(cluster, own)) == (limit, 60)


def test_little_work_that_asks_for_more_time_than_short_gives_goes_to_long():
    cluster = with_queues(short={"max_time_limit": "1h"}, long={})
    assert cluster.jobs[cluster.submit(estimate=60, time_limit_seconds=2 * HOUR)].queue == "long"


@pytest.mark.parametrize(
    ("long", "fields", "queue", "limit"),
    [
        ({"max_time_limit": "9h"}, {}, "long", 9 * HOUR),
        ({}, {}, "long", None),
        ({"max_time_limit": "1h"}, {}, "short", 2 * HOUR),
        ({"max_time_limit": "3h"}, {"time_limit_seconds": 4 * HOUR}, "short", 4 * HOUR),
        ({"max_job_time": "20m"}, {}, "short", 2 * HOUR),
    ],
)
def test_a_job_moves_to_long_unless_that_would_cost_it_time(long, fields, queue, limit):
    cluster = with_queues(short={"default_time_limit": "2h"}, long=long)
    job = cluster.submit(cores=4, queue="short", **fields)
    cluster.advance(1800)
    cluster.advance(5)
    assert (cluster.jobs[job].queue, limit_of(cluster, job)) == (queue, limit)
    assert cluster.running(job)
    assert cluster.manager(job).stages[0].record.retimed == (queue == "long")
