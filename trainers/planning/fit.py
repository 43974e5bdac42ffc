"""Whether a run fits its devices by the estimate, which engine that takes, and what else would help."""

import copy
import dataclasses
from collections.abc import Iterator

import yaml

from trainers.config.errors import ConfigError
from trainers.config.groups import CONF_DIR
from trainers.config.schema import Config, EngineConfig
from trainers.planning import host_memory
from trainers.planning.deepspeed_json import offloaded
from trainers.planning.layout import check_mesh, describe
from trainers.planning.memory import GIB, Load, estimate
from trainers.planning.shape import find_shape

USABLE = 0.9  # of a device; the allocator loses the rest
LADDER = ("ddp", "zero1", "zero2", "zero3")  # from the simplest
SMALLEST_PACK = 2048  # tokens; in smaller packs, launches and reductions take much of a device's time


def choose_engine(load: Load) -> tuple[dict[str, str], str | None]:
    """Replace `engine=auto` with the simplest layout that fits.

    Returns the plan's lines by their labels, and a warning if the run does not fit.
    """
    config, room = load.config, USABLE * load.capacity
    if load.samples and (size := load.copy_bytes / config.rollout.tp) > load.capacity:
        raise ConfigError(
            f"The sampler needs its copy of the model on each device, {size / GIB:.0f} GiB, and a device has "
            f"{load.capacity / GIB:.0f}. Split it with rollout=vllm and a larger rollout.tp, or use LoRA with nf4."
        )
    if not config.engine._target_.startswith("trainers."):
        return {"memory": "not estimated for an engine of your own"}, None
    was_auto = config.engine.name == "auto"
    changes = _adopt(config, _choose(load, room)) if was_auto else []
    found = estimate(load, config.engine)
    lines = {"memory": found.describe(load.capacity)}
    if changes:
        lines["adjusted"] = f"{' '.join(changes)}, by engine=auto to save memory"
    if found.host > load.host_capacity:
        short = f"The host has only {load.host_capacity / GIB:.0f} GiB for each device. Use more nodes."
        return lines, f"By the estimate, what this run offloads does not fit. {short}"
    if found.total <= room:
        return lines, None
    advice = remedies(config, has_auto=was_auto)
    return lines, f"By the estimate, this run does not fit its devices. Try {advice}."


def choose_engine_without_estimate(config: Config) -> None:
    """For a model of which there is no estimate."""
    if config.engine.name == "auto":
        config.engine.name = LADDER[0]


def forecast(config: Config, known_devices: int | None) -> dict[str, str]:
    """A dry run's lines: by the profile's typical device, and by the keys where the data would tell the lengths."""
    config = copy.deepcopy(config)
    hw, data = config.hw, config.data
    if config.command != "train" or config.algo.needs.includes("own_module"):
        return {}
    if hw.vendor == "auto":
        return {"memory": "not estimated under hw=auto; name a profile, such as hw=cuda8"}
    if not (shape := find_shape(config.model, may_ask_hub=True)):
        return {"memory": "not estimated, since the model's config.json cannot be had"}
    devices = known_devices or hw.devices or 1
    check_mesh(config.engine, known_devices, shape)
    gib = hw.memory_gib or hw.typical_gib or host_memory.total_bytes() / (hw.devices or 1) / GIB
    longest = data.max_length or min(shape.context or 4096, 4096)
    if config.algo.needs.sampler:
        longest = (data.max_length or 512) + config.rollout.max_new_tokens
    precision = config.train.precision.replace("auto", "fp32" if hw.device == "cpu" else "bf16")
    ranks = max(devices, config.engine.tp * config.engine.pp)
    lines, warning = choose_engine(Load(config, shape, longest, ranks, precision, gib * GIB))
    lines["memory"] += f", for sequences of {longest} tokens"
    facts = {"engine": f"{describe(config.engine)} on {devices} x {hw.vendor}", **lines}
    return facts | ({"warning": warning} if warning else {})


def remedies(config: Config, has_auto: bool = False) -> str:
    engine = config.engine
    can_shard = not config.optim.needs_whole_parameters
    helpful = {
        "a lower train.micro_tokens": True,
        "model.gradient_checkpointing=true": not config.model.gradient_checkpointing,
        "rollout.offload=true": config.algo.needs.sampler and not config.rollout.offload,
        "engine=zero3": can_shard and not has_auto and engine.name not in ("zero3", "mesh"),
        "engine.offload=true": engine.name.startswith("zero") and not offloaded(config),
        "LoRA": not config.model.lora.is_on,
        "more devices": True,
    }
    return ", ".join(name for name, helps in helpful.items() if helps)


def _choose(load: Load, room: float) -> Config:
    """Return the first candidate that fits in `room` bytes, or else the one that needs the least."""
    sizes = []
    for candidate in _candidates(load):
        size = estimate(dataclasses.replace(load, config=candidate), candidate.engine).total
        if size <= room:
            return candidate
        sizes.append((size, candidate))
    _, smallest = min(sizes, key=lambda pair: pair[0])
    return smallest


def _candidates(load: Load) -> Iterator[Config]:
    """Yield what `engine=auto` may make of the config, in the order of preference. Offload is slowest, so last."""
    for engines in _possible_engines(load):
        for variant in _variants(load.config):
            for engine in engines:
                yield dataclasses.replace(variant, engine=engine)


def _possible_engines(load: Load) -> tuple[list[EngineConfig], list[EngineConfig]]:
    """Return the engines that keep everything on the devices, and those that offload."""
    if load.config.optim.needs_whole_parameters:
        return [_named_engine("ddp")], []
    names = list(LADDER)
    if load.config.model.quantize:
        names.remove("zero3")  # It cannot shard quantized weights.
    offloading = []
    if "zero3" in names and load.config.hw.device != "cpu":
        offloading.append(_named_engine("zero3", offload=True))
    if load.devices == 1:
        names = ["ddp"]
    return [_named_engine(name) for name in names], offloading


def _variants(config: Config) -> Iterator[Config]:
    """Yield the config as it is and with ever smaller packs, and then all those with gradient checkpointing."""
    adjustable = config.engine.adjustable
    budgets = [config.train.micro_tokens]
    while "train.micro_tokens" in adjustable and budgets[-1] // 2 >= SMALLEST_PACK:
        budgets.append(budgets[-1] // 2)
    models = [config.model]
    if "model.gradient_checkpointing" in adjustable:
        models.append(dataclasses.replace(config.model, gradient_checkpointing=True))
    for model in models:
        for budget in budgets:
            train = dataclasses.replace(config.train, micro_tokens=budget)
            yield dataclasses.replace(config, model=model, train=train)


def _adopt(config: Config, chosen: Config) -> list[str]:
    """Make the choice in place, since the run's parts hold this config's blocks. Returns the changes as overrides."""
    changes = []
    config.engine = chosen.engine
    if chosen.train.micro_tokens != config.train.micro_tokens:
        config.train.micro_tokens = chosen.train.micro_tokens
        changes.append(f"train.micro_tokens={chosen.train.micro_tokens}")
    if chosen.model.gradient_checkpointing and not config.model.gradient_checkpointing:
        config.model.gradient_checkpointing = True
        changes.append("model.gradient_checkpointing=true")
    return changes


def _named_engine(name: str, offload: bool = False) -> EngineConfig:
    return EngineConfig(**yaml.safe_load((CONF_DIR / "engine" / f"{name}.yaml").read_text()), offload=offload)
