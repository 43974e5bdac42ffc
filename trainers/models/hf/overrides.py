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
    """A map in `new` changes only the keys that it has."""
    merged = dict(old)
    for key, value in new.items():
        is_nested = value and isinstance(value, Mapping) and isinstance(old.get(key), Mapping)
        merged[key] = merge(old[key], value) if is_nested else value
    return merged


def complete(config: Any, overrides: Mapping[str, Any], block: str = "model.config") -> dict[str, Any]:
    """Return them as `from_pretrained` needs them, which would replace a map whole."""
    completed = {}
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise ConfigError(f"{block}.{key} is not in this model's config. {_hint(config, key, block)}")
        own = getattr(config, key)
        if isinstance(own, PreTrainedConfig) and isinstance(value, Mapping):
            completed[key] = complete(own, value, f"{block}.{key}")
        else:
            completed |= merge({key: own}, {key: value})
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
        kind = values.pop("model_type")
        complete(AutoConfig.for_model(kind), values)  # It refuses the keys that are unknown.
        return AutoConfig.for_model(kind, **values)
    except ConfigError:
        raise
    except Exception as error:  # a config class validates with errors of its own
        raise ConfigError(f"model.shape and model.config make no model ({brief(error)}).") from error


def for_vocabulary(config: Any, size: int) -> dict[str, Any]:
    """Return the override that sets the number of tokens."""
    for key in config.sub_configs:
        if getattr(config, key, None) is config.get_text_config():
            return {key: {"vocab_size": size}}
    return {"vocab_size": size}


def refuse_unused(block: str, overrides: dict[str, Any]) -> None:
    for key, value in flatten(overrides):
        if value and _UNUSED.search(key):
            raise ConfigError(
                f"{block}.{key}={value} would have no effect: a model trains with no dropout, noise or loss of its "
                "own, so that the result does not depend on how samples are packed. Leave it out."
            )


def _hint(config: Any, key: str, block: str) -> str:
    """Newer configs keep in a map what older ones have at the top, such as `rope_theta`."""
    paths = [path for path, _ in flatten(config.to_dict())]
    moved = [f"{block}.{path}" for path in paths if path.endswith(f".{key}")]
    return f"Write {' or '.join(moved)}." if moved else "See its config.json."
