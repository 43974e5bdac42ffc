"""Which metrics a page draws, and their lines."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from trainers.config.eval_metrics import STDERR, MetricName
from trainers.reporting.base import Metrics
from trainers.reporting.chart import Chart, Line, Mark
from trainers.reporting.run_view import RunView

HEADLINE_METRICS = ("eval/accuracy", "eval/reward", "eval/loss", "eval/margin", "eval/kl", "eval/tool_use")
CHARTED_METRICS = (
    "sampling/score",
    "reward/mean",
    "distill/kl",
    "preference/accuracy",
    "preference/margin",
    "preference/chosen_reward",
    "preference/rejected_reward",
    "preference/reference_point",
    "loss",
    "z_loss",
    "grad_norm",
    "lr",
    "response_length/mean",
    "tools/use",
    "tools/failures",
    "rollout/turns",
    "rollout/staleness",
    "actor/entropy",
    "actor/kl_loss",
    "critic/vf_loss",
    "sampling/kept_fraction",
    "e2e_tps",
    "mfu",
    "memory/peak_gib",
)
SCORE_PREFIXES = ("eval/", "reward/", "sampling/score")  # of the metrics that a resume can give another meaning

_PART_OR_SOURCE = re.compile(r"reward/parts/.+|(eval/)?sources/.+/loss")


def charts_of(runs: Sequence[RunView | None]) -> list[Chart]:
    """Return a chart for each metric that shows something new. Each run has the colour of its place in the list."""
    present = {colour: run for colour, run in enumerate(runs) if run}
    names = dict.fromkeys(name for run in present.values() for name in metric_names(run.rows))
    set_names = {name for run in present.values() for name in run.set_names}
    of_sets = [name for name in names if _is_headline_of_set(name, set_names)]
    further = [name for name in names if _PART_OR_SOURCE.fullmatch(name)]
    marks = [Mark(resume.step, colour) for colour, run in present.items() for resume in run.resumes]

    charts = []
    drawn: dict[str | None, list[list[Line]]] = defaultdict(list)  # by set, since two sets may score alike by chance
    for name in dict.fromkeys([*HEADLINE_METRICS, *of_sets, *CHARTED_METRICS, *further]):
        if name not in names:
            continue
        lines = [line for colour, run in present.items() for line in _lines(name, run, colour)]
        alike = drawn[MetricName.parse(name, set_names).set_name]
        is_all_zero = not any(value for line in lines for _, value in line.points)
        if is_all_zero or lines in alike:  # A reward of 0 or 1 is the accuracy once more.
            continue
        alike.append(lines)
        charts.append(Chart.of(_title(name, present.values()), lines, marks))
    return charts


def metric_names(rows: Sequence[Metrics]) -> list[str]:
    """Return the names that any of the rows has, in the order in which they first appear."""
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _is_headline_of_set(name: str, set_names: Collection[str]) -> bool:
    parsed = MetricName.parse(name, set_names)
    is_of_whole_set = name.startswith("eval/") and parsed.set_name is not None and parsed.value is None
    return is_of_whole_set and f"eval/{parsed.figure}" in HEADLINE_METRICS


def _lines(name: str, run: RunView, colour: int) -> list[Line]:
    """Return the run's line, in several parts if a stroke would otherwise join two measures."""
    measured = [row for row in run.rows if name in row and math.isfinite(row[name])]
    breaks = run.measure_changes if name.startswith(SCORE_PREFIXES) else []
    lines = []
    for start, end in itertools.pairwise([-1, *breaks, math.inf]):
        rows = [row for row in measured if start < row["step"] <= end]
        errors = [row.get(name + STDERR, math.nan) for row in rows] if name.startswith("eval/") else []
        if rows:
            points = [(row["step"], row[name]) for row in rows]
            lines.append(Line(points, colour, errors if all(map(math.isfinite, errors)) else []))
    return lines


def _title(name: str, runs: Collection[RunView]) -> str:
    nan_steps = [row["step"] for run in runs for row in run.rows if name in row and not math.isfinite(row[name])]
    return f"{name} (NaN at step {min(nan_steps)})" if nan_steps else name
