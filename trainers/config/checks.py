"""The mistakes that show in a config alone: a value outside its key's range, and keys that disagree."""

import dataclasses
import math
import os
import re

from trainers.config import objective
from trainers.config.blend import FROM_SPLIT, weighted_names
from trainers.config.errors import ConfigError
from trainers.config.eval_metrics import RESERVED_SET_NAMES
from trainers.config.eval_sets import named_sets
from trainers.config.keys import has_own_class
from trainers.config.repo_ids import is_repo_id
from trainers.config.reward_mix import held_out_reward, parts_of
from trainers.config.schema import KEYS, AlgoNeeds, Config, RewardConfig, RolloutConfig
from trainers.config.secrets.redaction import is_marked, unknown_secret
from trainers.config.stored import flatten

# The kind of reward that reads each of these keys of a mix's part.
_READERS_OF_PART_KEYS = {"function": "python", "url": "http", "path": "model", "label": "model"}


def check(config: Config) -> None:
    """Raise ConfigError for the first mistake that shows without the model or the data."""
    check_secrets(config)
    _check_ranges(config)
    _check_limits(config)
    _check_needs(config.algo.needs)
    _check_hardware(config)
    if config.optim.name == "custom" and not config.optim._target_:
        raise ConfigError("optim=custom needs a class, as in optim._target_=torch.optim.SGD.")
    _check_best(config)
    _check_export(config)
    _check_algorithm(config)
    _check_agent(config.rollout)
    if config.algo.needs.includes("own_module"):
        _check_own_module(config)
        return
    _check_model(config)
    _check_sets(config)
    _check_data(config)
    _check_reward("reward", config.reward)
    _check_mix("reward", config.reward)
    _check_held_out_reward(config)


def check_secrets(config: Config) -> None:
    """Raise ConfigError if a secret has only its placeholder, as in a command that was taken from a run's files."""
    for key, value in flatten(dataclasses.asdict(config)):
        block, _, name = key.rpartition(".")
        is_exported = block in ("hw.env", "hw.network_env") and name in os.environ
        if is_marked(value) and not is_exported:
            raise unknown_secret(key)


def _check_ranges(config: Config) -> None:
    for name, declared in KEYS.items():
        value = declared.value_in(config)
        if declared.valid and value is not None and not declared.valid.holds(value):
            raise ConfigError(f"{name}={value} is not valid: it must be {declared.valid.text}.")


def _check_limits(config: Config) -> None:
    for name, declared in KEYS.items():
        if not declared.at_most:
            continue
        value = declared.value_in(config)
        limit = KEYS[declared.at_most].value_in(config)
        if value is not None and value > limit:
            raise ConfigError(f"{name}={value} exceeds {declared.at_most}={limit}. Lower the one or raise the other.")


def _check_needs(needs: AlgoNeeds) -> None:
    if needs.rows is None:
        raise ConfigError("algo.needs.rows has no value. Declare algo.needs as the files in conf/algo do.")
    roles = [*needs.trained, *needs.frozen]
    if len(set(roles)) < len(roles):
        raise ConfigError(f"algo.needs names a role twice, in {roles}. Each is either trained or frozen.")
    if needs.includes("own_module") and (needs.sampler or needs.reward):
        raise ConfigError("algo.needs.rows=custom has no language model to sample from or to score. Choose other rows.")
    if needs.group_baseline and not (needs.sampler and needs.reward):
        raise ConfigError("algo.needs.group_baseline compares sampled rewards. Set algo.needs.sampler and reward too.")


def _check_hardware(config: Config) -> None:
    hw = config.hw
    if hw.vendor != "auto" and not config.train.micro_tokens:
        raise ConfigError("train.micro_tokens=0 is not valid: it must be above 0.")
    for name in (*hw.env, *hw.network_env):
        if not (name.isascii() and name.isidentifier()):
            raise ConfigError(f"hw.env.{name} is no variable's name. Use letters, digits and underscores.")
    if hw.device == "npu" and config.model.quantize:
        raise ConfigError("model.quantize needs bitsandbytes, which has no kernels for Ascend. Leave it out.")
    if hw.device == "npu" and config.optim.needs.bitsandbytes:
        raise ConfigError(f"optim={config.optim.name} needs bitsandbytes, which has no kernels for Ascend. Use adamw.")


