"""The node protocol: leases, reconnecting, late reports, declines, draining and leaving."""

import dataclasses

import pytest

from slacktide._protocol.messages import AttemptReport, Ending, EndKind, EvictionNotice, Report
from slacktide.errors import NotFound, Refused, Unreachable
from slacktide_scheduler.reports.diagnosis import Declined, NodesClosed
from tests.virtual import GIB, cluster_of

# The default lease, and the margin of a tenth.
LOST_AFTER = 330
SUCCESS = Ending(EndKind.EXITED, 0)


def attempt_of(cluster, job):
    return cluster.task(job).attempt.id


def test_a_task_is_assigned_until_its_node_reports_the_start():
    cluster = cluster_of(1)
    cluster.lag("n1")
    job = cluster.submit()
    assert cluster.counts(job) == {"assigned": 1}
    cluster.catch_up("n1")
    assert cluster.counts(job) == {"running": 1}


def test_a_node_that_is_back_within_its_lease_keeps_its_tasks_and_brings_its_results():
    cluster = cluster_of(2)
    ended, running = cluster.submit(), cluster.submit()
    cluster.add_node("n2", 2)
    cluster.disconnect("n1")
    cluster.finish(ended, exit_code=7)
    cluster.advance(LOST_AFTER - 1)
    assert cluster.node_state("n1") == "silent"
    cluster.connect("n1")
    assert (cluster.task(ended).exit_code, cluster.task(ended).attempts) == (7, 1)
    assert (cluster.where(running), cluster.running(running)) == (["n1"], 1)


def test_a_silent_node_gets_no_work():
    cluster = cluster_of(1)
    cluster.disconnect("n1")
    assert cluster.why(cluster.submit()) == NodesClosed(["n1"])


def test_a_cut_off_nodes_task_moves_after_the_lease_and_the_stale_attempt_is_stopped():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.add_node("n2", 1)
    cluster.disconnect("n1")
    cluster.advance(LOST_AFTER)
    assert (cluster.node_state("n1"), cluster.where(job)) == ("lost", ["n1", "n2"])
    assert cluster.running(job) == 1
    cluster.connect("n1")
    assert (cluster.where(job), cluster.task(job).failures) == (["n2"], 0)


def test_with_at_most_once_it_ends_lost_instead():
    cluster = cluster_of(1)
    job = cluster.submit(at_most_once=True)
    cluster.add_node("n2", 1)
    cluster.disconnect("n1")
    cluster.advance(LOST_AFTER)
    cluster.connect("n1")
    assert (cluster.state(job), cluster.counts(job)) == ("failed", {"lost": 1})
    assert cluster.granted() == [job]


def test_a_shorter_lease_does_not_apply_to_a_node_that_was_given_the_longer():
    cluster = cluster_of(1)
    cluster.core.reconfigure(cluster.policy, 10, cluster.now)
    cluster.disconnect("n1")
    cluster.advance(LOST_AFTER - 1)
    assert cluster.node_state("n1") == "silent"


def test_a_lost_node_is_forgotten_after_a_day():
    cluster = cluster_of(1)
    cluster.leave("n1")
    cluster.advance(86400)
    with pytest.raises(NotFound):
        cluster.node_state("n1")


@pytest.mark.parametrize("at_most_once", [False, True])
def test_a_launch_that_never_arrived_is_sent_again_as_the_same_attempt(at_most_once):
    cluster = cluster_of(1)
    cluster.lag("n1")
    job = cluster.submit(at_most_once=at_most_once)
    cluster.disconnect("n1")
    cluster.connect("n1")
    assert (cluster.running(job), cluster.granted()) == (1, [job])


def test_orders_that_were_lost_with_the_connection_are_repeated():
    cluster = cluster_of(2)
    cancelled, victim = cluster.submit(priority=5), cluster.submit()
    cluster.lag("n1")
    urgent = cluster.submit(priority=4)
    cluster.cancel(cancelled)
    cluster.disconnect("n1")
    cluster.connect("n1")
    assert cluster.state(cancelled) == "cancelled"
    assert (cluster.running(urgent), cluster.running(victim)) == (1, 1)
    assert cluster.jobs[victim].suspensions == 1


@pytest.mark.parametrize(("at_most_once", "state"), [(False, "running"), (True, "lost")])
def test_a_new_keeper_frees_the_old_ones_tasks_at_once(at_most_once, state):
    cluster = cluster_of(1)
    job = cluster.submit(at_most_once=at_most_once)
    cluster.reboot("n1")
    assert (cluster.counts(job), cluster.task(job).failures) == ({state: 1}, 0)


