"""The learning rate, as a function of the step alone, so that it has no state to save."""

import math

from trainers.config.errors import ConfigError
from trainers.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """Return the rate for `step`, from 1 to `steps`. Warm-up starts, and decay ends, one step short of its extreme."""
    warmup_steps = _in_steps(optim.warmup, steps)
    if step <= warmup_steps:
        return optim.lr * step / warmup_steps
    decay_start = steps_before_decay(optim, steps)
    if optim.schedule == "constant" or step <= decay_start:
        return optim.lr
    progress = (step - 1 - decay_start) / (steps - decay_start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.min_lr + (optim.lr - optim.min_lr) * remaining


def steps_before_decay(optim: OptimConfig, steps: int) -> int:
    """Return the last step of the warm-up, or under `wsd` of the stable phase."""
    warmup_steps = _in_steps(optim.warmup, steps)
    if optim.schedule != "wsd":
        return warmup_steps
    return max(warmup_steps, steps - _in_steps(optim.decay, steps))  # Dynamic sampling can shorten a run.


def check_schedule(optim: OptimConfig, steps: int) -> None:
    """Raise ConfigError if a run of so many steps has no room for its warm-up and its decay."""
    warmup_steps = _in_steps(optim.warmup, steps)
    decay_steps = _in_steps(optim.decay, steps)
    if optim.schedule == "wsd" and decay_steps and warmup_steps + decay_steps > steps:
        raise ConfigError(
            f"optim.warmup and optim.decay take {warmup_steps} and {decay_steps} steps, and the run has {steps}. "
            "Lower them, or make the run longer."
        )


def _in_steps(size: float, steps: int) -> int:
    """Return the length of a phase that is given in steps, or below 1 as a share of the run."""
    if size >= 1:
        return int(size)
    return math.ceil(round(size * steps, 6))  # Rounded first, since 0.07 * 100 is a little over 7.
