import dataclasses

import pytest

from slacktide.errors import InvalidInput, Refused
from slacktide_rm.core.invariants import validate
from slacktide_scheduler.settings import Policy, QueueSettings
from slacktide_simulator.engine import Simulation, simulate
from slacktide_simulator.generate import DAY, generate_capacity, workload_for
from slacktide_simulator.outcome import Forecast, calibrate
from slacktide_simulator.scenario import Scenario, pool_of
from slacktide_simulator.traces import CapacityTrace, Step, TraceJob, TraceStage, Workload

GIB = 2**30


def stage(*durations, name="main", cores=1, **fields):
    fields = {"estimate_seconds": durations[0] or None, **fields}
    return TraceStage(name=name, millicores=cores * 1000, durations=durations, **fields)


def job(*stages, id="1", submit=0, **fields):
    return TraceJob(id=id, submit=submit, stages=stages, **fields)


def scenario(*jobs, policy=None, **nodes):
    """Each node is a list of times with cores, and perhaps memory."""
    capacity = CapacityTrace(
        {
            name: [Step(time, cores * 1000, *memory) for time, cores, *memory in steps]
            for name, steps in nodes.items()
        }
    )
    return Scenario(capacity, Workload(jobs), policy or Policy())


@pytest.fixture(scope="module")
def generated():
    capacity = generate_capacity(4, 0, DAY, seed=1)
    return Scenario(capacity, workload_for(capacity, seed=1))


@pytest.fixture(scope="module")
def market():
    capacity = generate_capacity(30, 0, 2 * DAY, seed=1)
    return Scenario(capacity, workload_for(capacity, seed=1, nodes=5), pool=pool_of(5))


def test_tasks_take_their_true_durations_and_wait_their_turn():
    outcome = simulate(scenario(job(stage(10, 30, 5, estimate_seconds=1), submit=7), a=[(0, 2)]))
    assert (outcome.jcts, outcome.useful_core_seconds) == ([30], 45)
    assert list(zip(outcome.usage.times, outcome.usage.used, strict=True)) == [
        (7, 2000),
        (17, 2000),
        (22, 1000),
        (37, 0),
    ]


def test_a_stage_waits_for_those_before_it():
    stages = stage(10, 20, name="map"), stage(0, 5, name="reduce", after=["map"])
    assert simulate(scenario(job(*stages), a=[(0, 8)])).jcts == [25]


def test_restart_loses_the_progress_of_a_task_that_is_hit():
    dip = scenario(job(stage(100, cores=2)), a=[(0, 2), (60, 1), (70, 2)])
    outcome = simulate(dip.choose(on_shrink="restart"))
    assert (outcome.jcts, outcome.wasted_core_seconds) == ([170], 120)
    assert (outcome.shrinks, outcome.suspensions, outcome.requeues) == (1, 0, 1)


def test_suspend_keeps_the_progress_of_a_task_that_is_hit():
    outcome = simulate(scenario(job(stage(100, cores=2)), a=[(0, 2), (60, 1), (70, 2)]))
    assert (outcome.jcts, outcome.wasted_core_seconds, outcome.suspensions) == ([110], 0, 1)


def test_the_youngest_task_gives_way():
    jobs = job(stage(100)), job(stage(100), id="2", submit=10)
    outcome = simulate(scenario(*jobs, a=[(0, 2), (50, 1)]).choose(on_shrink="restart"))
    assert outcome.jcts == [100, 190]


def test_a_task_that_ends_as_its_node_shrinks_has_finished():
    assert simulate(scenario(job(stage(60)), a=[(0, 1), (60, 0)])).jcts == [60]


def test_memory_that_shrinks_stops_a_task():
    node = [(0, 1, 4 * GIB), (60, 1, GIB), (70, 1, 4 * GIB)]
    outcome = simulate(scenario(job(stage(100, memory_bytes=2 * GIB)), a=node))
    assert (outcome.jcts, outcome.requeues) == ([170], 1)


def test_a_node_is_absent_until_its_first_row():
    assert simulate(scenario(job(stage(10)), a=[(500, 1)])).jcts == [510]


def test_urgent_work_suspends_a_task_of_lower_priority():
    jobs = job(stage(100), priority=1), job(stage(10), id="2", submit=20, priority=5)
    assert simulate(scenario(*jobs, a=[(0, 1)])).jcts == [10, 110]


def test_the_oracle_waits_for_the_node_that_will_not_shrink():
    jobs = job(stage(60)), job(stage(100), id="2")
    chosen = scenario(*jobs, a=[(0, 1), (50, 0)], b=[(0, 1)]).choose(placement="oracle")
    outcome = simulate(chosen)
    assert (outcome.jcts, outcome.suspensions, outcome.requeues) == ([60, 160], 0, 0)


