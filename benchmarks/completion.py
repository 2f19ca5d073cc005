"""Simulates job completion on real traces, and draws docs/completion.svg.

SLACKTIDE_TEST_DATA=FOLDER python -m benchmarks.completion [PART]...
"""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.markdown import table
from benchmarks.parts import run_parts
from slacktide._formats.units import format_duration
from slacktide.spec import Checkpoint
from slacktide_scheduler.settings import Order
from slacktide_simulator import charts
from slacktide_simulator.fitting import fit
from slacktide_simulator.generate import capacity_for
from slacktide_simulator.outcome import SimulationResult, calibrate
from slacktide_simulator.parallel import simulate_all
from slacktide_simulator.progress import progress
from slacktide_simulator.readers.capacity import read_capacity
from slacktide_simulator.readers.workload import read_workload
from slacktide_simulator.report import PLACEMENT_COLOURS
from slacktide_simulator.scenario import Scenario, pool_of
from slacktide_simulator.traces import Workload

DATA = Path(os.environ.get("SLACKTIDE_TEST_DATA", ""))
PLOT = Path(__file__).parent.parent / "docs" / "completion.svg"
SEEDS = (1, 2, 3)
KINDS = ("seismic", "genomics")
CASES = [f"{trace}-{kind}" for trace in ("azure", "cerit", "synthetic") for kind in KINDS]
SPOT_CASES = [f"spot-{kind}" for kind in KINDS]
MOVE_SECONDS = NOTICE_SECONDS = 120.0
BASELINE, PUBLISHED, DEFAULTS = (
    ("blind", "restart"),
    ("slacksched", "restart"),
    ("levels", "suspend"),
)
POLICIES = [
    BASELINE,
    ("blind", "suspend"),
    PUBLISHED,
    ("slacksched", "suspend"),
    ("levels", "restart"),
    DEFAULTS,
    ("oracle", "restart"),
]
ESTIMATE_FACTORS = {"Twice too long": 2.0, "Twice too short": 0.5, "Absent": None}
POOL_SIZE = 32
# Each with how many of its first jobs are run.
LOGS = {
    "KTH": ("swf/KTH-SP2.swf", 2_000),
    "HPC2N": ("swf/HPC2N.swf", 2_000),
    "Facebook 2009": ("swim/FB-2009_samples_24_times_1hr_0.tsv", 6_000),
    "Facebook 2010": ("swim/FB-2010_samples_24_times_1hr_withInputPaths_0.tsv", 6_000),
}

Policy = tuple[str, str]
Runs = Sequence[SimulationResult]


def run(groups: Mapping[str, Sequence[Scenario]]) -> dict[str, Runs]:
    scenarios = [scenario for group in groups.values() for scenario in group]
    with progress(len(scenarios), "run") as advance:
        finished = simulate_all(scenarios, advance)
    if notes := [note for outcome in finished for note in outcome.notes]:
        sys.exit(f"Not every job ran as it asked: {notes[0]}")
    outcomes = iter(finished)
    return {name: [next(outcomes) for _ in group] for name, group in groups.items()}


def seeded(scenario: Scenario) -> list[Scenario]:
    """Only `blind` and a market draw at random, so for the rest one seed stands for all."""
    is_random = scenario.pool or scenario.choices["placement"] == "blind"
    return [
        dataclasses.replace(scenario, seed=seed) for seed in (SEEDS if is_random else SEEDS[:1])
    ]


@functools.cache
def case(name: str, trace: str | None = None) -> Scenario:
    capacity = read_capacity(DATA / "capacity" / f"{trace or name.partition('-')[0]}.csv")
    workload = read_workload(DATA / "workloads" / "tasks" / f"{name}.csv")
    return Scenario(capacity, fit(workload, capacity))


def under(policy: Policy, name: str) -> Scenario:
    return case(name).choose(order="fifo", placement=policy[0], on_shrink=policy[1])


@functools.cache
def six_cases(policy: Policy) -> dict[str, Runs]:
    return run({name: seeded(under(policy, name)) for name in CASES})


def mean_jct(runs: Runs) -> float:
    return fmean(each.mean_jct for each in runs)


def p90_jct(runs: Runs) -> float:
    return fmean(each.jct_percentile(90) for each in runs)


def waste(results: Mapping[str, Runs]) -> str:
    """The mean over the cases, so that each counts alike."""
    return f"{fmean(each.waste for runs in results.values() for each in runs):.1%}"


def ratios(
    results: Mapping[str, Runs], measure: Callable[[Runs], float], base: Policy = BASELINE
) -> list[float]:
    return [measure(results[name]) / measure(six_cases(base)[name]) for name in CASES]


def overall(results: Mapping[str, Runs], measure: Callable[[Runs], float]) -> str:
    return f"{geometric_mean(ratios(results, measure)):.3f}"


def label(policy: Policy) -> str:
    return "`{}`, `{}`".format(*policy)


