"""resumes.json: after which steps a run was resumed, and which keys changed each time."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainers.config.secrets.detection import HIDDEN, VARIABLE_MAPS
from trainers.config.secrets.scrubbing import scrub
from trainers.run import changes
from trainers.run.run_files import write_atomically

FILE = "resumes.json"

_VARIABLES = tuple(f"hw.{name}" for name in VARIABLE_MAPS)


class Resume(NamedTuple):
    """One start from a checkpoint."""

    step: int
    changes: dict[str, list[Any]]  # Each key has its old and its new value. They are equal if a file was edited.

    def describe(self) -> list[str]:
        """Return a line for each change."""
        lines = []
        for key, (was, now) in self.changes.items():
            if changes.is_among(key, _VARIABLES):
                lines.append(key)
            elif was == now:
                lines.append(f"the content of {key}")
            else:
                lines.append(f"{key}: {value_text(was)} \N{RIGHTWARDS ARROW} {value_text(now)}")
        return lines


def read_resumes(folder: Path) -> list[Resume]:
    """Return the resumes in their order. Earlier releases recorded none."""
    try:
        return [Resume(**entry) for entry in json.loads((folder / FILE).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def record_resume(folder: Path, step: int, keys: Sequence[str], was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Add this start. Those after `step` go, since their steps are taken again."""
    changed = {}
    for key in keys:
        is_variable = changes.is_among(key, _VARIABLES)  # Any variable may hold a secret, and the report is shared.
        changed[key] = [HIDDEN, HIDDEN] if is_variable else [was.get(key), now.get(key)]
    resumes = [resume for resume in read_resumes(folder) if resume.step <= step]
    resumes.append(Resume(step, changed))
    write_atomically(folder / FILE, json.dumps([resume._asdict() for resume in resumes], indent=2) + "\n")


def value_text(value: Any) -> str:
    """Return a key's value as the command line would have it."""
    return scrub(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
