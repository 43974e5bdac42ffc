"""An estimate of the memory that a run needs on each device, and the choice of an engine by it."""

import dataclasses
import math
from dataclasses import dataclass

import yaml

from trainers.config.deepspeed_json import bucket_size
from trainers.config.errors import ConfigError
from trainers.config.schema import Config, EngineConfig
from trainers.config.shape import Shape
from trainers.config.usage import CONF_DIR

GIB = 2**30
USABLE = 0.9  # of a device; the allocator loses the rest
FIXED = {"cpu": 0.55 * GIB}  # the interpreter and its libraries
FIXED_ELSEWHERE = 2 * GIB  # the driver's context, and the buffers of collectives
KEPT_LOGITS = 2**26  # at most, from a forward pass for its backward pass
PASSES_PER_STAGE = 8  # in one round of a pipeline; each round has its own bubble
LADDER = [("ddp", False), ("zero1", False), ("zero2", False), ("zero3", False), ("zero3", True)]  # with offload


@dataclass(frozen=True)
class Load:
    """What is to run, on what."""

    config: Config
    shape: Shape
    longest: int  # tokens in a sample
    devices: int  # of all nodes
    precision: str
    capacity: float  # bytes on each device
    host_capacity: float = math.inf  # for each device

    @property
    def width(self) -> int:
        """Of a number that the model computes with, in bytes."""
        return 4 if self.precision == "fp32" else 2

    @property
    def samples(self) -> bool:
        return self.config.algo.kind in ("group", "ppo")


@dataclass(frozen=True)
class Estimate:
    weights: float
    state: float  # masters, gradients and moments
    activations: float
    buffers: float
    sampling: float  # the peak of a rollout, with a KV cache for one group
    host: float  # what each device's rank keeps there

    @property
    def total(self) -> float:
        return max(self.weights + self.state + self.activations + self.buffers, self.sampling)

    def describe(self, capacity: float) -> str:
        parts = {
            "weights": self.weights,
            "optimizer": self.state,
            "activations": self.activations,
            "other": self.buffers,
        }
        details = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
        rollout = f"; {self.sampling / GIB:.1f} while sampling" if self.sampling else ""
        host = f", and {self.host / GIB:.0f} GiB of the host's for each" if self.host else ""
        return f"about {self.total / GIB:.1f} of {capacity / GIB:.0f} GiB a device ({details}{rollout}){host}"


def settle(load: Load) -> tuple[str, str | None]:
    """Replace `engine=auto` with the simplest that fits. Returns the plan's line, and a warning if none does."""
    config, room = load.config, USABLE * load.capacity
    if load.samples and (copy := _copy_bytes(load) / config.rollout.tp) > load.capacity:
        raise ConfigError(
            f"The sampler needs its copy of the model on each device, {copy / GIB:.0f} GiB, and a device has "
            f"{load.capacity / GIB:.0f}. Split it with rollout=vllm and a larger rollout.tp, or use LoRA with nf4."
        )
    if not config.engine._target_.startswith("trainers."):
        return "not estimated for an engine of your own", None
    if was_auto := config.engine.name == "auto":
        choices = [named_engine(name, offload) for name, offload in LADDER if _is_possible(load, name, offload)]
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


def remedies(config: Config, has_auto: bool = False) -> str:
    engine = config.engine
    helpful = {
        "a lower train.micro_tokens": True,
        "model.gradient_checkpointing=true": not config.model.gradient_checkpointing,
        "rollout.offload=true": config.algo.kind in ("group", "ppo") and not config.rollout.offload,
        "engine=zero3": not has_auto and engine.name not in ("zero3", "mesh"),
        "engine.offload=true": engine.name.startswith("zero") and not engine.offload,
        "LoRA": not config.model.lora.is_on,
        "more devices": True,
    }
    return ", ".join(name for name, helps in helpful.items() if helps)


def named_engine(name: str, offload: bool = False) -> EngineConfig:
    return dataclasses.replace(
        EngineConfig(**yaml.safe_load((CONF_DIR / "engine" / f"{name}.yaml").read_text())), offload=offload
    )


