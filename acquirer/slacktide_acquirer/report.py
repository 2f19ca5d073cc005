"""A report says what a pool holds, and what it has cost."""

from dataclasses import dataclass

from slacktide_acquirer.policy import MemberPhase
from slacktide_acquirer.state import AcquirerState

_HOUR = 3600.0


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolNodeReport:
    name: str
    phase: MemberPhase
    # None until it has joined.
    cores: float | None
    node_hours: float
    useful_core_hours: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolReport:
    pool: str
    provider: str
    # When the acquirer last looked, in Unix time. The figures are as of then.
    updated_at: float
    target: int
    swaps: int
    node_hours: float
    useful_core_hours: float
    # None with no price, and the second also with no useful work.
    cost: float | None
    cost_per_useful_core_hour: float | None
    problems: list[str]
    nodes: list[PoolNodeReport]


def report(state: AcquirerState, price_per_node_hour: float | None) -> PoolReport:
    nodes = [_node(state, name) for name in state.machines]
    node_hours = state.node_seconds / _HOUR + sum(node.node_hours for node in nodes)
    useful = state.useful_core_seconds / _HOUR + sum(node.useful_core_hours for node in nodes)
    cost = None if price_per_node_hour is None else node_hours * price_per_node_hour
    return PoolReport(
        pool=state.prefix,
        provider=state.provider,
        updated_at=state.now,
        target=state.size,
        swaps=state.pool.swaps,
        node_hours=node_hours,
        useful_core_hours=useful,
        cost=cost,
        cost_per_useful_core_hour=cost / useful if cost is not None and useful else None,
        problems=[f"{step}: {cause}" for step, cause in state.problems.items()],
        nodes=nodes,
    )


def figures(found: PoolReport) -> dict[str, str]:
    """The sums that are known, rounded for people."""
    sums = {
        "node_hours": found.node_hours,
        "useful_core_hours": found.useful_core_hours,
        "cost": found.cost,
        "cost_per_useful_core_hour": found.cost_per_useful_core_hour,
    }
    return {name: rounded(value) for name, value in sums.items() if value is not None}


def rounded(value: float) -> str:
    return f"{value:.2f}" if value >= 1 else f"{value:.4f}"


def _node(state: AcquirerState, name: str) -> PoolNodeReport:
    machine, member = state.machines[name], state.pool.members[name]
    return PoolNodeReport(
        name=name,
        phase=member.phase,
        cores=member.record.millicores / 1000 if member.record else None,
        node_hours=machine.seconds(state.now) / _HOUR,
        useful_core_hours=machine.useful_core_seconds / _HOUR,
    )
