"""The columns that a terminal and a report both show, and how the inputs are described."""

from collections.abc import Callable, Sequence

from simulator.outcome import Outcome, PoolFigures
from simulator.scenario import Scenario
from slacktide._cli.output import Column
from slacktide._units import counted, format_duration


def columns(outcomes: Sequence[Outcome]) -> list[Column[Outcome]]:
    def choice(name: str) -> Column[Outcome]:
        return Column(name.replace("_", "-").upper(), lambda outcome: outcome.choices[name])

    def figure(title: str, cell: Callable[[Outcome], str]) -> Column[Outcome]:
        return Column(title, cell, right=True)

    def of_pool(title: str, cell: Callable[[PoolFigures], str]) -> Column[Outcome]:
        return figure(title, lambda outcome: cell(outcome.pool) if outcome.pool else "")

    first = outcomes[0]
    shown = [choice(name) for name in first.choices]
    shown.append(figure("MEAN-JCT", lambda outcome: format_duration(outcome.mean_jct)))
    if len(outcomes) > 1 and first.mean_jct:
        shown.append(figure("RATIO", lambda outcome: f"{outcome.mean_jct / first.mean_jct:.2f}"))
    shown += [
        figure("MEDIAN", lambda outcome: format_duration(outcome.jct_percentile(50))),
        figure("P90", lambda outcome: format_duration(outcome.jct_percentile(90))),
        figure("WASTED", lambda outcome: f"{outcome.waste:.1%}"),
        figure("SUSPENDED", lambda outcome: f"{outcome.suspensions:,}"),
        figure("REQUEUED", lambda outcome: f"{outcome.requeues:,}"),
    ]
    if first.pool:
        shown += [
            of_pool("CORES", lambda pool: f"{pool.mean_cores:,.0f}"),
            of_pool("SHRINKS/NODE-DAY", lambda pool: f"{pool.shrinks_per_node_day:.1f}"),
            of_pool("SWAPS/DAY", lambda pool: f"{pool.swaps_per_day:.1f}"),
            of_pool("DRAINING", lambda pool: f"{pool.draining_node_hours:,.0f}h"),
        ]
    return shown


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
