"""The held-out sets of an algorithm, and their metrics: of each whole set, and by the values of a column.

The row is the independent unit. Every figure is worked out from numbers for each row, so several samples or many
tokens of one row never make its standard error look smaller.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trainers.algorithms.context import Context
from trainers.config.errors import ConfigError
from trainers.config.eval_metrics import STDERR, MetricName
from trainers.config.schema import DataConfig
from trainers.data.row import Row, is_missing
from trainers.data.tokenized.mixture import Mixture

T = TypeVar("T", covariant=True)

MAX_VALUES = 200  # of eval.by in one set. Each has metrics of its own.
MAX_VALUE_CHARACTERS = 100

Figures = dict[str, float]  # by their names within a set, such as `loss`


@dataclass(frozen=True)
class HeldOutSet(Generic[T]):
    """`data.eval`, which has no name, or one of eval.sets."""

    name: str | None
    rows: Sequence[T]
    values: Sequence[str] = ()  # Each row's value of eval.by, if that is set.

    def where(self, is_kept: Callable[[T], bool]) -> "HeldOutSet[T]":
        kept = [index for index, row in enumerate(self.rows) if is_kept(row)]
        values = [self.values[index] for index in kept] if self.values else ()
        return HeldOutSet(self.name, [self.rows[index] for index in kept], values)


class Term(NamedTuple):
    """What a sample adds to a figure of its row."""

    row: int
    figure: str
    total: float
    weight: float  # the tokens or samples that the total is over


class Mean(NamedTuple):
    """A mean over the samples or the tokens of all rows. Both arrays are [rows]."""

    totals: np.ndarray
    counts: np.ndarray  # A row that the figure does not apply to has 0.

    @classmethod
    def of_rows(cls, values: Sequence[float] | np.ndarray) -> "Mean":
        """Return the mean of one value for each row."""
        return cls(np.asarray(values, float), np.ones(len(values)))

    def estimate(self, rows: np.ndarray) -> tuple[float, float | None] | None:
        """Return the mean over these rows and its standard error, for which it takes two that count."""
        rows = rows[self.counts[rows] > 0]
        if len(rows) == 0:
            return None
        totals = self.totals[rows]
        counts = self.counts[rows]
        with np.errstate(invalid="ignore", over="ignore"):  # A loss that is not finite is reported as it is.
            mean = float(totals.sum() / counts.sum())
            squares = float(np.square(totals - mean * counts).sum())
        if len(rows) == 1:
            return mean, None
        return mean, math.sqrt(squares * len(rows) / (len(rows) - 1)) / float(counts.sum())


@dataclass(frozen=True)
class SetScores:
    """What an evaluation has measured on each row of one set."""

    held_out: HeldOutSet[object]
    means: Mapping[str, Mean]
    counts: Mapping[str, np.ndarray] = field(default_factory=dict)  # Each is [rows], and is added up.


def read_sets(context: Context, read: Callable[[DataConfig], Mixture[T]]) -> list[HeldOutSet[T]]:
    """Return the run's held-out sets. `read` tokenizes and checks the split `eval` of a `data` block."""
    column = context.config.eval.by
    sets = []
    for name, data in context.held_out_data().items():
        table = read(data)
        values = _read_values(context, table, column) if column else []
        if len(set(values)) > MAX_VALUES:
            raise ConfigError(
                f"eval.by={column} has {len(set(values)):,} values in {data.key_of('eval')}, and each would get its "
                f"own metrics. Choose a column with at most {MAX_VALUES}."
            )
        sets.append(HeldOutSet(name, list(table), values))
    return sets


def describe_sets(context: Context, sizes: Mapping[str | None, int]) -> str:
    """Return the plan's words for the rows or tokens that are evaluated. `sizes` are by the sets' names."""
    named = [f"{size:,} in {name}" for name, size in sizes.items() if name]
    if None in sizes or not named:
        return ", ".join([context.describe_eval(sizes.get(None, 0)), *named])
    return f"held out {', '.join(named)}"


