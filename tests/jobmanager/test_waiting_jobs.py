"""Jobs that wait for others to end in any way: `after_any` and singletons."""

import contextlib

import pytest

from slacktide._formats.indices import parse_selection
from slacktide.errors import NotFound
from slacktide.spec import JobSpec
from slacktide_rm.core.explain import tasks
from slacktide_rm.journal import Journal
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import cluster_of, stage


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal")) as journal:
        yield cluster_of(8, journal=journal)


def submit(cluster, name="nightly", user="ann", **fields):
    spec = JobSpec(stages=[stage()], name=name, **fields)
    ended = {job: record.state for job, record in cluster.jobs.items()}
    manager = cluster.core.jobs.submit(spec, Submitter(user), cluster.now, ended=ended)
    cluster.settle()
    return manager.record.id


def running(cluster):
    return [process.launch.job for _, process in cluster.processes()]


def why(cluster, job):
    [found] = tasks.unended(
        cluster.core, cluster.manager(job), "", parse_selection(""), cluster.now
    )
    return f"{found.verdict.summary}; {found.verdict.remedy}"


def restart(cluster):
    cluster.restart()
    cluster.connect("n1")


def test_after_any_waits_for_each_job_to_end_however_it_does(cluster):
    good, bad, dropped = (submit(cluster) for _ in range(3))
    job = submit(cluster, after_any=[good, bad, dropped])
    cluster.finish(good)
    cluster.finish(bad, exit_code=1)
    restart(cluster)
    assert "job 3; it starts when that has ended, in any way" in why(cluster, job)
    cluster.cancel(dropped)
    assert running(cluster) == [job]
    assert cluster.running(submit(cluster, after_any=[bad]))


def test_a_job_in_both_after_and_after_any_must_succeed(cluster):
    first = submit(cluster)
    job = submit(cluster, after=[first], after_any=[first])
    cluster.finish(first, exit_code=1)
    assert cluster.state(job) == "cancelled"


def test_after_any_needs_a_job_that_exists(cluster):
    with pytest.raises(NotFound, match="no job 9"):
        submit(cluster, after_any=[9])


def test_singletons_run_in_turn_behind_their_users_jobs_of_that_name(cluster):
    plain = submit(cluster)
    second, third, fourth = (submit(cluster, singleton=True) for _ in range(3))
    others = [submit(cluster, singleton=True, **other) for other in ({"user": "bo"}, {"name": "x"})]
    assert "behind job 1 and 2 more" in why(cluster, fourth)
    cluster.cancel(third)
    assert running(cluster) == [plain, *others]
    cluster.finish(plain, exit_code=1)
    assert running(cluster) == [*others, second]
    cluster.finish(second)
    assert running(cluster) == [*others, fourth]


def test_a_retried_singleton_goes_to_the_back_and_stays_there_through_a_restart(cluster):
    first, second, third = (submit(cluster, singleton=True) for _ in range(3))
    cluster.finish(first, exit_code=1)
    cluster.retry(first)
    restart(cluster)
    assert "singleton, behind job 2" in why(cluster, first)
    for job in (second, third, first):
        assert running(cluster) == [job]
        cluster.finish(job)


def test_a_job_that_is_submitted_held_starts_when_it_is_released(cluster):
    job = submit(cluster, held=True)
    assert running(cluster) == []
    cluster.hold(job, False)
    assert running(cluster) == [job]


def test_a_long_job_does_not_remember_those_that_gave_up_waiting_for_it(cluster):
    long = submit(cluster)
    cluster.cancel(submit(cluster, after=[long]))
    cluster.cancel(submit(cluster, after_any=[long]))
    assert not any(cluster.core.jobs._dependencies._dependants.values())
