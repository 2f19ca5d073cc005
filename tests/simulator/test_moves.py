"""Moves and eviction notices in the simulator, through the real cores of the RM and the node."""

import dataclasses

import pytest

from slacktide.errors import InvalidInput
from slacktide.spec import Checkpoint
from slacktide_rm.core.invariants import validate
from slacktide_simulator.engine import Simulation, simulate
from slacktide_simulator.generate import DAY, generate_capacity, workload_for
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.scenario import Scenario, pool_of
from tests.simulator.test_engine import GIB, job, scenario, stage


def taken_back(*stages, checkpoint="process", **settings):
    """Node a goes at 1000 s. Node b comes at 500 s."""
    plain = scenario(
        job(*stages or [stage(2000, cores=2)]), a=[(0, 4, 64 * GIB), (1000, 0, 0)], b=[(500, 4)]
    )
    return simulate(dataclasses.replace(plain.choose(checkpoint=checkpoint), **settings))


@pytest.mark.parametrize("checkpoint", ["process", "self"])
def test_a_move_keeps_the_progress_and_wastes_only_its_own_time(checkpoint):
    outcome = taken_back(checkpoint=checkpoint, move_seconds=100, notice_seconds=120)
    assert (outcome.jcts, outcome.moves, outcome.requeues) == ([2100], 1, 0)
    assert (outcome.useful_core_seconds, outcome.wasted_core_seconds) == (4000, 200)
    assert outcome.moved_core_seconds == 2 * 880
    assert outcome.suspensions == 0


@pytest.mark.parametrize(("notice", "jct"), [(0, 3000), (49, 3000), (50, 2100)])
def test_a_save_that_does_not_fit_in_the_notice_is_lost(notice, jct):
    outcome = taken_back(move_seconds=100, notice_seconds=notice)
    assert (outcome.jcts, outcome.moves) == ([jct], jct < 3000)


def test_a_task_that_cannot_move_runs_to_the_end_of_the_notice():
    stages = stage(990), stage(2000, name="long")
    outcome = taken_back(*stages, checkpoint=None, notice_seconds=120)
    assert (outcome.jcts, outcome.requeues, outcome.wasted_core_seconds) == ([3000], 1, 1000)


def test_a_node_takes_no_task_during_its_notice_and_takes_them_again_when_it_is_back():
    steps = [(0, 1, GIB * 64), (100, 0, 0), (200, 1, GIB * 64), (300, 0, 0), (400, 1, GIB * 64)]
    jobs = job(stage(10), submit=80), job(stage(10), id="2", submit=280)
    outcome = simulate(dataclasses.replace(scenario(*jobs, a=steps), notice_seconds=30))
    assert outcome.jcts == [130, 130]


def test_a_frozen_task_moves_after_minutes_where_one_with_no_checkpoint_waits_for_hours():
    shrink = scenario(job(stage(20_000)), a=[(0, 1), (10_000, 0)], b=[(1, 1)])
    moved, stuck = simulate(shrink.choose(checkpoint="process")), simulate(shrink)
    assert 20_120 <= moved.jcts[0] < 20_300
    assert (moved.moves, moved.suspensions, moved.wasted_core_seconds) == (1, 1, 120)
    assert stuck.jcts[0] > 30_000 + 3600


def test_the_workload_says_which_tasks_move_and_the_flag_speaks_for_the_rest():
    stages = stage(2000, checkpoint=Checkpoint.NONE), stage(2000, name="silent")
    outcome = taken_back(*stages, notice_seconds=120)
    assert (outcome.moves, outcome.requeues) == (1, 1)


def test_the_checkpoint_column_is_read_in_any_case_and_a_wrong_word_is_refused(tmp_path):
    path = tmp_path / "jobs.csv"
    text = "job,submit,cores,estimate,duration,Checkpoint\n1,0,1,5,5,Process\n1,0,1,5,5,\n"
    path.write_text(text)
    (only,) = read_workload(path).jobs
    assert [each.checkpoint for each in only.stages] == [Checkpoint.PROCESS, None]
    path.write_text(text + "2,0,1,5,5,yes\n")
    with pytest.raises(InvalidInput, match="line 4: the checkpoint must be process, self"):
        read_workload(path)


@pytest.mark.parametrize("pool", [None, pool_of(2)])
def test_on_a_generated_trace_moves_lose_no_progress_and_keep_the_invariants(pool):
    capacity = generate_capacity(8 if pool else 3, 0, DAY, seed=1)
    workload = workload_for(capacity, seed=1, nodes=pool and pool.size)
    moving = Scenario(capacity, workload, pool=pool, move_seconds=10)
    simulation = Simulation(
        moving.choose(checkpoint="process", acquirer="recent"), lambda: validate(simulation.cluster)
    )
    outcome = simulation.run()
    assert outcome.moves > 0 == outcome.requeues
    assert outcome.useful_core_seconds == pytest.approx(sum(j.core_seconds for j in workload.jobs))
