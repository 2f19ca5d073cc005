"""The record of use, written by the real core on a virtual clock."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide_jobmanager.records import JobRecord
from slacktide_rm.core.usage import DAY, HOUR, UsageTally
from slacktide_rm.journal import Journal, Reader, usage
from tests.virtual import ONE_QUEUE, cluster_of

START = 20_000 * DAY
ANN = JobRecord(1, "ann", "", "all", 3, 0)


@pytest.fixture
def journal(location):
    with contextlib.closing(Journal(location)) as opened:
        yield opened


def used(journal, now, since=0, until=2**40):
    with Reader(journal.location) as reader, reader.one_moment():
        return dict(usage.core_seconds(reader.database, since, until, now))


def cluster_at_start(journal, *cores):
    cluster = cluster_of(journal=journal, queues=ONE_QUEUE)
    cluster.now = float(START)
    for number, count in enumerate(cores, 1):
        cluster.add_node(f"n{number}", count)
    return cluster


def test_failed_wasted_and_running_attempts_count_but_suspension_does_not(journal):
    cluster = cluster_at_start(journal, 4)
    failing = cluster.submit(user="bo", cores=2)
    cluster.advance(30)
    cluster.finish(failing, exit_code=1)
    job = cluster.submit(cores=4, estimate=3600)
    cluster.advance(100)
    cluster.resize("n1", 1)
    cluster.advance(20)
    assert cluster.counts(job) == {"suspended": 1}
    assert used(journal, cluster.now) == pytest.approx({("bo", "all"): 60, ("ann", "all"): 400})
    cluster.resize("n1", 4)
    cluster.advance(50)
    cluster.reboot("n1")
    cluster.advance(10)
    assert (cluster.counts(job), cluster.jobs[job].requeues) == ({"running": 1}, 1)
    assert used(journal, cluster.now)["ann", "all"] == pytest.approx(4 * 160, abs=0.1)


def test_a_period_gets_only_its_part_of_a_task_before_and_after_it_ends(journal):
    cluster = cluster_at_start(journal, 2)
    cluster.advance(30)
    job = cluster.submit(cores=2, estimate=3600)
    cluster.advance(200)
    periods = [(START, START + 60), (START + 60, START + 180), (START + 180, START + DAY)]
    while_running = [used(journal, cluster.now, *period)["ann", "all"] for period in periods]
    cluster.finish(job)
    afterwards = [used(journal, cluster.now + 99, *period)["ann", "all"] for period in periods]
    assert while_running == pytest.approx([60, 240, 100]) == afterwards


def test_a_job_that_moves_to_the_long_queue_leaves_its_earlier_use_in_the_short_one(journal):
    cluster = cluster_of(4, journal=journal)
    job = cluster.submit(estimate=1)
    began = cluster.now
    while cluster.jobs[job].queue == "short":
        cluster.advance(60)
    cluster.advance(60)
    found = used(journal, cluster.now)
    assert 60 <= found["ann", "long"] <= 120
    assert found["ann", "short"] + found["ann", "long"] == pytest.approx(cluster.now - began)


def test_use_outlives_a_restart_and_the_pruning_of_its_job(journal):
    cluster = cluster_at_start(journal, 2)
    job = cluster.submit(cores=2)
    cluster.advance(40)
    cluster.restart()
    cluster.advance(20)
    cluster.connect("n1")
    cluster.finish(job)
    while journal.archive.prune(cluster.now + 1):
        pass
    with Reader(journal.location) as reader:
        assert reader.job(job) is None
    assert used(journal, cluster.now) == pytest.approx({("ann", "all"): 120})


def test_old_use_is_merged_without_loss_and_at_last_dropped(journal):
    tally = UsageTally()
    for minute in range(START, START + DAY, 60):
        tally.charge(ANN, 60, minute, minute + 60)
    journal.commit(usage.charges(tally))
    for days, rows in [(0, 1440), (3, 96), (50, 24), (500, 1)]:
        now = START + days * DAY
        journal.commit(usage.ageing(now))
        with Reader(journal.location) as reader, reader.one_moment():
            assert reader.database.execute("SELECT count(*) FROM usage").fetchone()[0] == rows
        assert used(journal, now) == pytest.approx({("ann", "all"): DAY})
        assert used(journal, now, START + 60, START + HOUR) == pytest.approx({("ann", "all"): 3540})
    journal.commit(usage.ageing(START + 4000 * DAY))
    assert used(journal, now) == {}


@given(st.floats(0, DAY), st.floats(0, 30 * DAY))
def test_a_charge_of_any_length_takes_few_rows_and_loses_nothing(offset, seconds):
    tally = UsageTally()
    tally.charge(ANN, 7.0, START + offset, START + offset + seconds)
    assert sum(tally.used.values()) == pytest.approx(7.0)
    assert len(tally.used) <= 2 * (15 + 3 + 23) + 30
