"""How a start differs from the one before it in the same folder."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from trainers.config.keys import Effect
from trainers.config.schema import Config, keys_with
from trainers.config.schema.needs import with_needs
from trainers.config.secrets.redaction import agree, hide
from trainers.config.stored import flatten, to_dict

Settings = dict[str, Any]  # values by dotted keys, with secrets hidden

# Each entry below is a key, or a block of keys. `Effect` says what they have in common.
PLACEMENT = keys_with(Effect.PLACEMENT)
LENGTH = keys_with(Effect.LENGTH)
FORMATTING = keys_with(Effect.FORMATTING)
MEASURE = keys_with(Effect.MEASURE | Effect.FORMATTING)

_LONGEST_SHOWN_CHANGE = 60


def is_among(key: str, entries: Iterable[str]) -> bool:
    """Return whether the key is one of the entries, or lies within one."""
    return f"{key}.".startswith(tuple(f"{entry}." for entry in entries))


def settings(config: Config | Mapping[str, Any]) -> Settings:
    """Return the keys that bear on the results, of a config or of a stored one."""
    if isinstance(config, Config):
        values = to_dict(config)
    else:
        values, _ = hide(dict(config))  # It may show what has been known for a secret only since it was stored.
    as_stored = json.loads(json.dumps(values, default=str))  # The keys of a map are text in JSON.
    return with_needs({key: value for key, value in flatten(as_stored) if not is_among(key, PLACEMENT)})


def differ(was: Any, now: Any) -> bool:
    """Return whether two values differ. A hidden value may stand for any value, but not for the lack of one."""
    return (was is None) != (now is None) or not agree(was, now)


def changed(was: Settings, now: Settings) -> list[str]:
    """Return the keys whose values differ. A key that an older release lacked counts as at its default."""
    if not was:
        return []
    defaults = settings(Config())
    old = defaults | was
    new = defaults | now
    return [key for key in now | was if differ(old.get(key), new.get(key))]


def describe(keys: Iterable[str], was: Settings, now: Settings) -> str:
    """Return the keys with their old and new values, where those are short."""
    descriptions = []
    for key in keys:
        change = f"{was.get(key)} -> {now.get(key)}"
        if was.get(key) == now.get(key):
            descriptions.append(f"the content of {key}")
        elif len(change) > _LONGEST_SHOWN_CHANGE:
            descriptions.append(key)
        else:
            descriptions.append(f"{key} {change}")
    return ", ".join(descriptions)
