"""Whether a run fits its devices by the estimate, which engine that takes, and what else would help."""

import copy

import psutil
import yaml

from trainers.config.errors import ConfigError
from trainers.config.layout import check_mesh, describe
from trainers.config.memory import GIB, Load, estimate
from trainers.config.relevance import ONLINE
from trainers.config.schema import Config, EngineConfig
from trainers.config.shape import find_shape
from trainers.config.usage import CONF_DIR

USABLE = 0.9  # of a device; the allocator loses the rest
LADDER = [("ddp", False), ("zero1", False), ("zero2", False), ("zero3", False), ("zero3", True)]  # with offload


def settle(load: Load) -> tuple[str, str | None]:
    """Replace `engine=auto` with the simplest that fits. Returns the plan's line, and a warning if none does."""
    config, room = load.config, USABLE * load.capacity
    if load.samples and (size := load.copy_bytes / config.rollout.tp) > load.capacity:
        raise ConfigError(
            f"The sampler needs its copy of the model on each device, {size / GIB:.0f} GiB, and a device has "
            f"{load.capacity / GIB:.0f}. Split it with rollout=vllm and a larger rollout.tp, or use LoRA with nf4."
        )
    if not config.engine._target_.startswith("trainers."):
        return "not estimated for an engine of your own", None
    if was_auto := config.engine.name == "auto":
        choices = [_named_engine(name, offload) for name, offload in LADDER if _is_possible(load, name, offload)]
        fitting = (engine for engine in choices if estimate(load, engine).total <= room)
        config.engine = next(fitting, min(choices, key=lambda engine: estimate(load, engine).total))
    found = estimate(load, config.engine)
    if found.host > load.host_capacity:
        short = f"The host has only {load.host_capacity / GIB:.0f} GiB for each device. Use more nodes."
        return found.describe(load.capacity), f"By the estimate, what this run offloads does not fit. {short}"
    if found.total <= room:
        return found.describe(load.capacity), None
    advice = remedies(config, has_auto=was_auto)
    return found.describe(load.capacity), f"By the estimate, this run does not fit its devices. Try {advice}."


def settle_unknown(config: Config) -> None:
    """For a model of which there is no estimate."""
    if config.engine.name == "auto":
        config.engine.name = LADDER[0][0]


def forecast(config: Config, known_devices: int | None) -> dict[str, str]:
    """A dry run's lines: by the profile's typical device, and by the keys where the data would tell the lengths."""
    config = copy.deepcopy(config)
    hw, data = config.hw, config.data
    if config.command != "train" or config.algo.kind == "custom":
        return {}
    if hw.vendor == "auto":
        return {"memory": "not estimated under hw=auto; name a profile, such as hw=cuda8"}
    if not (shape := find_shape(config.model, may_ask_hub=True)):
        return {"memory": "not estimated, since the model's config.json cannot be had"}
    devices = known_devices or hw.devices or 1
    check_mesh(config.engine, known_devices, shape)
    gib = hw.memory_gib or hw.typical_gib or psutil.virtual_memory().total / (hw.devices or 1) / GIB
    longest = data.max_length or min(shape.context or 4096, 4096)
    if config.algo.kind in ONLINE:
        longest = (data.max_length or 512) + config.rollout.max_new_tokens
    precision = config.train.precision.replace("auto", "fp32" if hw.device == "cpu" else "bf16")
    ranks = max(devices, config.engine.tp * config.engine.pp)
    line, warning = settle(Load(config, shape, longest, ranks, precision, gib * GIB))
    facts = {
        "engine": f"{describe(config.engine)} on {devices} x {hw.vendor}",
        "memory": f"{line}, for sequences of {longest} tokens",
    }
    return facts | ({"warning": warning} if warning else {})


def remedies(config: Config, has_auto: bool = False) -> str:
    engine = config.engine
    helpful = {
        "a lower train.micro_tokens": True,
        "model.gradient_checkpointing=true": not config.model.gradient_checkpointing,
        "rollout.offload=true": config.algo.kind in ONLINE and not config.rollout.offload,
        "engine=zero3": not has_auto and engine.name not in ("zero3", "mesh"),
        "engine.offload=true": engine.name.startswith("zero") and not engine.offload,
        "LoRA": not config.model.lora.is_on,
        "more devices": True,
    }
    return ", ".join(name for name, helps in helpful.items() if helps)


def _named_engine(name: str, offload: bool = False) -> EngineConfig:
    return EngineConfig(**yaml.safe_load((CONF_DIR / "engine" / f"{name}.yaml").read_text()), offload=offload)


def _is_possible(load: Load, name: str, offload: bool) -> bool:
    if name == "zero3" and load.config.model.quantize:
        return False
    return load.config.hw.device != "cpu" if offload else name == "ddp" or load.devices > 1
