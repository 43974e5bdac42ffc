"""`report RUN...`: one page that sets runs side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import KEYS, Config
from trainers.config.schema.needs import with_needs
from trainers.config.stored import flatten, to_dict
from trainers.reporting.curves import charts_of
from trainers.reporting.page import Grid, is_page, write_page
from trainers.reporting.resumes import value_text
from trainers.reporting.run_page import run_content
from trainers.reporting.run_view import RunView
from trainers.reporting.scores import score_rows
from trainers.reporting.turned_rows import SavedEvaluation, Turns
from trainers.run import changes

DEFAULT_FILE = "comparison.html"  # in the working folder

_KIND = "comparison"
_NEVER_SHOWN = ("output_dir", "algo.kind", "algo.needs")  # The first always differs. The others follow from `algo`.

Runs = Mapping[str, RunView]  # by their names on the page


def write_report(runs: Sequence[Path], to: Path | None) -> Path:
    """Draw the runs, finished or not, and return the file. The first is the one that the others are compared with."""
    named = _read_runs(runs)
    path = _choose_file(to)
    first, *others = named.values()
    try:
        content = _content(named) if others else run_content(first)
        quotes_rows = content.get("samples") or content["turns"]
        sources = [run.folder / "config.yaml" for run in named.values()]
        if quotes_rows:
            sources += [folder for run in named.values() for folder in run.quoting_folders()]
        path.parent.mkdir(parents=True, exist_ok=True)
        write_page(path, _KIND, sources, **content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another file with to=FILE.") from None
    return path


def _read_runs(folders: Sequence[Path]) -> Runs:
    if not folders:
        raise ConfigError("`report` needs the folder of a run, as in `report outputs/a outputs/b`.")
    runs: dict[Path, RunView] = {}
    for given in folders:
        folder = given.expanduser().resolve()
        if folder in runs:
            raise ConfigError(f"{given} is named twice. Give each run once.")
        try:
            run = RunView.read(folder)
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not run:
            raise _no_run(given, folder)
        runs[folder] = run
    return dict(zip(_short_names(list(runs)), runs.values(), strict=True))


def _no_run(given: Path, folder: Path) -> ConfigError:
    if not folder.is_dir():
        return ConfigError(f"{given} is no folder. Give the output_dir of a run.")
    if any(folder.glob("*/config.yaml")):
        return ConfigError(f"{given} is not a run's folder, but has runs within it. Give those, as in {given}/*/.")
    return ConfigError(f"{given} is not a run's folder: it has no run's config.yaml that can be read.")


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Return as many of the paths' last parts as tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _choose_file(to: Path | None) -> Path:
    """Return the file to write. A run's own report is not ours to replace, since it may be all that has its samples."""
    path = (to or Path(DEFAULT_FILE)).expanduser()
    if path.is_dir():
        raise ConfigError(f"to={path} is a folder. Give a file, such as to={path / DEFAULT_FILE}.")
    try:
        is_free = not path.is_symlink() and (not path.exists() or is_page(path, _KIND))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Choose another file with to=FILE.") from None
    if not is_free:
        raise ConfigError(f"{path} exists, and `report` did not write it. Choose another file with to=FILE.")
    return path


def _content(runs: Runs) -> dict[str, Any]:
    table = [["run", "algorithm", "model", "status", "steps"]]
    resumes = []
    for name, run in runs.items():
        table.append([name, run.config["algo"]["name"], run.config["model"]["path"], run.status, str(run.last_step)])
        resumes += [[name, str(resume.step), resume.describe()] for resume in run.resumes]

    differences = _differing_keys(runs)
    of_results = [row for row in differences if not changes.is_among(row[0], changes.PLACEMENT)]
    of_placement = [row for row in differences if row not in of_results]
    header = ["key", *runs]
    sameness = "" if of_results else "No key that bears on the results differs."
    return {
        "title": ", ".join(runs) if len(runs) <= 3 else f"{len(runs)} runs",
        "table": table,
        "grids": [
            Grid("Keys that differ", header, of_results, sameness, is_by_run=True),
            Grid("Keys that differ, and change no result", header, of_placement, is_by_run=True),
            Grid("Resumes", ["run", "after step", "changed"], resumes),
            _last_scores(runs, [key for key, *_ in of_results]),
        ],
        "charts": charts_of(list(runs.values())),
        "turns": _turns(runs),
    }


def _differing_keys(runs: Runs) -> list[list[str]]:
    """Return each key that differs, followed by its value in each run."""
    defaults = dict(flatten(to_dict(Config())))
    settings = [with_needs(dict(flatten(run.config))) for run in runs.values()]
    rows = []
    for key in dict.fromkeys(key for one in settings for key in one):
        if changes.is_among(key, _NEVER_SHOWN):
            continue
        # A key that a run's release lacked was at its default there, or else says nothing of that run.
        values = [one.get(key, defaults.get(key)) for one in settings]
        is_unknown_to_some = key in KEYS and any(key not in one for one in settings)
        if is_unknown_to_some and changes.is_among(key, changes.PLACEMENT):
            continue
        if any(value != values[0] for value in values):
            rows.append([key, *map(value_text, values)])
    return rows


def _last_scores(runs: Runs, differing_keys: Sequence[str]) -> Grid:
    header = [""]
    evaluations = []
    for name, run in runs.items():
        last = (run.evaluations() or [{}])[-1]
        header.append(f"{name}, step {last['step']}" if last else name)
        evaluations.append(last)
    rows = score_rows(evaluations, {name for run in runs.values() for name in run.set_names})

    of_training = ["algo.overlong_buffer"]
    if all(run.config.get("eval", {}).get("reward") for run in runs.values()):
        of_training.append("reward")
    measures = [key for key in differing_keys if changes.is_among(key, changes.MEASURE)]
    measures = [key for key in measures if not changes.is_among(key, of_training)]
    note = ""
    if measures and sum(map(bool, evaluations)) > 1:
        note = f"The runs differ in {', '.join(measures)}, so a score may not mean the same in each."
    return Grid("Held-out scores", header, rows, note, is_by_run=True)


def _turns(runs: Runs) -> list[Turns]:
    """Compare the last saved responses of each run with those of the first run that has any."""
    saved = []
    without = []
    for name, run in runs.items():
        steps = run.steps_with_responses()
        if steps:
            saved.append(SavedEvaluation(f"{name}, step {steps[-1]}", run.folder, steps[-1]))
        else:
            without.append(name)
    if not saved:
        return []
    turns = [Turns.between(saved[0], other) for other in saved[1:]]
    return turns + [Turns(saved[0].label, name, f"{name} has saved no held-out responses.") for name in without]
