import math

import pytest

from slacktide_nodeagent.keeper.protocol import Exited, Started
from slacktide_nodeagent.oom_cause import excused

NOW = 5000


@pytest.mark.parametrize(
    ("kind", "code", "since_start", "since_shrink", "outcome"),
    [
        ("out_of_memory", 137, 3600, 0, "evicted"),
        ("out_of_memory", 1, 3600, 9, "evicted"),
        ("exited", 137, 3600, 0, "evicted"),
        ("out_of_memory", 137, 4, 3, "evicted"),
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
    kind, code, since_start, since_shrink, outcome
):
    exited = Exited("1", kind, "", code, True, run_seconds=1, started_at=NOW - since_start)
    assert excused(exited, lambda: NOW - since_shrink, NOW).kind == outcome


def test_a_task_that_passed_its_own_limit_has_no_excuse():
    detail = "out of memory: it passed its limit of 64 MiB"
    exited = Exited("1", "out_of_memory", detail, 137, started_at=0)
    assert excused(exited, lambda: NOW, NOW) == exited


def test_other_news_passes_unchanged():
    assert excused(Started("1"), lambda: NOW, NOW) == Started("1")
