"""report.html, for a run as it goes on or for a sweep.

`python -m trainers.reporting.report FOLDER` draws it for a run whose first rank could not.
"""

import dataclasses
import json
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trainers.config.schema import DataConfig
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.curves import HEADLINE_METRICS, charts_of
from trainers.reporting.history import format_value
from trainers.reporting.page import Grid, write_page
from trainers.reporting.phases import phases_of
from trainers.reporting.run_view import RunView
from trainers.reporting.scores import score_rows
from trainers.reporting.turned_rows import SavedEvaluation, Turns
from trainers.run import run_files, run_folder

log = logging.getLogger(__name__)

MIN_PAUSE_SECONDS = 10.0  # between two drawings
PAUSE_PER_SECOND_DRAWN = 500  # So drawing takes a bounded share of the run's time, however long its history is.

Samples = Mapping[int, Sequence[Example]]  # by step


class Report(Sink):
    """Rewrites the report as the run goes on, and when it ends, however it does."""

    def __init__(self, folder: Path, history: Sequence[Metrics], resumed: int | None) -> None:
        """`history` has the rows of the metrics, and gains each step's before this sink hears of that."""
        self._folder = folder
        self._history = history
        self._samples = {}  # of the first step that has any, and of the last
        if resumed is not None:
            self._samples = {step: examples for step, examples in _stored_samples(folder).items() if step <= resumed}
        self._has_drawn = False
        self._has_news = True
        self._next_drawing = 0.0

    def progress(self, what: str, done: int, total: int) -> None:
        self._draw_if_due()  # The step before may have ended during a pause, and this one may take long.

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        if not examples:
            return
        if len(self._samples) == 2:
            self._samples.popitem()
        self._samples[step] = examples

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        self._has_news = True
        self._draw_if_due()

    def close(self, status: str) -> None:
        # A finished run that is started again keeps its report.
        if status == "finished" and not self._has_drawn and self._is_up_to_date():
            return
        self._draw()

    def _draw_if_due(self) -> None:
        start = time.monotonic()
        if not self._has_news or start < self._next_drawing:
            return
        try:
            self._draw()
        except OSError as error:  # Training goes on without it.
            log.warning(f"report.html could not be rewritten ({error.strerror}).")
        end = time.monotonic()
        self._has_news = False
        self._next_drawing = end + max(MIN_PAUSE_SECONDS, PAUSE_PER_SECOND_DRAWN * (end - start))

    def _draw(self) -> None:
        if not self._has_drawn and (self._folder / "final").exists():  # That report is the exported model's.
            run_folder.set_aside(self._folder, "report", [self._folder / "report.html"])
        self._has_drawn = True
        _store_samples(self._folder, self._samples)
        write_run(self._folder, self._history)

    def _is_up_to_date(self) -> bool:
        report = self._folder / "report.html"
        config = self._folder / "config.yaml"
        return report.exists() and report.stat().st_mtime_ns > config.stat().st_mtime_ns


def write_run(folder: Path, rows: Sequence[Metrics] | None = None) -> None:
    """Draw a run from its folder."""
    run = RunView.read(folder, rows)
    if not run:
        return
    content = run_content(run)
    quotes_rows = content["samples"] or content["turns"]
    sources = run.quoting_folders() if quotes_rows else []
    write_page(folder / "report.html", "run", sources, is_live=run.status == "running", **content)


def write_sweep(folder: Path, table: Sequence[Sequence[str]]) -> Path:
    """Draw a sweep, and return the file. `table` has a header, and then a row for each job, with its number second."""
    jobs = [RunView.read(folder / row[1]) for row in table[1:]]
    path = folder / "report.html"
    write_page(path, "sweep", title=folder.name, table=table, charts=charts_of(jobs))
    return path


def run_content(run: RunView) -> dict[str, Any]:
    """Return what a page shows of a single run."""
    evaluations = run.evaluations()
    first_and_last = evaluations[:1] + evaluations[1:][-1:]
    score_header = ["", *(f"step {row['step']}" for row in first_and_last)]
    resumes = [[str(resume.step), resume.describe()] for resume in run.resumes]

    turns = []
    steps = run.steps_with_responses()
    if len(steps) > 1:
        before, after = (SavedEvaluation(f"step {step}", run.folder, step) for step in (steps[0], steps[-1]))
        turns.append(Turns.between(before, after))
    return {
        "title": run.folder.resolve().name,
        "facts": _facts(run),
        "grids": [
            Grid("Resumes", ["after step", "changed"], resumes),
            Grid("Held-out scores", score_header, score_rows(first_and_last, run.set_names)),
        ],
        "charts": charts_of([run]),
        "times": phases_of(run.rows),
        "turns": turns,
        "samples": _stored_samples(run.folder),
        "config": yaml.safe_dump(run.config, sort_keys=False),
    }


def _facts(run: RunView) -> dict[str, str]:
    """Return the table at the top of the page, which leaves out the entries that are empty."""
    config = run.config
    facts = {
        "algorithm": config["algo"]["name"],
        "model": config["model"]["path"],
        "status": run.status,
        "steps": str(run.last_step),
    }
    if run.status == "running":
        facts["status"] += time.strftime(", as of %Y-%m-%d %H:%M:%S %Z")
    skipped_updates = sum(row.get("skipped_updates", 0) for row in run.rows)
    if skipped_updates:
        facts["skipped updates"] = f"{skipped_updates:.0f}"
    rows = run.comparable_rows
    for name in HEADLINE_METRICS:
        facts[name] = _first_to_last(name, rows)
    if DataConfig(train=config["data"]["train"], eval=config["data"]["eval"]).evaluates_on_train:
        facts["evaluated on"] = "the training data"
    if run.measure_changes:
        steps = ", ".join(map(str, run.measure_changes))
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


def _samples_file(folder: Path) -> Path:
    """Return where the responses that the report shows are kept, so that another process can draw them too."""
    return run_files.logs_dir(folder) / "examples.json"


def _store_samples(folder: Path, samples: Samples) -> None:
    path = _samples_file(folder)
    if samples or path.exists():  # That of an earlier run in this folder must go.
        plain = {step: [dataclasses.asdict(example) for example in examples] for step, examples in samples.items()}
        run_files.write_atomically(path, json.dumps(plain, default=str))


def _stored_samples(folder: Path) -> dict[int, Sequence[Example]]:
    try:
        stored = json.loads(_samples_file(folder).read_bytes())
        return {int(step): [Example(**fields) for fields in examples] for step, examples in stored.items()}
    except (OSError, ValueError, TypeError):
        return {}


if __name__ == "__main__":
    write_run(Path(sys.argv[1]))