def test_a_hello_that_arrives_after_a_later_one_loses_no_task():
    cluster = cluster_of(1, 1)
    stale = [dataclasses.replace(agent.hello) for agent in cluster.agents.values()]
    job = cluster.submit()
    for hello in stale:
        cluster.core.members.join(hello, cluster.now)
        cluster.settle()
        cluster.connect(hello.name)
    assert (cluster.running(job), cluster.granted()) == (1, [job])


def test_the_eviction_notice_of_an_outdated_hello_does_not_shorten_the_lease():
    cluster = cluster_of(1)
    stale = dataclasses.replace(cluster.agents["n1"].hello, eviction=EvictionNotice("notice", 1))
    job = cluster.submit()
    cluster.core.members.disconnect(
        "n1", cluster.core.members.join(stale, cluster.now), cluster.now
    )
    cluster.advance(LOST_AFTER - 1)
    assert cluster.counts(job) == {"running": 1}


def test_an_attempt_whose_result_died_with_the_keeper_and_then_the_agent_is_not_sent_again():
    cluster = cluster_of(1)
    cluster.lag("n1")
    job = cluster.submit(at_most_once=True)
    cluster.disconnect("n1")
    cluster.agents["n1"].replace_keeper()
    hello = cluster.agents["n1"].say_hello()
    hello.attempts = [attempt_of(cluster, job)]
    cluster.core.members.join(hello, cluster.now)
    cluster.settle()
    cluster.connect("n1")
    assert (cluster.counts(job), cluster.running(job)) == ({"lost": 1}, 0)


def test_a_result_that_outlived_its_keeper_counts():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.disconnect("n1")
    cluster.finish(job)
    cluster.agents["n1"].replace_keeper()
    cluster.connect("n1")
    assert (cluster.state(job), cluster.task(job).attempts) == ("succeeded", 1)


@pytest.mark.parametrize("ending", [None, SUCCESS, Ending(EndKind.EXITED, 1)])
def test_a_report_about_a_finished_task_changes_nothing(ending):
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.finish(job)
    cluster.advance(1)
    cluster.report("n1", attempts=[AttemptReport(attempt_of(cluster, job), ending=ending)])
    assert (cluster.counts(job), cluster.granted()) == ({"succeeded": 1}, [job])


def test_the_result_of_an_attempt_that_was_given_up_does_not_count():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.disconnect("n1")
    cluster.finish(job)
    cluster.add_node("n2", 1)
    cluster.advance(LOST_AFTER)
    cluster.connect("n1")
    assert (cluster.counts(job), cluster.agents["n1"].ended) == ({"running": 1}, {})


def test_a_node_cannot_end_another_nodes_attempt():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.add_node("n2", 1)
    cluster.report("n2", attempts=[AttemptReport(attempt_of(cluster, job), ending=SUCCESS)])
    assert cluster.state(job) == "running"


def test_a_superseded_connection_is_ignored():
    cluster = cluster_of(1)
    old = cluster.agents["n1"].connection
    cluster.connect("n1")
    cluster.core.members.report("n1", old, Report(leaving=True), cluster.now)
    cluster.core.members.disconnect("n1", old, cluster.now)
    assert cluster.node_state("n1") == "ready"


def test_a_report_from_before_a_hold_order_does_not_undo_it():
    cluster = cluster_of(1)
    victim = cluster.submit()
    earlier = cluster.agents["n1"].everything()
    cluster.submit(priority=5)
    cluster.report("n1", attempts=earlier)
    assert cluster.counts(victim) == {"suspended": 1}


def test_a_resume_that_crosses_a_shrink_leaves_the_task_frozen():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.finish(cluster.submit(priority=5))
    cluster.resize("n1", 0)
    cluster.lag("n1")
    cluster.resize("n1", 1)
    cluster.resize("n1", 0)
    cluster.catch_up("n1")
    assert (cluster.counts(job), cluster.running(job)) == ({"suspended": 1}, 0)


def test_a_name_in_use_is_refused_until_its_tasks_are_free():
    cluster = cluster_of(1)
    cluster.submit()
    stranger = dataclasses.replace(cluster.agents["n1"].hello, node_id="another")
    with pytest.raises(Refused, match="connected already"):
        cluster.core.members.join(stranger, cluster.now)
    cluster.disconnect("n1")
    with pytest.raises(Unreachable, match="keeps its tasks for another 5m"):
        cluster.core.members.join(stranger, cluster.now)
    cluster.advance(LOST_AFTER)
    cluster.core.members.join(stranger, cluster.now)
    assert cluster.node_state("n1") == "ready"


def test_a_node_is_usable_from_16_cores_to_4_to_0_and_back():
    cluster = cluster_of(16)
    job = cluster.submit(tasks=20, takes=100)
    for cores in (4, 0, 16):
        cluster.advance(10)
        cluster.resize("n1", cores)
        assert (cluster.running(job), cluster.node_state("n1")) == (cores, "ready")
    cluster.advance(200)
    assert (cluster.state(job), cluster.jobs[job].requeues) == ("succeeded", 0)


