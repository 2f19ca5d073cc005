"""Plays a capacity trace onto the CPU limits of the agents' containers."""

import bisect
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

import click

from deploy import engine
from slacktide._formats.units import format_cores
from slacktide.errors import Refused
from slacktide_simulator.traces import CapacityTrace, Step

# To Docker 0 means no limit, and an agent needs a little CPU to freeze its tasks.
_LEAST_MILLICORES = 100
_TICK_SECONDS = 0.1
_LOOK_SECONDS = 2.0


@dataclass
class _Agent:
    container: str
    # A container's limit can be changed only in the way that it was first set.
    by_quota: bool
    usual_millicores: int
    millicores: int

    def resize(self, millicores: int) -> None:
        limit = f"--cpus={millicores / 1000}"
        if self.by_quota:
            limit = f"--cpu-quota={millicores * 100}"
        engine.docker("update", limit, self.container)
        self.millicores = millicores


def cast(agents: list[str], nodes: list[str], roles: dict[str, str]) -> dict[str, str]:
    """The trace's node for each agent: its namesake, or else the next that none has played."""
    roles = roles | {name: name for name in agents if name in nodes and name not in roles}
    played = set(roles.values())
    spare = (node for node in nodes if node not in played)
    return roles | dict(zip([name for name in agents if name not in roles], spare, strict=False))


def millicores_at(steps: Sequence[Step], moment: float, scale: float) -> int:
    place = bisect.bisect_right(steps, moment, key=lambda step: step.time)
    return max(round(steps[place - 1].millicores * scale) if place else 0, _LEAST_MILLICORES)


def replay(capacity: CapacityTrace, speed: float) -> None:
    first, last, cpus = capacity.start, capacity.end, engine.cpus()
    if not (agents := _look({}, cpus)):
        raise Refused("no agent's container is running: start them with `make cluster`")
    peak = max(step.millicores for steps in capacity.nodes.values() for step in steps)
    scale = cpus * 1000 / max(peak, cpus * 1000)
    if scale < 1:
        click.echo(f"The engine has {cpus} CPUs, so cores are scaled by {scale:.3g}.", err=True)
    click.echo(f"This takes {(last - first) / speed:,.0f} s. Ctrl-C ends it.", err=True)
    roles: dict[str, str] = {}
    began = looked = time.monotonic()
    try:
        while True:
            moment = min(last, first + (time.monotonic() - began) * speed)
            roles = cast(sorted(agents), list(capacity.nodes), roles)
            for name in sorted(roles.keys() & agents.keys()):
                wanted = millicores_at(capacity.nodes[roles[name]], moment, scale)
                _follow(agents[name], wanted, f"{moment:>9,.0f} s  {name} as {roles[name]}")
            if moment == last:
                return
            time.sleep(_TICK_SECONDS)
            if time.monotonic() > looked + _LOOK_SECONDS:
                agents, looked = _look(agents, cpus), time.monotonic()
    finally:
        for agent in agents.values():
            with contextlib.suppress(Refused):
                agent.resize(agent.usual_millicores)


def _follow(agent: _Agent, millicores: int, label: str) -> None:
    if millicores == agent.millicores:
        return
    try:
        agent.resize(millicores)
        click.echo(f"{label}: {format_cores(millicores)} cores")
    except Refused as refusal:
        # The acquirer may have just deleted it.
        agent.millicores = millicores
        click.echo(f"{label}: {refusal}", err=True)


def _look(known: dict[str, _Agent], cpus: int) -> dict[str, _Agent]:
    agents = {}
    for found in engine.running_agents():
        name, limits = found["Config"]["Hostname"], found["HostConfig"]
        size = limits["NanoCpus"] // 10**6 or max(limits["CpuQuota"], 0) // 100 or cpus * 1000
        same = name in known and known[name].container == found["Id"]
        new = _Agent(found["Id"], not limits["NanoCpus"], size, size)
        agents[name] = known[name] if same else new
    return agents
