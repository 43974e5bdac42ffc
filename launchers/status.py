"""The status in a run's summary, where its first rank cannot write it: before it starts, and once it is killed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from launchers.folder import is_claimed
from trainers.config import run_files


def close(folder: Path, status: str) -> dict[str, Any]:
    """The run's summary. It gets `status` if its first rank has not said how it ended."""
    if _summary(folder).get("status") in ("queued", "running"):
        write(folder, status)
    return _summary(folder)


def close_from_outside(folder: Path, status: str) -> None:
    """For a process without the folder's lock. Whichever run has that will say how it ends."""
    if not is_claimed(folder):
        close(folder, status)


def write(folder: Path, status: str) -> None:
    """If an earlier start has left a summary."""
    if summary := _summary(folder):
        with contextlib.suppress(OSError):
            run_files.write_whole(folder / "summary.json", json.dumps(summary | {"status": status}, indent=2) + "\n")


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}
