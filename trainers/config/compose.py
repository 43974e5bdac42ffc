"""Between Hydra's configs and the typed Config."""

import dataclasses
import re
import secrets
import time
from pathlib import Path
from typing import Any, cast, get_args, get_origin

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from trainers.config.errors import ConfigError
from trainers.config.schema import Config

_SECRET = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASSW|CREDENTIAL|://[^/]*@", re.IGNORECASE)


def register() -> None:
    """Give Hydra the schema and the resolvers that conf/ uses."""
    ConfigStore.instance().store(name="schema", node=Config)
    sweep = str(new_folder("sweep"))
    resolvers: dict[str, Any] = {
        "floor_div": lambda a, b: int(a) // int(b),
        "if_equal": lambda a, b, then, otherwise: then if a == b else otherwise,
        "sweep_folder": lambda given: str(Path(given).expanduser()) if given else sweep,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


def new_folder(label: str) -> Path:
    """A name that no other run has, even one started in the same second."""
    return Path("outputs") / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}_{secrets.token_hex(3)}"


def to_config(composed: DictConfig) -> Config:
    """Resolve what Hydra composed. The fresh schema also refuses keys forced in with `+`."""
    typed = OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.to_container(composed))
    if missing := sorted(OmegaConf.missing_keys(typed)):
        raise ConfigError(f"{missing[0]} has no value. Add {missing[0]}=... to the command.")
    return cast(Config, OmegaConf.to_object(typed))


def to_dict(config: Config) -> dict[str, Any]:
    """The config as plain values, without secrets. Those reach workers by the environment alone."""
    values = dataclasses.asdict(config)
    values["hw"]["env"] = {
        name: "<hidden>" if _SECRET.search(f"{name}={value}") else value for name, value in config.hw.env.items()
    }
    return values


def from_dict(values: Any, schema: Any = Config) -> Any:
    """The inverse of `to_dict`. It bypasses OmegaConf, which would resolve `${` in users' text again."""
    if values is None:
        return None
    if dataclasses.is_dataclass(schema):
        fields = {field.name: from_dict(values[field.name], field.type) for field in dataclasses.fields(schema)}
        return cast(Any, schema)(**fields)
    nested = next((inner for inner in get_args(schema) if dataclasses.is_dataclass(inner)), None)
    if nested and get_origin(schema) is dict:
        return {name: from_dict(value, nested) for name, value in values.items()}
    return from_dict(values, nested) if nested else values
