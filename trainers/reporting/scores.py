"""Held-out scores as text, each with its standard error."""

import math
from collections.abc import Collection, Mapping, Sequence

from trainers.config.eval_metrics import STDERR, MetricName
from trainers.reporting.base import Metrics
from trainers.reporting.curves import HEADLINE_METRICS, metric_names
from trainers.reporting.history import format_value


def with_error(metrics: Mapping[str, float], name: str, spec: str = ".4g", error_spec: str = ".2g") -> str:
    """Return a metric's value, and its standard error if it has one. It is empty if the metric is missing."""
    if name not in metrics:
        return ""
    text = format_value(metrics[name], spec)
    error = metrics.get(name + STDERR, math.nan)
    return f"{text} \N{PLUS-MINUS SIGN} {error:{error_spec}}" if math.isfinite(error) else text


def score_rows(evaluations: Sequence[Metrics], set_names: Collection[str]) -> list[list[str]]:
    """Return a row for each held-out metric, with its value in each evaluation. A column's values get the main ones."""
    rows = []
    for name in metric_names(evaluations):
        if not name.startswith("eval/") or name.endswith(STDERR):
            continue
        parsed = MetricName.parse(name, set_names)
        if parsed.value is not None and f"eval/{parsed.figure}" not in HEADLINE_METRICS:
            continue
        values = [evaluation.get(name) for evaluation in evaluations]
        accuracies = [evaluation.get(str(parsed._replace(figure="accuracy"))) for evaluation in evaluations]
        is_accuracy_again = parsed.figure.startswith(("reward", "avg@", "best@")) and values == accuracies
        has_no_failure = parsed.figure == "failures" and not any(values)
        if not (is_accuracy_again or has_no_failure):
            rows.append([name.removeprefix("eval/"), *(with_error(evaluation, name) for evaluation in evaluations)])
    return rows
