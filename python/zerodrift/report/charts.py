"""Curves and heat maps, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from zerodrift.report.records import Series

_WIDTH, _HEIGHT = 360, 180
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 342, 10, 156
_MAX_POINTS = 200
_COLOURS = 5

# An expert's tokens over an even share. Heat class n holds the ratios from bound n - 1 to bound n.
_HEAT_BOUNDS = (1e-12, 0.25, 0.5, 0.8, 1.25, 2, 4)
_HEAT_LABELS = ("none", "< 0.25", "< 0.5", "< 0.8", "even", "> 1.25", "> 2", "> 4")


class _Point(NamedTuple):
    step: float
    mean: float
    low: float
    high: float


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0.0:.4g}"


def curve(title: str, lines: Mapping[str, Series]) -> str:
    """A long series is drawn as means within a band of extremes, so that no spike is lost."""
    points = {label: _condense(series) for label, series in lines.items()}
    everything = [point for line in points.values() for point in line]
    first = min(series.steps[0] for series in lines.values())
    last = max(max(series.steps[-1] for series in lines.values()), first + 1)
    ticks = _ticks(min(p.low for p in everything), max(p.high for p in everything))

    def x(step: float) -> str:
        return f"{_LEFT + (step - first) / (last - first) * (_RIGHT - _LEFT):.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (_BOTTOM - _TOP):.1f}"

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="3.5" text-anchor="end">'
        f"{format_number(tick)}</text>"
        for tick in ticks
    ]
    parts += [
        f'<text x="{x(step)}" y="{_HEIGHT - 8}" text-anchor="middle">{step:,.0f}</text>'
        for step in _ticks(first, last)
        if first <= step <= last and step == int(step)
    ]
    legend = []
    for index, (label, line) in enumerate(points.items()):
        colour = f"c{index % _COLOURS}"
        if len(line) < len(lines[label].values):
            band = [f"{x(p.step)},{y(p.high)}" for p in line]
            band += [f"{x(p.step)},{y(p.low)}" for p in reversed(line)]
            parts.append(f'<polygon class="{colour}" points="{" ".join(band)}"/>')
        path = " ".join(f"{x(p.step)},{y(p.mean)}" for p in line)
        parts.append(f'<polyline class="{colour}" points="{path}"/>')
        end = line[-1]
        parts.append(f'<circle class="{colour}" cx="{x(end.step)}" cy="{y(end.mean)}" r="2.5"/>')
        latest = format_number(lines[label].values[-1])
        legend.append(f'<span><i class="{colour}"></i>{escape(label)} <b>{latest}</b></span>')
    return _figure(title, _HEIGHT, parts, legend)


def heat_map(title: str, load: Sequence[Sequence[float]]) -> str:
    """`load` is tokens by layer, then by expert."""
    experts = max(map(len, load))
    width = (_RIGHT - _LEFT) / experts
    height = min(24.0, 240 / len(load))
    parts = []
    for layer, counts in enumerate(load):
        top = _TOP + layer * height
        even = sum(counts) / len(counts) or 1
        for expert, count in enumerate(counts):
            heat = sum(count / even >= bound for bound in _HEAT_BOUNDS)
            parts.append(
                f'<rect class="h{heat}" x="{_LEFT + expert * width:.2f}" y="{top:.2f}" '
                f'width="{width:.2f}" height="{height:.2f}">'
                f"<title>layer {layer}, expert {expert}: {count:,.0f}</title></rect>"
            )
        if layer % math.ceil(len(load) / 12) == 0:
            place = f'x="{_LEFT - 6}" y="{top + height / 2:.1f}" dy="3.5" text-anchor="end"'
            parts.append(f"<text {place}>layer {layer}</text>")
    bottom = _TOP + len(load) * height + 14
    for expert in range(0, experts, math.ceil(experts / 8)):
        place = f'x="{_LEFT + (expert + 0.5) * width:.1f}" y="{bottom:.1f}" text-anchor="middle"'
        parts.append(f"<text {place}>{expert}</text>")
    legend = [
        f'<span><i class="h{heat}"></i>{escape(label)}</span>'
        for heat, label in enumerate(_HEAT_LABELS)
    ]
    return _figure(title, math.ceil(bottom) + 6, parts, legend)


def _figure(title: str, height: int, parts: list[str], legend: list[str]) -> str:
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">'
        f'{"".join(parts)}</svg><div class="legend">{"".join(legend)}</div></figure>'
    )


def _condense(series: Series) -> list[_Point]:
    size = math.ceil(len(series.values) / _MAX_POINTS)
    points = []
    for start in range(0, len(series.values), size):
        steps, values = series.steps[start : start + size], series.values[start : start + size]
        middle = (steps[0] + steps[-1]) / 2
        points.append(_Point(middle, sum(values) / len(values), min(values), max(values)))
    return points


def _ticks(low: float, high: float) -> list[float]:
    """At least two round values, which enclose the range."""
    if high - low <= max(1e-3 * abs(high), 1e-300):  # Four digits could not tell ticks apart.
        margin = max(0.1 * abs(high), 1e-300) if high else 1
        low, high = low - margin * (low != 0), high + margin
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    spacing = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [n * spacing for n in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
