"""A sweep's folder. Its own files replace nothing but those of an earlier sweep."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path

from launchers.sweep.ranking import Result
from trainers.config.errors import ConfigError
from trainers.config.secrets import redaction
from trainers.run import run_files

JOBS = "jobs.json"  # It has each job's settings, by its number.
_OWN_FILES = (JOBS, "ranking.csv", "report.html", "optimization_results.yaml")
_RUN_FILES = ("summary.json", "metrics.jsonl", "checkpoints")


def require_own(folder: Path) -> None:
    """Raise ConfigError if a sweep here would write over a run's results or a user's file."""
    advice = "Choose another output_dir, such as a new folder within it."
    if _holds_a_run(folder):
        raise ConfigError(f"{folder} holds a run, and a sweep needs a folder of its own. {advice}")
    taken = [name for name in _OWN_FILES if (folder / name).exists() or (folder / name).is_symlink()]
    if taken and not _known_jobs(folder):
        raise ConfigError(f"{folder} is not a sweep's folder, and a sweep would write over its {taken[0]}. {advice}")


def require_same_jobs(folder: Path, results: Sequence[Result], is_search: bool) -> None:
    """Raise ConfigError if a job, which resumes by its number, would go on from what other settings have trained."""
    known = _known_jobs(folder)
    for result in results:
        job_folder = folder / str(result.number)
        earlier = known.get(str(result.number))
        if earlier is None and _holds_a_run(job_folder):
            raise ConfigError(f"{job_folder} holds a run that is no job of this sweep. Choose another output_dir.")
        if earlier is not None and job_folder.exists() and not redaction.agree(earlier, result.settings):
            fix = "A search draws new values, so" if is_search else "Keep the sweep's order, or"
            raise ConfigError(
                f"Job {result.number} in {folder} was `{earlier}`, and would now be `{result.settings}`. "
                f"{fix} choose another output_dir."
            )


def note_jobs(folder: Path, results: Sequence[Result]) -> None:
    """Add these jobs' settings to the sweep's record of its jobs."""
    known = _known_jobs(folder) | {str(result.number): result.settings for result in results}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        run_files.write_atomically(folder / JOBS, json.dumps(known, indent=2))
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from None


def write_ranking(folder: Path, table: Sequence[Sequence[str]]) -> None:
    with (folder / "ranking.csv").open("w", newline="", errors="surrogateescape") as file:
        csv.writer(file).writerows(table)


def _holds_a_run(folder: Path) -> bool:
    """Return whether the folder has a run's files. Unlike `run_folder.is_run`, even unreadable ones count."""
    return (folder / "config.yaml").exists() and any((folder / name).exists() for name in _RUN_FILES)


def _known_jobs(folder: Path) -> dict[str, str]:
    """Return the recorded settings by job number. There are none if the file is missing, or is not a sweep's."""
    try:
        known = json.loads((folder / JOBS).read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(known, dict) or "0" not in known:
        return {}
    is_ours = all(number.isdigit() and _is_settings(settings) for number, settings in known.items())
    return known if is_ours else {}


def _is_settings(text: object) -> bool:
    return isinstance(text, str) and (not text or "=" in text)