def _check_best(config: Config) -> None:
    metric = config.checkpoint.best
    if metric and not (config.checkpoint.best_goal or objective.known_goal(config, metric)):
        raise ConfigError(
            f"checkpoint.best={metric} has no known direction. "
            "Add checkpoint.best_goal=maximize or checkpoint.best_goal=minimize."
        )


def _check_export(config: Config) -> None:
    export = config.export
    if config.command != "export":
        return
    if not (export.checkpoint and export.to):
        raise ConfigError("`export` needs a run and a folder to write, as in `export outputs/mine to=my-model`.")
    if export.merge is False and config.algo.needs.score_head:
        raise ConfigError("merge=false is not possible: a reward model is always exported merged. Leave it out.")
    if export.hub and not (export.hub.count("/") == 1 and is_repo_id(export.hub)):
        raise ConfigError(f"hub={export.hub} is no repository's name. Write it as OWNER/NAME.")


def _check_algorithm(config: Config) -> None:
    algo = config.algo
    if algo.critic_lr and not config.optim.lr:
        raise ConfigError(
            "algo.critic_lr needs an optim.lr above 0. To train the critic alone, set algo.critic_warmup."
        )
    if not has_own_class(algo):  # A user's own may get its roles and rows in any way.
        _check_built_in_algorithm(config)
    if config.rollout.samples == 1 and ((algo.needs.group_baseline and algo.reward_coef) or algo.dynamic_sampling):
        other_way = " With algo.reward_coef=0 they are not." if algo.teacher else ""
        raise ConfigError(
            "rollout.samples=1 is not valid: it must be 2 or more, since responses to a prompt are compared."
            + other_way
        )


def _check_built_in_algorithm(config: Config) -> None:
    algo = config.algo
    if algo.needs.includes("teacher") and not algo.teacher:
        raise ConfigError(f"algo={algo.name} needs algo.teacher, a hub id or a folder.")
    if config.data.source == "arithmetic" and algo.needs.has_preferences:
        raise ConfigError(
            f"algo={algo.name} needs rows of preferences, and the embedded task has none. Write data=file "
            "data.train=FILE. examples/help_desk writes some to try."
        )
    if algo.needs.includes("labels") and config.train.batch_size == 1:
        raise ConfigError("train.batch_size=1 is not valid: it must be 2 or more, since KTO compares a batch's rows.")
    if algo.needs.score_head and config.model.lora.merge:
        raise ConfigError("model.lora.merge has no effect: a reward model's final/ is always merged. Leave it out.")


def _check_agent(rollout: RolloutConfig) -> None:
    if rollout.agent and (rollout.tools or rollout.environment):
        raise ConfigError("rollout.agent calls its tools itself. Leave out rollout.tools and rollout.environment.")
    if rollout.agent and rollout.step_tokens:
        raise ConfigError(
            "rollout.step_tokens needs episodes that a checkpoint can hold, and rollout.agent is a running function. "
            "Leave it out, or use rollout.tools."
        )


def _check_own_module(config: Config) -> None:
    nodes = {"model.module": config.model.module, "data.dataset": config.data.dataset}
    if config.data.eval_dataset:
        nodes["data.eval_dataset"] = config.data.eval_dataset
    if config.data.collator:
        nodes["data.collator"] = config.data.collator
    for key, node in nodes.items():
        if not isinstance(node.get("_target_"), str):
            raise ConfigError(f"algo={config.algo.name} needs {key}._target_=FILE.py:NAME or module.NAME.")


def _check_model(config: Config) -> None:
    model = config.model
    if model.module or config.data.dataset:
        raise ConfigError("Your own model.module and data.dataset are trained by algo=custom. Add that.")
    if not (model.path or model.shape):
        raise ConfigError("model.path has no value. Give a hub id or a folder.")
    if not model.path and model.lora.is_on:
        raise ConfigError("LoRA adapts a trained model, and this one starts from scratch. Give model.path.")
    if model.quantize and not model.lora.is_on:
        raise ConfigError("There is nothing to train: model.quantize freezes the weights. Add model.lora.rank=16.")
    if model.lora.init and model.lora.targets:
        raise ConfigError("model.lora.init brings its own targets. Leave out model.lora.targets.")


