"""Between Hydra's configs and the typed Config."""

import dataclasses
import functools
import operator
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainers.config import objective
from trainers.config.errors import ConfigError, brief
from trainers.config.hidden import Secrets, hide
from trainers.config.loading import site
from trainers.config.schema import Config, RewardConfig

_KINDS = {"function": "python", "url": "http", "path": "model"}  # of a mix's part, by the key that it has


def register() -> None:
    """Give Hydra the schema and the resolvers that conf/ uses."""
    ConfigStore.instance().store(name="schema", node=_schema())
    site.register()
    sweep = str(new_folder("sweep"))
    resolvers: dict[str, Any] = {
        "floor_div": lambda a, b: int(a) // int(b),
        "if_equal": lambda a, b, then, otherwise: then if a == b else otherwise,
        "unset": lambda default: default,
        "sweep_goal": lambda _root_: objective.goal(_root_),
        "sweep_folder": lambda given: str(Path(given).expanduser()) if given else sweep,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


@functools.cache
def _schema() -> DictConfig:
    """Return the schema as OmegaConf has it. Storing or merging it makes a copy, which is faster than building it."""
    return OmegaConf.structured(Config)


def typed_overrides(hydra: Any) -> list[str]:
    """As Hydra was given them. Reading its list would resolve the references in them."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def new_folder(label: str) -> Path:
    """A name that no other run has, even one started in the same second."""
    return Path("outputs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}_{secrets.token_hex(3)}"


def to_config(composed: DictConfig) -> Config:
    """Resolve what Hydra composed. The fresh schema also refuses keys forced in with `+`."""
    typed = OmegaConf.merge(_schema(), OmegaConf.to_container(composed))
    if missing := sorted(OmegaConf.missing_keys(typed)):
        raise ConfigError(f"{missing[0]} has no value. Add {missing[0]}=... to the command.")
    return cast(Config, OmegaConf.to_object(typed))


def unset_keys(composed: DictConfig) -> set[str]:
    """Return the keys that still have the `unset` mark of conf/config.yaml, since no file or override set them."""
    written = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=False))
    return {key for key, value in flatten(written) if str(value).startswith("${unset:")}


def to_dict(config: Config) -> dict[str, Any]:
    """The config as plain values, without its secrets."""
    return hide(dataclasses.asdict(config))[0]


def secrets_of(config: Config) -> Secrets:
    """Return the values that `to_dict` hides."""
    return hide(dataclasses.asdict(config))[1]


def flatten(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested maps, by dotted keys."""
    for key, value in node.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def from_dict(values: dict[str, Any]) -> Config:
    """Return the config that `to_dict` stored. A key that it lacks, as an older release's does, takes its default.

    This bypasses OmegaConf, which would resolve `${` in users' text again.
    """
    return _read_block(Config, values, prefix="", stored=values)


def _read_block(schema: Any, values: dict[str, Any], prefix: str, stored: dict[str, Any]) -> Any:
    """Build one dataclass from its `values`. `stored` is the whole config, which defaults may refer to."""
    fields = {}
    for field in dataclasses.fields(schema):
        key = prefix + field.name
        types = getattr(field.type, "__args__", [field.type])
        block = next(filter(dataclasses.is_dataclass, types), None)
        if field.name in values:
            value = values[field.name]
        elif field.default_factory is block:
            value = {}  # Each key of a missing block takes its own default.
        else:
            value = _default(key, stored)
        if block and value is not None:
            value = _read_block(block, value, f"{key}.", stored)
        fields[field.name] = value
    return schema(**fields)


def _default(key: str, stored: dict[str, Any]) -> Any:
    """Return the key's default. One that refers to another key takes that key's stored value, or else its default."""
    *blocks, name = key.split(".")
    schema: Any = Config
    for block in blocks:
        annotation = schema.__annotations__[block]
        schema = getattr(annotation, "__args__", [annotation])[0]
    value = getattr(schema(), name)
    if value == MISSING:
        raise ConfigError(f"The stored job lacks {key}, which has no default. Run the command that made it again.")
    reference = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
    if not reference:
        return value
    try:
        return functools.reduce(operator.getitem, reference[1].split("."), stored)
    except KeyError:
        return _default(reference[1], stored)


def parts_of(mix: RewardConfig) -> dict[str, RewardConfig]:
    """A mix's parts, typed here because Hydra's overrides cannot add to a typed map."""
    parts = {}
    for name, keys in mix.parts.items():
        if not isinstance(keys, dict) or "parts" in keys:
            raise ConfigError(f"reward.parts.{name} must be one reward, set as in reward.parts.{name}.weight=1.")
        kind = next((kind for key, kind in _KINDS.items() if keys.get(key)), name)
        inherited = RewardConfig(
            kind, timeout_seconds=mix.timeout_seconds, concurrency=mix.concurrency, retries=mix.retries
        )
        defaults = OmegaConf.structured(inherited)
        try:
            parts[name] = cast(RewardConfig, OmegaConf.to_object(OmegaConf.merge(defaults, keys)))
        except OmegaConfBaseException as error:
            raise ConfigError(f"reward.parts.{name}.{error.full_key} is not valid ({brief(error)}).") from None
    return parts


def judges_final_answer(reward: RewardConfig) -> bool:
    """Return whether it is known to score only the answer that a response ends with."""
    parts = parts_of(reward).values() if reward.name == "mix" else [reward]
    return all(part.name == "math" for part in parts)
