"""Tasks that take their progress to another node, with the real cores of the server and nodes."""

import contextlib

import pytest

from slacktide._protocol.messages import AttemptReport, AttemptUsage, Ending, EndKind
from slacktide.errors import Refused
from slacktide.spec import Checkpoint
from slacktide_jobmanager import runs
from slacktide_rm.core.restoring import after_restore
from slacktide_rm.journal import Journal
from tests.virtual import ONE_QUEUE, VirtualCluster

PROCESS, SELF = Checkpoint.PROCESS, Checkpoint.SELF
NO_CRIU = "criu is not installed"
CANNOT_RESTORE = Ending(EndKind.CANNOT_RESTORE, detail="its processor lacks avx2")
either_way = pytest.mark.parametrize("checkpoint", [PROCESS, SELF])


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        yield VirtualCluster(journal=journal, queues=ONE_QUEUE)


def running_on_n1(cluster, checkpoint, others=("n2",), **fields):
    """A task of two cores that takes 1000 s, and has run for 100."""
    cluster.add_node("n1", 2)
    job = cluster.submit(cores=2, takes=1000, checkpoint=checkpoint, **fields)
    for name in others:
        cluster.add_node(name, 2)
    cluster.advance(100)
    return job


def process_of(cluster, job):
    ((_, process),) = cluster.processes(job)
    return process


def books(cluster, job):
    """Useful, wasted and moved core-seconds."""
    record = cluster.jobs[job]
    figures = record.useful_core_seconds, record.wasted_core_seconds, record.moved_core_seconds
    return tuple(round(figure) for figure in figures)


def restart(cluster):
    cluster.restart()
    for name in cluster.agents:
        cluster.connect(name)


def refuse_checkpoints(cluster, *names):
    for name in names:
        cluster.agents[name].refuse = lambda launch: launch.saved and CANNOT_RESTORE


@either_way
@pytest.mark.parametrize("how", ["drain", "deadline", "shrink", "evict", "leave", "requeue"])
def test_every_planned_stop_moves_the_task_and_wastes_nothing(cluster, checkpoint, how):
    job = running_on_n1(cluster, checkpoint)
    {
        "drain": lambda: cluster.drain("n1"),
        "deadline": lambda: cluster.drain("n1", 0),
        "shrink": lambda: cluster.resize("n1", 0),
        "evict": lambda: cluster.evict("n1", 30),
        "leave": lambda: cluster.leave("n1"),
        "requeue": lambda: cluster.requeue(job),
    }[how]()
    cluster.advance(20_000)
    task, record = cluster.task(job), cluster.jobs[job]
    assert cluster.state(job) == "succeeded"
    assert (task.moves, task.attempts, task.failures, task.saved) == (1, 2, 0, None)
    assert (record.moves, record.requeues, books(cluster, job)) == (1, 0, (2000, 0, 200))
    assert task.run_seconds == pytest.approx(1000)


@either_way
def test_the_attempts_of_a_run_share_a_time_limit_and_teach_one_estimate(cluster, checkpoint):
    job = running_on_n1(cluster, checkpoint, ("n2", "n3"), time_limit_seconds=5000)
    for _ in range(2):
        cluster.drain(*cluster.where(job), 0)
        cluster.advance(200)
    assert process_of(cluster, job).launch.earlier_run_seconds == pytest.approx(300)
    cluster.advance(1000)
    assert books(cluster, job) == (2000, 0, 600)
    assert cluster.manager(cluster.submit()).stages[0].request.estimate == pytest.approx(1000)


