"""`model.config` and `model.shape`: values for a model's config, checked against what that config has."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import ModelConfig
from trainers.config.stored import flatten

# Models act on these only in training mode, or add them to a loss that they compute themselves.
_UNUSED = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter|aux_loss_coef")


def merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Return `old` updated by `new`. A map in `new` changes only the keys that it has, unless it is empty."""
    merged = dict(old)
    for key, value in new.items():
        if isinstance(value, Mapping) and value and isinstance(old.get(key), Mapping):
            merged[key] = merge(old[key], value)
        else:
            merged[key] = value
    return merged


def complete(config: Any, overrides: Mapping[str, Any], block: str = "model.config") -> dict[str, Any]:
    """Refuse unknown keys, and fill each map up from the config, since `from_pretrained` replaces a map whole."""
    completed = {}
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise ConfigError(f"{block}.{key} is not in this model's config. {_hint(config, key, block)}")
        current = getattr(config, key)
        if isinstance(current, PreTrainedConfig) and isinstance(value, Mapping):
            completed[key] = complete(current, value, f"{block}.{key}")
        else:
            completed |= merge({key: current}, {key: value})
    return completed


def new_config(settings: ModelConfig, tokenizer: Any) -> Any:
    """Return the config of a model from scratch."""
    values = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    values |= settings.shape | settings.config
    try:
        model_type = values.pop("model_type")
        complete(AutoConfig.for_model(model_type), values)  # It refuses the keys that are unknown.
        return AutoConfig.for_model(model_type, **values)
    except ConfigError:
        raise
    except Exception as error:  # A config class validates with errors of its own.
        raise ConfigError(f"model.shape and model.config make no model ({brief(error)}).") from error


def for_vocabulary(config: Any, size: int) -> dict[str, Any]:
    """Return the override that sets the number of tokens."""
    for key in config.sub_configs:
        if getattr(config, key, None) is config.get_text_config():
            return {key: {"vocab_size": size}}
    return {"vocab_size": size}


def refuse_unused(block: str, overrides: dict[str, Any]) -> None:
    """Refuse the overrides under `block` that training would ignore."""
    for key, value in flatten(overrides):
        if value and _UNUSED.search(key) and not key.endswith("router_aux_loss_coef"):  # See model.router_loss.
            raise ConfigError(
                f"{block}.{key}={value} would have no effect: a model trains with no dropout, noise or loss of its "
                "own, so that the result does not depend on how samples are packed. Leave it out."
            )


def _hint(config: Any, key: str, block: str) -> str:
    """Say where an unknown key may be. Newer configs keep in a map what older ones have at the top: `rope_theta`."""
    paths = [path for path, _ in flatten(config.to_dict())]
    moved = [f"{block}.{path}" for path in paths if path.endswith(f".{key}")]
    return f"Write {' or '.join(moved)}." if moved else "See its config.json."
