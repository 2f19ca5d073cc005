import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide_nodeagent.cadence import in_step

DATE = 1_800_000_000


def test_nodes_that_wake_at_nearly_the_same_time_next_wake_together():
    wakes = [now + in_step(0.25, now) for now in (DATE - 0.001, DATE, DATE + 0.02)]
    assert wakes == pytest.approx([DATE + 0.25] * 3, abs=1e-5, rel=0)


@given(st.floats(0, 2 * DATE))
def test_no_date_moves_a_wait_by_more_than_half_a_slot(now):
    assert in_step(0.25, now) == pytest.approx(0.25, abs=0.0251)
