"""What gives saved weights, and a saved place in the data, their meaning. A resume must find it unchanged."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainers.config import inputs
from trainers.config.errors import ConfigError
from trainers.config.keys import Effect
from trainers.config.schema import Config, keys_with
from trainers.config.secrets.redaction import hide
from trainers.config.stored import flatten, to_dict
from trainers.run import changes, checkpoint_record, run_files, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint, Record

KEYS = keys_with(Effect.IDENTITY)

# A record that lacks one of these keys had this value. Any other key that it lacks is not compared.
_ADDED_SINCE_0_1 = {
    "model.resize_embeddings": False,
    "model.lora.train_embeddings": False,
    "model.freeze_vision": True,
    "train.stage_from": None,
}

Digests = list[str]  # of the files that one key names


def of(config: Config) -> Record:
    """Return the fields of a checkpoint's record that describe the run."""
    return {"run": values(config), "settings": changes.settings(config), "contents": contents(config)}


def values(config: Config) -> dict[str, Any]:
    """Return the values of the keys that make the run's identity."""
    whole = json.loads(json.dumps(to_dict(config)))  # As in a record, the keys of a map become text.
    found = {}
    for key in KEYS:
        value = whole
        for name in key.split("."):
            value = value[name]
        found[key] = os.path.normpath(value) if value and isinstance(value, str) else value  # `./model/` is `model`.
    return found


def contents(config: Config) -> dict[str, Digests]:
    """Return digests of the files that the config names, by its keys. Files that change no result are left out."""
    found: dict[str, Digests] = {}
    for label, digest in inputs.digests(config).items():
        key = label.partition("=")[0]
        if not changes.is_among(key, changes.PLACEMENT):
            found.setdefault(key, []).append(digest)
    return found


def differences(record: Record, now: Record) -> Iterator[str]:
    """Yield what makes this another run than the record's. Files that have only moved make no difference."""
    unknown = sorted(record["run"].keys() - set(KEYS))
    if unknown:
        raise DamagedCheckpoint(f"state.json has the unknown key `{unknown[0]}`")
    recorded = _ADDED_SINCE_0_1 | record["run"]
    old_values = _leaves(recorded)
    new_values = _leaves({key: value for key, value in now["run"].items() if key in recorded})
    for key in old_values | new_values:
        old = old_values.get(key)
        new = new_values.get(key)
        if changes.differ(old, new):
            if not _has_moved(old, new, record["contents"].get(key), now["contents"].get(key)):
                yield f"{key} was {old!r}, and is {new!r}"
        elif _is_edited(key, record, now) and not key.endswith("._target_"):  # Code may be mended in place.
            yield f"the content of {key}={old} has changed"


def changed_keys(record: Record, now: Record) -> list[str]:
    """Return the other keys whose values differ from the record's, or whose files do."""
    changed = []
    for key in changes.changed(record["settings"], now["settings"]):
        old = record["settings"].get(key)
        new = now["settings"].get(key)
        has_moved = _has_moved(old, new, record["contents"].get(key), now["contents"].get(key))
        if not has_moved and not changes.is_among(key, KEYS):
            changed.append(key)
    edited = [key for key in record["contents"] if _is_edited(key, record, now) and key not in changed]
    return changed + edited


def different_run(folder: Path, found: list[str]) -> ConfigError:
    """Return the error for a folder whose run has these differences from the one that was asked for."""
    advice = "Restore that to resume it, or choose another output_dir."
    if run_folder.stored_config(folder).get("algo", {}).get("kind") == "pretrain":
        advice += f" To go on from it with other data or another length, add train.stage_from={folder} there."
    return ConfigError(f"{folder} holds a different run: {'; '.join(found)}. {advice}")


def check_early(config: Config) -> None:
    """Raise ConfigError if the config's folder holds another run, as far as that shows where the command is typed."""
    found = early_differences(config.folder, config)
    if found:
        raise different_run(config.folder, found)


def early_differences(folder: Path, config: Config) -> list[str]:
    """Compare with the folder's newest checkpoint. The workers judge a damaged record, and files that only they see."""
    steps = run_files.saved_steps(folder)
    if not steps:
        return []
    now = of(config)
    try:
        record = checkpoint_record.read(run_files.checkpoint_dir(folder, steps[-1]))
        return list(differences(without_unseen_files(record, now), now))
    except DamagedCheckpoint:
        return []


def without_unseen_files(record: Record, now: Record) -> Record:
    """Return the record without the keys that name files which this machine lacks."""
    unseen = [key for key, digests in record["contents"].items() if len(digests) > len(now["contents"].get(key, []))]
    seen = {}
    for key, value in record["run"].items():
        if not any(changes.is_among(inner, [key]) for inner in unseen):
            seen[key] = value
    return record | {"run": seen}


def _leaves(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by dotted keys, with maps opened, and hidden as they would be today."""
    nested: dict[str, Any] = {}
    for key, value in run.items():
        *blocks, name = key.split(".")
        node = nested
        for block in blocks:
            node = node.setdefault(block, {})
        node[name] = value
    redacted, _ = hide(nested)
    return dict(flatten(redacted))


def _is_edited(key: str, record: Record, now: Record) -> bool:
    """Return whether the key named files both then and now, and they differ."""
    old_digests = record["contents"].get(key)
    new_digests = now["contents"].get(key)
    return bool(old_digests and new_digests and old_digests != new_digests)


def _has_moved(old: Any, new: Any, old_digests: Digests | None, new_digests: Digests | None) -> bool:
    """Return whether two values name the same content at different places."""
    if isinstance(old, list) and isinstance(new, list):  # These are sources, perhaps with their weights.
        names = len(old) - len(_weights(old))
        was_all_local = len(old_digests or []) >= names > 0
        is_same_blend = len(old) == len(new) and _weights(old) == _weights(new)
        return was_all_local and is_same_blend and old_digests == new_digests
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    is_code = ".py:" in old
    if is_code and old.rpartition(":")[2] != new.rpartition(":")[2]:
        return False
    if old_digests:
        return old_digests == new_digests
    return is_code and Path(old).name == Path(new).name  # Release 0.1.0 kept no digests of code.


def _weights(sources: list[Any]) -> list[Any]:
    return [item for item in sources if not isinstance(item, str)]
