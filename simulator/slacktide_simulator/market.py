"""The market provides the nodes of a trace, and the acquirer's policy keeps a pool of them."""

import itertools
import math
import random

from slacktide_acquirer.policy import SAVE_SECONDS, Pool, PoolSettings, Sighting
from slacktide_rm.core.records import Drain
from slacktide_simulator.agent import SimulatedAgent, World
from slacktide_simulator.clock import Turn
from slacktide_simulator.generate import DAY, HOUR
from slacktide_simulator.outcome import PoolFigures
from slacktide_simulator.traces import CapacityTrace


class Market:
    """This is a simulated provider. A node that is drawn again has a new name, and no history."""

    def __init__(
        self,
        world: World,
        agents: dict[str, SimulatedAgent],
        capacity: CapacityTrace,
        settings: PoolSettings,
        seed: int,
    ) -> None:
        self._world = world
        self._agents = agents
        self._settings = settings
        self._pool = Pool()
        self._random = random.Random(f"market {seed}")
        self._on_offer = list(capacity.nodes.values())
        self._closes_at = capacity.end
        self._names = (f"node-{number}" for number in itertools.count(1))
        self._draining: dict[str, SimulatedAgent] = {}
        self._began_at = self._metered_at = world.clock.now
        self._shrinks = self._serving_millicores = 0
        self._serving_seconds = self._draining_seconds = self._core_seconds = 0.0
        world.clock.at(capacity.start, Turn.ARRIVAL, self._review)

    def release_drained(self) -> None:
        if not all(agent.tasks for agent in self._draining.values()):
            self._follow_plan()

    def figures(self) -> PoolFigures:
        self._meter()
        seconds = self._metered_at - self._began_at or math.inf
        return PoolFigures(
            mean_cores=self._core_seconds / seconds,
            shrinks_per_node_day=self._shrinks * DAY / (self._serving_seconds or math.inf),
            swaps_per_day=self._pool.swaps * DAY / seconds,
            node_hours=(self._serving_seconds + self._draining_seconds) / HOUR,
            draining_node_hours=self._draining_seconds / HOUR,
        )

    def _review(self) -> None:
        self._follow_plan()
        # Once nothing changes any more, the clock must be able to run out.
        if self._world.clock.now < self._closes_at:
            self._world.clock.at(self._pool.next_review(self._settings), Turn.ARRIVAL, self._review)

    def _follow_plan(self) -> None:
        self._meter()
        now, acted = self._world.clock.now, True
        while acted:
            plan = self._pool.plan(self._settings, self._sightings(), now)
            acquired = [self._acquire() for _ in range(plan.acquire)]
            for name in plan.drain:
                self._drain(name)
            for name in plan.release:
                self._release(name)
            acted = bool(any(acquired) or plan.drain or plan.release)
        self._serving_millicores = sum(
            agent.millicores for name, agent in self._agents.items() if name not in self._draining
        )

    def _sightings(self) -> dict[str, Sighting]:
        return {
            name: Sighting(
                millicores=agent.millicores,
                tasks=agent.tasks,
                movable=agent.movable,
                draining=name in self._draining,
            )
            for name, agent in self._agents.items()
        }

    def _acquire(self) -> bool:
        now = self._world.clock.now
        offers = [place for place, steps in enumerate(self._on_offer) if steps[0].time <= now]
        if offers:
            name, steps = next(self._names), self._on_offer.pop(self._random.choice(offers))
            self._pool.requested(name, now)
            self._agents[name] = SimulatedAgent(self._world, name, steps, self._note_resize)
        return bool(offers)

    def _drain(self, name: str) -> None:
        deadline = self._pool.members[name].since + self._settings.drain_seconds
        self._draining[name] = self._agents[name]
        self._world.cluster.members.drain(name, Drain("replaced", deadline))
        for at in (deadline, deadline + SAVE_SECONDS):
            self._world.clock.at(at, Turn.ARRIVAL, self._follow_plan)

    def _release(self, name: str) -> None:
        agent = self._agents.pop(name)
        agent.leave()
        self._draining.pop(name, None)
        self._on_offer.append(agent.steps)
        self._pool.released(name)

    def _note_resize(self, agent: SimulatedAgent, millicores_before: int) -> None:
        self._pool.observe(agent.name, agent.millicores, self._world.clock.now)
        if agent.name not in self._draining:
            self._meter()
            self._shrinks += agent.millicores < millicores_before
            self._serving_millicores += agent.millicores - millicores_before

    def _meter(self) -> None:
        seconds, self._metered_at = self._world.clock.now - self._metered_at, self._world.clock.now
        self._serving_seconds += seconds * (len(self._agents) - len(self._draining))
        self._draining_seconds += seconds * len(self._draining)
        self._core_seconds += seconds * self._serving_millicores / 1000