@either_way
@pytest.mark.parametrize("step", range(6))
def test_a_move_outlasts_a_restart_of_the_server_at_any_step(cluster, checkpoint, step):
    job = running_on_n1(cluster, checkpoint, at_most_once=checkpoint is PROCESS)
    cluster.agents["n1"].save_seconds = 10
    steps = [
        lambda: (cluster.lag("n1"), cluster.drain("n1", 0)),  # The order is on its way,
        lambda: cluster.catch_up("n1"),  # the save has begun,
        lambda: (cluster.lag("n1"), cluster.advance(11)),  # the ending is on its way,
        lambda: (cluster.hold(job), cluster.catch_up("n1")),  # the task waits,
        lambda: (cluster.lag("n2"), cluster.hold(job, False)),  # the launch is on its way,
        lambda: cluster.catch_up("n2"),  # and it runs.
    ]
    for number, take in enumerate(steps):
        take()
        if number == step:
            restart(cluster)
    cluster.advance(1000)
    assert (cluster.state(job), cluster.task(job).moves) == ("succeeded", 1)
    assert books(cluster, job) == (2000, 0, 200)


def test_a_cancel_overrides_a_save_and_drops_a_checkpoint_that_waits(cluster):
    job = running_on_n1(cluster, PROCESS, ())
    cluster.agents["n1"].save_seconds = 10
    cluster.drain("n1", 0)
    cluster.cancel(job)
    assert (cluster.state(job), cluster.store.blobs) == ("cancelled", {})
    cluster.undrain("n1")
    job = cluster.submit(checkpoint=PROCESS)
    cluster.drain("n1", 0)
    cluster.advance(10)
    assert cluster.task(job).saved
    cluster.cancel(job)
    assert cluster.task(job).saved is None


@pytest.mark.parametrize("at_most_once", [False, True])
@pytest.mark.parametrize("heard", [False, True])
def test_processes_are_never_restored_twice(cluster, at_most_once, heard):
    job = running_on_n1(cluster, PROCESS, at_most_once=at_most_once)
    cluster.lag("n2")
    cluster.drain("n1", 0)
    if heard:
        cluster.catch_up("n2")
    cluster.reboot("n2")
    cluster.advance(2000)
    assert cluster.task(job).saved is None
    if at_most_once:
        assert cluster.counts(job) == {"lost": 1}
    else:
        assert books(cluster, job) == (2000, 200, 0)


def test_a_restore_that_is_declined_after_it_was_reported_started_counts_as_a_run(cluster):
    job = running_on_n1(cluster, PROCESS, at_most_once=True)
    cluster.drain("n1", 0)
    attempt = cluster.task(job).attempt.id
    cluster.report("n2", attempts=[AttemptReport(attempt, True, ending=CANNOT_RESTORE)])
    assert cluster.counts(job) == {"lost": 1}


def test_cpu_time_adds_up_over_a_run_and_its_peak_memory_stands(cluster):
    job = running_on_n1(cluster, PROCESS)
    for cpu_seconds, peak in ((150.0, 900), (20.0, 400)):
        ((name, process),) = cluster.processes(job)
        usage = AttemptUsage(cpu_seconds, peak)
        cluster.agents[name].node.measured(process.launch.attempt, usage, cluster.now)
        cluster.requeue(job)
        cluster.advance(10)
    assert (cluster.task(job).cpu_seconds, cluster.task(job).attempt.peak_memory_bytes) == (
        170,
        900,
    )


def test_a_checkpoint_is_good_again_if_its_launch_was_declined(cluster):
    job = running_on_n1(cluster, PROCESS, at_most_once=True)
    cluster.lag("n2")
    cluster.drain("n1", 0)
    cluster.resize("n2", 0)
    cluster.catch_up("n2")
    cluster.add_node("n3", 2)
    assert process_of(cluster, job).progress == pytest.approx(100)


def test_a_restored_backup_keeps_no_checkpoint_of_processes(cluster):
    cluster.add_node("n1", 2)
    jobs = [cluster.submit(checkpoint=checkpoint) for checkpoint in (PROCESS, SELF)]
    cluster.advance(100)
    cluster.drain("n1", 0)
    snapshot = cluster.journal.load(cluster.now)
    assert all(task.saved for stored in snapshot.jobs for task in stored.tasks)
    changes = after_restore(snapshot, cluster.policy, 300, cluster.now).changes
    assert [bool(stored.tasks[0].saved) for stored in snapshot.jobs] == [False, True]
    assert "backup" in changes.jobs.tasks[jobs[0], 0, 1].move_failure


