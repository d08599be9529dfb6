"""The geometry of a line chart, which a template draws as SVG. Matplotlib would take seconds a page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from softrl_jax.reporting.series import Series

# The plotting area, within a picture of 360 by 190.
LEFT = 46
RIGHT = 346
TOP = 8
BOTTOM = 166
_MOST_POINTS = 150
_MOST_DOTS = 24
_READINGS = 15
_LARGEST = 1e30  # A diverged run's values are drawn at this, so that their range is a number.


class Line(NamedTuple):
    label: str
    style: int  # Chooses the colour and the dashes.
    series: Series


class Drawn(NamedTuple):
    label: str
    style: int
    points: str  # SVG coordinates.
    band: str  # A polygon around the lowest and highest value that each point averages, if it averages any.
    dots: list[list[str]]  # Each point's x and y, where there are few.
    last: float


class Tick(NamedTuple):
    place: int
    label: str


class Reading(NamedTuple):
    """A strip of the chart, and what the pointer shows there."""

    left: int
    width: int
    step: int
    values: list[float]  # One a line, and NaN beyond its ends.


class Chart(NamedTuple):
    title: str
    lines: list[Drawn]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    readings: list[Reading]


class _Averaged(NamedTuple):
    steps: np.ndarray
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


def chart(title: str, lines: Sequence[Line], is_share: bool = False, with_bands: bool = True) -> Chart:
    """Of one or more lines. A share's axis runs from 0 to 1."""
    averaged = [_averaged(line.series) for line in lines]
    steps = np.concatenate([line.series.steps for line in lines])
    x_range = min(steps.min(), 0), max(steps.max(), 1)
    values = np.concatenate([np.append(x.lows, x.highs) if with_bands else x.means for x in averaged])
    y_range = _range(np.append(values, (0, 1)) if is_share else values)

    def coordinates(xs: np.ndarray, ys: np.ndarray) -> str:
        places = zip(np.interp(xs, x_range, (LEFT, RIGHT)), np.interp(ys, y_range, (BOTTOM, TOP)), strict=True)
        return " ".join([f"{x:.1f},{y:.1f}" for x, y in places])

    drawn = []
    for line, points in zip(lines, averaged, strict=True):
        band = ""
        if with_bands and len(line.series.steps) > _MOST_POINTS:
            band = coordinates(np.append(points.steps, points.steps[::-1]), np.append(points.highs, points.lows[::-1]))
        path = coordinates(points.steps, points.means)
        dots = [point.split(",") for point in path.split()] if len(points.steps) <= _MOST_DOTS else []
        drawn.append(Drawn(line.label, line.style, path, band, dots, points.means[-1]))
    x_ticks = _ticks(x_range, (LEFT, RIGHT), least_gap=1)
    return Chart(title, drawn, x_ticks, _ticks(y_range, (BOTTOM, TOP)), _readings(averaged, x_range))


def _averaged(series: Series) -> _Averaged:
    """A long series in spans of equal length."""
    count = len(series.steps)
    values = series.values.clip(-_LARGEST, _LARGEST)
    starts = np.linspace(0, count, min(count, _MOST_POINTS), endpoint=False).astype(int)
    sizes = np.diff(starts, append=count)
    steps, means = (np.add.reduceat(x, starts) / sizes for x in (series.steps, values))
    return _Averaged(steps, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))


def _range(values: np.ndarray) -> tuple[float, float]:
    low = float(values.min())
    high = float(values.max())
    if high - low > max(1e-4 * abs(high), 1e-12):
        return low, high
    return (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-12 else (0, 1)


def _ticks(span: tuple[float, float], places: tuple[int, int], least_gap: float = 0) -> list[Tick]:
    """Two to six round numbers."""
    low, high = span
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = max(next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5.5), least_gap)
    values = [number * gap for number in range(math.ceil(low / gap - 1e-6), math.floor(high / gap + 1e-6) + 1)]
    return [Tick(round(float(np.interp(value, span, places))), _tick_label(value)) for value in values]


def _tick_label(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.6g}{letter}"
    return f"{value:.6g}".replace("e-0", "e-")


def _readings(averaged: Sequence[_Averaged], x_range: tuple[float, float]) -> list[Reading]:
    """At points of the densest line. The others are interpolated there, and have no value beyond their ends."""
    densest = max((points.steps for points in averaged), key=len)
    ends = [points.steps[-1] for points in averaged]
    steps = np.unique([*densest[np.linspace(0, len(densest) - 1, _READINGS).astype(int)], max(ends)])
    places = np.interp(steps, x_range, (LEFT, RIGHT))
    edges = np.round([LEFT, *(places[1:] + places[:-1]) / 2, RIGHT]).astype(int).tolist()
    columns = [np.interp(steps, x.steps, x.means, left=np.nan, right=np.nan).tolist() for x in averaged]
    return [
        Reading(edges[n], edges[n + 1] - edges[n], round(step), [column[n] for column in columns])
        for n, step in enumerate(steps.tolist())
    ]
