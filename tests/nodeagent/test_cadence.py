import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._protocol.messages import Capacity, EvictionNotice, Report
from slacktide_nodeagent.cadence import TICK_SECONDS, Heartbeats, in_step, slot_before

DATE = 1_800_000_000

QUIET = Report(capacity=Capacity(4000, 2**30, 0.2, 10**8))


def test_nodes_that_wake_at_nearly_the_same_time_next_wake_together():
    wakes = [now + in_step(0.25, now) for now in (DATE - 0.001, DATE, DATE + 0.02)]
    assert wakes == pytest.approx([DATE + 0.25] * 3, abs=1e-5, rel=0)


@given(st.floats(0, 2 * DATE))
def test_no_date_moves_a_wait_by_more_than_half_a_slot(now):
    assert in_step(0.25, now) == pytest.approx(0.25, abs=0.0251)


def seconds_to_the_next(lease_seconds, last=QUIET, **changes):
    heartbeats = Heartbeats()
    heartbeats.suit(lease_seconds)
    heartbeats.sent(last, 100.0)
    ticks = (number * TICK_SECONDS for number in range(1, 100))
    return next(t for t in ticks if heartbeats.is_due(100 + t, lambda _: replace(last, **changes)))


@pytest.mark.parametrize(("lease", "seconds"), [(1, 0.25), (10, 1), (100, 1), (300, 3), (9000, 3)])
def test_a_heartbeat_that_only_repeats_waits_as_long_as_the_lease_allows(lease, seconds):
    assert seconds_to_the_next(lease) == seconds
    busier = Capacity(4000, 2**30, 0.4, 10**8)
    assert seconds_to_the_next(lease, capacity=busier, fetched_bytes=1) == seconds


@pytest.mark.parametrize(
    "change",
    [
        {"capacity": Capacity(4000, 2**30, 0.5, 10**8)},
        {"fault": "its disk is full"},
        {"remarks": ("its cores may be out of date",)},
        {"eviction": EvictionNotice("eviction notice", 30)},
    ],
)
def test_what_matters_about_the_node_is_told_within_a_second(change):
    assert seconds_to_the_next(300, **change) == 1


def test_news_that_can_wait_leaves_on_a_slot_and_never_late():
    assert slot_before(7.1, now=7.0, unix_now=1000.02) == pytest.approx(7.08)
    assert [slot_before(due, 7.0, 1000.02) for due in (-math.inf, math.inf)] == [
        -math.inf,
        math.inf,
    ]
