"""What the schema's types cannot say: ranges, choices, and keys that must agree."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from trainers.config.blend import FROM_SPLIT, weighted_names
from trainers.config.errors import ConfigError
from trainers.config.hidden import is_marked, unknown_secret
from trainers.config.loading.compose import flatten, parts_of
from trainers.config.loading.usage import COMMANDS
from trainers.config.relevance import KINDS
from trainers.config.schema import Config, RewardConfig

Rule = tuple[str, Callable[[Any], bool]]

POSITIVE: Rule = ("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE: Rule = ("0 or more", lambda value: 0 <= value < math.inf)
FRACTION: Rule = ("from 0 to 1", lambda value: 0 <= value <= 1)
PORT: Rule = ("from 0 to 65535", lambda value: 0 <= value <= 65535)
ADJUSTABLE = ("train.micro_tokens", "model.gradient_checkpointing")


def one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


RULES: dict[str, Rule] = {
    "algo.kind": one_of(*sorted(KINDS)),
    "algo.clip_low": FRACTION,
    "algo.clip_high": NOT_NEGATIVE,
    "algo.clip_dual": ("above 1", lambda value: value > 1),
    "algo.kl_coef": NOT_NEGATIVE,
    "algo.kl_estimator": one_of("k2", "k3"),
    "algo.loss_aggregation": one_of(
        "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
    ),
    "algo.ratio": one_of("token", "sequence"),
    "algo.baseline": one_of("mean", "leave-one-out"),
    "algo.gamma": FRACTION,
    "algo.lam": FRACTION,
    "algo.clip_value": ("above 0", lambda value: value > 0),
    "algo.kl_target": POSITIVE,
    "algo.kl_horizon": POSITIVE,
    "algo.critic_lr": POSITIVE,
    "algo.critic_warmup": NOT_NEGATIVE,
    "algo.max_sampling_rounds": POSITIVE,
    "algo.max_empty_steps": POSITIVE,
    "algo.max_cut_steps": NOT_NEGATIVE,
    "algo.overlong_buffer": NOT_NEGATIVE,
    "algo.epochs_per_rollout": POSITIVE,
    "hw.vendor": one_of("auto", "cpu", "cuda", "rocm", "dtk", "ascend"),
    "hw.device": one_of("auto", "cpu", "cuda", "npu"),
    "hw.kernels": one_of("auto", "native", "portable"),
    "hw.setup_scripts": ("a list of paths", lambda scripts: all(map(_is_script, scripts))),
    "hw.open_files": POSITIVE,
    "hw.memory_gib": POSITIVE,
    "hw.peak_tflops": POSITIVE,
    "engine.adjustable": (f"a list from {', '.join(ADJUSTABLE)}", lambda keys: all(key in ADJUSTABLE for key in keys)),
    "engine.tp": POSITIVE,
    "engine.pp": POSITIVE,
    "data.split": ("two or three shares, such as [80,20]", lambda s: len(s) in (2, 3) and min(s) >= 0 and s[0] > 0),
    "hw.devices": POSITIVE,
    "hw.timeout_minutes": POSITIVE,
    "launcher.port": PORT,
    "launcher.ssh_port": PORT,
    "launcher.nodes": POSITIVE,
    "launcher.max_restarts": NOT_NEGATIVE,
    "launcher.grace_seconds": POSITIVE,
    "checkpoint.every_minutes": POSITIVE,
    "train.max_skipped": POSITIVE,
    "launcher.options": ("a list of Name=value", lambda options: all(re.match(r"\w+[= ].", o) for o in options)),
    "slurm.cpus_per_task": POSITIVE,
    "sweep.goal": one_of("maximize", "minimize"),
    "sweep.max_jobs": POSITIVE,
    "wandb.mode": one_of("online", "offline"),
    "wandb.samples_every": NOT_NEGATIVE,
    "command": one_of(*COMMANDS),
    "model.lora.rank": NOT_NEGATIVE,
    "model.lora.alpha": POSITIVE,
    "model.lora.targets": ("a list of names, or null for all linear layers", bool),
    "model.quantize": one_of("nf4"),
    "data.source": one_of("arithmetic", "hub", "file", "megatron", "custom"),
    "data.max_length": POSITIVE,
    "data.workers": NOT_NEGATIVE,
    "reward.name": one_of("math", "python", "http", "model", "mix"),
    "reward.timeout_seconds": POSITIVE,
    "reward.concurrency": POSITIVE,
    "reward.retries": NOT_NEGATIVE,
    "reward.max_failed": FRACTION,
    "rollout.tool_timeout_seconds": POSITIVE,
    "rollout.samples": POSITIVE,
    "rollout.max_new_tokens": POSITIVE,
    "rollout.temperature": POSITIVE,
    "rollout.top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "rollout.top_k": ("above 0, or null, 0 or -1 for no limit", lambda value: value >= -1),
    "rollout.max_sequences": POSITIVE,
    "rollout.kv_tokens": POSITIVE,
    "rollout.max_turns": ("2 or more", lambda value: value > 1),
    "rollout.max_reply_tokens": POSITIVE,
    "rollout.importance_cap": POSITIVE,
    "rollout.tp": POSITIVE,
    "rollout.memory_share": ("above 0 and below 1", lambda value: 0 < value < 1),
    "preview_rows": NOT_NEGATIVE,
    "optim.name": one_of("adamw", "adamw_8bit"),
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
    "train.micro_tokens": NOT_NEGATIVE,
    "train.precision": one_of("auto", "fp32", "bf16", "fp16"),
    "train.micro_rows": POSITIVE,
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
    check_secrets(config)
    for key, (wanted, holds) in RULES.items():
        value = attrgetter(key)(config)
        if value is not None and not holds(value):
            raise ConfigError(f"{key}={value} is not valid: it must be {wanted}.")
    for key, limit_key in LIMITS:
        value, limit = attrgetter(key, limit_key)(config)
        if value is not None and value > limit:
            raise ConfigError(f"{key}={value} exceeds {limit_key}={limit}. Lower the one or raise the other.")
    _check_hardware(config)
    if config.algo.critic_lr and not config.optim.lr:
        raise ConfigError(
            "algo.critic_lr needs an optim.lr above 0. To train the critic alone, set algo.critic_warmup."
        )
    if config.algo.kind == "custom":
        _check_custom(config)
        return
    if config.rollout.samples == 1 and (config.algo.kind == "group" or config.algo.dynamic_sampling):
        raise ConfigError(
            "rollout.samples=1 is not valid: it must be 2 or more, since responses to a prompt are compared."
        )
    _check_model(config)
    _check_data(config)
    _check_reward("reward", config.reward)
    if config.reward.name == "mix" and not config.reward.parts:
        raise ConfigError("reward=mix needs parts, such as reward.parts.math.weight=1 reward.parts.style.path=MODEL.")
    for name, part in parts_of(config.reward).items():
        if part.name not in ("math", "python", "http", "model"):
            raise ConfigError(f"reward.parts.{name} needs a `function`, a `url`, a `path`, or `name=math`.")
        if not (math.isfinite(part.weight) and part.timeout_seconds > 0):
            raise ConfigError(f"reward.parts.{name} needs a finite `weight`, and `timeout_seconds` above 0.")
        if part.concurrency < 1 or part.retries < 0:
            raise ConfigError(f"reward.parts.{name} needs `concurrency` above 0, and `retries` of 0 or more.")
        if "max_failed" in config.reward.parts[name]:
            raise ConfigError(f"reward.parts.{name}.max_failed has no effect. Set reward.max_failed, for the mix.")
        for field, reader in (("function", "python"), ("url", "http"), ("path", "model"), ("label", "model")):
            if getattr(part, field) and part.name != reader:
                raise ConfigError(f"reward.parts.{name}.{field} has no effect in a {part.name} reward. Leave it out.")
        _check_reward(f"reward.parts.{name}", part)


def check_secrets(config: Config) -> None:
    """A command or a job that was taken from a run's files lacks them."""
    for key, value in flatten(dataclasses.asdict(config)):
        block, _, name = key.rpartition(".")
        is_exported = block in ("hw.env", "hw.network_env") and name in os.environ
        if is_marked(value) and not is_exported:
            raise unknown_secret(key)


