"""Nodes that the server has quarantined, and creates that have had no answer."""

import dataclasses

from tests.acquirer.test_fleet import World


class SickWorld(World):
    sick = frozenset()

    def _view(self):
        view = super()._view()
        for name in self.sick & view.nodes.keys():
            node = view.nodes[name]
            sighting = dataclasses.replace(node.sighting, quarantined=True)
            view.nodes[name] = dataclasses.replace(node, sighting=sighting)
        return view


def test_a_quarantined_node_is_replaced_even_in_a_full_pool_once_its_tasks_end():
    world = SickWorld(min_nodes=2, max_nodes=2).run(60)
    world.sick, world.busy = {"p-1"}, {"p-1"}
    assert world.run(60).deleted == []
    world.busy.clear()
    assert world.run(120).machines == {"p-2", "p-3"}


def test_a_release_is_not_over_while_a_create_may_yet_take_effect():
    world = World(min_nodes=1, max_nodes=1)
    world.faults.add("create is late")
    while not world.late:
        world.tick()
    world.fleet.release_all()
    while world.state.machines:
        world.tick()
    assert world.run(120).machines == set()
    assert world.deleted == ["p-1"]


def test_a_create_that_never_takes_effect_holds_up_a_release_only_for_its_time():
    world = World(min_nodes=1, max_nodes=1, join_timeout=60, provider_timeout=30)
    world.faults.add("create is late")
    while not world.late:
        world.tick()
    world.late.clear()
    world.fleet.release_all()
    assert world.run(60).fleet.in_doubt(world.now) == ["p-1"]
    assert world.run(90).state.machines == {}
