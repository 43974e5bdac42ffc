"""How a sweep's jobs ended, and their closing table."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from launchers.base import Summary
from launchers.sweep.comparison import Objective
from trainers.config.errors import RunError
from trainers.config.hidden import HIDDEN, scrub
from trainers.config.loading.words import escaped, escaped_lines
from trainers.config.schema import Config


@dataclass
class Result:
    number: int
    swept: dict[str, str]  # the values that set the job apart, without secrets
    objective: Objective
    summary: Summary = field(default_factory=dict)
    error: RunError | None = None
    config: Config | None = None  # None if a search has drawn a value that is not valid

    def fail(self, error: RunError) -> None:
        self.error = error
        sys.stderr.write(f"Job {self.number} failed: {escaped_lines(scrub(str(error)))}\n")

    @property
    def settings(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.swept.items())

    @property
    def shared_settings(self) -> str:
        """For the report, which gets no value of a variable."""
        words = []
        for key, value in self.swept.items():
            has_variables = key.startswith(("hw.env", "hw.network_env")) or (key == "hw" and "env" in value)
            words.append(f"{key}={HIDDEN if has_variables else value}")
        return " ".join(words)

    @property
    def has_finished(self) -> bool:
        return not self.error and self.summary.get("status") == "finished"

    @property
    def value(self) -> float | None:
        """The objective at the last step. A job that did not get there has none, nor does one that reached NaN."""
        value = self.summary.get("metrics", {}).get(self.objective.metric)
        return value if self.has_finished and value is not None and math.isfinite(value) else None

    @property
    def start(self) -> float | None:
        return self.summary.get("start", {}).get(self.objective.metric)

    @property
    def score(self) -> float:
        """The value, or the worst there is where there is none, since a sweeper cannot take NaN."""
        worst = math.inf if self.objective.goal == "minimize" else -math.inf
        return worst if self.value is None else self.value


def table(results: Sequence[Result], is_shared: bool = False) -> list[list[str]]:
    """Return a header and a row for each job, the best first. Jobs with different metrics are ranked apart."""
    metrics = list(dict.fromkeys(result.objective.metric for result in results))
    has_starts = any(result.start is not None for result in results)
    rows = [["rank", "job", "status", "steps", *metrics, *(["before"] if has_starts else []), "settings"]]
    for metric in metrics:
        alike = sorted((result for result in results if result.objective.metric == metric), key=_place)
        ordered = [result.value for result in alike]
        for result in alike:
            is_ranked = result.value is not None and not result.objective.obstacle
            rank = 1 + ordered.index(result.value) if is_ranked else "-"
            status = "failed" if result.error else result.summary.get("status", "not run")
            values = [_cell(result.value) if other == metric else "" for other in metrics]
            if has_starts:
                values.append(_cell(result.start))
            settings = result.shared_settings if is_shared else result.settings
            row = [rank, result.number, status, result.summary.get("steps", "-"), *values, settings]
            rows.append([escaped(str(cell)) for cell in row])
    return rows


def _place(result: Result) -> float:
    """Jobs that cannot be ranked keep their order, since any other would read as a ranking."""
    if result.value is None:
        return math.inf
    if result.objective.obstacle:
        return 0
    return result.value if result.objective.goal == "minimize" else -result.value


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
