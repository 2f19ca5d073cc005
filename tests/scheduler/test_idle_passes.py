"""The passes and turns that are left out would have decided nothing."""

import dataclasses
import random

import pytest

from slacktide_scheduler import scheduler
from slacktide_scheduler.passes.contenders import Contenders
from slacktide_scheduler.passes.granting import Granter
from slacktide_scheduler.settings import Fraction, PlacementName, Policy
from slacktide_simulator.engine import simulate
from slacktide_simulator.generate import DAY, HOUR, generate_capacity
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.traces import CapacityTrace, Step, TraceJob, TraceStage, Workload


def job(number, submit, cores, seconds, estimate, tasks=1, **options):
    stage = TraceStage(
        name="main", millicores=1000 * cores, durations=[seconds] * tasks, estimate_seconds=estimate
    )
    return TraceJob(id=str(number), submit=submit, stages=[stage], **options)


def crowded(seed, placement):
    """Jobs of all widths wait for three nodes that shrink. Some outlive their estimates."""
    rng = random.Random(seed)
    jobs = []
    for number, submit in enumerate(sorted(rng.sample(range(DAY // 2), 50))):
        seconds = rng.choice((100, 900, 2 * HOUR)) + rng.randrange(600)
        cores, estimate = rng.choice((1, 2, 8, 16, 24)), seconds * rng.choice((0.3, 1, 3))
        user, priority = rng.choice("abcd"), rng.choice((1, 3, 3, 3)) if seed % 2 else 3
        tasks = rng.choice((1, 1, 3))
        jobs.append(
            job(number, submit, cores, seconds, estimate, tasks, user=user, priority=priority)
        )
    short, long = Policy().queues
    if seed % 3 == 0:
        long = dataclasses.replace(long, max=Fraction(0.8))
    capacity = generate_capacity(3, -DAY, DAY, seed)
    return Scenario(capacity, Workload(jobs), Policy(queues=(short, long), placement=placement))


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or real(*arguments))
    return calls


@pytest.mark.parametrize("seed", range(4))
def test_every_job_ends_when_it_would_with_all_passes(seed, monkeypatch):
    """Placement is blind, since forecasts drift between passes."""
    passes = count_calls(monkeypatch, scheduler, "run_pass")
    sparing, spared = simulate(crowded(seed, PlacementName.BLIND)), len(passes)
    monkeypatch.setattr(scheduler, "standstill_until", lambda state, now: now)
    thorough = simulate(crowded(seed, PlacementName.BLIND))
    assert (sparing.job_ids, sparing.jcts) == (thorough.job_ids, thorough.jcts)
    assert spared < len(passes) - spared


@pytest.mark.parametrize("seed", range(4))
def test_every_job_ends_when_it_would_with_all_turns(seed, monkeypatch):
    turns = count_calls(monkeypatch, Granter, "serve")
    sparing, spared = simulate(crowded(seed, PlacementName.LEVELS)), len(turns)
    monkeypatch.setattr(Contenders, "left", lambda self: None)
    thorough = simulate(crowded(seed, PlacementName.LEVELS))
    assert (sparing.job_ids, sparing.jcts) == (thorough.job_ids, thorough.jcts)
    # A queue with a maximum needs every turn.
    assert spared < len(turns) - spared or seed % 3 == 0


def test_a_week_of_waiting_with_a_reservation_takes_only_a_few_passes(monkeypatch):
    passes = count_calls(monkeypatch, scheduler, "run_pass")
    week = 7 * DAY
    jobs = [job(1, 0, 3, week, week), job(2, 1, 4, HOUR, HOUR), job(3, HOUR, 1, 2 * week, 2 * week)]
    result = simulate(Scenario(CapacityTrace({"n1": [Step(0, 4000)]}), Workload(jobs)))
    assert result.job_ids == ["1", "2", "3"]
    assert len(passes) < 20
