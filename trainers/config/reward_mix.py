"""The parts of `reward=mix`. They are typed here, because Hydra's overrides cannot add to a typed map."""

from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import RewardConfig

_REWARD_BY_KEY = {"function": "python", "url": "http", "path": "model"}  # The key that a part has tells its kind.


def parts_of(mix: RewardConfig) -> dict[str, RewardConfig]:
    """Return the mix's parts by their names."""
    return {name: _part(mix, name, keys) for name, keys in mix.parts.items()}


def judges_final_answer(reward: RewardConfig) -> bool:
    """Return whether it is known to score only the answer that a response ends with."""
    parts = parts_of(reward).values() if reward.name == "mix" else [reward]
    return all(part.name == "math" for part in parts)


def _part(mix: RewardConfig, name: str, keys: Any) -> RewardConfig:
    if not isinstance(keys, dict) or "parts" in keys:
        raise ConfigError(f"reward.parts.{name} must be one reward, set as in reward.parts.{name}.weight=1.")
    kinds = [kind for key, kind in _REWARD_BY_KEY.items() if keys.get(key)]
    inherited = RewardConfig(
        name=kinds[0] if kinds else name,
        timeout_seconds=mix.timeout_seconds,
        concurrency=mix.concurrency,
        thread_safe=mix.thread_safe,
        retries=mix.retries,
    )
    try:
        merged = OmegaConf.merge(OmegaConf.structured(inherited), keys)
        return cast(RewardConfig, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise ConfigError(f"reward.parts.{name}.{error.full_key} is not valid ({brief(error)}).") from None