def placements() -> None:
    others = [six_cases(policy) for policy in POLICIES[1:]]
    rows = [
        [name, f"{mean_jct(runs):,.0f}, {p90_jct(runs):,.0f}"]
        + [f"{mean_jct(results[name]) / mean_jct(runs):.2f}" for results in others]
        for name, runs in six_cases(BASELINE).items()
    ]
    rows += [
        ["**Geometric mean**", "", *(f"**{overall(results, mean_jct)}**" for results in others)],
        ["The same, for p90", "", *(overall(results, p90_jct) for results in others)],
        ["Wasted over useful core time", *map(waste, (six_cases(BASELINE), *others))],
    ]
    header = ["Case", f"{label(BASELINE)}: mean, p90 (s)", *map(label, POLICIES[1:])]
    worst = max(ratios(six_cases(DEFAULTS), mean_jct, PUBLISHED))
    slowest = max(o.cpu_seconds for p in POLICIES for runs in six_cases(p).values() for o in runs)
    table(
        "Placement",
        header,
        rows,
        f"In their worst case the defaults have {worst:.3f} of the mean JCT of {label(PUBLISHED)}.",
        f"The slowest of these simulations took {slowest:.0f} s of one core.",
    )
    plot()


def plot() -> None:
    bars = []
    for policy in POLICIES:
        ratio = geometric_mean(ratios(six_cases(policy), mean_jct))
        name = ", ".join(policy) + " (default)" * (policy == DEFAULTS)
        text = f"{ratio:.2f}, wasting {waste(six_cases(policy))}"
        bars.append(charts.Bar(name, ratio, PLACEMENT_COLOURS[policy[0]], text))
    title = "Mean job completion time over that of blind, restart (geometric mean of six cases)"
    axis = charts.linear_axis(title, max(bar.value for bar in bars))
    PLOT.write_text(charts.bar_chart(title, axis, bars) + "\n")


def calibration() -> None:
    def scores(groups: Iterable[Runs]) -> list[str]:
        found = calibrate([each for runs in groups for one in runs for each in one.forecasts])
        assert found
        return [f"{found.error:.3f}", f"{found.brier:.3f} ({found.constant_brier:.3f})"]

    policies = (DEFAULTS, PUBLISHED)
    rows = [
        [name, *(cell for policy in policies for cell in scores([six_cases(policy)[name]]))]
        for name in CASES
    ]
    rows.append(["**All**", *(cell for p in policies for cell in scores(six_cases(p).values()))])
    titles = [title for p in policies for title in (f"{label(p)}: gap", "Brier (constant)")]
    table("Calibration", ["Case", *titles], rows)


def with_estimates(scenario: Scenario, factor: float | None) -> Scenario:
    def scaled(seconds: float | None) -> float | None:
        return seconds and factor and seconds * factor

    replace = dataclasses.replace
    jobs = [
        replace(
            job,
            stages=[replace(s, estimate_seconds=scaled(s.estimate_seconds)) for s in job.stages],
        )
        for job in scenario.workload.jobs
    ]
    return replace(scenario, workload=Workload(jobs))


def estimates() -> None:
    variants = {"As given": six_cases(DEFAULTS)}
    for title, factor in ESTIMATE_FACTORS.items():
        variants[title] = run(
            {
                name: seeded(with_estimates(case(name).choose(order="fifo"), factor))
                for name in CASES
            }
        )
    rows = [
        [title, overall(results, mean_jct), overall(results, p90_jct), waste(results)]
        for title, results in variants.items()
    ]
    table("Wrong estimates", ["Estimates", "Mean JCT", "p90", "Wasted"], rows)


def moving(name: str) -> Scenario:
    scenario = under(DEFAULTS, name).choose(checkpoint="process")
    return dataclasses.replace(scenario, move_seconds=MOVE_SECONDS)


def compare_moves(
    title: str,
    base: Mapping[str, Runs],
    variants: Mapping[str, Mapping[str, Runs]],
) -> None:
    def ratio(results: Mapping[str, Runs], names: Sequence[str]) -> str:
        means, p90s = (
            geometric_mean(measure(results[name]) / measure(base[name]) for name in names)
            for measure in (mean_jct, p90_jct)
        )
        wasted = fmean(each.waste for name in names for each in results[name])
        return f"{means:.3f}, {p90s:.3f}, {wasted:.2%}"

    def cells(names: Sequence[str]) -> list[str]:
        return [ratio(results, names) for results in variants.values()]

    rows = [
        [
            name,
            f"{mean_jct(runs):,.0f}, {p90_jct(runs):,.0f}, {waste({name: runs})}",
            *cells([name]),
        ]
        for name, runs in base.items()
    ]
    rows.append(["**All**", "", *(f"**{cell}**" for cell in cells(list(base)))])
    header = ["Mean JCT, p90, waste", f"{label(BASELINE)} (s)", *variants]
    table(title, header, rows)


def moves() -> None:
    variants = {
        "No checkpoints": six_cases(DEFAULTS),
        "Moves of 2 min": run({name: [moving(name)] for name in CASES}),
    }
    compare_moves("Moves", six_cases(BASELINE), variants)


