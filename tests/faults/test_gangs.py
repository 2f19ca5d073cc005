"""Storms break no law of tasks that span nodes, and they do when a safeguard is taken away."""

from collections import Counter

import pytest

from slacktide_rm.core.attempts import gangs
from slacktide_rm.core.attempts.live import LiveAttempts
from tests.faults.run import run
from tests.faults.test_faults import assert_some_seed_breaks

SEEDS = 12


def test_no_storm_breaks_a_law_of_gangs():
    seen = Counter()
    for seed in range(1, SEEDS + 1):
        try:
            seen += run(seed, gangs=True)
        except Exception as error:
            error.add_note(f"`python -m tests.faults --gangs {seed}` replays this, with a trace")
            raise
    assert seen.keys() >= {
        "gangs",
        "suspended gangs",
        "succeeded gangs",
        "moves of gangs",
        "commands that died with a peer",
        "starve a member",
        "lost nodes",
        "kill the RM",
    }


def _end_with_the_first(attempts, first, now):
    for peer in gangs.unended(first):
        attempts.lose(peer, "given up", now)


@pytest.mark.parametrize(
    ("owner", "name", "flawed", "laws"),
    [
        (gangs, "peers_are_ready", lambda first: True, ["command started before its peers"]),
        (
            gangs,
            "_verdict",
            lambda first: first.attempt.verdict,
            ["retry used without a failure", "success that never happened"],
        ),
        (gangs, "release_peers", _end_with_the_first, ["attempt runs that the RM gave up"]),
        (LiveAttempts, "suspend_member", lambda *_: None, ["gang is partly frozen"]),
    ],
)
def test_a_missing_safeguard_of_gangs_is_caught(monkeypatch, owner, name, flawed, laws):
    monkeypatch.setattr(owner, name, flawed)
    # So that it takes a law, and not the core's own check of itself.
    monkeypatch.setattr("tests.faults.server.validate", lambda core: None)
    assert_some_seed_breaks(*laws, gangs=True)
