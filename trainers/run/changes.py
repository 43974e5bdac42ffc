"""How a start differs from the one before it in the same folder, and what follows from that."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.keys import Effect
from trainers.config.schema import Config, keys_with
from trainers.config.schema.needs import with_needs
from trainers.config.secrets.redaction import agree, hide, is_marked
from trainers.config.stored import flatten, to_dict
from trainers.run import run_files, run_folder

Settings = dict[str, Any]  # values by dotted keys, with secrets hidden

# Each entry below is a key, or a block of keys. `Effect` says what they have in common.
PLACEMENT = keys_with(Effect.PLACEMENT)
LENGTH = keys_with(Effect.LENGTH)
FORMATTING = keys_with(Effect.FORMATTING)
MEASURE = keys_with(Effect.MEASURE | Effect.FORMATTING)

# The key that names each group's option.
_OPTIONS = {group: f"{group}.name" for group in ("algo", "optim", "reward", "rollout")}
_TYPED_KEY = re.compile(r"\$?[+~]*([\w./-]+)=")  # `$` opens bash's quotes for text with escapes.


def is_among(key: str, entries: Iterable[str]) -> bool:
    """Return whether the key is one of the entries, or lies within one."""
    return any(key == entry or key.startswith(f"{entry}.") for entry in entries)


def settings(config: Config | Mapping[str, Any]) -> Settings:
    """Return the keys that bear on the results, of a config or of a stored one."""
    # A stored one may show what has been known for a secret only since.
    values = to_dict(config) if isinstance(config, Config) else hide(dict(config))[0]
    as_stored = json.loads(json.dumps(values, default=str))  # The keys of a map are text in JSON.
    return with_needs({key: value for key, value in flatten(as_stored) if not is_among(key, PLACEMENT)})


def differ(was: Any, now: Any) -> bool:
    """A hidden value may stand for any value, but not for the lack of one."""
    return (was is None) != (now is None) or not agree(was, now)


def changed(was: Settings, now: Settings) -> list[str]:
    """Return the keys whose values differ. A key that an older release lacked counts as at its default."""
    if not was:
        return []
    defaults = settings(Config())
    keys = dict.fromkeys([*now, *was])
    return [key for key in keys if differ(was.get(key, defaults.get(key)), now.get(key, defaults.get(key)))]


def describe(keys: Iterable[str], was: Settings, now: Settings) -> str:
    """Return the keys with their old and new values, where those are short."""
    lines = []
    for key in keys:
        values = f"{was.get(key)} -> {now.get(key)}"
        if was.get(key) == now.get(key):
            lines.append(f"the content of {key}")
        else:
            lines.append(key if len(values) > 60 else f"{key} {values}")
    return ", ".join(lines)


def refuse_forgotten(config: Config, typed: Collection[str]) -> None:
    """Raise ConfigError if a resume leaves out what was typed before, and would take a default in its place."""
    folder = config.folder
    if not run_files.saved_steps(folder):
        return
    was, now = settings(run_folder.stored_config(folder)), settings(config)
    unasked = [key for key in changed(was, now) if not _is_asked_for(key, typed, was, now)]
    same_groups = [group for group, option in _OPTIONS.items() if was.get(option) == now[option]]
    # With the log of commands gone, any key may have been typed.
    left_out = [word for word in _typed_before(folder) or unasked if word not in (*typed, *same_groups)]
    forgotten = [word for word in left_out if any(_may_set(word, key) for key in unasked)]
    if not forgotten:
        return
    shown = [_as_typed(word, was) for word in forgotten]
    secrets = [key for key in unasked if is_marked(was.get(key))]
    needed = f" No file keeps a secret, so type the whole value of {', '.join(secrets)}." if secrets else ""
    raise ConfigError(
        f"{folder} was started with {', '.join(shown)}, which this command leaves out. Type them again to go on "
        f"as before, or type new values to change them. {run_files.command_log(folder)} has each command.{needed}"
    )


def _as_typed(word: str, was: Settings) -> str:
    """Return the key or group with the value that it had, if that is known and short."""
    value = was.get(_OPTIONS.get(word, word))
    return word if value is None or len(str(value)) > 100 else f"{word}={value}"


def _is_asked_for(key: str, typed: Collection[str], was: Settings, now: Settings) -> bool:
    """Return whether the command names the key, a map that holds it, or another option of its group."""
    if key in LENGTH:
        return any(one in typed for one in LENGTH)
    group = key.partition(".")[0]
    option = _OPTIONS.get(group)
    if option and group in typed and was.get(option) != now.get(option):
        return True
    return is_among(key, (word for word in typed if "." in word or word == key))


def _may_set(word: str, key: str) -> bool:
    """A key or a group sets what is within it. A recipe, or a flag that names config files, may set anything."""
    block = word.replace("/", ".")
    is_in_schema = block.partition(".")[0] in vars(Config())
    return is_among(key, [block]) or not is_in_schema


def _typed_before(folder: Path) -> list[str]:
    """Return the keys, groups and flags of all the folder's commands."""
    try:
        lines = run_files.command_log(folder).read_text(errors="replace").split("\n")
        words = [word for line in lines if line.startswith("python ") for word in shlex.split(line)]
    except (OSError, ValueError):
        return []
    matches = map(_TYPED_KEY.match, words)
    return list(dict.fromkeys(match[1] for match in matches if match))
