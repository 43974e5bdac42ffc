"""Lines over steps, laid out for an SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

COLOURS = ("#2a6fdb", "#e0701a", "#1f9d55", "#cc3d5a", "#8458c9", "#8a6d3b", "#17a2b8", "#777777")
LEFT, RIGHT, TOP, BOTTOM = 56, 348, 10, 168  # of the plot, in a box of 360 x 190
POINTS = 300  # a longer line shows the means of neighbouring steps

Line = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    name: str
    lines: list[list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, name: str, lines: Sequence[Line]) -> "Chart":
        lines = [_thinned(line) for line in lines]
        xs, ys = zip(*(point for line in lines for point in line), strict=True)
        x_marks, y_marks = _marks(0, max(*xs, 1), least_step=1), _marks(min(ys), max(ys))

        def x(value: float) -> float:
            return round(LEFT + (RIGHT - LEFT) * value / x_marks[-1], 1)

        def y(value: float) -> float:
            return round(BOTTOM - (BOTTOM - TOP) * (value - y_marks[0]) / (y_marks[-1] - y_marks[0]), 1)

        placed = [[(x(step), y(value)) for step, value in line] for line in lines]
        return cls(name, placed, [(x(m), f"{m:,.0f}") for m in x_marks], [(y(m), f"{m:.5g}") for m in y_marks])


def _thinned(line: Line) -> Line:
    size = math.ceil(len(line) / POINTS) or 1
    groups = (line[start : start + size] for start in range(0, len(line), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _marks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-4):
        low, high = sorted((0.0, 2 * high))
    rough = (high - low) / 5 or 1
    unit = 10 ** math.floor(math.log10(rough))
    step = max(least_step, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999))
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
