"""What a sweep's jobs are compared by. A `config` here is a Config, or Hydra's form of one."""

import re
from typing import Any

from trainers.config.errors import ConfigError

# Our metrics that have a better direction. Others, such as grad_norm or the entropy, have none.
_MAXIMIZED = re.compile(
    r"eval/(reward|accuracy|(avg|pass)@\d+)|sampling/(score|kept_fraction)|reward/(mean|min|max)"
    r"|critic/explained_variance|(e2e|update|rollout|vllm)_tps|mfu"
)
_MINIMIZED = re.compile(
    r"(eval/)?(loss|perplexity)|actor/(pg|kl)_loss|critic/vf_loss|(timing|memory)/.+|skipped_updates"
    r"|(eval|reward|tools)/failures(/.+)?|reward/not_applicable|rollout/(truncated_fraction|logprob_gap)"
)
_PART = re.compile(r"(eval|reward)/parts/(?P<name>[^/]+)")


def is_online(config: Any) -> bool:
    return config.algo.kind in ("group", "ppo")


def metric(config: Any) -> str:
    if config.sweep.metric:
        return config.sweep.metric
    has_held_out = config.data.eval or config.data.eval_dataset
    if is_online(config):
        return "eval/reward" if has_held_out else "sampling/score"
    return "eval/loss" if has_held_out else "loss"


def goal(config: Any, name: str | None = None) -> str:
    """Return `maximize` or `minimize`, for the named metric or else the config's own."""
    name = name or metric(config)
    if config.sweep.goal:
        return config.sweep.goal
    if _MAXIMIZED.fullmatch(name):
        return "maximize"
    if _MINIMIZED.fullmatch(name):
        return "minimize"
    part = _PART.fullmatch(name)
    if part and config.reward.name == "mix":
        is_penalty = float(config.reward.parts.get(part["name"], {}).get("weight", 1)) < 0
        return "minimize" if is_penalty else "maximize"
    raise ConfigError(f"sweep.metric={name} has no known direction. Add sweep.goal=maximize or sweep.goal=minimize.")