def test_a_lost_node_costs_a_task_only_the_time_since_it_last_saved_itself(cluster):
    job = running_on_n1(cluster, SELF, checkpoint_every_seconds=40)
    restart(cluster)
    cluster.reboot("n1")
    assert process_of(cluster, job).progress == pytest.approx(80, abs=0.1)
    cluster.advance(10)
    cluster.reboot(*cluster.where(job))
    cluster.advance(1000)
    assert books(cluster, job) == (2000, 60, 160)
    assert (cluster.jobs[job].requeues, cluster.task(job).saved) == (2, None)


def test_a_task_that_is_killed_in_its_grace_falls_back_to_its_last_whole_folder(cluster):
    job = running_on_n1(cluster, SELF, checkpoint_every_seconds=70, signal="USR1", grace_seconds=20)
    cluster.agents["n1"].exit_seconds = 21
    cluster.drain("n1", 0)
    cluster.advance(20)
    assert cluster.agents["n1"].signals == [(1, "USR1")]
    assert "half written" in cluster.task(job).move_failure
    assert books(cluster, job) == (0, 100, 140)


def test_a_retry_goes_on_from_the_folder_with_a_fresh_time_limit_until_the_task_ends(cluster):
    job = running_on_n1(cluster, SELF, checkpoint_every_seconds=40, retries=1)
    cluster.finish(job, kind=EndKind.TIME_LIMIT)
    process = process_of(cluster, job)
    assert (round(process.progress), process.launch.earlier_run_seconds) == (80, 0)
    cluster.finish(job, exit_code=1)
    assert (cluster.state(job), cluster.task(job).saved) == ("failed", None)
    cluster.retry(job)
    assert (process_of(cluster, job).progress, cluster.task(job).run_seconds) == (0, 0)


def test_a_task_goes_to_the_next_node_when_one_cannot_restore_it(cluster):
    job = running_on_n1(cluster, PROCESS, ("n2", "n3", "n4"))
    refuse_checkpoints(cluster, "n2", "n4")
    cluster.drain("n3")
    cluster.hold(job)
    cluster.drain("n1", 0)
    cluster.undrain("n3")
    cluster.resize("n3", 0)
    cluster.hold(job, False)
    assert "lacks avx2" in cluster.task(job).move_failure
    assert cluster.where(cluster.submit()) in (["n2"], ["n4"])
    cluster.resize("n3", 2)
    assert cluster.where(job) == ["n3"]
    assert (process_of(cluster, job).progress, cluster.task(job).attempts) == (100, 2)


@pytest.mark.parametrize("at_most_once", [False, True])
@pytest.mark.parametrize(("fault", "said"), [("refused", "lacks avx2"), ("gone", "it is gone")])
def test_a_checkpoint_that_cannot_be_used_costs_no_retry(cluster, at_most_once, fault, said):
    job = running_on_n1(cluster, PROCESS, ("n2", "n3"), at_most_once=at_most_once)
    cluster.hold(job)
    cluster.drain("n1", 0)
    refuse_checkpoints(cluster, "n2", "n3") if fault == "refused" else cluster.store.blobs.clear()
    cluster.hold(job, False)
    cluster.advance(1001)
    task = cluster.task(job)
    assert said in task.move_failure
    assert (task.failures, task.moves, task.saved) == (0, 0, None)
    assert cluster.counts(job) == {"lost" if at_most_once else "succeeded": 1}
    assert books(cluster, job) == ((0, 0, 0) if at_most_once else (2000, 200, 0))


def test_a_saved_task_waits_for_a_node_with_criu_only_while_there_is_one(cluster):
    job = running_on_n1(cluster, PROCESS)
    cluster.resize("n2", 0)
    cluster.add_node("plain", 2, checkpoint_obstacle=NO_CRIU)
    cluster.drain("n1", 0)
    restart(cluster)
    assert (cluster.where(job), cluster.task(job).progress_seconds) == ([], 100)
    cluster.leave("n2")
    assert (cluster.where(job), process_of(cluster, job).progress) == (["plain"], 0)
    assert "can restore processes" in cluster.task(job).move_failure