def estimate(load: Load, engine: EngineConfig) -> Estimate:
    config, shape, width = load.config, load.shape, load.width
    lora, is_offloaded = config.model.lora, engine.offload and config.hw.device != "cpu"
    shards_weights = engine.name in ("zero3", "mesh")
    dp = load.devices // (engine.tp * engine.pp)
    # This rank's part of the model, before it is sharded over the data dimension.
    part = shape.layers * shape.layer / (engine.tp * engine.pp) + (shape.table if engine.pp > 1 else shape.tables)
    trained = shape.adapter(lora.rank or 16) / engine.pp if lora.is_on else part
    trainers = 2 if config.algo.kind == "ppo" else 1
    roles = trainers + bool(load.samples and config.algo.kl_coef)
    moments = 8 if config.optim.name == "adamw" else 2 + 6 * (0 if lora.is_on else shape.table / part)

    one_copy = part * width if shards_weights else _copy_bytes(load)
    weights = one_copy * (1 if lora.is_on and not shards_weights else roles) + roles * trained * width * lora.is_on
    master = 4 * (width < 4)
    state = trainers * trained * {
        "ddp": master + 4 + moments,
        "zero1": 4 + width * (width < 4) + (8 + moments) / dp,
        "zero2": (12 + moments) / dp,
        "zero3": (master + 4 + moments) / dp,
        "mesh": (4 - width + 4 + moments) / dp,
    }[engine.name]  # fmt: skip
    host = 0.0
    if is_offloaded:
        host = (trainers * trained * (12 + moments) + weights * shards_weights) / dp
        state = trainers * trained * {"zero1": 4 + 4 / dp, "zero2": 4 / dp, "zero3": 0}[engine.name]  # gradients
    if shards_weights:
        weights = 0 if is_offloaded else weights / dp

    fixed = FIXED.get(config.hw.device, FIXED_ELSEWHERE)
    table_gradients = 0 if lora.is_on else shape.table * width * (2 if shape.is_tied else 1)
    buckets = 2 * bucket_size(shape.width) * 4
    passing = {
        "ddp": 0,
        "zero1": buckets,
        "zero2": buckets + shape.table * 4 * (not lora.is_on),
        "zero3": buckets + (2 * shape.layer + 2 * shape.table) * width + shape.table * 4 * (not lora.is_on),
        "mesh": 3 * shape.layer / engine.tp * width + shape.tables * (width + 4 * (not lora.is_on)),
    }[engine.name]

    sampling = 0.0
    if load.samples:
        resident = (
            (weights / roles if not lora.is_on or shards_weights else weights)
            if config.rollout.offload
            else weights + state
        )
        host += (weights + state - resident) * (config.hw.device != "cpu")
        copies = _copy_bytes(load) * (
            shards_weights + (config.hw.device == "cpu") + (lora.is_on and not config.model.quantize)
        )
        tokens = load.longest + (config.rollout.samples - 1) * min(config.rollout.max_new_tokens, 1024)
        sampling = fixed + resident + copies + tokens * shape.layers * 2 * shape.kv_heads * shape.head_width * width
        if config.rollout.name == "vllm":
            sampling = (
                fixed
                + resident
                + max(config.rollout.memory_share * load.capacity, _copy_bytes(load) / config.rollout.tp)
            )
    return Estimate(weights, state, _activations(load, engine), fixed + table_gradients + passing, sampling, host)


def _activations(load: Load, engine: EngineConfig) -> float:
    config, shape = load.config, load.shape
    batch = config.train.batch_size * (config.rollout.samples if load.samples else 1)
    on_rank = -(-batch * engine.tp * engine.pp // load.devices) * load.longest
    tokens = min(max(config.train.micro_tokens, load.longest), on_rank)
    between = shape.width / (engine.tp if engine.sp else 1)
    # For a model with no fused blocks: two norms keep their input in fp32, and two more copies. Attention keeps its
    # keys and values for every head.
    inside = (4 * shape.heads * shape.head_width + (shape.ffn_matrices + 1) * shape.active_ffn) / engine.tp
    layer = tokens * (between * (8 + 4 * load.width) + inside * load.width)
    # The first stage holds as many micro-batches as there are stages, so a pipeline saves none of this.
    kept = tokens * between * load.width if config.model.gradient_checkpointing else layer
    wire = 2 * PASSES_PER_STAGE * engine.pp * tokens * shape.width * load.width * (engine.pp > 1)
    logits = 4 * min(tokens * shape.table // shape.width, KEPT_LOGITS)
    return shape.layers * kept + 2 * layer + wire + logits


def _copy_bytes(load: Load) -> float:
    shape = load.shape
    per_weight = 0.56 if load.config.model.quantize else load.width
    return shape.layers * shape.layer * per_weight + shape.tables * load.width


def _is_possible(load: Load, name: str, offload: bool) -> bool:
    if name == "zero3" and load.config.model.quantize:
        return False
    return load.config.hw.device != "cpu" if offload else name == "ddp" or load.devices > 1
