"""Where things are in a run's folder, for launchers and workers alike."""

import re
from pathlib import Path


def logs_dir(folder: Path) -> Path:
    return folder / "logs"


def checkpoint_dir(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    """Return the steps of a run's checkpoints, the oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (folder / "checkpoints").glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def rank_log(folder: Path, rank: int) -> Path:
    return logs_dir(folder) / f"rank-{rank}.log"


def command_log(folder: Path) -> Path:
    return logs_dir(folder) / "commands.log"


def write_atomically(path: Path, text: str) -> None:
    """Write the file so that no reader finds a half of it, even if the writer is killed."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)
