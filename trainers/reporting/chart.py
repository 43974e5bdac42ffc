"""Line charts of metrics over steps, in the coordinates of report.html's SVG."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

COLOURS = ("#2a6fdb", "#e0701a", "#1f9d55", "#cc3d5a", "#8458c9", "#8a6d3b", "#17a2b8", "#777777")
MAX_POINTS = 300  # A longer line shows the means of neighbouring steps.

# The edges of the plot, in a box of 360 x 190.
LEFT = 56
RIGHT = 348
TOP = 10
BOTTOM = 168

Point = tuple[float, float]


class Line(NamedTuple):
    """A metric of one run."""

    points: Sequence[Point]  # of step and value
    colour: int = 0  # an index into COLOURS, which repeat
    errors: Sequence[float] = ()  # each point's standard error, if all have one


class Mark(NamedTuple):
    """A step after which a run was resumed."""

    step: float
    colour: int


class Stroke(NamedTuple):
    """A line as it is drawn."""

    points: list[Point]  # of x and y
    colour: str
    band: list[Point]  # the outline of one standard error to each side, if that is known


@dataclass(frozen=True)
class Chart:
    """One metric's lines and ticks, ready to be drawn."""

    name: str
    strokes: list[Stroke]
    marks: list[tuple[float, str]]  # each with its x and its colour
    x_ticks: list[tuple[float, str]]  # each with its label
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, name: str, lines: Sequence[Line], marks: Sequence[Mark] = ()) -> "Chart":
        """Lay out lines, of which at least one has a point."""
        curves = [_downsample(line.points) for line in lines]
        bands = [_band(line) for line in lines]
        points = list(itertools.chain(*curves, *bands))
        steps = [step for step, _ in (*points, *marks)]
        values = [value for _, value in points]
        step_ticks = _round_ticks(0, max(*steps, 1), min_spacing=1)
        value_ticks = _round_ticks(min(values), max(values))

        def x(step: float) -> float:
            return round(LEFT + (RIGHT - LEFT) * step / step_ticks[-1], 1)

        def y(value: float) -> float:
            value_range = value_ticks[-1] - value_ticks[0]
            return round(BOTTOM - (BOTTOM - TOP) * (value - value_ticks[0]) / value_range, 1)

        def placed(points: Sequence[Point]) -> list[Point]:
            return [(x(step), y(value)) for step, value in points]

        return cls(
            name,
            strokes=[
                Stroke(placed(curve), colour_at(line.colour), placed(band))
                for line, curve, band in zip(lines, curves, bands, strict=True)
            ],
            marks=[(x(mark.step), colour_at(mark.colour)) for mark in marks],
            x_ticks=[(x(step), f"{step:,.0f}") for step in step_ticks],
            y_ticks=[(y(value), f"{value:.5g}") for value in value_ticks],
        )


def colour_at(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _band(line: Line) -> list[Point]:
    """Return the upper edge from left to right, and then the lower one from right to left."""
    if not line.errors:
        return []
    with_errors = list(zip(line.points, line.errors, strict=True))
    upper = _downsample([(step, value + error) for (step, value), error in with_errors])
    lower = _downsample([(step, value - error) for (step, value), error in with_errors])
    return [*upper, *reversed(lower)]


def _downsample(line: Sequence[Point]) -> list[Point]:
    group_size = max(math.ceil(len(line) / MAX_POINTS), 1)
    points = []
    for start in range(0, len(line), group_size):
        steps, values = zip(*line[start : start + group_size], strict=True)
        points.append((fmean(steps), fmean(values)))
    return points


def _round_ticks(low: float, high: float, min_spacing: float = 0.0) -> list[float]:
    """Return evenly spaced round numbers that enclose the range in about five intervals."""
    if math.isclose(low, high, rel_tol=1e-4):  # A flat line goes in the middle.
        low, high = sorted((0.0, 2 * high))
    ideal_spacing = (high - low) / 5 if high > low else 1
    power_of_ten = 10 ** math.floor(math.log10(ideal_spacing))
    round_spacings = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    # The 0.999 and the 1e-9 keep an error of rounding from costing a whole interval.
    spacing = min(spacing for spacing in round_spacings if spacing >= ideal_spacing * 0.999)
    spacing = max(spacing, min_spacing)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing - 1e-9), first + 1)
    return [index * spacing for index in range(first, last + 1)]
