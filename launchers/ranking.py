"""How a sweep's jobs ended, and their closing table."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from launchers.base import Summary
from trainers.config.errors import RunError


@dataclass
class Result:
    number: int
    settings: str  # what sets the job apart
    metric: str
    goal: str
    summary: Summary = field(default_factory=dict)
    error: RunError | None = None

    def fail(self, error: RunError) -> None:
        self.error = error
        sys.stderr.write(f"Job {self.number} failed: {error}\n")

    @property
    def value(self) -> float | None:
        return None if self.error else self.summary.get("metrics", {}).get(self.metric)

    @property
    def start(self) -> float | None:
        return self.summary.get("start", {}).get(self.metric)

    @property
    def objective(self) -> float:
        """The worst there is where there is none, since a sweeper cannot take NaN."""
        worst = math.inf if self.goal == "minimize" else -math.inf
        return worst if self.value is None else self.value


def table(results: Sequence[Result]) -> list[list[str]]:
    """The best first. Jobs with different metrics are ranked apart."""
    metrics = list(dict.fromkeys(result.metric for result in results))
    has_starts = any(result.start is not None for result in results)
    rows = [["rank", "job", "status", "steps", *metrics, *["before"] * has_starts, "settings"]]
    for metric in metrics:
        alike = [result for result in results if result.metric == metric]
        alike.sort(key=lambda result: result.objective * (1 if result.goal == "minimize" else -1))
        for result in alike:
            rank = "-" if result.value is None else 1 + [one.value for one in alike].index(result.value)
            status = "failed" if result.error else result.summary.get("status", "not run")
            values = [_cell(result.value) if other == metric else "" for other in metrics]
            values += [_cell(result.start)] * has_starts
            rows.append(
                [*map(str, (rank, result.number, status, result.summary.get("steps", "-"))), *values, result.settings]
            )
    return rows


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
