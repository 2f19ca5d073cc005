"""The fleet against a pretend provider and RM, on a clock that the tests move."""

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slacktide_acquirer.calls import MAX_AT_ONCE
from slacktide_acquirer.config import NodeSettings, Settings
from slacktide_acquirer.events import (
    CallFailure,
    ClusterView,
    CoreChange,
    Listing,
    NodeView,
    PoolDemand,
    Verb,
)
from slacktide_acquirer.fleet import Fleet
from slacktide_acquirer.policy import MemberPhase, Rule, Sighting
from slacktide_acquirer.report import report
from slacktide_acquirer.state import AcquirerState, ProvidedNode

TICK = 5
LEASE = 300
KIND = ProvidedNode(4_000, 2**30, {}, {})


class World:
    """Each waiting task fills a node. A call takes effect in one tick and answers in the next."""

    def __init__(self, **keys):
        self.settings = Settings(**keys)
        self.fleet = Fleet(self.settings, AcquirerState(prefix="p", provider="command"))
        self.now = 1000.0
        self.machines, self.joined, self.busy, self.draining = set(), set(), set(), set()
        self.faults, self.changes, self.answers, self.late = set(), [], [], []
        self.heard_at = {}
        self.waiting = 0
        self.held_by_fraction = False
        self.created, self.deleted, self.drained_busy = [], [], []

    @property
    def state(self):
        return self.fleet.state

    def restart(self):
        stored = msgspec.json.encode(self.state)
        self.fleet = Fleet(self.settings, msgspec.json.decode(stored, type=AcquirerState))
        self.answers = []

    def run(self, seconds):
        for _ in range(int(seconds // TICK)):
            self.tick()
        return self

    def tick(self):
        self.now += TICK
        self.machines |= {name for at, name in self.late if at == self.now}
        for call, outcome in self.answers:
            self.fleet.finished(call, outcome, self.now)
        view = None if "server away" in self.faults else self._view()
        steps = self.fleet.step(view, self.now)
        self.answers = [(call, self._perform(call)) for call in steps.calls]
        self.drained_busy += self.busy & set(steps.drain)
        self.draining |= set(steps.drain)
        for name in set(steps.forget) - (self.joined & self.machines):
            self.joined.discard(name)
            self.busy.discard(name)
            self.fleet.forgotten(name)

    def _view(self):
        if "never joins" not in self.faults:
            self.joined |= self.machines
        for name in sorted(self.joined & self.machines - self.busy - self.draining)[: self.waiting]:
            self.busy.add(name)
            self.waiting -= 1
        self.heard_at |= dict.fromkeys(self.joined & self.machines, self.now)
        nodes = {
            name: NodeView(
                Sighting(
                    millicores=4_000,
                    tasks=name in self.busy,
                    draining=name in self.draining,
                    lost=self.now > self.heard_at.get(name, self.now) + LEASE,
                ),
                KIND,
                connected=name in self.machines,
            )
            for name in self.joined
        }
        changes, self.changes = self.changes, []
        return ClusterView(
            nodes, PoolDemand(self.waiting, self.waiting, self.held_by_fraction), changes
        )

    def _perform(self, call):
        if call.verb is Verb.CREATE:
            self.created.append(call.node)
        if f"{call.verb} fails" in self.faults:
            return CallFailure("no")
        if call.verb is Verb.LIST:
            return Listing(frozenset(() if "list is empty" in self.faults else self.machines))
        if call.verb is Verb.DELETE:
            self.deleted.append(call.node)
            if "delete does nothing" not in self.faults:
                self.machines.discard(call.node)
            return None
        if "create is late" in self.faults:
            self.late.append((self.now + 10 * TICK, call.node))
            return CallFailure("timed out", in_doubt=True)
        self.machines.add(call.node)
        return CallFailure("no") if "create half fails" in self.faults else None


FAULTS = [
    "create fails",
    "create half fails",
    "create is late",
    "delete fails",
    "delete does nothing",
    "list fails",
    "never joins",
    "server away",
]
EVENTS = [*FAULTS, "restart", "evict", "work", "finish", "shrink", "calm"]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 12)), max_size=30))
# It joins and is evicted before any listing shows it, so only its lease can tell.
@example([("create is late", 2), ("create fails", 10), ("evict", 0)])
def test_no_faults_pass_the_maximum_or_leak_a_node(events):
    times = {"join_timeout": 90, "review_every": 30, "release_idle_after": 40, "retry_after": 5}
    world = World(min_nodes=2, max_nodes=4, rule=Rule.RECENT, swap_fraction=0.25, **times)
    strangers = {"other", "p-x", "pp-1", "p-01"}
    world.machines |= strangers
    for event, ticks in events:
        ours = sorted(world.machines - strangers)
        if event in FAULTS:
            world.faults ^= {event}
        elif event == "calm":
            world.faults.clear()
        elif event == "restart":
            world.restart()
        elif event == "evict":
            world.machines -= set(ours[:1])
        elif event == "work":
            world.waiting += 6
        elif event == "finish":
            world.busy.clear()
        else:
            world.changes += [CoreChange(name, 1_000, 1) for name in ours[:1]]
        for _ in range(ticks):
            world.tick()
            assert world.machines - strangers <= world.state.machines.keys()
            assert len(world.state.machines) <= 4

    world.faults, world.waiting, world.busy = set(), 0, set()
    world.settings = msgspec.structs.replace(world.settings, rule=Rule.FIXED)
    world.restart()
    world.run(400)
    assert world.machines - strangers == set(world.state.pool.named(MemberPhase.SERVING))
    assert len(world.state.machines) == 2
    assert len(set(world.created)) == len(world.created)

    world.fleet.release_all()
    assert (world.run(60).machines, world.state.machines) == (strangers, {})