def test_a_saved_task_waits_in_an_empty_pool(cluster):
    job = running_on_n1(cluster, PROCESS, ())
    cluster.leave("n1")
    cluster.advance(5000)
    cluster.add_node("n2", 2)
    assert process_of(cluster, job).progress == 100


def test_saved_and_fresh_tasks_of_an_array_each_get_their_own_launch(cluster):
    cluster.add_node("n1", 3)
    job = cluster.submit(tasks=6, takes=1000, checkpoint=PROCESS)
    cluster.advance(100)
    cluster.add_node("busy", 0)
    cluster.resize("busy", 1)
    cluster.resize("busy", 0)
    cluster.drain("n1", 0)
    cluster.add_node("plain", 9, checkpoint_obstacle=NO_CRIU)
    assert not any(p.launch.saved for name, p in cluster.processes(job) if name == "plain")
    cluster.resize("busy", 4)
    cluster.advance(5000)
    assert (cluster.state(job), books(cluster, job)[:2]) == ("succeeded", (6000, 0))


@pytest.mark.parametrize("how", ["deadline", "shrink"])
def test_a_task_that_runs_at_most_once_stays_if_it_cannot_be_saved(cluster, how):
    job = running_on_n1(cluster, PROCESS, at_most_once=True)
    cluster.agents["n1"].save_failure = "it holds a TCP connection"
    cluster.drain("n1", 0) if how == "deadline" else cluster.resize("n1", 0)
    cluster.advance(500 if how == "deadline" else 20_000)
    assert cluster.task(job).move_failure == "it holds a TCP connection"
    # Another try would now succeed, and show as a move.
    cluster.agents["n1"].save_failure = ""
    restart(cluster)
    cluster.resize("n1", 2)
    cluster.advance(1000)
    assert (cluster.state(job), cluster.task(job).attempts) == ("succeeded", 1)


def test_a_task_that_is_resumed_as_its_move_is_ordered_runs_on_if_the_save_fails(cluster):
    job = running_on_n1(cluster, PROCESS, (), at_most_once=True)
    cluster.agents["n1"].save_failure = "it holds a TCP connection"
    urgent = cluster.submit(cores=2, priority=5)
    with cluster.at_once():
        cluster.finish(urgent)
        cluster.add_node("n2", 2)
        cluster.drain("n1")
    cluster.advance(2000)
    assert (cluster.state(job), cluster.task(job).attempts) == ("succeeded", 1)


def test_a_task_that_runs_at_most_once_is_not_drained_toward_nodes_without_criu(cluster):
    job = running_on_n1(cluster, PROCESS, (), at_most_once=True)
    cluster.add_node("plain", 2, checkpoint_obstacle=NO_CRIU)
    cluster.drain("n1", 0)
    assert cluster.where(job) == ["n1"]


def test_a_task_that_cannot_be_saved_runs_on_until_its_drains_deadline(cluster):
    job = running_on_n1(cluster, PROCESS)
    cluster.agents["n1"].save_failure = "the store is full"
    cluster.drain("n1", 50)
    cluster.advance(49)
    assert cluster.where(job) == ["n1"]
    cluster.advance(2)
    task = cluster.task(job)
    assert (cluster.where(job), task.failures, task.move_failure) == (
        ["n2"],
        0,
        "the store is full",
    )
    assert books(cluster, job) == (0, 300, 0)


@pytest.mark.parametrize("goes_silent", [False, True])
def test_an_evicted_node_is_not_lost_while_it_saves_within_its_notice(cluster, goes_silent):
    job = running_on_n1(cluster, PROCESS, at_most_once=True)
    cluster.agents["n1"].save_seconds = 100
    cluster.evict("n1", 120)
    if goes_silent:
        cluster.disconnect("n1")
    cluster.advance(115)
    cluster.connect("n1")
    assert (cluster.where(job), cluster.task(job).moves) == (["n2"], 1)


