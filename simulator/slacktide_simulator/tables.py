"""These are the columns that a terminal and a report both show, and the inputs' description."""

from collections.abc import Callable, Sequence

from slacktide._cli.output import Column
from slacktide._formats.units import counted, format_duration
from slacktide_simulator.outcome import PoolFigures, SimulationResult
from slacktide_simulator.scenario import Scenario


def tables(outcomes: Sequence[SimulationResult]) -> list[list[Column[SimulationResult]]]:
    """The columns of the jobs' table, and of the pool's if there is one."""
    first = outcomes[0]
    choices = [_choice(name) for name in first.choices]
    ratio = _figure("RATIO", lambda outcome: f"{outcome.mean_jct / first.mean_jct:.2f}")
    moved = _figure("MOVED", lambda outcome: f"{outcome.moves:,}")
    of_jobs = [
        *choices,
        _figure("MEAN-JCT", lambda outcome: format_duration(outcome.mean_jct)),
        *([ratio] if len(outcomes) > 1 and first.mean_jct else []),
        _figure("MEDIAN", lambda outcome: format_duration(outcome.jct_percentile(50))),
        _figure("P90", lambda outcome: format_duration(outcome.jct_percentile(90))),
        _figure("WASTED", lambda outcome: f"{outcome.waste:.1%}"),
        _figure("SUSPENDED", lambda outcome: f"{outcome.suspensions:,}"),
        _figure("REQUEUED", lambda outcome: f"{outcome.requeues:,}"),
        *([moved] if any(outcome.moves for outcome in outcomes) else []),
    ]
    of_pool = [
        *choices,
        _pool_figure("CORES", lambda pool: f"{pool.mean_cores:,.0f}"),
        _pool_figure("SHRINKS/NODE-DAY", lambda pool: f"{pool.shrinks_per_node_day:.1f}"),
        _pool_figure("SWAPS/DAY", lambda pool: f"{pool.swaps_per_day:.1f}"),
        _pool_figure("NODE-HOURS", lambda pool: f"{pool.node_hours:,.0f}"),
        _pool_figure("DRAINING", lambda pool: f"{pool.draining_node_hours:,.0f}"),
    ]
    return [of_jobs, of_pool] if first.pool else [of_jobs]


def _choice(name: str) -> Column[SimulationResult]:
    return Column(name.replace("_", "-").upper(), lambda outcome: outcome.choices[name])


def _figure(title: str, cell: Callable[[SimulationResult], str]) -> Column[SimulationResult]:
    return Column(title, cell, right=True)


def _pool_figure(title: str, cell: Callable[[PoolFigures], str]) -> Column[SimulationResult]:
    return _figure(title, lambda outcome: cell(outcome.pool) if outcome.pool else "")


def describe(scenario: Scenario) -> str:
    jobs, capacity = scenario.workload.jobs, scenario.capacity
    work = sum(job.core_seconds for job in jobs) / 3600
    nodes = counted(len(capacity.nodes), "node")
    return (
        f"{counted(len(jobs), 'job')} ({counted(sum(job.tasks for job in jobs), 'task')}, "
        f"{work:,.{0 if work >= 10 else 2}f} core-hours) on "
        + (
            f"a pool of {scenario.pool.size:,} from a market of {nodes}"
            if scenario.pool
            else f"{nodes} ({capacity.mean_cores():,.0f} cores on average)"
        )
        + f", with seed {scenario.seed}."
    )
