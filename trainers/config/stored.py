"""A config as plain values, which is how it is stored and sent to the workers."""

import dataclasses
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import dacite

from trainers.config.errors import ConfigError
from trainers.config.keys import MISSING
from trainers.config.schema import KEYS, Config
from trainers.config.secrets.detection import Secrets
from trainers.config.secrets.redaction import hide

_REFERENCE = re.compile(r"\$\{(?P<key>[\w.]+)\}")


def to_dict(config: Config) -> dict[str, Any]:
    """Return the config as plain values, without its secrets."""
    values, _ = hide(dataclasses.asdict(config))
    return values


def secrets_of(config: Config) -> Secrets:
    """Return the values that `to_dict` hides."""
    _, secrets = hide(dataclasses.asdict(config))
    return secrets


def from_dict(values: dict[str, Any]) -> Config:
    """Return the config that `to_dict` stored. A key that it lacks, as an older release's does, takes its default.

    This bypasses OmegaConf, which would resolve `${` in users' text again.
    """
    try:
        # The types were checked before it was stored, and a hidden number is text.
        config = dacite.from_dict(Config, values, dacite.Config(strict=True, check_types=False))
    except dacite.UnexpectedDataError as error:
        unknown = ", ".join(sorted(error.keys))
        raise ConfigError(f"The stored job has keys that this release lacks ({unknown}). Upgrade.") from None
    _resolve_defaults(config, stored_keys={key for key, _ in flatten(values)})
    return config


def flatten(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested maps, each with its dotted key."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _resolve_defaults(config: Config, stored_keys: set[str]) -> None:
    """Finish the defaults that dacite has filled in as they are written: references, and marks of a missing value."""
    for name, declared in KEYS.items():
        if name in stored_keys or not isinstance(declared.default, str):
            continue
        if declared.default == MISSING:
            raise ConfigError(f"The stored job lacks {name}, which has no default. Run the command that made it again.")
        reference = _REFERENCE.fullmatch(declared.default)
        if reference:
            block, _, field = name.rpartition(".")
            setattr(attrgetter(block)(config), field, KEYS[reference["key"]].value_in(config))
