"""Tasks that span nodes, with the real cores of the server and of the nodes."""

import contextlib
from dataclasses import replace

import pytest

from slacktide._formats.stage_rules import check_stage
from slacktide._protocol.messages import Ending, EndKind, Orders
from slacktide.errors import InvalidInput, Refused
from slacktide.spec import Checkpoint
from slacktide_jobmanager.manager import ALL_TASKS
from slacktide_rm.core.explain.tasks import unended
from slacktide_rm.core.records import Quarantine
from slacktide_rm.core.restoring import after_restore
from slacktide_rm.journal import Journal
from slacktide_scheduler.settings import QueueSettings
from tests.virtual import GIB, ONE_QUEUE, VirtualCluster, stage

LOST_AFTER = 331


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        cluster = VirtualCluster(journal=journal, queues=ONE_QUEUE)
        for number in (1, 2, 3):
            cluster.add_node(f"n{number}", 2, address=f"10.0.0.{number}")
        yield cluster


def gang(cluster, **fields):
    """A task on all three nodes that has run for 100 s, and their names in its order."""
    job = cluster.submit(cores=2, nodes=3, **fields)
    cluster.advance(100)
    assert cluster.running(job) == 3
    return job, *cluster.where(job)


def why(cluster, job):
    [explanation] = unended(cluster.core, cluster.manager(job), "", ALL_TASKS, cluster.now)
    return explanation.verdict.summary


def restart(cluster, *names):
    cluster.restart()
    for name in names or cluster.agents:
        cluster.connect(name)


def test_only_the_first_member_runs_the_command_and_all_know_each_other(cluster):
    job, *names = gang(cluster, time_limit_seconds=500, stdout="/out")
    first, *peers = (process.launch for _, process in cluster.processes(job))
    assert (first.stage.command, first.stage.stdout) == (("work", "main"), "/out")
    for peer in peers:
        assert "work" not in peer.stage.command
        assert (peer.stage.stdout, peer.stage.time_limit_seconds) == (None, None)
    for place, launch in enumerate([first, *peers]):
        assert (launch.member, launch.hosts) == (place, [(n, f"10.0.0.{n[1]}") for n in names])
    assert why(cluster, job).startswith(f"placed on {', '.join(names)}")


def test_nodes_of_one_machine_meet_on_loopback():
    cluster = VirtualCluster()
    for name in ("n1", "n2"):
        cluster.add_node(name, 1, address="10.0.0.1")
    [(_, first), _] = cluster.processes(cluster.submit(nodes=2))
    assert [address for _, address in first.launch.hosts] == ["127.0.0.1"] * 2


def test_the_command_waits_for_its_slowest_peer_even_through_a_restart(cluster):
    for name in cluster.agents:
        cluster.lag(name)
    job = cluster.submit(nodes=3)
    first, quick, slow = (member.node for member in cluster.task(job).attempt.members)
    restart(cluster, first, quick)
    assert (cluster.where(job), cluster.task(job).state) == ([quick], "assigned")
    assert why(cluster, job).startswith(slow)
    cluster.connect(slow)
    assert (cluster.where(job), cluster.task(job).state) == ([first, quick, slow], "running")


def test_a_task_succeeds_once_all_members_are_gone_and_is_charged_for_all(cluster):
    job, _, _, last = gang(cluster)
    cluster.lag(last)
    cluster.finish(job)
    assert (cluster.state(job), cluster.where(job)) == ("running", [last])
    assert "being stopped" in why(cluster, job)
    cluster.catch_up(last)
    assert (cluster.state(job), cluster.where(job)) == ("succeeded", [])
    assert cluster.jobs[job].useful_core_seconds == pytest.approx(600)
    members = cluster.core.members.by_name.values()
    assert [m.record.useful_core_seconds for m in members] == pytest.approx([200] * 3)


