"""Hydra's side: what it is given before it composes a config, and the typed Config of what it has composed."""

import functools
import secrets
import time
from pathlib import Path
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from trainers.config import objective
from trainers.config.errors import ConfigError
from trainers.config.loading import site
from trainers.config.schema import AlgoNeeds, Config
from trainers.config.schema.needs import kind_of
from trainers.config.stored import flatten


def register() -> None:
    """Give Hydra the schema and the resolvers that conf/ uses."""
    ConfigStore.instance().store(name="schema", node=schema())
    site.register()
    new_sweep_folder = str(new_folder("sweep"))
    resolvers: dict[str, Any] = {
        "floor_div": lambda a, b: int(a) // int(b),
        "if_equal": lambda a, b, then, otherwise: then if a == b else otherwise,
        "may_be_rewarded": _may_be_rewarded,
        "kind_of": lambda needs: kind_of(AlgoNeeds(**{name: needs[name] for name in vars(AlgoNeeds())})),
        "unset": lambda default: default,
        "sweep_goal": lambda _root_: objective.goal(_root_),
        "sweep_folder": lambda given: str(Path(given).expanduser()) if given else new_sweep_folder,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


def _may_be_rewarded(_root_: Any) -> bool:
    """Return whether a reward has been chosen, or an environment or an agent may give one."""
    return bool(objective.is_reward_chosen(_root_) or _root_.rollout.environment or _root_.rollout.agent)


@functools.cache
def schema() -> DictConfig:
    """Return the schema as OmegaConf has it. Storing or merging it makes a copy, which is faster than building it."""
    return OmegaConf.structured(Config)


def typed_overrides(hydra: Any) -> list[str]:
    """Return the overrides as Hydra was given them. Reading its list would resolve the references in them."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def new_folder(label: str) -> Path:
    """Return a folder that no other run has, even one started in the same second."""
    return Path("outputs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}_{secrets.token_hex(3)}"


def to_config(composed: DictConfig) -> Config:
    """Resolve what Hydra composed. The fresh schema also refuses keys forced in with `+`."""
    typed = OmegaConf.merge(schema(), OmegaConf.to_container(composed))
    missing = sorted(OmegaConf.missing_keys(typed))
    if missing:
        raise ConfigError(f"{missing[0]} has no value. Add {missing[0]}=... to the command.")
    return cast(Config, OmegaConf.to_object(typed))


def unset_keys(composed: DictConfig) -> set[str]:
    """Return the keys that still have the `unset` mark of conf/config.yaml, since no file or override set them."""
    written = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=False))
    return {key for key, value in flatten(written) if str(value).startswith("${unset:")}
