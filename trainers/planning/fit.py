"""Whether a run fits its devices by the estimate, which engine that takes, and what else would help."""

import copy
import dataclasses
from collections.abc import Iterator

from trainers.config.errors import ConfigError
from trainers.config.groups import option_values
from trainers.config.keys import has_own_class
from trainers.config.schema import Config, EngineConfig, ModelConfig
from trainers.planning import host_memory
from trainers.planning.deepspeed_json import offloaded
from trainers.planning.layout import check_mesh, describe
from trainers.planning.memory import GIB, estimate
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import Shape, find_shape

USABLE = 0.9  # of a device's memory; the allocator loses the rest
AUTO_ENGINES = ("ddp", "zero1", "zero2", "zero3")  # from the simplest
SMALLEST_PACK = 2048  # tokens; in smaller packs, launches and reductions take much of a device's time

# A dry run reads no data. Without data.max_length, it takes these for the longest in tokens.
_ASSUMED_PROMPT = 512
_ASSUMED_ROW = 4096


def choose_engine(setup: RunSetup) -> tuple[dict[str, str], str | None]:
    """Replace `engine=auto` with the simplest layout that fits.

    Returns the plan's lines by their labels, and a warning if the run does not fit.
    """
    config = setup.config
    _check_sampler_fits(setup)
    if has_own_class(config.engine):
        return {"memory": "not estimated for an engine of your own"}, None
    usable_bytes = USABLE * setup.capacity
    was_auto = config.engine.name == "auto"
    adjustments = _apply(config, _first_that_fits(setup, usable_bytes)) if was_auto else []

    needed = estimate(setup, config.engine)
    lines = {"memory": needed.describe(setup.capacity)}
    if adjustments:
        lines["adjusted"] = f"{' '.join(adjustments)}, by engine=auto to save memory"
    if needed.host > setup.host_capacity:
        advice = f"The host has only {setup.host_capacity / GIB:.0f} GiB for each device. Use more nodes."
        return lines, f"By the estimate, what this run offloads does not fit. {advice}"
    if needed.total > usable_bytes:
        return lines, f"By the estimate, this run does not fit its devices. Try {remedies(config, was_auto)}."
    return lines, None


def choose_engine_without_estimate(config: Config) -> None:
    """Replace `engine=auto` with the simplest engine, for a model of which there is no estimate."""
    if config.engine.name == "auto":
        config.engine.name = AUTO_ENGINES[0]


def forecast(config: Config, known_devices: int | None) -> dict[str, str]:
    """Return a dry run's lines on the engine and on memory, by the profile's typical device."""
    config = copy.deepcopy(config)
    hw = config.hw
    if config.command != "train" or config.algo.needs.includes("own_module"):
        return {}
    if hw.vendor == "auto":
        return {"memory": "not estimated under hw=auto; name a profile, such as hw=cuda8"}
    shape = find_shape(config.model, may_ask_hub=True)
    if not shape:
        return {"memory": "not estimated, since the model's config.json cannot be had"}
    check_mesh(config.engine, known_devices, shape)

    other_shapes = {}
    for role, path in config.algo.frozen_paths.items():
        other_shape = find_shape(ModelConfig(path=path), may_ask_hub=True)
        if not other_shape:
            return {"memory": f"not estimated, since the {role}'s config.json cannot be had"}
        other_shapes[role] = other_shape

    devices = known_devices or hw.devices or 1
    setup = dataclasses.replace(assumed_setup(config, shape, devices), other_shapes=other_shapes)
    lines, warning = choose_engine(setup)
    lines["memory"] += f", for sequences of {setup.longest} tokens"
    if warning:
        lines["warning"] = warning
    return {"engine": f"{describe(config.engine)} on {devices} x {hw.vendor}", **lines}


def remedies(config: Config, was_auto: bool = False) -> str:
    """Return what would save this run memory, as a list in words."""
    engine = config.engine
    can_shard_more = not (was_auto or engine.shards_weights or config.optim.needs_whole_parameters)
    would_help = {
        "a lower train.micro_tokens": True,
        "model.gradient_checkpointing=true": not config.model.gradient_checkpointing,
        "rollout.offload=true": config.algo.needs.sampler and not config.rollout.offload,
        "engine=zero3": can_shard_more,
        "engine.offload=true": engine.name.startswith("zero") and not offloaded(config),
        "LoRA": not config.model.lora.is_on,
        "more devices": True,
    }
    return ", ".join(remedy for remedy, helps in would_help.items() if helps)


def _check_sampler_fits(setup: RunSetup) -> None:
    copy_bytes = setup.sampler_model_bytes(setup.config.engine) / setup.config.rollout.tp
    if setup.config.algo.needs.sampler and copy_bytes > setup.capacity:
        raise ConfigError(
            f"The sampler needs its copy of the model on each device, {copy_bytes / GIB:.0f} GiB, and a device has "
            f"{setup.capacity / GIB:.0f}. Split it with rollout=vllm and a larger rollout.tp, or use LoRA with nf4 "
            "under engine=ddp."
        )


def assumed_setup(config: Config, shape: Shape, devices: int) -> RunSetup:
    """Return the setup by the keys alone, where a real run would ask its devices and its data."""
    hw = config.hw
    if config.algo.needs.sampler:
        longest = (config.data.max_length or _ASSUMED_PROMPT) + config.rollout.max_new_tokens
    else:
        longest = config.data.max_length or min(shape.context_length or _ASSUMED_ROW, _ASSUMED_ROW)
    if config.algo.needs.includes("pairs"):
        longest *= 2  # A pack holds both sides, which may share little.
    precision = config.train.precision
    if precision == "auto":
        precision = "fp32" if hw.device == "cpu" else "bf16"
    device_gib = hw.memory_gib or hw.typical_gib
    capacity = device_gib * GIB if device_gib else host_memory.total_bytes() / (hw.devices or 1)
    ranks = max(devices, config.engine.tp * config.engine.pp)
    return RunSetup(config, shape, longest, ranks, precision, capacity)


def _first_that_fits(setup: RunSetup, usable_bytes: float) -> Config:
    """Return the first candidate that fits, or else the one that needs the least."""
    sizes = []
    for candidate in _candidates(setup):
        size = estimate(dataclasses.replace(setup, config=candidate), candidate.engine).total
        if size <= usable_bytes:
            return candidate
        sizes.append((size, candidate))
    _, smallest = min(sizes, key=lambda pair: pair[0])
    return smallest


def _candidates(setup: RunSetup) -> Iterator[Config]:
    """Yield what `engine=auto` may make of the config, in the order of preference. Offload is slowest, so last."""
    for engines in _possible_engines(setup):
        for variant in _variants(setup.config):
            for engine in engines:
                yield dataclasses.replace(variant, engine=engine)


def _possible_engines(setup: RunSetup) -> tuple[list[EngineConfig], list[EngineConfig]]:
    """Return the engines that keep everything on the devices, and those that offload."""
    if setup.config.optim.needs_whole_parameters:
        return [_named_engine("ddp")], []
    names = list(AUTO_ENGINES)
    offloading = []
    if setup.config.hw.device != "cpu":
        offloading.append(_named_engine("zero3", offload=True))
    if setup.devices == 1:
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


def _apply(config: Config, chosen: Config) -> list[str]:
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
    return EngineConfig(**option_values("engine", name), offload=offload)
