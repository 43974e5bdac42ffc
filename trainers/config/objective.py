"""The metric by which runs are compared, and its direction.

A `config` here is a Config, or Hydra's form of one.
"""

import re
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.eval_metrics import STDERR, unscoped
from trainers.config.keys import has_own_class
from trainers.config.schema.needs import expand_kind

# Our metrics that have a better direction. Others, such as grad_norm or the entropy, have none.
_MAXIMIZED = re.compile(
    r"eval/(reward|accuracy|(avg|pass|best)@\d+)|sampling/(score|kept_fraction)|reward/(mean|min|max)"
    r"|(eval|preference)/margin|preference/accuracy|critic/explained_variance|(e2e|update|rollout|vllm)_tps|mfu"
)
_MINIMIZED = re.compile(
    r"(eval/)?(loss|perplexity|sources/.+/loss)|cross_entropy"
    r"|actor/(pg|kl)_loss|critic/vf_loss|(timing|memory)/.+|skipped_updates"
    r"|(eval|distill)/kl|(eval|reward|tools)/failures(/.+)?|reward/not_applicable|rollout/(truncated_fraction|logprob_gap)"
)
_PART = re.compile(r"(eval|reward)/parts/(?P<name>[^/]+)")


def metric(config: Any) -> str:
    """Return the metric that ranks a sweep's jobs."""
    if config.sweep.metric:
        return config.sweep.metric
    has_held_out = config.data.eval or config.data.eval_dataset or config.eval.sets
    needs = expand_kind(config.algo.kind, config.algo.needs)  # Hydra's form of a config has not been through this.
    if has_held_out and config.eval.reward:
        return "eval/reward"
    if config.algo.teacher and not is_reward_chosen(config):
        return "eval/kl" if has_held_out else "distill/kl"
    if needs.reward:
        return "eval/reward" if has_held_out else "sampling/score"
    if needs.rows in ("pairs", "labels") and not has_own_class(config.algo):
        return "eval/accuracy" if has_held_out else "preference/accuracy"  # Their losses depend on algo.beta.
    return "eval/loss" if has_held_out else "loss"


def is_reward_chosen(config: Any) -> bool:
    """Return whether `reward=` has been given."""
    return not config.reward.is_fallback or config.reward.name != "math"


def goal(config: Any, name: str | None = None) -> str:
    """Return `maximize` or `minimize` for a sweep, by the named metric or else by the config's own."""
    name = name or metric(config)
    direction = config.sweep.goal or known_goal(config, name)
    if not direction:
        raise ConfigError(
            f"sweep.metric={name} has no known direction. Add sweep.goal=maximize or sweep.goal=minimize."
        )
    return direction


def known_goal(config: Any, name: str) -> str | None:
    """Return `maximize` or `minimize` for a built-in metric that has a better direction, and otherwise None."""
    name = unscoped(name, config.eval.sets)
    if _MAXIMIZED.fullmatch(name):
        return "maximize"
    if _MINIMIZED.fullmatch(name):
        return "minimize"
    match = _PART.fullmatch(name)
    if not match:
        return None
    has_own_reward = name.startswith("eval/") and config.eval.reward
    parts = config.eval.reward.get("parts") if has_own_reward else config.reward.parts
    if not parts or match["name"].endswith(STDERR):
        return None
    part = parts.get(match["name"], {})
    is_penalty = float(part.get("weight", 1)) < 0
    return "minimize" if is_penalty else "maximize"
