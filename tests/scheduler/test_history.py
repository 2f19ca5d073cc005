import numpy as np
import pytest

from slacktide_scheduler.forecast.history import History
from slacktide_scheduler.model.nodes import Node

HOUR = 3600.0
DAY = 24 * HOUR


def history_of(*traces):
    """Each trace is one node's times and cores."""
    history = History()
    nodes = [Node(f"n{slot}", slot) for slot in range(len(traces))]
    changes = [(at, slot, cores) for slot, trace in enumerate(traces) for at, cores in trace]
    for at, slot, cores in sorted(changes):
        history.record(nodes[slot], int(cores * 1000), at)
    return history, nodes


def dips(high, low, *, every=HOUR, lasting=600.0, until=DAY):
    trace = [(0.0, high)]
    for at in np.arange(every / 2, until, every):
        trace += [(at, low), (at + lasting, high)]
    return trace


def falls_per_hour(history, node, cores, now=DAY):
    history.shrink_rates.refresh(now)
    return history.shrink_rates.rate(node.slot, int(cores * 1000), now, HOUR) * HOUR


def test_levels_that_shrinks_never_reach_are_far_safer():
    history, (node,) = history_of(dips(16, 8))
    assert 0.5 < falls_per_hour(history, node, 9) < 1.2
    assert falls_per_hour(history, node, 8) < 0.05


def test_a_level_that_just_came_back_is_riskier_than_one_that_has_stood():
    history, (early, late) = history_of(
        [(0, 8), (HOUR, 0), (2 * HOUR, 8)], [(0, 8), (HOUR, 0), (2 * HOUR, 8)]
    )
    history.record(early, 16_000, 3 * HOUR)
    history.record(late, 16_000, DAY)
    assert falls_per_hour(history, late, 16) > 2 * falls_per_hour(history, early, 16)


def test_old_falls_fade():
    history, (node,) = history_of(dips(16, 8))
    at_first = falls_per_hour(history, node, 16)
    assert falls_per_hour(history, node, 16, now=7 * DAY) < at_first / 20


def test_a_new_node_is_judged_by_its_pool():
    def newcomer_in(trace):
        history, (_, node) = history_of(trace, [(DAY, 16)])
        return falls_per_hour(history, node, 16)

    assert newcomer_in(dips(16, 8)) > 5 * newcomer_in([(0, 16)])


def test_a_node_inherits_nothing_from_the_last_in_its_slot():
    history, (gone, _) = history_of(dips(16, 8), [(0, 16)])
    history.forget(gone, DAY)
    heir, other = Node("heir", gone.slot), Node("other", 2)
    history.record(heir, 16_000, DAY)
    history.record(other, 16_000, DAY)
    assert falls_per_hour(history, heir, 16) == pytest.approx(falls_per_hour(history, other, 16))
    assert history.outages(heir) == []
    assert history.shrinks_per_day(gone, DAY) is None


@pytest.mark.parametrize(("high", "low"), [(1.5, 0.5), (1.9, 1.1), (500, 100), (10**6, 0)])
def test_nodes_of_any_size_have_rates_that_agree_one_by_one_and_at_once(high, low):
    history, nodes = history_of(dips(high, low), [(0, high)])
    one_by_one = [falls_per_hour(history, node, high) for node in nodes]
    at_once = (
        history.shrink_rates.rates(np.arange(2), np.full(2, int(high * 1000)), DAY, HOUR) * HOUR
    )
    assert at_once == pytest.approx(one_by_one)
    assert one_by_one[0] > one_by_one[1] > 0


def test_shrinks_per_day_is_what_the_node_has_shown():
    history, (unsteady, steady) = history_of(dips(16, 8, every=2 * HOUR), [(0, 16)])
    assert history.shrinks_per_day(unsteady, DAY) == pytest.approx(12, rel=0.02)
    assert history.shrinks_per_day(steady, DAY) == 0


def test_a_new_node_has_no_rate_until_it_shrinks():
    history, (node,) = history_of([(0, 16)])
    assert history.shrinks_per_day(node, 60) is None
    history.record(node, 8000, 60)
    assert history.shrinks_per_day(node, 60) == 24


def test_an_outage_ends_when_the_cores_from_before_its_shrink_are_back():
    history, (node,) = history_of([(0, 16), (10, 8), (20, 4), (50, 12), (60, 12), (110, 16)])
    assert history.outages(node) == history.pool_outages == [30, 100]


def test_gaps_are_those_of_the_last_day():
    history, _ = history_of([(0, 8), (100, 4), (400, 8), (1000, 2)])
    gaps = history.gaps
    assert [gaps.count_longer(seconds) for seconds in (0, 100, 599, 600)] == [3, 2, 1, 0]
    assert gaps.counts_longer(np.array([0, 100, 599, 600.0])).tolist() == [3, 2, 1, 0]
    assert gaps.shrink_share == 2 / 3
    gaps.expire(DAY + 200)
    assert (gaps.count_longer(0), gaps.shrink_share) == (2, 0.5)


def test_changes_counted_in_bulk_come_to_the_same_as_one_by_one():
    def rates(*, read_after_each):
        rng, history, now = np.random.default_rng(1), History(), 0.0
        nodes = [Node("", slot) for slot in range(5)]
        for _ in range(400):
            now, slot = now + rng.exponential(600), rng.integers(5)
            if rng.random() < 0.05:
                history.forget(nodes[slot], now)
                nodes[slot] = Node("", int(slot))
            history.record(nodes[slot], int(rng.integers(80_000)), now)
            if read_after_each:
                history.shrink_rates.any_lately(now)
        return [falls_per_hour(history, node, cores, now) for node in nodes for cores in range(80)]

    assert rates(read_after_each=False) == pytest.approx(rates(read_after_each=True), rel=1e-9)
