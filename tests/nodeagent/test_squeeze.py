import math

import pytest

from nodeagent.keeper.protocol import Exited, Started
from nodeagent.squeeze import excused


@pytest.mark.parametrize(
    ("kind", "code", "ran", "since_shrink", "outcome"),
    [
        ("out_of_memory", 137, 3600, 0, "evicted"),
        ("out_of_memory", 1, 3600, 9, "evicted"),
        ("exited", 137, 3600, 0, "evicted"),
        ("out_of_memory", 137, 3600, 11, "out_of_memory"),
        ("out_of_memory", 137, 3600, math.inf, "out_of_memory"),
        ("out_of_memory", 137, 2, 3, "out_of_memory"),
        ("exited", 0, 3600, 0, "exited"),
        ("exited", 1, 3600, 0, "exited"),
        ("time_limit", 137, 3600, 0, "time_limit"),
        ("stopped", 137, 3600, 0, "stopped"),
    ],
)
def test_only_a_kill_just_after_a_shrink_in_its_own_run_is_excused(
    kind, code, ran, since_shrink, outcome
):
    assert excused(Exited("1", kind, "", code, True, ran), lambda: since_shrink).kind == outcome


def test_other_news_passes_unchanged():
    assert excused(Started("1"), lambda: 0) == Started("1")
