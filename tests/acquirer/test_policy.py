import dataclasses
import itertools

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from slacktide_acquirer.policy import MemberPhase, Pool, PoolSettings, Rule, Sighting

HOUR = 3600.0


class Cloud:
    """Carries plans out at once, for nodes of 16 cores that join unless told otherwise."""

    def __init__(self, size=10, max_nodes=20, **settings):
        self.settings = PoolSettings(size=size, max_nodes=max_nodes, **settings)
        self.pool = Pool()
        self.seen = {}
        self.now = 0.0
        self.nodes_join = True
        self.released = []
        self._names = (f"n{number}" for number in itertools.count())
        self.settle()

    def settle(self):
        while True:
            plan = self.pool.plan(self.settings, self.seen, self.now)
            if not (plan.acquire or plan.drain or plan.release):
                return
            for name in itertools.islice(self._names, plan.acquire):
                self.pool.requested(name, self.now)
                if self.nodes_join:
                    self.seen[name] = Sighting(millicores=16_000, tasks=0)
            for name in plan.drain:
                self.change(name, draining=True)
            for name in plan.release:
                self.pool.released(name)
                self.seen.pop(name, None)
                self.released.append(name)

    def change(self, name, **fields):
        self.seen[name] = dataclasses.replace(self.seen[name], **fields)

    def run(self, hours, shrinking=()):
        """The nodes in `shrinking` dip every ten minutes."""
        for _ in range(round(hours * 6)):
            self.now += 600
            for name in shrinking:
                self.pool.observe(name, 8_000, self.now - 60)
            self.settle()

    def phase(self, name):
        return self.pool.members[name].phase


def test_an_empty_pool_is_filled_to_its_size():
    assert len(Cloud(size=7).seen) == 7


def test_measured_leaves_equal_steady_nodes_alone():
    cloud = Cloud()
    cloud.run(72)
    assert cloud.released == []


def test_measured_replaces_only_the_node_that_keeps_shrinking():
    cloud = Cloud()
    cloud.run(24, shrinking=["n3"])
    assert (cloud.released, cloud.pool.swaps, len(cloud.seen)) == (["n3"], 1, 10)


def test_measured_keeps_unsteady_nodes_when_new_ones_are_no_better():
    cloud = Cloud()
    cloud.run(24, shrinking=list(cloud.seen))
    assert cloud.released == []


def test_measured_replaces_a_node_that_is_stuck_at_its_minimum():
    cloud = Cloud()
    cloud.change("n5", millicores=2_000)
    cloud.run(24)
    assert cloud.released == ["n5"]


def test_recent_gives_up_the_tenth_that_changed_last():
    cloud = Cloud(size=20, max_nodes=40, rule=Rule.RECENT)
    for name in ("n1", "n7", "n4"):
        cloud.change(name, millicores=20_000)
        cloud.run(1 / 6)
    cloud.run(0.5)
    assert sorted(cloud.released) == ["n4", "n7"]


def test_a_pool_of_under_ten_swaps_at_the_same_pace():
    cloud = Cloud(size=5, rule=Rule.RECENT)
    for _ in range(10):
        cloud.run(1, shrinking=list(cloud.seen))
    assert cloud.pool.swaps == 5


def test_fixed_never_swaps():
    cloud = Cloud(rule=Rule.FIXED)
    cloud.run(24, shrinking=["n3"])
    assert cloud.released == []


def test_a_node_serves_on_while_its_replacement_does_not_join():
    cloud = Cloud()
    cloud.nodes_join = False
    cloud.run(12, shrinking=["n3"])
    assert not cloud.seen["n3"].draining
    assert cloud.released
    assert set(cloud.released).isdisjoint(f"n{number}" for number in range(10))


def test_a_busy_node_is_released_when_its_tasks_end():
    cloud = Cloud()
    cloud.change("n3", tasks=2)
    cloud.run(4, shrinking=["n3"])
    assert cloud.phase("n3") is MemberPhase.DRAINING
    cloud.change("n3", tasks=0)
    cloud.settle()
    assert cloud.released == ["n3"]


def test_a_node_that_stays_busy_is_released_at_the_deadline():
    cloud = Cloud(drain_seconds=5 * HOUR)
    cloud.change("n3", tasks=2)
    cloud.run(2, shrinking=["n3"])
    cloud.run(4.5)
    assert cloud.phase("n3") is MemberPhase.DRAINING
    cloud.run(0.5)
    assert cloud.released == ["n3"]


