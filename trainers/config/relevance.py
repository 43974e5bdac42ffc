"""A key that would change nothing is a mistake, since its user expects it to."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from trainers.config.blend import weighted_names
from trainers.config.errors import ConfigError
from trainers.config.inputs import files_of
from trainers.config.loading.usage import groups
from trainers.config.schema import Config

ONLINE = {"group", "ppo"}
CHAT = {*ONLINE, "sft"}
LANGUAGE = {*CHAT, "pretrain"}
KINDS = {*LANGUAGE, "custom"}

# The kinds of algorithm that read a key, or all keys of a block. The closest entry decides; with none, all do.
READERS: dict[str, set[str]] = {
    "algo": ONLINE,
    **dict.fromkeys(["algo.name", "algo.kind", "algo._target_", "algo.options", "algo.default_lr"], KINDS),
    "algo.loss_aggregation": LANGUAGE,
    **{f"algo.{key}": {"group"} for key in ("kl_estimator", "baseline", "scale_advantages")},
    **{f"algo.{key}": {"ppo"} for key in ("gamma", "lam", "clip_value", "kl_target", "kl_horizon")},
    **{f"algo.critic_{key}": {"ppo"} for key in ("path", "lr", "warmup")},
    "model": LANGUAGE,
    **{f"model.{key}": {"custom"} for key in ("module", "weights", "blocks")},
    "data": LANGUAGE,
    **{f"data.{key}": {"custom"} for key in ("dataset", "eval_dataset", "collator")},
    **{f"data.{key}": CHAT for key in ("answer_key", "system_prompt", "chat_template", "chat_template_kwargs")},
    "data.drop_thinking": {"sft"},
    "hw.peak_tflops": {"pretrain"},
    **{f"hw.{key}": LANGUAGE for key in ("micro_tokens", "typical_gib", "memory_gib")},
    "data.shuffle": KINDS,
    "data.workers": KINDS,
    **dict.fromkeys(["reward", "rollout", "eval.samples", "eval.temperature", "train.mini_batch_size"], ONLINE),
    "train.micro_tokens": LANGUAGE,
    "train.micro_rows": {"custom"},
}

# The launchers that read a key. A site's or a recipe's file may hold it under any.
LAUNCHERS = {
    **{f"launcher.{key}": ["ssh"] for key in ("hosts", "hostfile", "ssh_port", "identity", "ssh_config", "options")},
    **{f"launcher.{key}": ["slurm"] for key in ("nodes", "detach")},
    **{f"launcher.{key}": ["local", "ssh", "slurm"] for key in ("port", "max_restarts")},
    "sweep.max_jobs": ["local"],
}


def readers_of(key: str) -> set[str]:
    parts = key.replace("/", ".").split(".")
    entries = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((READERS[entry] for entry in entries if entry in READERS), KINDS)


def idle_keys(config: Config, given: Collection[str]) -> dict[str, str]:
    """Why each key that has no effect has none. `given` are the keys and groups on the command line."""
    idle = {}
    for key in sorted(set(given) - {"algo", "model", "data"}):
        if config.algo.kind not in readers_of(key) and ("." not in key or not _is_default(config, key)):
            idle[key] = f"{key} has no effect under algo={config.algo.name}. Leave it out, or change algo."
    for group in ("algo", "engine", "launcher", "rollout"):
        block = getattr(config, group)
        is_option = block.name in groups()[group]
        if f"{group}.name" in given and not _is_own(block) and (is_option or group != "algo"):  # a run may be named
            choice = block.name if is_option else "OPTION"
            idle[f"{group}.name"] = f"{group}.name is only a label. Leave it out; to choose, write {group}={choice}."
    for keys, is_met, needed in _needs(config, given):
        for key in keys:
            if not is_met and not _is_default(config, key):
                idle.setdefault(key, f"{key} has no effect without {needed}. Add that, or leave it out.")
    return idle


def harmless_keys(config: Config, given: Collection[str]) -> str:
    """The plan's line on keys that were typed in vain, and are allowed."""
    train, algo = config.train, config.algo
    has_one_update = algo.epochs_per_rollout == 1 and train.mini_batch_size in (None, train.batch_size)
    cases = {
        "with one update a step, since every ratio is 1 (see train.mini_batch_size)": (
            has_one_update and ("algo.clip_", "algo.ratio")
        ),
        "without launcher=slurm": config.launcher.name in ("local", "ssh", "external") and "slurm.",
        "without logger=[wandb]": not config.logger.wandb and "wandb.",
    }
    found = {why: sorted(key for key in given if starts and key.startswith(starts)) for why, starts in cases.items()}
    return "; ".join(f"{', '.join(keys)} {why}" for why, keys in found.items() if keys)


