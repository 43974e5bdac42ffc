"""What the schema's types cannot say: ranges, choices, and keys that must agree."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config

Rule = tuple[str, Callable[[Any], bool]]

POSITIVE: Rule = ("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE: Rule = ("0 or more", lambda value: 0 <= value < math.inf)


def one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


RULES: dict[str, Rule] = {
    "algo.clip_low": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "algo.clip_high": NOT_NEGATIVE,
    "algo.clip_dual": ("above 1", lambda value: value > 1),
    "algo.kl_coef": NOT_NEGATIVE,
    "algo.kl_estimator": one_of("k2", "k3"),
    "algo.loss_aggregation": one_of("token-mean", "seq-mean-token-mean", "seq-mean-token-sum"),
    "algo.max_sampling_rounds": POSITIVE,
    "algo.max_empty_steps": POSITIVE,
    "algo.overlong_buffer": NOT_NEGATIVE,
    "algo.epochs_per_rollout": POSITIVE,
    "hw.device": one_of("cpu", "cuda"),
    "hw.devices": POSITIVE,
    "hw.timeout_minutes": POSITIVE,
    "launcher.port": ("from 0 to 65535", lambda value: 0 <= value <= 65535),
    "data.source": one_of("arithmetic", "hub", "file"),
    "reward.name": one_of("math", "python"),
    "reward.timeout_seconds": POSITIVE,
    "rollout.samples": (
        "2 or more, since a response's advantage is measured against others to the same prompt",
        lambda value: value >= 2,
    ),
    "rollout.max_new_tokens": POSITIVE,
    "rollout.temperature": POSITIVE,
    "rollout.top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "rollout.top_k": ("above 0, or null for no limit", lambda value: value > 0),
    "rollout.max_sequences": POSITIVE,
    "rollout.kv_tokens": POSITIVE,
    "optim.lr": NOT_NEGATIVE,
    "optim.betas": ("two numbers from 0 to below 1", lambda b: len(b) == 2 and all(0 <= x < 1 for x in b)),
    "optim.eps": POSITIVE,
    "optim.weight_decay": NOT_NEGATIVE,
    "optim.max_grad_norm": NOT_NEGATIVE,
    "optim.schedule": one_of("constant", "linear", "cosine"),
    "optim.warmup": ("whole steps, or a fraction below 1", lambda w: w >= 0 and (w < 1 or w % 1 == 0)),
    "optim.min_lr": NOT_NEGATIVE,
    "train.steps": POSITIVE,
    "train.epochs": POSITIVE,
    "train.batch_size": POSITIVE,
    "train.mini_batch_size": POSITIVE,
    "train.micro_tokens": POSITIVE,
    "train.precision": one_of("auto", "fp32", "bf16"),
    "eval.every": NOT_NEGATIVE,
    "eval.samples": POSITIVE,
    "eval.temperature": NOT_NEGATIVE,
    "eval.max_rows": POSITIVE,
    "checkpoint.every": NOT_NEGATIVE,
    "checkpoint.keep": POSITIVE,
    "seed": NOT_NEGATIVE,
}

# The first key may not exceed the second.
LIMITS = [
    ("algo.overlong_buffer", "rollout.max_new_tokens"),
    ("train.mini_batch_size", "train.batch_size"),
    ("optim.min_lr", "optim.lr"),
]


def check(config: Config) -> None:
    """Raise ConfigError for the first mistake that shows without the model or the data."""
    for key, (wanted, holds) in RULES.items():
        value = attrgetter(key)(config)
        if value is not None and not holds(value):
            raise ConfigError(f"{key}={value} is not valid: it must be {wanted}.")
    for key, limit_key in LIMITS:
        value, limit = attrgetter(key, limit_key)(config)
        if value is not None and value > limit:
            raise ConfigError(f"{key}={value} exceeds {limit_key}={limit}. Lower the one or raise the other.")
    _check_data(config)
    _check_unused(config)
    if config.reward.name == "python" and ":" not in (config.reward.function or ""):
        raise ConfigError("reward=python needs reward.function=FILE.py:NAME or module:NAME.")


def _check_data(config: Config) -> None:
    data = config.data
    if data.source == "hub" and not data.repo:
        raise ConfigError("A hub data set needs its id in data.repo.")
    for key, value in (("data.train", data.train), ("data.eval", data.eval)):
        is_split = value in (None, "train", "test")
        if data.source == "arithmetic" and not is_split:
            raise ConfigError(f"{key}={value} is no split of the embedded task. To read a file, add data=file.")


def _check_unused(config: Config) -> None:
    """A key that would change nothing is a mistake, since its user expects it to."""
    data, optim = config.data, config.optim
    unused = [
        (config.reward.function and config.reward.name != "python", "reward.function", "reward=python"),
        ((data.repo or data.subset) and data.source != "hub", "data.repo or data.subset", "data=gsm8k"),
        (optim.min_lr and optim.schedule == "constant", "optim.min_lr", "optim.schedule=linear or cosine"),
        (config.eval.every and data.eval is None, "eval.every", "data.eval"),
    ]
    for is_unused, key, needed in unused:
        if is_unused:
            raise ConfigError(f"{key} has no effect without {needed}. Add that, or leave it out.")