def test_a_node_that_is_leaving_gets_no_task_while_it_saves_the_rest(cluster):
    cluster.add_node("n1", 2).exit_seconds = 4
    quick, slow = (cluster.submit(checkpoint=checkpoint) for checkpoint in (PROCESS, SELF))
    cluster.leave("n1")
    assert (cluster.node_state("n1"), cluster.counts(quick)) == ("draining", {"pending": 1})
    cluster.advance(5)
    assert (cluster.granted(), cluster.node_state("n1")) == ([quick, slow], "lost")


def test_tasks_that_fail_soon_after_a_move_are_no_evidence_against_a_node(cluster):
    cluster.add_node("n1", 8)
    job = cluster.submit(tasks=8, checkpoint=PROCESS)
    cluster.advance(100)
    cluster.add_node("n2", 7)
    cluster.add_node("n3", 1)
    cluster.drain("n1", 0)
    cluster.advance(10)
    for name, process in cluster.processes(job):
        if name == "n2":
            cluster.finish(job, process.launch.index, exit_code=1)
            cluster.advance(1)
    cluster.advance(100)
    assert cluster.counts(job) == {"failed": 7, "running": 1}


def test_the_attempts_of_a_run_are_kept_up_to_a_bound(cluster, monkeypatch):
    monkeypatch.setattr(runs, "RUN_ATTEMPTS_KEPT", 15)
    job = running_on_n1(cluster, SELF)
    for moves in range(1, 21):
        cluster.requeue(job)
        earlier = cluster.task(job).earlier
        assert [each.goes_on for each in earlier] == [False] + [True] * (min(moves, 15) - 1)
    cluster.finish(job, exit_code=1)
    cluster.retry(job)
    assert len(cluster.task(job).earlier) == 10


@pytest.mark.parametrize("checkpoint", [None, PROCESS])
@pytest.mark.parametrize("exit_code", [0, 255, None])
def test_a_task_that_requeues_itself_starts_again_however_it_ends(cluster, checkpoint, exit_code):
    job = running_on_n1(cluster, checkpoint, time_limit_seconds=110)
    cluster.lag("n1")
    assert cluster.requeue(job, by_itself=True) == 1
    if exit_code is not None:
        cluster.finish(job, exit_code=exit_code)
    cluster.catch_up("n1")
    launch = process_of(cluster, job).launch
    assert (launch.saved, launch.earlier_run_seconds, cluster.task(job).failures) == (None, 0, 0)
    assert (cluster.task(job).attempts, books(cluster, job)) == (2, (200, 0, 0))


@either_way
def test_a_users_requeue_keeps_the_progress_and_renews_the_time_limit(cluster, checkpoint):
    job = running_on_n1(cluster, checkpoint)
    cluster.requeue(job)
    assert process_of(cluster, job).launch.earlier_run_seconds == 0
    cluster.advance(30)
    cluster.drain(*cluster.where(job), 0)
    process = process_of(cluster, job)
    assert (process.progress, process.launch.earlier_run_seconds) == (130, 30)


def test_a_task_that_runs_at_most_once_is_requeued_only_if_it_moves(cluster):
    cluster.add_node("n1", 2)
    fixed, movable = (cluster.submit(at_most_once=True, checkpoint=c) for c in (None, PROCESS))
    for job, by_itself in ((fixed, False), (movable, True)):
        with pytest.raises(Refused, match="at most once"):
            cluster.requeue(job, by_itself=by_itself)
    cluster.requeue(movable)
    assert (cluster.task(fixed).attempts, cluster.task(movable).moves) == (1, 1)


def test_a_signal_goes_once_to_the_chosen_tasks_that_run(cluster):
    agent = cluster.add_node("n1", 3)
    job = cluster.submit(tasks=5)
    assert cluster.signal(job, "USR1", "2-5") == 2
    cluster.disconnect("n1")
    assert cluster.signal(job, "HUP") == 0
    cluster.connect("n1")
    assert agent.signals == [(2, "USR1"), (3, "USR1")]
