"""A folder only gains: whatever command is run on it, no result and no file of the user's is lost.

A folder that is no run's is refused if it has anything under a name that a run writes. In a run's own folder, what
would be replaced moves to `earlier/`. A result is deleted only where the run has passed it: the checkpoints beyond
`checkpoint.keep`, an unfinished step, and a best model that has been beaten.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from trainers.config.errors import ConfigError
from trainers.config.keys import Names
from trainers.config.schema import find_key

log = logging.getLogger(__name__)

EARLIER = "earlier"
SCRATCH = ".partial"  # An empty folder is filled under this name within it, which a kill may leave behind.
RESULTS = (
    *("config.yaml", "metrics.jsonl", "summary.json", "commits.json", "resumes.json", "report.html"),
    *("final", "best", "rollouts", "eval"),
)
LOGGERS = ("tb", "wandb")  # These only add files, so a folder of the user's may have them.
_INPUTS_IN_MAPS = ("path", ".tokenizer", ".init", ".weights", ".chat_template")  # the ends of users' own keys


def require_own(folder: Path) -> None:
    """Raise ConfigError if a run in this folder would write over what is not a run's."""
    if is_run(folder):
        return
    taken = [name for name in (*RESULTS, "checkpoints") if _has_content(folder / name)]
    if taken:
        raise ConfigError(
            f"{folder} is not a run's folder, and a run would write over its {', '.join(taken)}. "
            "Choose another output_dir, such as a new folder within it."
        )


def require_empty(key: str, folder: Path) -> None:
    """Raise ConfigError unless the folder that `key` names is new or empty, and can be written."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(f"{key}={folder} cannot be filled, since {nearest} is no writable folder. Choose another.")
    if nearest == folder and any(path.name != SCRATCH for path in folder.iterdir()):
        raise ConfigError(f"{key}={folder} is not empty, and nothing is written over. Choose a new folder.")


def refuse_inputs_within(folder: Path, settings: Mapping[str, Any]) -> None:
    """Raise ConfigError if a run would read one of its folder's results, which it is going to set aside."""
    results = [(folder / name).resolve() for name in RESULTS if _has_content(folder / name)]
    if not results:
        return
    for key, value in settings.items():
        if not _names_an_input(key):
            continue
        for name in value if isinstance(value, list) else [value]:
            if not isinstance(name, str):
                continue
            path = Path(name).expanduser().resolve()
            if any(path.is_relative_to(result) for result in results):
                raise ConfigError(f"{key}={name} is a result of {folder}. To start from it, choose another output_dir.")


def set_aside_results(folder: Path) -> None:
    """Make room for a run that starts from its first step."""
    if not any(_has_content(folder / name) for name in RESULTS):
        return
    place = set_aside(folder, "run", [folder / name for name in (*RESULTS, *LOGGERS)])
    log.warning(f"{folder} had results, which this start does not go on from. They are now in {place}.")


def set_aside(folder: Path, label: str, paths: Iterable[Path]) -> Path:
    """Move those of the folder's files that exist to a new folder within `earlier/`, and return that."""
    place = unused(folder / EARLIER / label)
    for path in paths:
        is_broken_link = path.is_symlink() and not path.exists()
        if _has_content(path) or is_broken_link:
            target = place / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)  # checkpoints/ may be on another disk.
    return place


def unused(path: Path) -> Path:
    """Return the path, or if that is taken, the first of `PATH.2`, `PATH.3` and so on that is free."""
    candidate = path
    number = 1
    while candidate.exists() or candidate.is_symlink():
        number += 1
        candidate = path.with_name(f"{path.name}.{number}")
    return candidate


def stored_config(folder: Path) -> dict[str, Any]:
    """Return the config of the folder's last start. It is empty if no run has left one that can be read."""
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    is_ours = isinstance(config, dict) and {"algo", "hw", "launcher", "command", "output_dir"} <= config.keys()
    return config if is_ours else {}


def stored_summary(folder: Path) -> dict[str, Any]:
    """Return the folder's summary. It is empty if no run has left one that can be read."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    is_ours = isinstance(summary, dict) and {"status", "steps", "metrics", "versions"} <= summary.keys()
    return summary if is_ours else {}


def is_run(folder: Path) -> bool:
    """Return whether a run has left its checkpoints, its summary or its config in the folder."""
    has_checkpoint = any(folder.glob("checkpoints/*step-*/actor/weight-0.safetensors"))
    return has_checkpoint or bool(stored_summary(folder) or stored_config(folder))


def _names_an_input(key: str) -> bool:
    declared = find_key(key)
    if declared is None or declared.is_map:
        return key.endswith(_INPUTS_IN_MAPS)
    return declared.names in (Names.PATH, Names.SOURCES)


def _has_content(path: Path) -> bool:
    """Return whether it is a file, or a folder that is not empty. So checkpoints/ may be a link made in advance."""
    return any(path.iterdir()) if path.is_dir() else path.exists()