@pytest.mark.parametrize("place", [0, 2])
def test_a_shrink_on_one_member_suspends_all_and_they_resume_together(cluster, place):
    job, *names = gang(cluster)
    cluster.resize(names[place], 1)
    assert (cluster.running(job), cluster.task(job).state) == (0, "suspended")
    assert why(cluster, job).startswith(f"{names[place]} shrank")
    restart(cluster)
    cluster.resize(names[1], 0)
    cluster.resize(names[place], 2)
    assert cluster.running(job) == 0
    cluster.resize(names[1], 2)
    assert (cluster.running(job), cluster.task(job).state) == (3, "running")
    record = cluster.jobs[job]
    assert (record.suspensions, record.requeues) == (1, 0)
    assert record.saved_core_seconds == pytest.approx(600)


@pytest.mark.parametrize("place", [0, 1])
def test_a_lost_member_requeues_the_task_once_the_others_have_stopped(cluster, place):
    job, *names = gang(cluster)
    cluster.add_node("spare", 2)
    cluster.lag(names[2])
    cluster.disconnect(names[place])
    assert why(cluster, job).startswith(f"{names[place]} is silent")
    cluster.advance(LOST_AFTER)
    cluster.core.members.forget(names[place], cluster.now)
    cluster.settle()
    assert (cluster.task(job).attempts, cluster.jobs[job].requeues) == (1, 0)
    restart(cluster, "spare", names[1 - place])
    assert why(cluster, job).startswith(f"{names[2]} is silent")
    cluster.connect(names[2])
    task = cluster.task(job)
    assert (task.state, task.attempts, task.failures) == ("running", 2, 0)
    assert cluster.jobs[job].requeues == 1
    assert task.earlier[-1].end_is_lost == (place == 0)


@pytest.mark.parametrize("exit_code", [0, 1])
@pytest.mark.parametrize("fate", ["silence", "reboot", "leave", "evict", "memory"])
def test_a_command_that_notices_a_dead_peer_before_the_server_does_is_requeued(
    cluster, fate, exit_code
):
    job, _, peer, _ = gang(cluster)
    cluster.add_node("spare", 2)
    cluster.lag(peer)
    if fate == "leave":
        cluster.leave(peer)
    elif fate == "evict":
        cluster.evict(peer, 6)
        cluster.advance(2)
    elif fate == "memory":
        cluster.resize(peer, 2, memory=1)
    cluster.finish(job, exit_code=exit_code)
    assert cluster.task(job).state == "running"
    if fate == "silence":
        cluster.disconnect(peer)
        cluster.advance(LOST_AFTER)
    elif fate == "reboot":
        cluster.reboot(peer)
    else:
        cluster.catch_up(peer)
    task = cluster.task(job)
    assert (task.state, task.attempts, task.failures) == ("running", 2, 0)
    assert peer in next(step.cause for step in task.story if step.state == "pending")


def test_a_command_that_fails_by_itself_uses_its_retries_and_blames_no_node(cluster):
    job, *_ = gang(cluster, retries=9)
    for _ in range(10):
        cluster.finish(job, exit_code=3)
    task = cluster.task(job)
    assert (task.state, task.exit_code, task.attempts) == ("failed", 3, 10)
    assert cluster.core.members.quarantines._evidence.is_empty


def test_a_failure_soon_after_a_member_was_out_of_touch_uses_no_retry(cluster):
    job, _, peer, _ = gang(cluster)
    cluster.connect(peer)
    cluster.finish(job, exit_code=1)
    assert cluster.task(job).attempts == 2
    cluster.connect(peer)
    cluster.advance(61)
    cluster.finish(job, exit_code=1)
    assert cluster.state(job) == "failed"


def test_a_failure_beside_a_quarantined_node_uses_no_retry(cluster):
    job, _, peer, _ = gang(cluster)
    term = Quarantine("it failed", ("bob", "eve"), 600, cluster.now + 600)
    cluster.core.members.by_name[peer].record.quarantine = term
    cluster.finish(job, exit_code=1)
    assert cluster.jobs[job].requeues == 1


