"""The learning rate, as a function of the step alone, so that it has no state to save."""

import math

from trainers.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """Return the rate for `step`, from 1 to `steps`. Warm-up starts, and decay ends, one step short of its extreme."""
    warmup_steps = _warmup_steps(optim.warmup, steps)
    if step <= warmup_steps:
        return optim.lr * step / warmup_steps
    if optim.schedule == "constant":
        return optim.lr
    progress = (step - 1 - warmup_steps) / (steps - warmup_steps)
    remaining = 1 - progress if optim.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return optim.min_lr + (optim.lr - optim.min_lr) * remaining


def _warmup_steps(warmup: float, steps: int) -> int:
    if warmup >= 1:
        return int(warmup)
    return math.ceil(round(warmup * steps, 6))  # Rounded first, since 0.07 * 100 is a little over 7.
