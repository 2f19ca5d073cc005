"""What the scheduler does for tasks that can take their progress to another node."""

import pytest

from slacktide._protocol.messages import Ending, EndKind
from slacktide.spec import Checkpoint
from slacktide_scheduler.decisions import Preempt, Requeue
from slacktide_scheduler.granted.node_reservations import Reservation
from slacktide_scheduler.settings import Order
from tests.scheduler.test_patience import DAY, HOUR, frozen_after
from tests.virtual import GIB, cluster_of

PROCESS = {"checkpoint": Checkpoint.PROCESS}
NO_CRIU = {"checkpoint_obstacle": "criu is not installed"}


def decided(cluster, kind):
    return [each.allocation.job.id for each in cluster.decisions if isinstance(each, kind)]


@pytest.mark.parametrize(
    ("fields", "moves"),
    [
        ({}, False),
        (PROCESS, True),
        ({**PROCESS, "at_most_once": True}, True),
        ({"checkpoint": Checkpoint.SELF}, True),
    ],
)
def test_patience_weighs_the_move_and_not_the_progress(fields, moves):
    cluster, job = frozen_after(HOUR, **fields)
    cluster.advance(60)
    assert (cluster.where(job), cluster.task(job).moves) == (["n2" if moves else "n1"], moves)


@pytest.mark.parametrize(("seconds", "node"), [(1, "n2"), (1000, "n1")])
def test_a_task_waits_out_shrinks_that_are_shorter_than_its_measured_moves(seconds, node):
    cluster, job = frozen_after(HOUR, outages=[300] * 5, spare=0, **PROCESS)
    cluster.core.scheduler.note_save(cluster.manager(job).stages[0].request, seconds)
    cluster.resize("n2", 4)
    cluster.advance(200)
    assert cluster.where(job) == [node]


def test_after_a_failed_save_a_task_is_as_patient_as_one_with_no_checkpoint():
    cluster, job = frozen_after(HOUR, **PROCESS)
    cluster.agents["n1"].save_failure = "it has a TCP connection"
    cluster.advance(HOUR / 2)
    assert (cluster.where(job), decided(cluster, Requeue)) == (["n1"], [job])


def test_the_place_that_a_task_moves_for_is_kept_through_its_save():
    cluster, job = frozen_after(HOUR, **PROCESS)
    cluster.agents["n1"].save_seconds = 100
    cluster.advance(60)
    later = cluster.submit(cores=4)
    obstacle = cluster.why(later)
    assert isinstance(obstacle, Reservation)
    assert (obstacle.node.name, obstacle.holder.job.id) == ("n2", job)
    cluster.advance(100)
    assert (cluster.where(job), cluster.where(later)) == (["n2"], [])


def test_a_process_task_prefers_a_node_that_can_save_it_but_takes_any():
    cluster = cluster_of(order=Order.FIFO)
    for number in range(5):
        cluster.add_node(f"n{number}", 1, **({} if number == 3 else NO_CRIU))
    job = cluster.submit(tasks=2, **PROCESS)
    assert (cluster.where(job)[0], cluster.running(job)) == ("n3", 2)


def test_a_saved_task_waits_for_a_node_that_can_restore_it_while_its_siblings_start():
    cluster = cluster_of(1, 1, order=Order.FIFO)
    cluster.submit(only_nodes=["n2"], takes=100)
    job = cluster.submit(tasks=2, **PROCESS)
    cluster.advance(10)
    cluster.evict("n1", 30)
    cluster.add_node("plain", 2, **NO_CRIU)
    assert [(name, each.launch.index) for name, each in cluster.processes(job)] == [("plain", 2)]
    cluster.advance(100)
    assert (cluster.where(job), cluster.task(job).moves) == (["plain", "n2"], 1)


