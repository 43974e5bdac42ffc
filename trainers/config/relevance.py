"""A key that would change nothing is a mistake, since its user expects it to."""

from collections.abc import Collection

from trainers.config.errors import ConfigError
from trainers.config.schema import Config, EvalConfig

ONLINE = {"group", "ppo"}
LANGUAGE = {*ONLINE, "sft"}
KINDS = {*LANGUAGE, "custom"}

# The kinds of algorithm that read a key, or all keys of a block. The closest entry decides; with none, all do.
READERS: dict[str, set[str]] = {
    "algo": ONLINE,
    **dict.fromkeys(["algo.name", "algo.kind", "algo._target_", "algo.default_lr"], KINDS),
    "algo.loss_aggregation": LANGUAGE,
    **{f"algo.{key}": {"group"} for key in ("kl_estimator", "baseline", "scale_advantages")},
    **{f"algo.{key}": {"ppo"} for key in ("gamma", "lam", "clip_value", "kl_target", "kl_horizon")},
    **{f"algo.critic_{key}": {"ppo"} for key in ("path", "lr", "warmup")},
    "model": LANGUAGE,
    "model.module": {"custom"},
    "data": LANGUAGE,
    **{f"data.{key}": {"custom"} for key in ("dataset", "eval_dataset", "collator")},
    "data.shuffle": KINDS,
    "data.workers": {"sft", "custom"},
    **dict.fromkeys(["reward", "rollout", "eval.samples", "eval.temperature", "train.mini_batch_size"], ONLINE),
    "train.micro_tokens": LANGUAGE,
    "train.micro_rows": {"custom"},
}


def check_relevance(config: Config, given: Collection[str]) -> None:
    """`given` are the keys and groups on the command line."""
    for key in sorted(set(given) - {"algo", "model", "data"}):
        parts = key.replace("/", ".").split(".")
        entries = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        if config.algo.kind not in next((READERS[entry] for entry in entries if entry in READERS), KINDS):
            raise ConfigError(f"{key} has no effect under algo={config.algo.name}. Leave it out, or change algo.")

    data, optim, reward, lora = config.data, config.optim, config.reward, config.model.lora
    unused: list[tuple[object, str, str]] = [
        (reward.parts and reward.name != "mix", "reward.parts", "reward=mix"),
        (reward.weight != 1, "reward.weight", "other rewards in reward.parts"),
        ((data.repo or data.subset) and data.source != "hub", "data.repo or data.subset", "data=gsm8k"),
        (optim.min_lr and optim.schedule == "constant", "optim.min_lr", "optim.schedule=linear or cosine"),
        ((lora.alpha or lora.targets or lora.merge) and not lora.is_on, "model.lora", "model.lora.rank"),
        (config.algo.kl_target and not config.algo.kl_coef, "algo.kl_target", "algo.kl_coef"),
        (config.algo.critic_lr and not optim.lr, "algo.critic_lr", "optim.lr, whose schedule it follows"),
    ]
    # These have defaults, so only the command line shows that the user wants something of them.
    needs = [
        ("algo.kl_horizon", config.algo.kl_target, "algo.kl_target"),
        ("algo.kl_estimator", config.algo.kl_coef, "algo.kl_coef"),
        ("algo.max_sampling_rounds", config.algo.dynamic_sampling, "algo.dynamic_sampling=true"),
        ("algo.max_empty_steps", config.algo.dynamic_sampling, "algo.dynamic_sampling=true"),
        ("reward.timeout_seconds", reward.name != "model", "reward=math or python"),
    ]
    unused += [(key in given and not is_met, key, needed) for key, is_met, needed in needs]
    if config.eval != EvalConfig() and not (data.eval or data.eval_dataset):
        unused.append((True, "eval", "data.eval"))
    for is_unused, key, needed in unused:
        if is_unused:
            raise ConfigError(f"{key} has no effect without {needed}. Add that, or leave it out.")