def _is_script(entry: Any) -> bool:
    paths = entry if isinstance(entry, list) else [entry]
    return any(paths) and all(path is None or isinstance(path, str) for path in paths)


def _check_hardware(config: Config) -> None:
    hw = config.hw
    if hw.vendor != "auto" and not config.train.micro_tokens:
        raise ConfigError("train.micro_tokens=0 is not valid: it must be above 0.")
    for name in (*hw.env, *hw.network_env):
        if not (name.isascii() and name.isidentifier()):
            raise ConfigError(f"hw.env.{name} is no variable's name. Use letters, digits and underscores.")
    if hw.device == "npu" and (config.model.quantize or config.optim.name == "adamw_8bit"):
        key, fix = ("model.quantize", "Leave it out") if config.model.quantize else ("optim=adamw_8bit", "Use adamw")
        raise ConfigError(f"{key} needs bitsandbytes, which has no kernels for Ascend. {fix}.")


def _check_custom(config: Config) -> None:
    data = config.data
    needed = {"model.module": config.model.module, "data.dataset": data.dataset}
    optional = {"data.eval_dataset": data.eval_dataset, "data.collator": data.collator}
    for key, node in (needed | {key: node for key, node in optional.items() if node}).items():
        if not isinstance(node.get("_target_"), str):
            raise ConfigError(f"algo=custom needs {key}._target_=FILE.py:NAME or module.NAME.")


