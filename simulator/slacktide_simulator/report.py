"""The report is one HTML file, with no script and nothing to fetch, of what a simulation found."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from slacktide._version import __version__
from slacktide_simulator import charts
from slacktide_simulator.charts import Axis, Bar, Series, linear_axis
from slacktide_simulator.outcome import Calibration, SimulationResult, calibrate
from slacktide_simulator.scenario import Scenario
from slacktide_simulator.tables import describe, tables

PLACEMENT_COLOURS = {
    "blind": "#7d8896",
    "slacksched": "#d9820b",
    "levels": "#0b6fc2",
    "oracle": "#1b9467",
}
_OTHER_COLOURS = ("#b8437f", "#7a56c9", "#8a6a3b", "#15a3b5", "#c9382f")
_CAPACITY_COLOUR = "#cfd8e3"
_POINTS = 400
_PERCENT = "{:.0%}".format


@dataclass(frozen=True, slots=True)
class _ChartedRun:
    outcome: SimulationResult
    label: str
    colour: str
    dashed: bool
    calibration: Calibration | None


def render(
    scenario: Scenario,
    outcomes: Sequence[SimulationResult],
    sources: Mapping[str, str],
    notes: Sequence[str],
) -> str:
    """Use over time is shown for the outcome of `scenario` itself."""
    runs = _runs(outcomes)
    featured = next(run for run in runs if run.outcome.choices == scenario.choices)
    predictors = [run for run in runs if run.calibration]
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("report.html.jinja").render(
        version=__version__,
        description=describe(scenario),
        sources=sources,
        notes=notes,
        tables=tables(outcomes),
        runs=runs,
        featured=featured,
        predictors=predictors,
        capacity_colour=_CAPACITY_COLOUR,
        jct_charts=_jct_charts(sorted(runs, key=lambda run: run is featured)),
        usage_chart=_usage_chart(featured),
        waste_chart=_waste_chart(runs),
        calibration_chart=_calibration_chart(predictors),
    )


def _runs(outcomes: Sequence[SimulationResult]) -> list[_ChartedRun]:
    """A placement keeps its colour, and `restart` is dashed. Other variations get their own."""
    varied = [key for key in outcomes[0].choices if len({o.choices[key] for o in outcomes}) > 1]
    spare = list(_OTHER_COLOURS)
    taken = set()
    runs = []
    for outcome in outcomes:
        choices = outcome.choices
        look = PLACEMENT_COLOURS[choices["placement"]], choices["on_shrink"] == "restart"
        if look in taken:
            look = spare.pop(0), False
        taken.add(look)
        label = ", ".join(choices[key] for key in varied or choices)
        runs.append(_ChartedRun(outcome, label, *look, calibrate(outcome.forecasts)))
    return runs


def _jct_charts(runs: Sequence[_ChartedRun]) -> list[str]:
    """All jobs, and then the slower half, where policies differ most."""

    def curves(least_share: float) -> list[Series]:
        shares = np.linspace(least_share, 1, _POINTS)
        return [
            Series(
                list(
                    zip(np.quantile(run.outcome.jcts, shares, method="lower"), shares, strict=True)
                ),
                run.colour,
                "dashed" if run.dashed else "line",
            )
            for run in runs
        ]

    def extreme(pick: Callable[[Iterable[float]], float], percent: float) -> float:
        return pick(run.outcome.jct_percentile(percent) for run in runs)

    whole = linear_axis("Jobs finished", 1, _PERCENT)
    upper = Axis("", 0.5, 1, [(tenths / 10, _PERCENT(tenths / 10)) for tenths in range(5, 11)])
    everything = charts.logarithmic_time_axis("All jobs", extreme(min, 1), extreme(max, 100))
    slower = charts.time_axis("The slower half", extreme(max, 99) * 1.05)
    return [
        charts.line_chart(f"Completion time: {x.title}", x, y, series, width=432, height=360)
        for x, y, series in ((everything, whole, curves(0)), (slower, upper, curves(0.5)))
    ]


def _usage_chart(run: _ChartedRun) -> str:
    usage = run.outcome.usage
    times = np.array(usage.times) - usage.times[0]
    x = charts.time_axis("Since the first job arrived", times[-1])
    edges = np.linspace(0, x.high, _POINTS + 1)
    series = []
    for millicores, colour in ((usage.capacity, _CAPACITY_COLOUR), (usage.used, run.colour)):
        integral = np.append(0, np.cumsum(np.diff(times) * millicores[:-1])) / 1000
        means = np.diff(np.interp(edges, times, integral)) / np.diff(edges)
        corners = zip(np.repeat(edges, 2)[1:-1], np.repeat(means, 2), strict=True)
        series.append(Series(list(corners), colour, "area"))
    y = linear_axis("Cores", max(cores for _, cores in series[0].points))
    return charts.line_chart("Capacity and use over time", x, y, series, height=300)


def _waste_chart(runs: Sequence[_ChartedRun]) -> str:
    bars = [
        Bar(
            run.label,
            run.outcome.waste * 100,
            run.colour,
            f"{run.outcome.waste:.1%} ({run.outcome.wasted_core_seconds / 3600:,.0f} core-hours)",
        )
        for run in runs
    ]
    most = max(*(bar.value for bar in bars), 1)
    x = linear_axis("Wasted over useful core time", most, "{:g}%".format)
    return charts.bar_chart("Wasted work", x, bars)


def _calibration_chart(runs: Sequence[_ChartedRun]) -> str:
    series = [Series([(0, 0), (1, 1)], charts.FAINT, "dashed")]
    for run in runs:
        bins = run.calibration.bins if run.calibration else []
        dots = [
            (
                round(1.5 + 12 * math.sqrt(each.attempts / len(run.outcome.forecasts)), 1),
                f"{run.label}: {each.attempts:,} attempts, "
                f"{each.predicted:.0%} predicted and {each.actual:.0%} actual",
            )
            for each in bins
        ]
        points = [(each.predicted, each.actual) for each in bins]
        series.append(Series(points, run.colour, "rings" if run.dashed else "dots", dots))
    x, y = (linear_axis(title, 1, _PERCENT) for title in ("Predicted", "Actual"))
    title = "Predicted against actual completion"
    return charts.line_chart(title, x, y, series, width=420, height=400)
