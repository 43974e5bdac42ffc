"""What a sweep's jobs are compared by."""

from typing import Any


def metric(config: Any) -> str:
    """`config` is a Config, or Hydra's form of one."""
    if config.sweep.metric:
        return config.sweep.metric
    has_held_out = config.data.eval or config.data.eval_dataset
    if config.algo.kind in ("group", "ppo"):
        return "eval/reward" if has_held_out else "sampling/score"
    return "eval/loss" if has_held_out else "loss"


def goal(config: Any) -> str:
    return config.sweep.goal or ("minimize" if "loss" in metric(config) else "maximize")