def test_a_backlog_that_passes_quickly_grows_nothing():
    world = World(max_nodes=5, grow_after=30).run(20)
    for _ in range(10):
        world.waiting = 3
        world.run(25)
        world.waiting = 0
        world.run(5)
    assert world.created == []


def test_nodes_on_their_way_count_toward_the_backlog():
    world = World(max_nodes=50)
    world.faults, world.waiting = {"never joins"}, 3
    assert len(world.run(300).created) == 3


def test_work_that_comes_in_waves_keeps_the_same_nodes():
    world = World(max_nodes=3, release_idle_after=600)
    for _ in range(10):
        world.waiting = 3
        world.run(100).busy.clear()
        world.run(500)
    assert (len(world.created), world.deleted) == (3, [])
    assert world.run(200).machines == set()


def test_only_the_node_that_has_long_been_idle_goes():
    world = World(max_nodes=3)
    world.waiting = 3
    world.run(100).busy.remove("p-3")
    world.run(590).busy.remove("p-1")
    assert world.run(100).deleted == ["p-3"]


def test_a_busy_node_that_awaits_a_swap_does_not_go_in_place_of_an_idle_one():
    world = World(max_nodes=2, rule=Rule.RECENT, swap_fraction=0.5, spare_nodes=0, review_every=400)
    world.waiting = 2
    world.run(100).busy.remove("p-2")
    world.changes = [CoreChange("p-1", 1_000, 1)]
    assert world.run(400).state.pool.named(MemberPhase.OUTGOING) == ["p-1"]
    assert (world.run(250).deleted, world.drained_busy) == (["p-2"], [])


def test_idle_nodes_stay_while_tasks_wait_under_a_percentage_of_them():
    world = World(max_nodes=2)
    world.waiting = 2
    world.run(100).busy.pop()
    world.held_by_fraction = True
    assert world.run(2000).deleted == []


def test_a_full_pool_keeps_room_for_a_swap():
    world = World(max_nodes=10, rule=Rule.RECENT, review_every=200)
    world.waiting = 100
    assert len(world.run(100).machines) == 9
    world.changes = [CoreChange("p-4", 1_000, 1)]
    assert (world.run(400).draining, len(world.machines)) == ({"p-4"}, 10)


def test_a_failing_provider_gets_one_create_at_a_time_and_ever_fewer():
    world = World(size=100)
    world.faults = {"create fails"}
    assert len(world.run(3600).created) < MAX_AT_ONCE + 20
    world.faults.clear()
    assert len(world.run(500).machines) == 100


def test_the_time_to_join_does_not_run_while_the_server_is_away():
    world = World(size=1, join_timeout=60)
    world.faults = {"never joins"}
    world.run(20).faults.add("server away")
    world.run(600).faults.remove("server away")
    world.run(30).faults.clear()
    assert world.run(30).state.pool.named(MemberPhase.SERVING) == ["p-1"]


def test_a_node_that_stays_connected_is_deleted_again_whatever_the_listing_says():
    world = World(size=1).run(30)
    world.faults = {"list is empty", "delete does nothing"}
    world.fleet.release_all()
    assert list(world.run(30).state.machines) == ["p-1"]
    world.faults.remove("delete does nothing")
    assert (world.run(100).machines, world.state.machines) == (set(), {})


def test_what_nodes_prove_to_offer_overrides_the_settings():
    world = World(size=1, node=NodeSettings(cores=64_000))
    assert world.fleet.kinds == [ProvidedNode(64_000, 0, {}, {})]
    assert world.run(30).fleet.kinds == [KIND]


def test_node_hours_go_on_while_the_acquirer_is_down_and_stop_at_deletion():
    world = World(size=2).run(10)
    world.now += 3600 - 2 * TICK
    world.restart()
    world.fleet.release_all()
    found = report(world.run(3600).state, 0.25)
    assert (round(found.node_hours, 1), round(found.cost, 2)) == (2.0, 0.5)
    assert found.cost_per_useful_core_hour is None
