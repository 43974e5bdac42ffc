"""resumes.json: after which steps a run was resumed, and which keys changed each time."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainers.config.schema import Config, find_key
from trainers.config.secrets.detection import HIDDEN, VARIABLE_MAPS
from trainers.config.secrets.redaction import hide, is_marked
from trainers.config.secrets.scrubbing import scrub
from trainers.config.stored import flatten, to_dict
from trainers.run import changes, run_folder
from trainers.run.checkpoint_record import Record
from trainers.run.run_files import write_atomically

log = logging.getLogger(__name__)

FILE = "resumes.json"

_BUILT_IN_PREFIXES = ("trainers.", "launchers.")  # of the names of our own classes
_VARIABLES = tuple(f"hw.{name}" for name in VARIABLE_MAPS)


class Resume(NamedTuple):
    """One start from a checkpoint."""

    step: int
    changes: dict[str, list[Any]]  # Each key has its old and its new value. They are equal if a file was edited.

    def describe(self) -> str:
        """Return a line for each change."""
        lines = []
        for key, (was, now) in self.changes.items():
            if changes.is_among(key, _VARIABLES):
                lines.append(key)
            elif was == now:
                lines.append(f"the content of {key}")
            else:
                lines.append(f"{key}: {value_text(was)} \N{RIGHTWARDS ARROW} {value_text(now)}")
        return "\n".join(lines) or "nothing"


def read_resumes(folder: Path) -> list[Resume]:
    """Return the resumes in their order. Earlier releases recorded none."""
    try:
        return [Resume(**entry) for entry in json.loads((folder / FILE).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def report_resume(config: Config, record: Record, since_checkpoint: Sequence[str]) -> None:
    """Tell how a start from the checkpoint with this record differs from the last one, and keep that for the report.

    Only `since_checkpoint` knows of files that were edited.
    """
    stored, _ = hide(run_folder.stored_config(config.folder))
    previous = dict(flatten(stored))
    current = dict(flatten(to_dict(config)))

    changed = []
    for key, value in current.items():
        # A key that a later release has added is no change, and the name of a built-in part says what its class does.
        if key in previous and changes.differ(previous[key], value) and not str(value).startswith(_BUILT_IN_PREFIXES):
            changed.append(key)
    if previous:
        changed += sorted(filter(_is_map_entry, previous.keys() ^ current.keys()))
    for key in since_checkpoint:
        if key not in changed:  # The last start has changed it too, and saved no checkpoint.
            changed.append(key)
            previous[key] = record["settings"].get(key)
    _record(config.folder, record["step"], changed, previous, current)
    if changed:
        log.info(f"Changed since the last start: {changes.describe(changed, previous, current)}.")

    lost_secrets = []
    for key, value in previous.items():
        variable = key.rpartition(".")[2]
        if key.startswith("hw.") and is_marked(value) and key not in current and variable not in os.environ:
            lost_secrets.append(key)
    if lost_secrets:
        log.warning(f"The last start had a hidden value for {', '.join(lost_secrets)}. If it is needed, type it again.")


def value_text(value: Any) -> str:
    """Return a key's value as the command line would have it."""
    return scrub(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _record(folder: Path, step: int, keys: Sequence[str], was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Add this start. Those after `step` go, since their steps are taken again."""
    changed = {}
    for key in keys:
        is_variable = changes.is_among(key, _VARIABLES)  # Any variable may hold a secret, and the report is shared.
        changed[key] = [HIDDEN, HIDDEN] if is_variable else [was.get(key), now.get(key)]
    resumes = [resume for resume in read_resumes(folder) if resume.step <= step]
    resumes.append(Resume(step, changed))
    write_atomically(folder / FILE, json.dumps([resume._asdict() for resume in resumes], indent=2) + "\n")


def _is_map_entry(key: str) -> bool:
    declared = find_key(key)
    return bool(declared and declared.is_map)