@pytest.mark.parametrize("command_exits_with", [None, 0, 1])
def test_a_peer_that_runs_out_of_memory_fails_the_task(cluster, command_exits_with):
    job, _, peer, _ = gang(cluster)
    cluster.lag(peer)
    cluster.finish(job, member=1, kind=EndKind.OUT_OF_MEMORY, exit_code=137, detail="too much")
    if command_exits_with is not None:
        cluster.finish(job, exit_code=command_exits_with)
    cluster.catch_up(peer)
    task = cluster.task(job)
    assert (task.state, task.exit_code, task.cause.reason) == ("failed", 137, "out_of_memory")
    assert (task.cause.detail, cluster.where(job)) == (f"too much (on {peer})", [])


def test_a_time_limit_ends_all_members(cluster):
    job, *_ = gang(cluster)
    cluster.finish(job, kind=EndKind.TIME_LIMIT, exit_code=143)
    assert (cluster.task(job).cause.reason, cluster.where(job)) == ("time_limit", [])


@pytest.mark.parametrize(("order", "state"), [("cancel", "cancelled"), ("drain", "pending")])
@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_command_that_dies_of_its_peers_stop_has_neither_failed_nor_succeeded(
    cluster, order, state, exit_code
):
    job, first, peer, _ = gang(cluster)
    cluster.lag(first)
    if order == "cancel":
        cluster.cancel(job)
    else:
        cluster.drain(peer, deadline=0)
    assert cluster.where(job) == [first]
    cluster.finish(job, exit_code=exit_code)
    cluster.catch_up(first)
    assert cluster.task(job).state == state


def test_a_cancel_while_the_peers_stop_prevents_the_requeue(cluster):
    job, first, peer, _ = gang(cluster)
    cluster.lag(peer)
    cluster.leave(first)
    cluster.cancel(job)
    restart(cluster, peer)
    assert cluster.state(job) == "cancelled"


def test_a_task_that_runs_at_most_once_is_lost_with_a_peer(cluster):
    job, _, peer, _ = gang(cluster, at_most_once=True)
    cluster.reboot(peer)
    assert (cluster.task(job).state, cluster.where(job)) == ("lost", [])


def test_a_signal_reaches_every_member(cluster):
    job, *_ = gang(cluster)
    assert cluster.signal(job, "USR1") == 1
    assert [agent.signals for agent in cluster.agents.values()] == [[(1, "USR1")]] * 3


@pytest.mark.parametrize("place", [0, 1])
def test_an_eviction_warns_all_members_and_each_goes_on_from_the_firsts_folder(cluster, place):
    job, *names = gang(cluster, checkpoint=Checkpoint.SELF, signal="USR1", grace_seconds=30)
    cluster.add_node("spare", 2)
    for agent in cluster.agents.values():
        agent.exit_seconds = 10
    cluster.evict(names[place], 120)
    assert [cluster.agents[name].signals for name in names] == [[(1, "USR1")]] * 3
    cluster.advance(10)
    assert list(cluster.store.blobs.values()) == [pytest.approx(110)]
    assert [p.earlier_seconds for _, p in cluster.processes(job)] == pytest.approx([110] * 3)
    record = cluster.jobs[job]
    assert (record.moves, record.requeues) == (1, 0)
    assert record.moved_core_seconds == pytest.approx(660)


def test_a_gang_whose_checkpoint_is_gone_starts_over(cluster):
    job, *_ = gang(cluster, checkpoint=Checkpoint.SELF)
    cluster.hold(job)
    cluster.requeue(job)
    assert cluster.task(job).saved
    cluster.store.blobs.clear()
    cluster.hold(job, False)
    assert [process.earlier_seconds for _, process in cluster.processes(job)] == [0] * 3
    assert cluster.jobs[job].wasted_core_seconds == pytest.approx(600)


