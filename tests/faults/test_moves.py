"""Faults meet every step of a move, and a law breaks when a safeguard of moves is taken away."""

import pytest

from slacktide._protocol.messages import EndKind
from slacktide.spec import Checkpoint
from slacktide_jobmanager import manager
from slacktide_jobmanager.manager import AttemptOutcome
from slacktide_jobmanager.records import Reason
from slacktide_nodeagent.core.attempt import Departure, HeldAttempt, Holding, Phase, Terms
from slacktide_nodeagent.core.node import Inheritance, NodeCore
from slacktide_nodeagent.core.saves import Saves
from slacktide_rm.core.attempts import endings
from slacktide_rm.store.inventory import Inventory
from tests.faults.run import KILLS, STEPS, run
from tests.faults.test_faults import assert_some_seed_breaks


@pytest.fixture(autouse=True)
def tasks_move_in_every_run(monkeypatch):
    monkeypatch.setattr("tests.faults.run._MOVING_SHARE", 1.0)


def assert_some_seeds_meet(*happenings):
    unseen = set(happenings)
    for seed in range(1, 100):
        if not (unseen := unseen - (+run(seed)).keys()):
            return
    pytest.fail(f"no seed met {unseen}")


@pytest.mark.parametrize("step", STEPS)
def test_no_law_breaks_when_any_part_dies_at_a_step_of_a_move(monkeypatch, step):
    monkeypatch.setattr("tests.faults.run.STEPS", [step])
    assert_some_seeds_meet(*(f"{kill} at the {step}" for kill in KILLS))


def test_no_law_breaks_when_saves_and_restores_fail():
    assert_some_seeds_meet("failed restores", "saves with no room", "damaged checkpoints")


@pytest.mark.parametrize("law", ["a step is repeated", "half-written folder saved"])
def test_a_node_that_trusts_a_spoiled_state_is_caught(monkeypatch, law):
    ended = Saves.ended
    monkeypatch.setattr(Saves, "ended", lambda *facts, spoiled: ended(*facts, spoiled=False))
    monkeypatch.setattr("tests.faults.run._OF_MOVES", ["continue a dumped task"] * 2)
    monkeypatch.setattr("tests.faults.run.STEPS", ["upload"])
    assert_some_seed_breaks(law)


def test_an_rm_that_uses_a_checkpoint_of_processes_twice_is_caught(monkeypatch):
    monkeypatch.setattr(manager, "_checkpoint_outlasts", lambda *_: True)
    monkeypatch.setattr("tests.faults.run.KILLS", ["kill a keeper"])
    monkeypatch.setattr("tests.faults.run.STEPS", ["end of the restore"])
    assert_some_seed_breaks("a step is repeated")


def test_an_rm_that_charges_a_retry_for_a_failed_restore_is_caught(monkeypatch):
    failure = AttemptOutcome.FAILED, Reason.START_FAILED
    monkeypatch.setitem(endings._FAILURES, EndKind.CANNOT_RESTORE, failure)
    assert_some_seed_breaks("retry used without a failure")


def test_a_store_that_ignores_the_records_is_caught(monkeypatch):
    unused = Inventory.unused_checkpoints
    monkeypatch.setattr(
        Inventory, "unused_checkpoints", lambda inventory, _, live: unused(inventory, set(), live)
    )
    assert_some_seed_breaks("recorded checkpoint is not in the store")


def test_a_store_that_deletes_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(Inventory, "unused_checkpoints", lambda *_: ())
    assert_some_seed_breaks("the calm does not end everything: the store still has checkpoints")


def test_a_task_that_is_adopted_after_its_eviction_was_due_is_killed_without_running_again():
    """The RM has counted on the notice, and may have started it elsewhere."""
    departure = Departure(EndKind.EVICTED, "eviction notice", deadline=5.0)
    terms = Terms(Checkpoint.PROCESS)
    holding = Holding(1000, 1, {}, 3, 0, terms=terms, departure=departure, paused=True)
    node = NodeCore({})
    node.resize(1000, 1, 10.0)
    live = [HeldAttempt(7, holding, Phase.RUNNING)]
    kept = Inheritance(keeper_id="k", max_processes=9, lease_until=60.0, fenced=False, live=live)
    node.adopt(kept, 10.0)

    *updates, stop = node.settle(10.0)

    assert all(update.holding.frozen for update in updates)
    assert (stop.attempt, stop.grace_seconds) == (7, 0.0)