def test_a_saved_task_is_not_sent_twice_to_a_node_that_could_not_restore_it():
    cluster = cluster_of(1, 0, 0, order=Order.FIFO)
    job = cluster.submit(**PROCESS)
    cluster.resize("n3", 1)
    cluster.submit(takes=100)
    cluster.agents["n2"].refuse = lambda _: Ending(EndKind.CANNOT_RESTORE, detail="another CPU")
    cluster.resize("n2", 1)
    cluster.advance(10)
    cluster.evict("n1", 30)
    cluster.advance(100)
    assert (cluster.where(job), cluster.granted().count(job)) == (["n3"], 3)


def test_kept_progress_counts_as_work_done():
    cluster = cluster_of(1, 0, order=Order.FIFO)
    job = cluster.submit(estimate=1000, **PROCESS)
    cluster.advance(900)
    cluster.evict("n1", 30)
    assert cluster.manager(job).job.work_left == pytest.approx(100)
    cluster.resize("n2", 1)
    assert (cluster.where(job), cluster.manager(job).job.work_left) == (["n2"], pytest.approx(100))


def with_an_unsteady_node():
    cluster = cluster_of(4, 4, order=Order.FIFO)
    for _ in range(12):
        for cores in (0, 4):
            cluster.resize("n2", cores)
            cluster.advance(DAY / 48)
    return cluster


def test_a_task_that_can_move_leaves_the_steady_cores_to_those_that_cannot():
    cluster = with_an_unsteady_node()
    alone = cluster.submit(estimate=2 * HOUR, **PROCESS)
    fixed = cluster.submit(estimate=2 * HOUR)
    mover = cluster.submit(estimate=2 * HOUR, **PROCESS)
    assert [cluster.where(job) for job in (alone, fixed, mover)] == [["n1"], ["n1"], ["n2"]]


@pytest.mark.parametrize(("fields", "where"), [({}, []), (PROCESS, ["n2"])])
def test_a_task_that_can_move_does_not_wait_for_a_better_node(fields, where):
    cluster = with_an_unsteady_node()
    cluster.submit(cores=4, estimate=2, only_nodes=["n1"])
    assert cluster.where(cluster.submit(cores=4, estimate=10 * HOUR, **fields)) == where


@pytest.mark.parametrize("memory", [GIB, 30 * GIB])
def test_preemption_prefers_a_victim_that_can_move(memory):
    cluster = cluster_of(2)
    mover = cluster.submit(priority=1, memory_bytes=memory, **PROCESS)
    cluster.advance(100)
    cluster.submit(priority=1, memory_bytes=memory)
    cluster.submit(priority=5, memory_bytes=memory)
    assert decided(cluster, Preempt) == [mover]


def test_a_preempted_task_moves_to_a_node_with_room():
    cluster = cluster_of(1)
    mover = cluster.submit(priority=1, **PROCESS)
    cluster.advance(HOUR)
    cluster.submit(priority=5, estimate=HOUR)
    cluster.add_node("n2", 1)
    cluster.advance(60)
    assert (cluster.where(mover), cluster.task(mover).moves) == (["n2"], 1)


@pytest.mark.usefixtures("each_cluster_size")
def test_a_task_runs_on_a_draining_node_until_another_has_room_and_then_moves_at_once():
    cluster = cluster_of(2, 0)
    mover, fixed = cluster.submit(**PROCESS), cluster.submit()
    cluster.drain("n1")
    cluster.advance(100)
    assert cluster.running() == 2
    cluster.resize("n2", 2)
    assert (cluster.where(mover), cluster.where(fixed)) == (["n2"], ["n1"])
    assert cluster.task(mover).kept_run_seconds == pytest.approx(100)


def test_a_task_that_cannot_be_saved_is_left_to_finish_on_a_draining_node():
    cluster = cluster_of(1, 0)
    job = cluster.submit(takes=200, **PROCESS)
    cluster.agents["n1"].save_failure = "the store is full"
    cluster.resize("n2", 1)
    cluster.advance(100)
    cluster.drain("n1")
    cluster.advance(101)
    assert (cluster.state(job), cluster.task(job).attempts) == ("succeeded", 1)
