"""Rows of results, and the Markdown table that they make."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

HEAD = "| Work | Median | Range | Target | Aim |\n| --- | --: | --: | --- | --- |"


@dataclass(frozen=True)
class AtLeast:
    limit: float

    def judge(self, value: float) -> str:
        return f"≥ {self.limit:,g}: {_verdict(value >= self.limit)}"


@dataclass(frozen=True)
class AtMost:
    limit: float

    def judge(self, value: float) -> str:
        return f"≤ {self.limit:,g}: {_verdict(value <= self.limit)}"


@dataclass(frozen=True)
class Row:
    """One value for each round. Their median is what is shown and judged."""

    work: str
    values: Sequence[float]
    unit: str
    target: AtLeast | AtMost | None = None
    aim: AtLeast | AtMost | None = None

    def line(self) -> str:
        middle, least, most = statistics.median(self.values), min(self.values), max(self.values)
        cells = [
            self.work,
            f"{number(middle)} {self.unit}".strip(),
            f"{number(least)} to {number(most)}" if least < most else "",
            *(bound.judge(middle) if bound else "" for bound in (self.target, self.aim)),
        ]
        return f"| {' | '.join(cells)} |"


def ratios(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    """Round by round, so that a drift in the machine's speed cancels out."""
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"
