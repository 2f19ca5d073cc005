"""An agent of another release keeps its running tasks, and gets no new ones."""

import pytest

from slacktide import JobSpec, __version__
from slacktide_scheduler.model.routing import Submitter
from tests.virtual import cluster_of, stage

pytestmark = pytest.mark.parametrize("version", ["0.1.0", "99.0.0"], ids=["older", "newer"])


def reconnect_as(cluster, version):
    cluster.disconnect("n1")
    cluster.agents["n1"].hello.version = version
    cluster.connect("n1")


def test_it_keeps_its_tasks_and_takes_new_ones_once_its_release_is_the_servers(version):
    cluster = cluster_of(2)
    kept = cluster.submit()
    reconnect_as(cluster, version)
    new = cluster.submit(priority=5)
    cluster.resize("n1", 0)
    cluster.resize("n1", 2)
    assert (cluster.counts(kept), cluster.counts(new)) == ({"running": 1}, {"pending": 1})
    assert f"release {version}" in cluster.core.members.find("n1").record.closed_by.reason
    reconnect_as(cluster, __version__)
    assert (cluster.running(), cluster.granted()) == (2, [kept, new])


def test_a_launch_that_never_reached_it_goes_elsewhere_at_no_cost(version):
    cluster = cluster_of(1)
    cluster.lag("n1")
    job = cluster.submit(at_most_once=True)
    cluster.add_node("n2", 1)
    reconnect_as(cluster, version)
    assert (cluster.where(job), cluster.task(job).attempts) == (["n2"], 1)


def test_a_grant_that_a_program_has_yet_to_use_is_taken_off_it(version):
    cluster = cluster_of(1)
    manager = cluster.core.jobs.submit(JobSpec(stages=()), Submitter("cy"), 1000, managed=True)
    cluster.core.managed.ask(manager, stage(command=()), cluster.now)
    cluster.add_node("n2", 0)
    reconnect_as(cluster, version)
    cluster.resize("n2", 1)
    assert [grant.attempt.node for grant in cluster.grants] == ["n1", "n2"]
