"""This module draws line and bar charts as SVG, which stands alone or sits inside a page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, tostring

from slacktide._formats.units import format_duration

WIDTH = 880
INK, FAINT, GRID = "#1c2733", "#5d6b7a", "#e3e8ee"
_LEFT, _RIGHT, _TOP, _BELOW = 64, 24, 14, 48
_BAR_PITCH = 24
_LETTER_WIDTH = 7.2
_ROUND_SECONDS = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400, 365 * 86400)


@dataclass(frozen=True, slots=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def fraction(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True, slots=True)
class Series:
    points: Sequence[tuple[float, float]]
    colour: str
    style: Literal["line", "dashed", "area", "dots", "rings"] = "line"
    # For dots and rings: the radius and tooltip of each.
    dots: Sequence[tuple[float, str]] = ()


@dataclass(frozen=True, slots=True)
class Bar:
    label: str
    value: float
    colour: str
    # Written at its end.
    text: str


def linear_axis(title: str, high: float, label: Callable[[float], str] = "{:,g}".format) -> Axis:
    """From 0 to a round number at or above `high`."""
    high = high or 1
    unit = 10.0 ** math.floor(math.log10(high / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 6 >= high)
    count = math.ceil(high / step - 1e-9)
    return Axis(title, 0, step * count, [(step * n, label(step * n)) for n in range(count + 1)])


def time_axis(title: str, seconds: float) -> Axis:
    """From 0 to exactly `seconds`, marked in the unit that suits."""
    seconds = seconds or 1
    units = (("d", 86400), ("h", 3600), ("m", 60))
    name, unit = next(((name, unit) for name, unit in units if seconds >= 3 * unit), ("s", 1))
    ticks = linear_axis(title, seconds / unit).ticks
    marks = [(at * unit, text + name) for at, text in ticks if at * unit <= seconds]
    return Axis(title, 0, seconds, marks)


def logarithmic_time_axis(title: str, low: float, high: float) -> Axis:
    low = max(low / 1.5, _ROUND_SECONDS[0])
    high = max(high * 1.1, low * 10)
    ticks = [(s, format_duration(s)) for s in _ROUND_SECONDS if low <= s <= high]
    return Axis(title, low, high, ticks, logarithmic=True)


def line_chart(
    title: str, x: Axis, y: Axis, series: Sequence[Series], *, width: int = WIDTH, height: int = 340
) -> str:
    svg = _canvas(title, width, height)
    right, bottom = width - _RIGHT, height - _BELOW

    def place(across: float, up: float) -> tuple[float, float]:
        return (
            round(_LEFT + x.fraction(across) * (right - _LEFT), 1),
            round(bottom - y.fraction(up) * (bottom - _TOP), 1),
        )

    _draw_x_axis(svg, x, _LEFT, right, bottom)
    for value, label in y.ticks:
        level = place(x.low, value)[1]
        _add(svg, "line", x1=_LEFT, x2=right, y1=level, y2=level, stroke=GRID)
        _add(svg, "text", label, x=_LEFT - 8, y=level + 4, text_anchor="end", fill=FAINT)
    turn = f"translate(13 {(_TOP + bottom) / 2}) rotate(-90)"
    _add(svg, "text", y.title, transform=turn, text_anchor="middle", fill=FAINT)
    for each in series:
        _draw_series(svg, each, [place(*point) for point in each.points], bottom)
    return tostring(svg, encoding="unicode")


def bar_chart(title: str, x: Axis, bars: Sequence[Bar]) -> str:
    bottom = _TOP + _BAR_PITCH * len(bars)
    svg = _canvas(title, WIDTH, bottom + _BELOW)
    left = 16 + _LETTER_WIDTH * max(len(bar.label) for bar in bars)
    right = WIDTH - 16 - _LETTER_WIDTH * max(len(bar.text) for bar in bars)
    _draw_x_axis(svg, x, left, right, bottom)
    for row, bar in enumerate(bars):
        top, length = _TOP + row * _BAR_PITCH + 4, round(x.fraction(bar.value) * (right - left), 1)
        _add(svg, "text", bar.label, x=left - 8, y=top + 12, text_anchor="end", fill=INK)
        _add(svg, "rect", x=left, y=top, width=length, height=16, rx=2, fill=bar.colour)
        _add(svg, "text", bar.text, x=left + length + 6, y=top + 12, fill=INK)
    return tostring(svg, encoding="unicode")


def _canvas(title: str, width: int, height: int) -> Element:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"width": str(width), "role": "img", "aria-label": title}
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": "13"}
    _add(svg, "rect", width=width, height=height, fill="white")
    return svg


def _draw_x_axis(svg: Element, axis: Axis, left: float, right: float, bottom: float) -> None:
    for value, label in axis.ticks:
        at = round(left + axis.fraction(value) * (right - left), 1)
        _add(svg, "line", x1=at, x2=at, y1=_TOP, y2=bottom, stroke=GRID)
        _add(svg, "text", label, x=at, y=bottom + 18, text_anchor="middle", fill=FAINT)
    middle = (left + right) / 2
    _add(svg, "text", axis.title, x=middle, y=bottom + 40, text_anchor="middle", fill=FAINT)


def _draw_series(
    svg: Element, series: Series, places: list[tuple[float, float]], bottom: float
) -> None:
    path = " ".join(f"{across},{up}" for across, up in places)
    if series.style == "area":
        outline = f"{places[0][0]},{bottom} {path} {places[-1][0]},{bottom}"
        _add(svg, "polygon", points=outline, fill=series.colour, fill_opacity=0.85)
    elif series.style in ("dots", "rings"):
        opacity = 0.6 if series.style == "dots" else 0
        group = _add(svg, "g", stroke=series.colour, fill=series.colour, fill_opacity=opacity)
        for (across, up), (radius, tooltip) in zip(places, series.dots, strict=True):
            _add(_add(group, "circle", cx=across, cy=up, r=radius), "title", tooltip)
    else:
        line = _add(svg, "polyline", points=path, fill="none", stroke=series.colour)
        line.set("stroke-width", "1.8")
        if series.style == "dashed":
            line.set("stroke-dasharray", "5 4")


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    child = SubElement(parent, tag, named)
    child.text = text
    return child