def _check_data(config: Config) -> None:
    data = config.data
    if data.source == "custom" or not data.train:
        raise ConfigError("data.train has no value. Write data=file data.train=FILE, or choose other data.")
    if data.source == "megatron" and not config.algo.needs.includes("documents"):
        raise ConfigError("data=megatron has tokens and no prompts, so it serves algo=pretrain only. Add that.")
    for split in ("train", "eval"):
        weighted_names(data, split)  # It raises for a list that it cannot read.
    if data.eval == FROM_SPLIT and not data.split:
        raise ConfigError("data.eval=split needs data.split, such as [95,5].")
    if data.split and data.eval not in (None, FROM_SPLIT) and data.source != "megatron":
        raise ConfigError(
            "data.split holds rows out, and data.eval names others. Add data.eval=split, or leave it out."
        )
    if data.source == "hub" and not data.repo:
        raise ConfigError("A hub data set needs its id in data.repo.")
    if data.source == "arithmetic":
        for key, value in (("data.train", data.train), ("data.eval", data.eval)):
            if value not in (None, "train", "test", FROM_SPLIT):
                raise ConfigError(f"{key}={value} is no split of the embedded task. To read a file, add data=file.")


def _check_sets(config: Config) -> None:
    for name, sources in config.eval.sets.items():
        if not re.fullmatch(r"[\w-]+", name) or name in RESERVED_SET_NAMES:
            raise ConfigError(
                f"eval.sets cannot have a set named `{name}`, which would be part of its metrics' names. Use letters, "
                f"digits, - and _, and none of {', '.join(RESERVED_SET_NAMES)}."
            )
        if not sources or sources == FROM_SPLIT or isinstance(sources, dict):
            raise ConfigError(f"eval.sets.{name} names no data. Give a file, a folder, a glob or a hub id.")
    named_sets(config)  # It raises for a list that it cannot read.


def _check_held_out_reward(config: Config) -> None:
    key = "eval.reward"
    reward = held_out_reward(config)
    if not reward:
        return
    if reward.name not in ("math", "python", "http", "model", "mix"):
        raise ConfigError(f"{key} needs a `function`, a `url`, a `path`, `parts`, or `name=math`.")
    for field in ("weight", "is_fallback"):
        if field in config.eval.reward:
            raise ConfigError(f"{key}.{field} has no effect. Leave it out.")
    if reward.parts and reward.name != "mix":
        raise ConfigError(f"{key}.parts has no effect in a {reward.name} reward. Leave it out.")
    if not 0 <= reward.max_failed <= 1:
        raise ConfigError(f"{key}.max_failed={reward.max_failed} is not valid: it must be from 0 to 1.")
    _check_nested_reward(key, reward)
    _check_mix(key, reward)


def _check_reward(key: str, reward: RewardConfig) -> None:
    """Check the reward at `key`, which is the whole block or a part of a mix."""
    if reward.name == "python" and ":" not in (reward.function or ""):
        raise ConfigError(f"reward=python needs {key}.function=FILE.py:NAME or module:NAME.")
    if reward.name == "http" and not (reward.url or "").startswith(("http://", "https://")):
        raise ConfigError(f"reward=http needs {key}.url=http://HOST:PORT/PATH.")
    if reward.name == "model" and not reward.path:
        raise ConfigError(f"reward=model needs {key}.path, a hub id or a folder.")


def _check_mix(key: str, mix: RewardConfig) -> None:
    if mix.name == "mix" and not mix.parts:
        raise ConfigError(f"reward=mix needs parts, such as {key}.parts.math.weight=1 {key}.parts.style.path=MODEL.")
    for name, part in parts_of(mix, key).items():
        part_key = f"{key}.parts.{name}"
        if part.name not in ("math", "python", "http", "model"):
            raise ConfigError(f"{part_key} needs a `function`, a `url`, a `path`, or `name=math`.")
        if "max_failed" in mix.parts[name]:
            raise ConfigError(f"{part_key}.max_failed has no effect. Set {key}.max_failed, for the mix.")
        _check_nested_reward(part_key, part)


def _check_nested_reward(key: str, reward: RewardConfig) -> None:
    """Check a reward that is given within a map, where the schema's own rules do not reach."""
    if not (math.isfinite(reward.weight) and reward.timeout_seconds > 0):
        raise ConfigError(f"{key} needs a finite `weight`, and `timeout_seconds` above 0.")
    if reward.concurrency < 1 or reward.retries < 0:
        raise ConfigError(f"{key} needs `concurrency` above 0, and `retries` of 0 or more.")
    for field, reader in _READERS_OF_PART_KEYS.items():
        if getattr(reward, field) and reward.name != reader:
            raise ConfigError(f"{key}.{field} has no effect in a {reward.name} reward. Leave it out.")
    _check_reward(key, reward)
