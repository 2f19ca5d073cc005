"""Seeded storms of faults break no law, and they do when a safeguard is taken away."""

import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec import structs

from slacktide_nodeagent.core.attempts import HeldAttempts
from slacktide_nodeagent.core.lease import NodeLease
from slacktide_rm.core.nodes import membership
from tests.faults.laws import Broken, Laws
from tests.faults.run import FAULTS, run
from tests.faults.server import Server
from tests.strategies import examples

BATCH = 40
SEEDS = examples(2 * BATCH)


@pytest.mark.parametrize("first", range(1, SEEDS + 1, BATCH))
def test_no_storm_breaks_a_law_and_every_job_ends_in_the_calm(first):
    seen = Counter()
    for seed in range(first, first + BATCH):
        try:
            seen += run(seed)
        except Exception as error:
            error.add_note(f"`python -m tests.faults {seed}` replays this, with a trace")
            raise
    assert seen.keys() >= {
        *FAULTS,
        "lost nodes",
        "moves by process",
        "moves by self",
        "at-most-once moves",
        "failed saves",
        "followers",
        "followers with inputs",
        "followers with max_failures",
        "followers with resources",
        "places passed on before a collect",
        "throttled followers",
        "missing inputs",
        "hung starts",
        "older agents",
        "pairs",
        "singletons",
        "suspended",
        "failed",
        "cancelled",
        "lost",
    }


def test_a_broken_node_is_quarantined_amid_other_faults(monkeypatch):
    monkeypatch.setattr("tests.faults.run._COMPANIONS", (["break a node"],))
    monkeypatch.setattr("tests.faults.run._MOVING_SHARE", 0.0)
    runs = map(run, range(1, 1000))
    assert any(seen["pardons"] and seen["quarantines"] for seen in runs)


def test_a_seed_gives_the_same_trace_in_another_process():
    lines = []
    run(7, lines.append)
    replay = subprocess.run(
        [sys.executable, "-m", "tests.faults", "7"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert any("FAULT" in line for line in lines)
    assert replay.stdout.splitlines() == lines


def assert_some_seed_breaks(*laws, gangs=False):
    for seed in range(1, 1000):
        try:
            run(seed, gangs=gangs)
        except Broken as broken:
            if str(broken).startswith(laws):
                return
    pytest.fail(f"no seed broke {laws}")


def test_an_rm_that_requeues_before_the_lease_ends_is_caught(monkeypatch):
    monkeypatch.setattr(membership, "_MARGIN_SHARE", -0.9)
    monkeypatch.setattr(membership, "_LEAST_MARGIN_SECONDS", -math.inf)
    # So that it takes a real overlap.
    monkeypatch.setattr(Laws, "check_fenced", lambda laws, processes: None)
    assert_some_seed_breaks("two attempts run at once")


def test_a_node_that_outstays_its_lease_is_caught(monkeypatch):
    grant = NodeLease.grant
    monkeypatch.setattr(
        NodeLease, "grant", lambda lease, seconds, now: grant(lease, 9 * seconds, now)
    )
    assert_some_seed_breaks("attempt runs that the RM gave up")


def test_a_keeper_that_hangs_with_no_guard_is_caught(monkeypatch):
    monkeypatch.setattr("tests.faults.keeper.OVERDUE_STEPS", math.inf)
    monkeypatch.setattr("tests.faults.run._COMPANIONS", [["hang a keeper"] * 20])
    assert_some_seed_breaks("attempt runs that the RM gave up")


def test_an_rm_that_launches_before_it_commits_is_caught(monkeypatch):
    commit = Server._commit_and_then

    def launch_first(server, instructions, waiting):
        server._deliver(instructions.orders)
        commit(server, structs.replace(instructions, orders={}), waiting)

    monkeypatch.setattr(Server, "_commit_and_then", launch_first)
    # Or it takes a hundred seeds.
    monkeypatch.setattr("tests.faults.run._COMPANIONS", [["spoil a commit"] * 20])
    assert_some_seed_breaks("at-most-once task started twice", "two attempts run at once")


def test_a_node_that_passes_a_place_on_and_does_not_say_so_is_caught(monkeypatch):
    tell = HeldAttempts.tell

    def keep_quiet(attempts, attempt_id, due=-math.inf):
        attempt = attempts.live.get(attempt_id)
        if not (attempt and attempt.launch and attempt.launch.follows):
            tell(attempts, attempt_id, due)

    monkeypatch.setattr(HeldAttempts, "tell", keep_quiet)
    assert_some_seed_breaks("attempt runs that is not counted")


def test_an_rm_that_answers_before_it_commits_is_caught(monkeypatch):
    monkeypatch.setattr(Server, "when_durable", lambda server, answer: answer())
    assert_some_seed_breaks("acknowledged job lost")