@pytest.mark.parametrize("name", ["n1", "n2", "n3"])
@pytest.mark.parametrize(("nodes", "state"), [(2, "running"), (3, "failed")])
def test_a_node_that_declines_a_member_is_left_out_if_enough_remain(cluster, name, nodes, state):
    cluster.agents[name].refuse = lambda launch: Ending(EndKind.UNSUITABLE, detail="no such folder")
    job = cluster.submit(nodes=nodes)
    task = cluster.task(job)
    assert (task.state, len(cluster.where(job))) == (state, 2 if nodes == 2 else 0)
    assert nodes == 2 or f"{name} says: no such folder" in task.cause.detail


def test_a_restored_backup_gives_up_every_member(cluster):
    job, *_ = gang(cluster)
    restored = after_restore(cluster.journal.load(cluster.now), cluster.policy, 300, cluster.now)
    assert restored.changes.jobs.tasks[job, 0, 1].state == "pending"
    assert restored.changes.jobs.jobs[job].requeues == 1


def test_a_queues_limit_on_a_task_counts_all_its_nodes():
    cluster = VirtualCluster(queues=(QueueSettings(name="all", max_task_millicores=4000),))
    cluster.submit(cores=2, nodes=2)
    with pytest.raises(Refused, match="at most 4 cores, not 6"):
        cluster.submit(cores=2, nodes=3)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"nodes": 0}, "from 1 to 1,000"),
        ({"nodes": 1001}, "from 1 to 1,000"),
        ({"nodes": 2, "checkpoint": Checkpoint.PROCESS}, "--checkpoint self"),
        ({"nodes": 2, "image": "debian"}, "an image or --nodes"),
        ({"nodes": 2, "only_nodes": ["n1"]}, "may use only 1"),
    ],
)
def test_what_cannot_span_nodes_is_refused(fields, words):
    with pytest.raises(InvalidInput, match=words):
        check_stage(stage(**fields))


@pytest.mark.parametrize(("peer", "command"), [(20, 10), (10, 20)])
def test_two_gangs_do_not_wait_for_each_other_on_a_node_with_room_for_one_process(
    cluster, peer, command
):
    gang(cluster)
    [(_, first), (_, second), _] = cluster.processes()
    agent = cluster.add_node("tight", 4)
    agent.node._max_processes = 1
    for process, attempt in ((second, peer), (first, command)):
        agent.hear(Orders(epoch=1, launches=[replace(process.launch, attempt=attempt)]))
    assert list(agent.processes) == [min(peer, command)]


@pytest.mark.parametrize("fate", ["evict", "leave"])
@pytest.mark.parametrize("server_is_slow", [False, True])
def test_a_peer_that_must_go_waits_a_little_for_the_first_to_hear_of_it(
    cluster, fate, server_is_slow
):
    """A command that ends before its node expects that has nothing saved."""
    job, first, peer, _ = gang(cluster, checkpoint=Checkpoint.SELF, grace_seconds=30)
    cluster.lag(peer)
    cluster.evict(peer, 120) if fate == "evict" else cluster.leave(peer)
    cluster.advance(2)
    assert not cluster.agents[peer].signals
    if server_is_slow:
        cluster.advance(4)
    else:
        cluster.catch_up(peer)
        assert cluster.agents[first].signals
        assert cluster.task(job).saved
    assert cluster.agents[peer].signals


def test_a_peer_gives_back_memory_without_that_wait(cluster):
    _, _, peer, _ = gang(cluster, checkpoint=Checkpoint.SELF)
    cluster.lag(peer)
    cluster.resize(peer, 2, memory=1)
    assert not cluster.agents[peer].processes


def test_memory_is_raised_only_to_what_enough_nodes_have(cluster):
    cluster.add_node("large", 2, memory=512 * GIB)
    job, *_ = gang(cluster, memory_bytes=40 * GIB, max_memory_bytes=200 * GIB)
    cluster.finish(job, member=1, kind=EndKind.OUT_OF_MEMORY, exit_code=137)
    assert [p.holding.memory_bytes for _, p in cluster.processes(job)] == [64 * GIB] * 3
