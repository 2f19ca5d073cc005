"""A node keeps an exclusive task alone, whatever the server has yet to hear."""

import pytest

from slacktide._protocol.messages import EndKind
from tests.nodeagent.test_core import Bench, launch

either_is_exclusive = pytest.mark.parametrize("first", [True, False], ids=["first", "second"])


@either_is_exclusive
def test_a_task_starts_only_when_its_victim_has_left_if_one_of_them_is_exclusive(first):
    bench = Bench()
    bench.connect(launches=[launch(1, exclusive=first)])
    bench.order(stop=[1], launches=[launch(2, exclusive=not first)])
    assert bench.running == {1}
    bench.end(1)
    assert bench.running == {2}


@either_is_exclusive
def test_a_launch_that_would_share_a_node_with_an_exclusive_task_is_declined(first):
    bench = Bench()
    bench.connect(launches=[launch(1, exclusive=first), launch(2, exclusive=not first)])
    assert bench.state(2).ending.kind is EndKind.NO_ROOM
