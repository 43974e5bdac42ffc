"""Line charts of metrics over steps, in the coordinates of report.html's SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

COLOURS = ("#2a6fdb", "#e0701a", "#1f9d55", "#cc3d5a", "#8458c9", "#8a6d3b", "#17a2b8", "#777777")
MAX_POINTS = 300  # A longer line shows the means of neighbouring steps.

# The edges of the plot, in a box of 360 x 190.
LEFT = 56
RIGHT = 348
TOP = 10
BOTTOM = 168

Line = Sequence[tuple[float, float]]  # points of step and value


@dataclass(frozen=True)
class Chart:
    """One metric's lines and ticks, ready to be drawn."""

    name: str
    lines: list[list[tuple[float, float]]]  # points of x and y
    x_ticks: list[tuple[float, str]]  # each with its label
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, name: str, lines: Sequence[Line]) -> "Chart":
        """Lay out lines, of which at least one has a point."""
        lines = [_downsample(line) for line in lines]
        steps = [step for line in lines for step, _ in line]
        values = [value for line in lines for _, value in line]
        step_ticks = _round_ticks(0, max(*steps, 1), min_spacing=1)
        value_ticks = _round_ticks(min(values), max(values))

        def x(step: float) -> float:
            return round(LEFT + (RIGHT - LEFT) * step / step_ticks[-1], 1)

        def y(value: float) -> float:
            value_range = value_ticks[-1] - value_ticks[0]
            return round(BOTTOM - (BOTTOM - TOP) * (value - value_ticks[0]) / value_range, 1)

        return cls(
            name,
            lines=[[(x(step), y(value)) for step, value in line] for line in lines],
            x_ticks=[(x(step), f"{step:,.0f}") for step in step_ticks],
            y_ticks=[(y(value), f"{value:.5g}") for value in value_ticks],
        )


def _downsample(line: Line) -> Line:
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
