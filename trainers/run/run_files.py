"""Where things are in a run's folder, for launchers and workers alike."""

import re
from pathlib import Path

# Each of these folders has a file of responses for some of the steps.
HELD_OUT = "eval"
ROLLOUTS = "rollouts"
RESPONSE_FOLDERS = (HELD_OUT, ROLLOUTS)


def logs_dir(folder: Path) -> Path:
    return folder / "logs"


def checkpoint_dir(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    """Return the steps of a run's checkpoints, the oldest first."""
    return _steps_in(folder / "checkpoints", suffix="")


def responses_file(folder: Path, kind: str, step: int) -> Path:
    """Return the file of a step's responses. `kind` is one of RESPONSE_FOLDERS."""
    return folder / kind / f"step-{step}.jsonl"


def steps_with_responses(folder: Path, kind: str) -> list[int]:
    return _steps_in(folder / kind, suffix=".jsonl")


def rank_log(folder: Path, rank: int) -> Path:
    return logs_dir(folder) / f"rank-{rank}.log"


def command_log(folder: Path) -> Path:
    return logs_dir(folder) / "commands.log"


def write_atomically(path: Path, text: str) -> None:
    """Write the file so that no reader finds a half of it, even if the writer is killed."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def _steps_in(folder: Path, suffix: str) -> list[int]:
    matches = (re.fullmatch(rf"step-(\d+){re.escape(suffix)}", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)