def _check_model(config: Config) -> None:
    model, lora = config.model, config.model.lora
    if model.module or config.data.dataset:
        raise ConfigError("Your own model.module and data.dataset are trained by algo=custom. Add that.")
    if not (model.path or model.shape):
        raise ConfigError("model.path has no value. Give a hub id or a folder.")
    if not model.path and lora.is_on:
        raise ConfigError("LoRA adapts a trained model, and this one starts from scratch. Give model.path.")
    if model.quantize and not lora.is_on:
        raise ConfigError("There is nothing to train: model.quantize freezes the weights. Add model.lora.rank=16.")
    if lora.init and lora.targets:
        raise ConfigError("model.lora.init brings its own targets. Leave out model.lora.targets.")


def _check_data(config: Config) -> None:
    data = config.data
    if data.source == "custom" or not data.train:
        raise ConfigError("data.train has no value. Write data=file data.train=FILE, or choose other data.")
    if data.source == "megatron" and config.algo.kind != "pretrain":
        raise ConfigError("data=megatron has tokens and no prompts, so it serves algo=pretrain only. Add that.")
    for split in ("train", "eval"):
        weighted_names(data, split)
    if data.eval == FROM_SPLIT and not data.split:
        raise ConfigError("data.eval=split needs data.split, such as [95,5].")
    if data.split and data.eval not in (None, FROM_SPLIT) and data.source != "megatron":
        raise ConfigError(
            "data.split holds rows out, and data.eval names others. Add data.eval=split, or leave it out."
        )
    if data.source == "hub" and not data.repo:
        raise ConfigError("A hub data set needs its id in data.repo.")
    for key, value in (("data.train", data.train), ("data.eval", data.eval)):
        is_split = value in (None, "train", "test", FROM_SPLIT)
        if data.source == "arithmetic" and not is_split:
            raise ConfigError(f"{key}={value} is no split of the embedded task. To read a file, add data=file.")


def _check_reward(key: str, reward: RewardConfig) -> None:
    if reward.name == "python" and ":" not in (reward.function or ""):
        raise ConfigError(f"reward=python needs {key}.function=FILE.py:NAME or module:NAME.")
    if reward.name == "http" and not (reward.url or "").startswith(("http://", "https://")):
        raise ConfigError(f"reward=http needs {key}.url=http://HOST:PORT/PATH.")
    if reward.name == "model" and not reward.path:
        raise ConfigError(f"reward=model needs {key}.path, a hub id or a folder.")
