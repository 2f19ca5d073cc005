"""Delay scheduling."""

import pytest

from slacktide._protocol.messages import Capacity
from slacktide_scheduler.model.work import InputWait
from slacktide_scheduler.passes import run
from slacktide_scheduler.placement.locality import InputKey
from slacktide_scheduler.settings import Order
from tests.virtual import GIB, VirtualCluster, stage

DATA = "http://store/data"


def with_data(load, *, size=100 * GIB, owner="", racks=("", "", ""), **settings):
    """Three nodes of one core, of which `near` has the data. At full load a job waits 30 s."""
    cluster = VirtualCluster(**settings)
    for name, rack in zip(("near", "far", "other"), racks, strict=True):
        cluster.add_node(name, 1, rack=rack, labels={"name": name})
    set_load(cluster, load)
    cluster.report("near", inputs=[(InputKey(DATA, owner), size)])
    return cluster


def set_load(cluster, load):
    for name in cluster.agents:
        cluster.report(name, capacity=Capacity(1000, 64 * GIB, load, GIB))


def occupy(cluster, *names):
    return [cluster.submit(require={"name": name}, priority=5) for name in names]


def test_a_task_starts_at_once_on_the_free_node_that_has_its_input():
    cluster = with_data(load=0)
    assert cluster.where(cluster.submit(inputs=[DATA])) == ["near"]


def test_each_task_goes_to_the_node_that_has_its_own_input():
    cluster = with_data(load=0)
    cluster.report("far", inputs=[(InputKey("/in/1", ""), 1)])
    job = cluster.submit(each_input=["/in/0", "/in/1", DATA])
    assert {p.launch.input: name for name, p in cluster.processes(job)} == {
        "/in/0": "other",
        "/in/1": "far",
        DATA: "near",
    }


def test_on_a_quiet_network_a_task_does_not_wait():
    cluster = with_data(load=0.4)
    occupy(cluster, "near")
    assert cluster.running(cluster.submit(inputs=[DATA])) == 1


def test_on_a_loaded_network_it_waits_for_the_node_with_its_input():
    cluster = with_data(load=0.8)
    [busy] = occupy(cluster, "near")
    job = cluster.submit(inputs=[DATA])
    assert cluster.why(job) == InputWait(
        cluster.now, cluster.now + 24, pytest.approx(0.8), ("near",)
    )
    cluster.advance(10)
    cluster.finish(busy)
    assert cluster.where(job) == ["near"]


@pytest.mark.parametrize(
    ("load", "size", "wait"), [(1, 100 * GIB, 30), (0.5, 100 * GIB, 15), (0.5, 2 * GIB, 4)]
)
def test_the_wait_follows_the_load_and_never_passes_the_transfer_time(load, size, wait):
    cluster = with_data(load, size=size)
    occupy(cluster, "near")
    job = cluster.submit(inputs=[DATA], tasks=2)
    cluster.advance(wait - 0.1)
    assert cluster.running(job) == 0
    cluster.advance(0.11)
    assert cluster.running(job) == 2


def test_no_job_waits_longer_in_a_backlog_that_takes_several_passes(monkeypatch):
    monkeypatch.setattr(run, "MAX_JOBS_SKIPPED", 2)
    cluster = with_data(load=1)
    occupy(cluster, "near")
    with cluster.at_once():
        cluster.submit(require={"name": "near"}, estimate=1)
        job = cluster.submit(inputs=[DATA], estimate=2)
        cluster.submit(require={"name": "near"}, estimate=100)
    cluster.advance(31)
    assert cluster.task(job).attempt.started_at == cluster.now - 1


def test_the_wait_ends_when_the_load_falls_or_the_input_goes():
    cluster = with_data(load=1)
    occupy(cluster, "near")
    first = cluster.submit(inputs=[DATA])
    set_load(cluster, 0.2)
    set_load(cluster, 1)
    second = cluster.submit(inputs=[DATA])
    assert (cluster.running(first), cluster.running(second)) == (1, 0)
    cluster.report("near", inputs=[(InputKey(DATA, ""), None)])
    assert cluster.running(second) == 1


def test_a_load_that_creeps_below_the_threshold_ends_the_wait():
    cluster = with_data(load=0.51)
    occupy(cluster, "near")
    job = cluster.submit(inputs=[DATA])
    set_load(cluster, 0.48)
    assert cluster.running(job) == 1


@pytest.mark.parametrize("mate", ["far", "other"])
def test_after_the_wait_it_prefers_the_same_rack(mate):
    cluster = with_data(load=1, racks=("a", *("a" if n == mate else "b" for n in ("far", "other"))))
    occupy(cluster, "near")
    job = cluster.submit(inputs=[DATA])
    cluster.advance(30)
    assert cluster.where(job) == [mate]


@pytest.mark.parametrize(
    ("setup", "job"),
    [
        ({"owner": "bob"}, {}),
        ({"order": Order.FIFO}, {}),
        ({"locality_wait_seconds": 0}, {}),
        ({}, {"priority": 4}),
    ],
)
def test_no_wait_for_anothers_cache_under_a_baseline_when_off_or_when_urgent(setup, job):
    cluster = with_data(load=1, **setup)
    occupy(cluster, "near")
    assert cluster.running(cluster.submit(inputs=[DATA], **job)) == 1


@pytest.mark.parametrize("kind", ["local", "awaited", "long"])
def test_the_node_that_was_passed_up_takes_local_awaited_or_long_work(kind):
    cluster = with_data(load=1)
    busy = cluster.submit(require={"name": "near"}, priority=5, queue="long")
    cluster.submit(require={"name": "other"}, priority=5, queue="long")
    cluster.report("far", inputs=[(InputKey("/in/1", ""), 1)])
    stages = {
        "local": [stage(estimate=100, inputs=["/in/1"])],
        "awaited": [stage("a", estimate=100), stage("b", after=["a"])],
        "long": [stage(estimate=9000)],
    }
    with cluster.at_once():
        cluster.submit(inputs=[DATA], estimate=1)
        cluster.submit(estimate=2)
        filler = cluster.submit(*stages[kind])
    assert (cluster.where(busy), cluster.where(filler)) == (["near"], ["far"])


def test_with_no_such_work_the_node_takes_whatever_is_next():
    cluster = with_data(load=1)
    occupy(cluster, "near", "other")
    with cluster.at_once():
        cluster.submit(inputs=[DATA], estimate=1)
        plain = cluster.submit(estimate=2)
    assert cluster.where(plain) == ["far"]
