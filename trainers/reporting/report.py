"""report.html: one file with no script and no link, for a run or for a sweep.

`python -m trainers.reporting.report FOLDER` draws it for a run whose first rank could not.
"""

import functools
import itertools
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2
import yaml

from trainers.config.schema import DataConfig
from trainers.config.secrets import permissions, redaction
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.chart import COLOURS, Chart, Line
from trainers.reporting.history import comparable, format_value, read_history
from trainers.run import run_files, run_folder

HEADLINE_METRICS = ("eval/accuracy", "eval/reward", "eval/loss", "eval/margin", "eval/kl", "eval/tool_use")
CHARTED_METRICS = (
    *HEADLINE_METRICS,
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
OVERLAPPING_PREFIXES = ("timing/all", "timing/idle", "timing/reward/", "timing/tools")  # of times within others
MIN_PHASE_FRACTION = 0.005  # of a step. A shorter phase is not listed.


class Phase(NamedTuple):
    """A part of a mean step."""

    name: str
    seconds: float
    fraction: float  # of the step


class Report(Sink):
    """Writes the report when the run ends, however it does."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._samples: dict[int, Sequence[Example]] = {}  # of the first step that has any, and of the last

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        if not examples:
            return
        if len(self._samples) == 2:
            self._samples.popitem()
        self._samples[step] = examples

    def close(self, status: str) -> None:
        # A finished run that is started again has no samples to show, and keeps the report that has them.
        if status == "finished" and not self._samples and self._is_up_to_date():
            return
        write_run(self._folder, self._samples)

    def _is_up_to_date(self) -> bool:
        report = self._folder / "report.html"
        config = self._folder / "config.yaml"
        return report.exists() and report.stat().st_mtime_ns > config.stat().st_mtime_ns


def write_run(folder: Path, samples: Mapping[int, Sequence[Example]] | None = None) -> None:
    """Draw a run from its folder. Only its own first rank has responses to show."""
    config = run_folder.stored_config(folder)
    summary = run_folder.stored_summary(folder)
    if not config or not summary:
        return
    rows = read_history(folder)
    measure_changes = summary.get("measure_changes", [])

    path = folder / "report.html"
    if samples:
        path.touch()
        permissions.restrict(path, [run_files.logs_dir(folder)])  # Both quote rows.
    _write_page(
        path,
        facts=_facts(config, summary["status"], rows, measure_changes),
        charts=_charts([rows], measure_changes),
        times=_phases(rows),
        samples=samples,
        config=yaml.safe_dump(redaction.shareable(config), sort_keys=False),
    )


def write_sweep(folder: Path, table: Sequence[Sequence[str]]) -> Path:
    """Draw a sweep, and return the file. `table` has a header, and then a row for each job, with its number second."""
    histories = [read_history(folder / row[1]) for row in table[1:]]
    path = folder / "report.html"
    _write_page(path, table=table, charts=_charts(histories))
    return path


def _facts(
    config: Mapping[str, Any], status: str, rows: Sequence[Metrics], measure_changes: Sequence[int]
) -> dict[str, str]:
    """Return the table at the top of the page, which leaves out the entries that are empty."""
    facts = {
        "algorithm": config["algo"]["name"],
        "model": config["model"]["path"],
        "status": status,
        "steps": str(rows[-1]["step"] if rows else 0),
    }
    skipped_updates = sum(row.get("skipped_updates", 0) for row in rows)
    if skipped_updates:
        facts["skipped updates"] = f"{skipped_updates:.0f}"
    for name in HEADLINE_METRICS:
        facts[name] = _first_to_last(name, comparable(rows, measure_changes))
    if DataConfig(train=config["data"]["train"], eval=config["data"]["eval"]).evaluates_on_train:
        facts["evaluated on"] = "the training data"
    if measure_changes:
        steps = ", ".join(map(str, measure_changes))
        facts["scores"] = (
            f"The reward or the held-out data changed after step {steps}. Scores across that do not compare."
        )
    return facts


def _first_to_last(name: str, rows: Sequence[Metrics]) -> str:
    """Return a metric's first and last values, and the step of the last unless the run ended there."""
    measured = [row for row in rows if name in row]
    if not measured:
        return ""
    text = format_value(measured[0][name], ".4g")
    if len(measured) > 1:
        text += f" \N{RIGHTWARDS ARROW} {format_value(measured[-1][name], '.4g')}"
    if measured[-1] is not rows[-1]:
        text += f", at step {measured[-1]['step']}"
    return text


def _charts(runs: Sequence[Sequence[Metrics]], measure_changes: Sequence[int] = ()) -> list[Chart]:
    """Return a chart for each metric that shows something new, with a line for each run."""
    all_rows = list(itertools.chain.from_iterable(runs))
    reward_parts = [name for name in _metric_names(all_rows) if name.startswith("reward/parts/")]
    source_losses = [name for name in _metric_names(all_rows) if re.fullmatch(r"(eval/)?sources/.+/loss", name)]
    charts = []
    drawn = []
    for name in (*CHARTED_METRICS, *reward_parts, *source_losses):
        lines = [_finite_points(name, rows) for rows in runs]
        if name.startswith(SCORE_PREFIXES) and measure_changes:
            lines = _split_at(lines[0], measure_changes)
        is_all_zero = not any(value for line in lines for _, value in line)
        if is_all_zero or lines in drawn:  # A reward of 0 or 1 is the accuracy once more.
            continue
        drawn.append(lines)
        nan_steps = [row["step"] for row in all_rows if name in row and not math.isfinite(row[name])]
        title = f"{name} (NaN at step {min(nan_steps)})" if nan_steps else name
        charts.append(Chart.of(title, lines))
    return charts


def _metric_names(rows: Sequence[Metrics]) -> list[str]:
    """Return the names that any of the rows has, in the order in which they first appear."""
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _finite_points(name: str, rows: Sequence[Metrics]) -> Line:
    return [(row["step"], row[name]) for row in rows if name in row and math.isfinite(row[name])]


def _split_at(line: Line, steps: Sequence[int]) -> list[Line]:
    """Return the parts of a line that lie between these steps, so that no stroke joins two measures."""
    parts: list[Line] = []
    for start, end in itertools.pairwise([-1, *steps, math.inf]):
        parts.append([(step, value) for step, value in line if start < step <= end])
    return parts


def _phases(rows: Sequence[Metrics]) -> list[Phase]:
    """Return the phases of a mean step, the longest first."""
    steps = [row for row in rows if "timing/all" in row]
    if not steps:
        return []
    step_seconds = fmean(row["timing/all"] for row in steps)
    seconds = {}
    for name in _metric_names(steps):
        if name.startswith("timing/") and not name.startswith(OVERLAPPING_PREFIXES):
            seconds[name.removeprefix("timing/")] = fmean(row.get(name, 0.0) for row in steps)
    seconds["other"] = max(0.0, step_seconds - math.fsum(seconds.values()))

    phases = []
    for name, phase_seconds in seconds.items():
        if phase_seconds > MIN_PHASE_FRACTION * step_seconds:
            phases.append(Phase(name, phase_seconds, phase_seconds / step_seconds))
    return sorted(phases, key=lambda phase: phase.seconds, reverse=True)


@functools.cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("report.html").read_text()
    return jinja2.Environment(autoescape=True).from_string(source)


def _write_page(path: Path, **content: Any) -> None:
    page = _template().render(title=path.parent.name, colours=COLOURS, **content)
    path.write_text(page, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    write_run(Path(sys.argv[1]))
