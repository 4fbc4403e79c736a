"""The geometry of a line chart, which the page draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]

LEFT, RIGHT, TOP, BOTTOM = 52, 388, 10, 196
"""The plot's edges, inside a view box of 400 by 220."""

MOST_POINTS = 200
"""A longer curve is drawn as means over neighbouring steps, which keeps the page small and the trend visible."""


@dataclass(frozen=True)
class Chart:
    """All positions are in the view box."""

    title: str
    lines: list[list[Point]]
    """One for each run, empty where the run lacks this metric."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    averaged: bool
    start: str
    """The value at step 0, if that is left out."""


def plot(title: str, curves: Sequence[Sequence[Point]]) -> Chart:
    """Lays out curves of (step, value), of which at least one has a point."""
    start = _outlying_start(curves)
    thinned = [_thin([point for point in curve if point[0] or not start]) for curve in curves]
    last_step = max(1, max(step for curve in curves for step, _ in curve))
    values = [value for curve in thinned for _, value in curve]
    levels = _round_numbers(min(values), max(values))
    steps = [step for step in _round_numbers(0, max(last_step, 4)) if step <= last_step]

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        title,
        lines=[[(x(step), y(value)) for step, value in curve] for curve in thinned],
        x_ticks=[(x(step), _label(step)) for step in steps],
        y_ticks=[(y(level), _label(level)) for level in levels],
        averaged=any(len(curve) > MOST_POINTS for curve in curves),
        start=" to ".join(dict.fromkeys(f"{value:.4g}" for value in start[:1] + start[-1:])),
    )


def _outlying_start(curves: Sequence[Sequence[Point]]) -> list[float]:
    """The values at step 0, in order, if they would squeeze all later ones into less than half of the height."""
    first = sorted(value for curve in curves for step, value in curve if not step)
    later = [value for curve in curves for step, value in curve if step]
    return first if later and 0 < 2 * (max(later) - min(later)) < max(first + later) - min(first + later) else []


def _thin(curve: Sequence[Point]) -> list[Point]:
    width = max(1, math.ceil(len(curve) / MOST_POINTS))
    groups = (curve[start : start + width] for start in range(0, len(curve), width))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _round_numbers(low: float, high: float) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose `low` and `high`."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        margin = abs(low) / 10 if abs(low) > 1e-30 else 1
        low, high = low - margin, high + margin
    least = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(least))
    stride = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return [index * stride for index in range(math.floor(low / stride), math.ceil(high / stride) + 1)]


def _label(value: float) -> str:
    if 1e4 <= abs(value) < 1e7:
        return f"{value / 1e3:g}k"
    return f"{value:g}".replace("e-0", "e-")
