"""What gives saved weights, and a saved place in the data, their meaning. A resume must find it unchanged."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from trainers.config import inputs
from trainers.config.errors import ConfigError
from trainers.config.keys import Effect
from trainers.config.schema import Config, keys_with
from trainers.config.secrets.redaction import hide
from trainers.config.stored import flatten, to_dict
from trainers.run import changes, checkpoint_record, run_files
from trainers.run.checkpoint_record import DamagedCheckpoint, Record

KEYS = keys_with(Effect.IDENTITY)


def of(config: Config) -> Record:
    """Return the fields of a checkpoint's record that describe the run."""
    return {"run": values(config), "settings": changes.settings(config), "contents": contents(config)}


def values(config: Config) -> dict[str, Any]:
    whole = json.loads(json.dumps(to_dict(config)))  # as in a record, where a map's keys are text
    found = {key: reduce(dict.__getitem__, key.split("."), whole) for key in KEYS}
    # `./model/` is `model`.
    return {key: os.path.normpath(value) if value and isinstance(value, str) else value for key, value in found.items()}


def contents(config: Config) -> dict[str, list[str]]:
    """Return digests of the files that the config names, by its keys. Files that change no result are left out."""
    found: dict[str, list[str]] = {}
    for label, digest in inputs.digests(config).items():
        key = label.partition("=")[0]
        if not changes.is_among(key, changes.PLACEMENT):
            found.setdefault(key, []).append(digest)
    return found


def differences(record: Record, now: Record) -> Iterator[str]:
    """Yield what makes this another run than the record's. Files that have only moved make no difference."""
    if unknown := sorted(record["run"].keys() - set(KEYS)):
        raise DamagedCheckpoint(f"state.json has the unknown key `{unknown[0]}`")
    added_since = {"model.resize_embeddings": False, "model.lora.train_embeddings": False}
    was = _leaves(added_since | record["run"])
    current = _leaves({key: value for key, value in now["run"].items() if key in record["run"] or key in added_since})
    for key in dict.fromkeys([*was, *current]):
        before, after = record["contents"].get(key), now["contents"].get(key)
        if changes.differ(was.get(key), current.get(key)):
            if not _has_moved(was.get(key), current.get(key), before, after):
                yield f"{key} was {was.get(key)!r}, and is {current.get(key)!r}"
        elif before and after and before != after and not key.endswith("._target_"):  # Code may be mended in place.
            yield f"the content of {key}={was[key]} has changed"


def changed_keys(record: Record, now: Record) -> list[str]:
    """Return the other keys whose values differ from the record's, or whose files do."""
    was, current = record["settings"], now["settings"]
    before, after = record["contents"], now["contents"]
    differing = changes.changed(was, current)
    moved = [key for key in differing if _has_moved(was.get(key), current.get(key), before.get(key), after.get(key))]
    edited = [key for key in before if key in after and before[key] != after[key]]
    named = [key for key in differing if key not in moved and not changes.is_among(key, KEYS)]
    return list(dict.fromkeys([*named, *edited]))


def _leaves(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by dotted keys, hidden as they would be today."""
    nested: dict[str, Any] = {}
    for key, value in run.items():
        *blocks, name = key.split(".")
        reduce(lambda node, block: node.setdefault(block, {}), blocks, nested)[name] = value
    return dict(flatten(hide(nested)[0]))


def _has_moved(was: Any, now: Any, digests_before: list[str] | None, digests_now: list[str] | None) -> bool:
    """Return whether two values name the same content at different places."""
    if isinstance(was, list) and isinstance(now, list):  # Sources, perhaps with their weights.
        weights = [[item for item in sources if not isinstance(item, str)] for sources in (was, now)]
        names = len(was) - len(weights[0])
        is_all_local = len(digests_before or []) >= names > 0
        return is_all_local and len(was) == len(now) and weights[0] == weights[1] and digests_before == digests_now
    if not (isinstance(was, str) and isinstance(now, str)):
        return False
    is_code = ".py:" in was
    if is_code and was.rpartition(":")[2] != now.rpartition(":")[2]:
        return False
    if digests_before:
        return digests_before == digests_now
    return is_code and Path(was).name == Path(now).name  # Release 0.1.0 kept no digests of code.


def different_run(folder: Path, found: list[str]) -> ConfigError:
    advice = "Restore that to resume it, or choose another output_dir."
    return ConfigError(f"{folder} holds a different run: {'; '.join(found)}. {advice}")


def check_early(config: Config) -> None:
    """Compare where the command is typed. The workers judge a damaged record, and files that only they can see."""
    if not (saved := run_files.saved_steps(config.folder)):
        return
    now = of(config)
    try:
        record = checkpoint_record.read(run_files.checkpoint_dir(config.folder, saved[-1]))
        unseen = [key for key, was in record["contents"].items() if len(was) > len(now["contents"].get(key, []))]
        seen = {key: was for key, was in record["run"].items() if not any(changes.is_among(u, [key]) for u in unseen)}
        found = list(differences(record | {"run": seen}, now))
    except DamagedCheckpoint:
        return
    if found:
        raise different_run(config.folder, found)