def test_memory_that_shrinks_requeues_a_task_at_no_cost_in_retries():
    cluster = cluster_of(2)
    job = cluster.submit(tasks=2, memory_bytes=4 * GIB)
    cluster.resize("n1", 2, memory=6 * GIB)
    assert (cluster.counts(job), cluster.task(job, 2).failures) == ({"running": 1, "pending": 1}, 0)


def test_a_launch_that_no_longer_fits_is_declined_at_no_cost():
    cluster = cluster_of(1)
    cluster.lag("n1")
    cluster.resize("n1", 0)
    job = cluster.submit(at_most_once=True)
    cluster.catch_up("n1")
    assert (cluster.counts(job), cluster.task(job).attempts) == ({"pending": 1}, 0)


def lacks_directory(launch):
    return launch.stage.cwd and Ending(EndKind.UNSUITABLE, detail="no directory /data")


def test_when_no_node_has_the_directory_every_task_fails_at_once():
    cluster = cluster_of(1, 1)
    for agent in cluster.agents.values():
        agent.refuse = lacks_directory
    job = cluster.submit(tasks=1000, cwd="/data", retries=3)
    assert (cluster.counts(job), len(cluster.granted())) == ({"failed": 1000}, 2)
    assert "no directory /data" in cluster.task(job).cause.detail


def declined_by_the_only_free_node():
    cluster = cluster_of(1)
    busy = cluster.submit(at_most_once=True)
    cluster.add_node("bare", 1).refuse = lacks_directory
    job = cluster.submit(cwd="/data")
    assert cluster.why(job) == Declined(["bare"])
    return cluster, busy, job


def test_a_declined_task_waits_for_a_node_that_has_not_declined_it():
    cluster, busy, job = declined_by_the_only_free_node()
    cluster.finish(busy)
    assert cluster.where(job) == ["n1"]


@pytest.mark.parametrize("event", ["leave", "drain"])
def test_a_declined_task_fails_when_its_last_hope_goes(event):
    cluster, _, job = declined_by_the_only_free_node()
    getattr(cluster, event)("n1")
    assert cluster.state(job) == "failed"


def test_each_input_finds_the_node_that_can_open_it_and_a_missing_one_fails_alone():
    cluster = cluster_of(1, 1)
    for name, agent in cluster.agents.items():
        missing = Ending(EndKind.INPUT_MISSING)
        agent.refuse = lambda launch, name=name, no=missing: name not in launch.input and no
    job = cluster.submit(each_input=["/n2/a", "/nowhere", "/n1/b", "/n2/c"], takes=1)
    cluster.advance(5)
    assert cluster.counts(job) == {"succeeded": 3, "failed": 1}
    assert cluster.task(job, 2).state == "failed"


def test_a_draining_node_finishes_its_tasks_and_takes_no_more():
    cluster = cluster_of(2)
    first = cluster.submit()
    cluster.drain("n1")
    second = cluster.submit()
    assert (cluster.node_state("n1"), cluster.running(second)) == ("draining", 0)
    cluster.finish(first)
    assert cluster.node_state("n1") == "drained"
    cluster.undrain("n1")
    assert cluster.running(second) == 1


def test_a_drains_deadline_requeues_all_but_what_runs_at_most_once():
    cluster = cluster_of(2)
    movable, fixed = cluster.submit(), cluster.submit(at_most_once=True)
    cluster.add_node("n2", 2)
    cluster.drain("n1", deadline=60)
    cluster.advance(60)
    assert (cluster.where(movable), cluster.where(fixed)) == (["n2"], ["n1"])


def test_a_launch_that_crosses_a_farewell_is_known_not_to_have_run():
    cluster = cluster_of(1)
    cluster.lag("n1")
    cluster.leave("n1")
    job = cluster.submit(at_most_once=True)
    assert cluster.counts(job) == {"assigned": 1}
    cluster.catch_up("n1")
    cluster.add_node("n2", 1)
    assert (cluster.where(job), cluster.task(job).attempts) == (["n2"], 1)


def test_a_node_that_connects_only_to_leave_is_given_no_task():
    cluster = cluster_of(1)
    cluster.leave("n1")
    job = cluster.submit()
    cluster.add_node("n1", 1, leaving=True)
    assert (cluster.granted(), cluster.counts(job)) == ([], {"pending": 1})
    cluster.add_node("n1", 1)
    assert cluster.where(job) == ["n1"]


def test_a_node_that_leaves_frees_its_tasks_at_once():
    cluster = cluster_of(1)
    job = cluster.submit()
    cluster.add_node("n2", 1)
    cluster.leave("n1")
    assert (cluster.where(job), cluster.agents["n1"].connection) == (["n2"], None)