def spot() -> None:
    def warned(scenario: Scenario) -> list[Scenario]:
        return [dataclasses.replace(scenario, notice_seconds=NOTICE_SECONDS)]

    variants = {
        "No checkpoints": run({name: warned(under(DEFAULTS, name)) for name in SPOT_CASES}),
        "Moves of 2 min": run({name: warned(moving(name)) for name in SPOT_CASES}),
    }
    base = run({name: seeded(under(BASELINE, name)) for name in SPOT_CASES})
    compare_moves("Spot instances with 2 minutes' notice", base, variants)


def with_movers(scenario: Scenario, movers: Container[str]) -> Scenario:
    replace = dataclasses.replace
    jobs = [
        replace(job, stages=[replace(s, checkpoint=Checkpoint.PROCESS) for s in job.stages])
        if job.id in movers
        else job
        for job in scenario.workload.jobs
    ]
    return replace(scenario, workload=Workload(jobs), move_seconds=MOVE_SECONDS)


def halves(name: str) -> list[set[str]]:
    return [{job.id for job in case(name).workload.jobs[first::2]} for first in (0, 1)]


def mixed() -> None:
    """Every other job can move. Each half has its turn, so that every job counts on both sides."""

    def over_none(name: str, groups: Sequence[set[str]]) -> float:
        (none,) = six_cases(DEFAULTS)[name]
        jcts = [
            jct
            for outcome, group in zip(results[name], groups, strict=True)
            for job, jct in zip(outcome.job_ids, outcome.jcts, strict=True)
            if job in group
        ]
        return fmean(jcts) / none.mean_jct

    results = run(
        {
            name: [with_movers(under(DEFAULTS, name), half) for half in halves(name)]
            for name in CASES
        }
    )
    movers = [over_none(name, halves(name)) for name in CASES]
    others = [over_none(name, halves(name)[::-1]) for name in CASES]
    rows = [
        [name, f"{a:.3f}", f"{b:.3f}"] for name, a, b in zip(CASES, movers, others, strict=True)
    ]
    rows.append(["**Geometric mean**", *(f"**{geometric_mean(x):.3f}**" for x in (movers, others))])
    header = ["Mean JCT, over that when none can move", "Jobs that can move", "The other half"]
    table("Half of the jobs can move", header, rows)


def market() -> None:
    systems = {
        "`capacity`, `blind`, `restart`, `fixed`": {
            "order": "capacity",
            "placement": "blind",
            "on_shrink": "restart",
            "acquirer": "fixed",
        },
        "Defaults but for `fixed`": {"acquirer": "fixed"},
        "Defaults but for `recent`": {"acquirer": "recent"},
        "Defaults, with `measured`": {},
    }
    rows = []
    for kind in KINDS:
        scenario = dataclasses.replace(case(f"synthetic-{kind}", "market"), pool=pool_of(POOL_SIZE))
        results = run({name: seeded(scenario.choose(**each)) for name, each in systems.items()})
        plainest = next(iter(results.values()))
        for name, runs in results.items():
            pools = [each.pool for each in runs if each.pool]
            rows.append(
                [
                    *(kind, name, f"{mean_jct(runs):,.0f}"),
                    f"{mean_jct(runs) / mean_jct(plainest):.3f}",
                    f"{fmean(pool.mean_cores for pool in pools):.0f}",
                    f"{fmean(pool.shrinks_per_node_day for pool in pools):.1f}",
                    f"{fmean(pool.swaps_per_day for pool in pools):.1f}",
                    f"{fmean(pool.draining_node_hours for pool in pools):,.0f} of "
                    f"{fmean(pool.node_hours for pool in pools):,.0f}",
                ]
            )
    header = ["Workload", "System", "Mean JCT (s)", "Ratio", "Cores", "Shrinks per node-day"]
    table("The acquirer", [*header, "Swaps a day", "Node-hours draining"], rows)


def orders() -> None:
    def cell(outcome: SimulationResult) -> str:
        figures = outcome.mean_jct, outcome.jct_percentile(50), outcome.jct_percentile(90)
        return ", ".join(map(format_duration, figures))

    groups = {}
    for name, (path, jobs) in LOGS.items():
        workload = Workload(read_workload(DATA / "workloads" / path).jobs[:jobs])
        capacity = capacity_for(workload, SEEDS[0])
        scenario = Scenario(capacity, fit(workload, capacity))
        title = f"{name}, {len(capacity.nodes)} nodes"
        groups[title] = [scenario.choose(order=order) for order in Order]
    rows = [[name, *map(cell, runs)] for name, runs in run(groups).items()]
    header = ["Mean, median and p90 JCT", *(f"`{order}`" for order in Order)]
    table("Orders on real logs", header, rows)


if __name__ == "__main__":
    if "SLACKTIDE_TEST_DATA" in os.environ:
        run_parts(__doc__, placements, calibration, estimates, moves, spot, mixed, market, orders)
    else:
        print("Skipped: set SLACKTIDE_TEST_DATA to the folder of traces.", file=sys.stderr)