@pytest.mark.parametrize("on_shrink", ["suspend", "restart"])
@pytest.mark.parametrize("placement", ["levels", "slacksched", "blind", "oracle"])
def test_a_workload_that_can_never_finish_says_why(placement, on_shrink):
    doomed = scenario(job(stage(100, cores=4), id="wide"), a=[(0, 4), (60, 2)], b=[(0, 1)])
    with pytest.raises(Refused, match=r"never finish.*'wide' has a task of 4 cores.*left with 2"):
        simulate(doomed.choose(placement=placement, on_shrink=on_shrink))


def test_jobs_that_a_queue_refuses_or_cancels_are_left_out_and_named():
    policy = Policy(queues=(QueueSettings(name="q", max_task_millicores=1000, max_job_seconds=50),))
    late = job(stage(99, estimate_seconds=10), id="3")
    jobs = job(stage(10), queue="gone"), job(stage(10, cores=2), id="2"), late
    outcome = simulate(scenario(*jobs, policy=policy, a=[(0, 4)]))
    assert outcome.jcts == [10]
    unknown, refused, cancelled = outcome.notes
    assert "a queue that the configuration lacks" in unknown
    assert "job '2': a task in queue q may have at most 1 core" in refused
    assert "time limit" in cancelled


def test_a_cycle_of_stages_is_bad_input():
    stages = stage(1, name="a", after=["b"]), stage(1, name="b", after=["a"])
    with pytest.raises(InvalidInput, match="cycle"):
        simulate(scenario(job(*stages), a=[(0, 1)]))


def test_the_seed_fixes_the_result(generated):
    blind = generated.choose(placement="blind")
    assert simulate(blind) == simulate(blind)
    assert simulate(blind).jcts != simulate(dataclasses.replace(blind, seed=2)).jcts


@pytest.mark.parametrize("placement", ["levels", "slacksched", "oracle"])
def test_no_other_placement_depends_on_the_seed(generated, placement):
    chosen = generated.choose(placement=placement)
    assert simulate(chosen).jcts == simulate(dataclasses.replace(chosen, seed=2)).jcts


def test_every_policy_does_all_the_work_and_accounts_for_every_core_second(generated):
    work = sum(each.core_seconds for each in generated.workload.jobs)
    for alternative in generated.alternatives(pinned=set()):
        outcome = simulate(alternative)
        times, capacity, used = dataclasses.astuple(outcome.usage)
        spent = sum((b - a) * u for a, b, u in zip(times, times[1:], used, strict=False)) / 1000
        assert outcome.useful_core_seconds == pytest.approx(work)
        assert outcome.wasted_core_seconds == pytest.approx(spent - work, abs=1e-3)
        assert all(u <= c for u, c in zip(used, capacity, strict=True))


def test_the_core_keeps_its_invariants_while_nodes_are_swapped(market):
    simulation = Simulation(market.choose(acquirer="recent"), lambda: validate(simulation.cluster))
    assert simulation.run().pool.swaps_per_day == pytest.approx(12, rel=0.15)


def test_draining_hours_are_counted_on_top_of_the_pool(market):
    fixed, measured = (simulate(market.choose(acquirer=rule)) for rule in ("fixed", "measured"))
    assert (fixed.pool.swaps_per_day, fixed.pool.draining_node_hours) == (0, 0)
    assert measured.pool.draining_node_hours > 0
    serving = measured.pool.node_hours - measured.pool.draining_node_hours
    assert serving == pytest.approx(5 * measured.usage.times[-1] / 3600)


def test_a_pool_as_large_as_its_market_keeps_every_node():
    nodes = {"a": [(0, 2), (1000, 1), (40_000, 2)], "b": [(0, 2), (500, 1)]}
    whole = dataclasses.replace(scenario(job(stage(50_000)), **nodes), pool=pool_of(2))
    pool = simulate(whole.choose(acquirer="recent")).pool
    assert pool.swaps_per_day == 0
    assert pool.mean_cores == pytest.approx(2 + 11_500 / 50_000)
    assert pool.shrinks_per_node_day == pytest.approx(DAY / 50_000)


def test_a_forecast_fails_once_its_attempt_is_hit_even_if_it_resumes():
    jobs = job(stage(100)), job(stage(100), id="2", submit=500)
    outcome = simulate(scenario(*jobs, a=[(0, 1), (60, 0), (61, 1)]))
    assert [forecast.spared for forecast in outcome.forecasts] == [False, True]


def test_calibration_weighs_each_bin_by_its_count():
    found = calibrate([Forecast(1.0, True)] * 2 + [Forecast(0.25, True), Forecast(0.25, False)])
    assert found.bins == [(0.25, 0.5, 2), (1, 1, 2)]
    assert (found.error, found.brier, found.constant_brier) == (0.125, 0.15625, 0.1875)
