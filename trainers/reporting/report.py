"""report.html: one file with no script and no link, for a run or for a sweep."""

import csv
import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.chart import COLOURS, Chart

CURVES = (
    *("eval/accuracy", "eval/reward", "eval/loss", "sampling/score", "reward/mean", "loss", "grad_norm", "lr"),
    *("response_length/mean", "actor/entropy", "actor/kl_loss", "critic/vf_loss", "sampling/kept_fraction"),
    *("e2e_tps", "mfu", "memory/peak_gib"),
)
OVERLAPPING = ("timing/all", "timing/idle")  # with the other timings


class Report(Sink):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._samples: dict[int, Sequence[Example]] = {}  # of the first step that has any, and of the last

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        if examples:
            self._samples = dict([*self._samples.items()][:1]) | {step: examples}

    def close(self, status: str) -> None:
        rows, path = _rows(self._folder), self._folder / "report.html"
        if status == "finished" and not self._samples and _is_newer(path, self._folder / "config.yaml"):
            return  # a finished run was started again, and has no samples to show this time
        config = (self._folder / "config.yaml").read_text()
        settings = yaml.safe_load(config)
        facts = {"algorithm": settings["algo"]["name"], "model": settings["model"]["path"], "status": status}
        facts["steps"] = str(rows[-1]["step"] if rows else 0)
        held_out = [row for row in rows if any(name.startswith("eval/") for name in row)]
        for name in (name for name in CURVES[:3] if held_out and name in held_out[-1]):
            facts[name] = " \N{RIGHTWARDS ARROW} ".join(
                f"{row.get(name) or 0:.4g}" for row in (held_out[0], held_out[-1])
            )
        _write(path, facts=facts, charts=_charts([rows]), times=_times(rows), samples=self._samples, config=config)


def write_sweep(folder: Path, table: Sequence[Sequence[str]]) -> Path:
    """`table` has a header, and then a row for each job, with its number second. It is also kept as ranking.csv."""
    with (folder / "ranking.csv").open("w", newline="", errors="surrogateescape") as file:
        csv.writer(file).writerows(table)
    _write(folder / "report.html", table=table, charts=_charts([_rows(folder / row[1]) for row in table[1:]]))
    return folder / "report.html"


def _is_newer(path: Path, other: Path) -> bool:
    return path.exists() and path.stat().st_mtime_ns > other.stat().st_mtime_ns


def _rows(folder: Path) -> list[Metrics]:
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.is_file() else []


def _charts(runs: Sequence[Sequence[Metrics]]) -> list[Chart]:
    parts = dict.fromkeys(name for rows in runs for row in rows for name in row if name.startswith("reward/parts/"))
    charts, shown = [], []
    for name in (*CURVES, *parts):
        lines = [[(row["step"], row[name]) for row in rows if row.get(name) is not None] for rows in runs]
        if any(value for line in lines for _, value in line) and lines not in shown:  # as a reward of 0 or 1 would be
            shown.append(lines)
            charts.append(Chart.of(name, lines))
    return charts


def _times(rows: Sequence[Metrics]) -> list[tuple[str, float, float]]:
    """Each phase with its seconds in a mean step, and its share of that."""
    if not (steps := [row for row in rows if "timing/all" in row]):
        return []
    names = dict.fromkeys(
        name for row in steps for name in row if name.startswith("timing/") and name not in OVERLAPPING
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