def refuse_idle(jobs: Sequence[Mapping[str, str]]) -> None:
    """From the idle keys of each job. In a sweep, it is enough that one job reads a key."""
    for key, reason in jobs[0].items():
        if all(key in other for other in jobs):
            raise ConfigError(reason)


def _needs(config: Config, given: Collection[str]) -> Iterator[tuple[list[str], object, str]]:
    """Keys, whether they have what they need, and what that is."""
    algo, data, reward = config.algo, config.data, config.reward
    for key in LAUNCHERS.keys() & set(given):
        is_read = _is_own(config.launcher) or config.launcher.name in LAUNCHERS[key]
        yield [key], is_read, f"launcher={' or '.join(LAUNCHERS[key])}"
    engine, is_own = config.engine, _is_own(config.engine)
    is_zero = is_own or engine.name.startswith("zero")
    yield ["engine.offload", "engine.deepspeed_json"], is_zero, "engine=zero1, zero2 or zero3"
    yield ["engine.adjustable"], engine.name == "auto", "engine=auto"
    yield ["engine.tp", "engine.pp"], is_own or engine.name == "mesh", "engine=mesh"
    yield ["model.blocks"], is_own or engine.name in ("zero3", "mesh"), "engine=zero3 or mesh"
    yield ["algo.options"], _is_own(algo), "an algo._target_ of your own"
    if any(key.startswith("model.shape") for key in given):  # a preset's yields to a path
        yield ["model.shape"], not config.model.path, "model.path='', which starts from scratch"
    yield ["engine.sp"], engine.tp > 1, "an engine.tp above 1"
    yield ["data.prompt_key"], data.source != "megatron", "data that has columns"
    yield ["reward.function"], reward.name == "python", "reward=python"
    yield ["reward.path", "reward.label"], reward.name == "model", "reward=model"
    may_wait = reward.name in ("python", "http", "mix")
    yield ["reward.concurrency", "reward.retries"], may_wait, "reward=python, http or mix"
    yield ["reward.parts"], reward.name == "mix", "reward=mix"
    yield ["reward.weight"], False, "a place in reward.parts"
    is_vllm = config.rollout.name == "vllm"
    yield ["rollout.tp", "rollout.memory_share"], is_vllm, "rollout=vllm"
    yield ["rollout.options"], is_vllm or _is_own(config.rollout), "rollout=vllm or a rollout._target_ of your own"
    yield ["rollout.kv_tokens"], config.rollout.name != "vllm", "rollout=builtin"
    yield ["reward.url"], reward.name == "http", "reward=http"
    yield ["data.repo"], data.source == "hub", "data=gsm8k"
    names = (name for split in ("train", "eval") for _, name in weighted_names(data, split))
    may_be_hub = data.source == "hub" or (data.source == "file" and data.subset and not all(map(files_of, names)))
    yield ["data.subset"], may_be_hub, "data from the hub"
    episodes = ["rollout.max_turns", "rollout.max_reply_tokens", "rollout.tool_timeout_seconds"]
    yield episodes, config.rollout.environment, "rollout.environment"
    yield ["eval.checkpoint"], config.command == "evaluate", "the `evaluate` command"
    yield ["preview_rows"], config.command == "preview", "the `preview` command"
    yield ["optim.min_lr"], config.optim.schedule != "constant", "optim.schedule=linear or cosine"
    lora = [f"model.lora.{key}" for key in ("alpha", "targets", "merge", "train_embeddings")]
    yield lora, config.model.lora.is_on, "a model.lora.rank above 0"
    yield ["model.lora.trust_base"], config.model.lora.init, "model.lora.init"
    yield ["model.revision", "model.resize_embeddings"], config.model.path, "model.path"
    yield ["algo.kl_target", "algo.kl_estimator"], algo.kl_coef, "an algo.kl_coef above 0"
    yield ["algo.kl_horizon"], algo.kl_target, "algo.kl_target"
    yield ["algo.max_sampling_rounds", "algo.max_empty_steps"], algo.dynamic_sampling, "algo.dynamic_sampling=true"
    # `data.eval=null` turns evaluation off on purpose, whatever its other keys say.
    evaluation = [f"eval.{key}" for key in vars(config.eval)]
    yield evaluation, data.eval or data.eval_dataset or "data.eval" in given, "data.eval"


def _is_own(block: Any) -> bool:
    """Whether its class is the user's."""
    return not block._target_.startswith(("trainers.", "launchers."))


def _is_default(config: Config, key: str) -> bool:
    try:
        return attrgetter(key)(config) == attrgetter(key)(Config())
    except AttributeError:  # it is inside an open map
        return False
