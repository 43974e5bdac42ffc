"""How a sweep's jobs ended, and their closing table."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from launchers.base import Summary
from launchers.sweep import comparison
from launchers.sweep.comparison import Objective
from trainers.config import objective
from trainers.config.errors import RunError
from trainers.config.schema import Config
from trainers.config.secrets.detection import HIDDEN
from trainers.config.secrets.scrubbing import scrub
from trainers.config.terminal import escaped, escaped_lines


@dataclass
class Result:
    """One job of a sweep, and how it has ended."""

    number: int
    swept: dict[str, str]  # The values that set the job apart, without secrets.
    objective: Objective
    summary: Summary = field(default_factory=dict)
    error: RunError | None = None
    config: Config | None = None  # It is None if a search has drawn a value that is not valid.

    def fail(self, error: RunError) -> None:
        self.error = error
        sys.stderr.write(f"Job {self.number} failed: {escaped_lines(scrub(str(error)))}\n")

    @property
    def settings(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.swept.items())

    @property
    def shared_settings(self) -> str:
        """The settings for the report, which gets no value of an environment variable."""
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
        if not self.has_finished or value is None or not math.isfinite(value):
            return None
        return value

    @property
    def start(self) -> float | None:
        """The objective before training."""
        return self.summary.get("start", {}).get(self.objective.metric)

    @property
    def score(self) -> float:
        """The value, or the worst there is where there is none, since a sweeper cannot take NaN."""
        worst = math.inf if self.objective.goal == "minimize" else -math.inf
        return worst if self.value is None else self.value


def configs_of(results: Sequence[Result]) -> list[Config]:
    return [result.config for result in results if result.config]


def choose_objectives(results: Sequence[Result], have_run: bool) -> None:
    """Choose what a grid's jobs are ranked by, apart for those whose usual metrics differ."""
    by_metric: dict[str, list[Result]] = {}
    for result in results:
        assert result.config
        by_metric.setdefault(objective.metric(result.config), []).append(result)
    for group in by_metric.values():
        not_failed = [result for result in group if not result.error]  # The others have no figure to compare.
        chosen = comparison.choose(configs_of(not_failed or group), have_run)
        for result in group:
            result.objective = chosen


def remarks(results: Sequence[Result]) -> list[str]:
    """Return why jobs are not ranked, or are ranked by another figure than the usual one."""
    lines = []
    for chosen in dict.fromkeys(result.objective for result in results):
        if chosen.obstacle:
            lines.append(f"Not ranked. {chosen.obstacle}")
        elif chosen.reason:
            lines.append(f"Ranked by {chosen.metric}. {chosen.reason}")
    missing = missing_metric(results)
    if missing:
        lines.append(missing)
    return [escaped(line) for line in lines]


def missing_metric(results: Sequence[Result]) -> str:
    """Return a message if jobs have finished and none has reported its objective, and otherwise nothing."""
    finished = [result for result in results if result.has_finished]
    if not finished or any(result.objective.metric in result.summary["metrics"] for result in finished):
        return ""
    first = finished[0]
    known = ", ".join(first.summary["metrics"])
    return f"Job {first.number} has no {first.objective.metric}. Set sweep.metric to one of {known}."


def table(results: Sequence[Result], is_shared: bool = False) -> list[list[str]]:
    """Return a header and a row for each job, the best first. Jobs with different metrics are ranked apart."""
    metrics = list(dict.fromkeys(result.objective.metric for result in results))
    has_starts = any(result.start is not None for result in results)
    header = ["rank", "job", "status", "steps", *metrics]
    if has_starts:
        header.append("before")
    header.append("settings")

    rows = [header]
    for metric in metrics:
        group = [result for result in results if result.objective.metric == metric]
        group.sort(key=_sort_key)
        for result in group:
            status = "failed" if result.error else result.summary.get("status", "not run")
            row = [_rank(result, group), result.number, status, result.summary.get("steps", "-")]
            row += [_format(result.value) if column == metric else "" for column in metrics]
            if has_starts:
                row.append(_format(result.start))
            row.append(result.shared_settings if is_shared else result.settings)
            rows.append([escaped(str(cell)) for cell in row])
    return rows


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def _sort_key(result: Result) -> float:
    """Put the best job first. Jobs that cannot be ranked keep their order, since any other would read as a ranking."""
    if result.value is None:
        return math.inf
    if result.objective.obstacle:
        return 0
    return result.value if result.objective.goal == "minimize" else -result.value


def _rank(result: Result, best_first: Sequence[Result]) -> str:
    """Return a job's rank, which it shares with those that tie with it."""
    if result.value is None or result.objective.obstacle:
        return "-"
    values = [other.value for other in best_first]
    return str(1 + values.index(result.value))


def _format(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