def test_a_lost_node_is_released_and_replaced():
    cloud = Cloud(rule=Rule.FIXED)
    cloud.change("n2", lost=True)
    cloud.settle()
    assert (cloud.released, len(cloud.seen)) == (["n2"], 10)


def test_a_node_that_the_server_briefly_does_not_list_is_kept():
    cloud = Cloud()
    assert cloud.pool.plan(cloud.settings, {}, 60).release == ()
    assert len(cloud.pool.plan(cloud.settings, {}, 600).release) == 10


def test_a_smaller_target_gives_up_idle_nodes_first():
    cloud = Cloud(size=3)
    cloud.change("n0", tasks=1)
    cloud.settings = dataclasses.replace(cloud.settings, size=1)
    cloud.settle()
    assert (list(cloud.seen), cloud.pool.swaps) == (["n0"], 0)


def test_a_node_that_it_did_not_request_is_never_touched():
    cloud = Cloud(size=2, rule=Rule.RECENT, swap_fraction=1)
    cloud.seen["theirs"] = Sighting(millicores=1_000, tasks=0)
    cloud.run(5, shrinking=["theirs", "n0"])
    assert cloud.released == ["n0"]
    assert not cloud.seen["theirs"].draining


def test_a_pool_survives_being_stored():
    cloud = Cloud()
    cloud.run(5, shrinking=["n3"])
    assert msgspec.json.decode(msgspec.json.encode(cloud.pool), type=Pool) == cloud.pool


@given(
    rule=st.sampled_from(Rule),
    spare=st.integers(0, 3),
    hours=st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.integers(0, 5)), max_size=25),
)
def test_the_pool_stays_at_its_size_and_within_its_maximum(rule, spare, hours):
    cloud = Cloud(size=5, max_nodes=5 + spare, rule=rule, swap_fraction=0.5)
    for cloud.nodes_join, tasks, unsteady in hours:
        for name in cloud.seen:
            cloud.change(name, tasks=tasks)
        cloud.run(1, shrinking=list(cloud.seen)[:unsteady])
        assert len(cloud.pool.members) <= 5 + spare
        assert sum(not node.draining for node in cloud.seen.values()) == 5


def test_of_two_unsteady_nodes_the_one_whose_tasks_can_move_is_swapped_first():
    cloud = Cloud(rule=Rule.RECENT)
    cloud.change("n1", tasks=2, movable=1)
    cloud.change("n2", tasks=2, movable=2)
    cloud.run(1, shrinking=["n1", "n2"])
    assert (cloud.phase("n1"), cloud.phase("n2")) == (MemberPhase.SERVING, MemberPhase.DRAINING)


def test_a_smaller_pool_gives_up_the_idle_and_then_nodes_whose_tasks_can_move():
    cloud = Cloud(size=3)
    cloud.change("n0", tasks=1)
    cloud.change("n1", tasks=1, movable=1)
    for size, serving in ((2, ["n0", "n1"]), (1, ["n0"])):
        cloud.settings = dataclasses.replace(cloud.settings, size=size)
        cloud.settle()
        assert cloud.pool.named(MemberPhase.SERVING) == serving


def test_a_node_outlasts_its_deadline_while_its_tasks_are_saved_but_not_for_ever():
    cloud = Cloud(size=1, drain_seconds=HOUR)
    cloud.change("n0", tasks=1, movable=1)
    cloud.settings = dataclasses.replace(cloud.settings, size=0)
    cloud.settle()
    cloud.run(1)
    assert cloud.released == []
    cloud.run(1 / 6)
    assert cloud.released == ["n0"]


def test_a_node_is_replaced_before_its_known_end_but_not_in_the_first_half_of_its_life():
    cloud = Cloud(size=1)
    cloud.change("n0", tasks=1, seconds_left=900)
    cloud.settle()
    assert list(cloud.seen) == ["n0"]
    cloud.now += 500
    cloud.change("n0", seconds_left=400)
    cloud.settle()
    assert (list(cloud.seen), cloud.seen["n0"].draining) == (["n0", "n1"], True)


def test_a_full_pool_gives_up_a_node_once_its_end_has_emptied_it():
    cloud = Cloud(size=1, max_nodes=1)
    cloud.now += HOUR / 2
    cloud.change("n0", seconds_left=900)
    cloud.settle()
    assert not cloud.released
    cloud.change("n0", seconds_left=500, draining=True)
    cloud.settle()
    assert (cloud.released, list(cloud.seen)) == (["n0"], ["n1"])
