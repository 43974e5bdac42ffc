"""What a page shows of a single run."""

import time
from collections.abc import Sequence
from typing import Any

import yaml

from trainers.config.schema import DataConfig
from trainers.reporting.base import Metrics
from trainers.reporting.curves import HEADLINE_METRICS, charts_of
from trainers.reporting.history import format_value
from trainers.reporting.page import Grid
from trainers.reporting.phases import phases_of
from trainers.reporting.run_view import RunView
from trainers.reporting.samples import stored_samples
from trainers.reporting.scores import score_rows
from trainers.reporting.turned_rows import SavedEvaluation, Turns


def run_content(run: RunView) -> dict[str, Any]:
    """Return the page's sections, by their names in the template."""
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
        "samples": stored_samples(run.folder),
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
