"""What gives saved weights, and a saved place in the data, their meaning. A resume must find it unchanged."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from trainers.config import inputs, run_files
from trainers.config.compose import to_dict
from trainers.config.errors import ConfigError
from trainers.config.schema import Config

KEYS = (
    *("algo.name", "algo.critic_path", "optim.name", "seed"),
    *(f"model.{key}" for key in ("path", "tokenizer", "shape", "config", "quantize", "module", "weights")),
    *(f"model.lora.{key}" for key in ("rank", "alpha", "targets", "init")),
    *(f"data.{key}" for key in ("source", "repo", "subset", "train", "dataset", "shuffle", "split", "system_prompt")),
)


def of(config: Config) -> dict[str, Any]:
    """As a checkpoint's record has it."""
    return {"run": values(config), "contents": contents(config)}


def values(config: Config) -> dict[str, Any]:
    whole = json.loads(json.dumps(to_dict(config)))  # as in a record, where a map's keys are text
    found = {key: reduce(dict.__getitem__, key.split("."), whole) for key in KEYS}
    # `./model/` is `model`.
    return {key: os.path.normpath(value) if value and isinstance(value, str) else value for key, value in found.items()}


def contents(config: Config) -> dict[str, list[str]]:
    """Digests of the files that those keys name."""
    found: dict[str, list[str]] = {}
    for label, digest in inputs.digests(config).items():
        if (key := label.partition("=")[0]) in KEYS:
            found.setdefault(key, []).append(digest)
    return found


def differences(record: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Each has `run`, the values, and perhaps `contents`. Files that have only moved make no difference."""
    for key, was in record["run"].items():
        before, after = record.get("contents", {}).get(key), now["contents"].get(key)
        if was != now["run"][key] and not (before and before == after and isinstance(was, str)):
            yield f"{key} was {was!r}, and is {now['run'][key]!r}"
        elif before and after and before != after:
            yield f"the content of {key}={was} has changed"


def different_run(folder: Path, changes: list[str]) -> ConfigError:
    advice = "Restore that to resume it, or choose another output_dir."
    return ConfigError(f"{folder} holds a different run: {'; '.join(changes)}. {advice}")


def check_early(config: Config) -> None:
    """Where the command is typed. The workers judge a damaged record, and files that only they can see."""
    if not (saved := run_files.saved_steps(config.folder)):
        return
    path, now = run_files.checkpoint_dir(config.folder, saved[-1]) / "state.json", of(config)
    try:
        record = json.loads(path.read_bytes())
        unseen = {
            key for key, was in record.get("contents", {}).items() if len(was) > len(now["contents"].get(key, []))
        }
        record["run"] = {key: was for key, was in record["run"].items() if key not in unseen}
        changes = list(differences(record, now))
    except (OSError, ValueError, LookupError, AttributeError):
        return
    if changes:
        raise different_run(config.folder, changes)
