"""report.html: one file with no script and no link, for a run or for a sweep."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from trainers.config.secrets import permissions, redaction
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.chart import COLOURS, Chart, Line
from trainers.reporting.history import as_text, comparable, read_history
from trainers.run import run_files, run_folder

CURVES = (
    *("eval/accuracy", "eval/reward", "eval/loss", "sampling/score", "reward/mean", "loss", "grad_norm", "lr"),
    *("response_length/mean", "actor/entropy", "actor/kl_loss", "critic/vf_loss", "sampling/kept_fraction"),
    *("e2e_tps", "mfu", "memory/peak_gib"),
)
SCORES = ("eval/", "reward/", "sampling/score")  # how the names begin of those that a resume can give another meaning
OVERLAPPING = ("timing/all", "timing/idle", "timing/reward/")  # how the names begin of those that overlap the others


class Report(Sink):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._samples: dict[int, Sequence[Example]] = {}  # of the first step that has any, and of the last

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        if examples:
            self._samples = dict([*self._samples.items()][:1]) | {step: examples}

    def close(self, status: str) -> None:
        if (
            status == "finished"
            and not self._samples
            and _is_newer(self._folder / "report.html", self._folder / "config.yaml")
        ):
            return  # a finished run was started again, and has no samples to show this time
        write_run(self._folder, self._samples)


def write_run(folder: Path, samples: Mapping[int, Sequence[Example]] | None = None) -> None:
    """Draw a run from its folder. Only its own first rank has responses to show."""
    config, summary = run_folder.stored_config(folder), run_folder.stored_summary(folder)
    if not (config and summary):
        return
    rows, measure_changes = read_history(folder), summary.get("measure_changes", [])
    facts = {"algorithm": config["algo"]["name"], "model": config["model"]["path"], "status": summary["status"]}
    facts["steps"] = str(rows[-1]["step"] if rows else 0)
    if skipped := sum(row.get("skipped_updates", 0) for row in rows):
        facts["skipped updates"] = f"{skipped:.0f}"
    for name in CURVES[:3]:
        held_out = [row for row in comparable(rows, measure_changes) if name in row]
        ends = held_out[:1] + held_out[1:][-1:]
        texts = [as_text(row[name], ".4g") for row in ends]
        facts[name] = " \N{RIGHTWARDS ARROW} ".join(texts)
        if ends and ends[-1] is not rows[-1]:
            facts[name] += f", at step {ends[-1]['step']}"
    if config["data"]["eval"] and config["data"]["eval"] == config["data"]["train"]:
        facts["evaluated on"] = "the training data"
    if measure_changes:
        steps = ", ".join(map(str, measure_changes))
        facts["scores"] = (
            f"The reward or the held-out data changed after step {steps}. Scores across that do not compare."
        )
    charts = _charts([rows], measure_changes)
    shown = yaml.safe_dump(redaction.shareable(config), sort_keys=False)
    if samples:
        (folder / "report.html").touch()
        permissions.restrict(folder / "report.html", [run_files.logs_dir(folder)])  # Both quote rows.
    _write(folder / "report.html", facts=facts, charts=charts, times=_times(rows), samples=samples, config=shown)


def write_sweep(folder: Path, table: Sequence[Sequence[str]]) -> Path:
    """`table` has a header, and then a row for each job, with its number second."""
    _write(folder / "report.html", table=table, charts=_charts([read_history(folder / row[1]) for row in table[1:]]))
    return folder / "report.html"


def _is_newer(path: Path, other: Path) -> bool:
    return path.exists() and path.stat().st_mtime_ns > other.stat().st_mtime_ns


def _charts(runs: Sequence[Sequence[Metrics]], measure_changes: Sequence[int] = ()) -> list[Chart]:
    parts = dict.fromkeys(name for rows in runs for row in rows for name in row if name.startswith("reward/parts/"))
    charts, shown = [], []
    for name in (*CURVES, *parts):
        lines: list[Line] = [[(row["step"], row[name]) for row in rows if name in row] for rows in runs]
        broken_at = [step for line in lines for step, value in line if not math.isfinite(value)]
        lines = [[point for point in line if math.isfinite(point[1])] for line in lines]
        if name.startswith(SCORES) and measure_changes:
            lines = _cut(lines[0], measure_changes)
        if any(value for line in lines for _, value in line) and lines not in shown:  # as a reward of 0 or 1 would be
            shown.append(lines)
            charts.append(Chart.of(f"{name} (NaN at step {min(broken_at)})" if broken_at else name, lines))
    return charts


def _cut(line: Line, steps: Sequence[int]) -> list[Line]:
    """Return the parts of a line that lie between these steps, so that no stroke joins two measures."""
    edges = itertools.pairwise([-1, *steps, math.inf])
    return [[point for point in line if start < point[0] <= end] for start, end in edges]


def _times(rows: Sequence[Metrics]) -> list[tuple[str, float, float]]:
    """Each phase with its seconds in a mean step, and its share of that."""
    if not (steps := [row for row in rows if "timing/all" in row]):
        return []
    names = dict.fromkeys(
        name for row in steps for name in row if name.startswith("timing/") and not name.startswith(OVERLAPPING)
    )
    seconds = {name.removeprefix("timing/"): fmean(row.get(name, 0.0) for row in steps) for name in names}
    whole = fmean(row["timing/all"] for row in steps)
    seconds["other"] = max(0.0, whole - math.fsum(seconds.values()))
    return [
        (name, time, time / whole)
        for name, time in sorted(seconds.items(), key=lambda item: -item[1])
        if time > whole / 200
    ]


def _write(path: Path, **content: Any) -> None:
    source = Path(__file__).with_name("report.html").read_text()
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(title=path.parent.name, colours=COLOURS, **content)
    )
    path.write_text(page, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    write_run(Path(sys.argv[1]))