def sum_over_ranks(context: Context, own: Iterable[Term], rows: int) -> dict[str, Mean]:
    """Return each figure on all rows, from each rank's own terms. What a rank sends grows only with the rows."""
    sums: dict[str, float] = {}
    for row, figure, total, weight in own:
        for key, value in ((f"{figure}:0:{row}", total), (f"{figure}:1:{row}", weight)):
            sums[key] = sums.get(key, 0.0) + value

    means: dict[str, Mean] = {}
    for key, value in sorted(context.peers.all_reduce_dict(sums).items()):
        figure, side, index = key.split(":")
        if figure not in means:
            means[figure] = Mean(np.zeros(rows), np.zeros(rows))
        means[figure][int(side)][int(index)] = value
    return means


def held_out_metrics(sets: Sequence[SetScores], finish: Callable[[Figures], Figures] = dict) -> dict[str, float]:
    """Return the metrics of all sets. `finish` adds the figures that follow from others.

    Plain `eval/` is about `data.eval`, or where there is none, about the rows of all sets together.
    """
    if sets and sets[0].held_out.name is not None:
        sets = [_pooled(sets), *sets]
    metrics = {}
    for scores in sets:
        held_out = scores.held_out
        values = np.array(held_out.values, object)
        rows_by_value: dict[str | None, np.ndarray] = {None: np.arange(len(held_out.rows))}
        rows_by_value |= {value: np.flatnonzero(values == value) for value in sorted(set(held_out.values))}
        for value, rows in rows_by_value.items():
            for figure, number in finish(_figures(scores, rows)).items():
                metrics[str(MetricName(held_out.name, value, figure))] = number
    return metrics


def _figures(scores: SetScores, rows: np.ndarray) -> Figures:
    figures = {}
    for name, mean in scores.means.items():
        estimate = mean.estimate(rows)
        if estimate:
            figures[name], error = estimate
            if error is not None:
                figures[name + STDERR] = error
    return figures | {name: int(counts[rows].sum()) for name, counts in scores.counts.items()}


def _pooled(sets: Sequence[SetScores]) -> SetScores:
    """Return the sets as one. It has the figures that all of them have, and every part of the reward."""
    rows = [row for scores in sets for row in scores.held_out.rows]
    values = [value for scores in sets for value in scores.held_out.values]
    means = {}
    for name in dict.fromkeys(name for scores in sets for name in scores.means):
        if name.startswith("parts/") or all(name in scores.means for scores in sets):
            each = [scores.means.get(name) or Mean(*np.zeros((2, len(scores.held_out.rows)))) for scores in sets]
            means[name] = Mean(*np.concatenate(each, axis=1))
    shared_counts = [name for name in sets[0].counts if all(name in scores.counts for scores in sets)]
    counts = {name: np.concatenate([scores.counts[name] for scores in sets]) for name in shared_counts}
    return SetScores(HeldOutSet(None, rows, values), means, counts)


def _read_values(context: Context, table: Mixture[T], column: str) -> list[str]:
    return context.peers.run_on_main_process(lambda: [_value(row, column) for row in table.source_rows()])


def _value(row: Row, column: str) -> str:
    """Return the row's value in the column, which may lie within a map, as text for a metric's name."""
    value = row.columns.get(column)
    if value is None:
        value = row.columns
        for name in column.split("."):
            value = value.get(name) if isinstance(value, dict) else None
    if is_missing(value) or value == "":
        raise ConfigError(
            f"{row.origin} has no value in eval.by={column}; its columns are {list(row.columns)}. "
            "Give every held-out row one, or name another column."
        )
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if isinstance(value, list | dict) or len(text) > MAX_VALUE_CHARACTERS or not text.isprintable():
        raise ConfigError(
            f"{row.origin} has a value in eval.by={column} that cannot be part of a metric's name. "
            f"Choose a column of numbers, or of text with one line of up to {MAX_VALUE_CHARACTERS} characters."
        )
    return text
