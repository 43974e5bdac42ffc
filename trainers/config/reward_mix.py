"""The parts of `reward=mix`, and `eval.reward`. They are typed here, since Hydra cannot add to a typed map."""

from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import Config, RewardConfig

_REWARD_BY_KEY = {"function": "python", "url": "http", "path": "model"}  # The key that a part has tells its kind.


def parts_of(mix: RewardConfig, key: str = "reward") -> dict[str, RewardConfig]:
    """Return the parts of the mix at `key`, by their names."""
    parts = {}
    for name, keys in mix.parts.items():
        place = f"{key}.parts.{name}"
        if not isinstance(keys, dict) or "parts" in keys:
            raise ConfigError(f"{place} must be one reward, set as in {place}.weight=1.")
        parts[name] = _typed(place, keys, mix, default_kind=name)
    return parts


def held_out_reward(config: Config) -> RewardConfig | None:
    """Return the reward of the held-out responses, if they have their own."""
    keys = config.eval.reward
    if not keys:
        return None
    return _typed("eval.reward", keys, config.reward, default_kind="mix" if keys.get("parts") else "")


def judges_final_answer(reward: RewardConfig) -> bool:
    """Return whether it is known to score only the answer that a response ends with."""
    parts = parts_of(reward).values() if reward.name == "mix" else [reward]
    return all(part.name == "math" for part in parts)


def _typed(place: str, keys: dict[str, Any], parent: RewardConfig, default_kind: str) -> RewardConfig:
    """Return the reward that has these keys, and otherwise the limits of `parent`."""
    kinds = [kind for key, kind in _REWARD_BY_KEY.items() if keys.get(key)]
    inherited = RewardConfig(
        name=kinds[0] if kinds else default_kind,
        timeout_seconds=parent.timeout_seconds,
        concurrency=parent.concurrency,
        thread_safe=parent.thread_safe,
        retries=parent.retries,
        max_failed=parent.max_failed,
    )
    try:
        merged = OmegaConf.merge(OmegaConf.structured(inherited), keys)
        return cast(RewardConfig, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{place}.{error.full_key} is not valid ({brief(error)}).") from None
