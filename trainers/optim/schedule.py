"""The learning rate, as a function of the step alone, so that it has no state to save."""

import math

from trainers.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. Warm-up starts, and decay ends, one step short of its extreme."""
    warmup = math.ceil(round(optim.warmup * steps, 6)) if optim.warmup < 1 else int(optim.warmup)
    if step <= warmup:
        return optim.lr * step / warmup
    if optim.schedule == "constant":
        return optim.lr
    progress = (step - 1 - warmup) / (steps - warmup)
    left = 1 - progress if optim.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return optim.min_lr + (optim.lr - optim.min_lr) * left
