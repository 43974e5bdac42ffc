"""An estimate of the memory that a run needs on each device."""

import math
from dataclasses import dataclass, replace

from trainers.config.schema import Config, EngineConfig
from trainers.planning.deepspeed_json import bucket_size, offloaded, overlaps_reduction
from trainers.planning.optimizer import state_bytes
from trainers.planning.shape import Shape

GIB = 2**30
FIXED = {"cpu": 0.55 * GIB}  # the interpreter and its libraries
FIXED_ELSEWHERE = 2 * GIB  # the driver's context, and the buffers of collectives
KEPT_LOGITS = 2**26  # at most, from a forward pass for its backward pass
PASSES_PER_STAGE = 8  # in one round of a pipeline; each round has its own bubble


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
        return self.config.algo.needs.sampler

    @property
    def trains_tables(self) -> bool:
        lora = self.config.model.lora
        return lora.train_embeddings or not lora.is_on

    @property
    def copy_bytes(self) -> float:
        """Of one whole model, as it computes."""
        per_weight = 0.56 if self.config.model.quantize else self.width
        return self.shape.layers * self.shape.layer * per_weight + self.shape.tables * self.width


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


def estimate(load: Load, engine: EngineConfig) -> Estimate:
    config, shape, width = load.config, load.shape, load.width
    lora = config.model.lora
    on_host = offloaded(replace(config, engine=engine)) if config.hw.device != "cpu" else set()
    shards_weights = engine.name in ("zero3", "mesh")
    dp = load.devices // (engine.tp * engine.pp)
    # This rank's part of the model, before it is sharded over the data dimension.
    tables = shape.table if engine.pp > 1 else shape.tables
    part = shape.layers * shape.layer / (engine.tp * engine.pp) + tables
    trained = shape.adapter(lora.rank or 16) / engine.pp if lora.is_on else part
    trained_tables = tables if load.trains_tables else 0
    if lora.is_on:
        trained += trained_tables
    trainers = len(config.algo.needs.trained)
    other_models = len([role for role in config.algo.frozen_roles if role != "reference"])
    roles = trainers + len(config.algo.frozen_roles) - other_models  # those that may share a base under LoRA
    embedding = min(trained_tables, shape.table)
    moments = state_bytes(config.optim.needs, trained, embedding, head=trained_tables - embedding) / trained

    one_copy = part * width if shards_weights else load.copy_bytes
    weights = one_copy * (1 if lora.is_on and not shards_weights else roles) + roles * trained * width * lora.is_on
    weights += other_models * one_copy  # Each is taken to have the actor's shape.
    master = 4 * (width < 4)
    state = trainers * trained * {
        "ddp": master + 4 + moments,
        "zero1": 4 + width * (width < 4) + (8 + moments) / dp,
        "zero2": (12 + moments) / dp,
        "zero3": (master + 4 + moments) / dp,
        "mesh": (4 - width + 4 + moments) / dp,
    }[engine.name]  # fmt: skip
    host = 0.0
    if "offload_optimizer" in on_host:
        host += trainers * trained * (12 + moments) / dp
        state = trainers * trained * {"zero1": 4 + 4 / dp, "zero2": 4 / dp, "zero3": 0}[engine.name]  # gradients
    if shards_weights:
        weights /= dp
    if "offload_param" in on_host:
        host += weights
        weights = 0

    sampling = 0.0
    if load.samples:
        actor = weights if lora.is_on and not shards_weights else weights / (roles + other_models)
        resident = actor if config.rollout.offload else weights + state
        host += (weights + state - resident) * (config.hw.device != "cpu")
        sampling = _fixed(load) + resident + _sampler(load, shards_weights)
    return Estimate(weights, state, _activations(load, engine), _fixed(load) + _buffers(load, engine), sampling, host)


def _fixed(load: Load) -> float:
    return FIXED.get(load.config.hw.device, FIXED_ELSEWHERE)


def _buffers(load: Load, engine: EngineConfig) -> float:
    """What exists whole for a moment: gathered weights, and gradients on their way."""
    shape, width, trains_tables = load.shape, load.width, load.trains_tables
    buckets = 2 * bucket_size(shape.width) * 4
    passing = {
        "ddp": 0,
        "zero1": buckets,
        "zero2": buckets + shape.table * 4 * trains_tables,
        "zero3": buckets + (2 * shape.layer + 2 * shape.table) * width + shape.table * 4 * trains_tables,
        "mesh": 3 * shape.layer / engine.tp * width + shape.tables * (width + 4 * trains_tables),
    }[engine.name]
    if engine.name == "zero2" and overlaps_reduction(load.config, stage=2):
        # A second bucket fills while the first is reduced. A gradient too large for one stays until its turn is over.
        passing += (bucket_size(shape.width) + shape.table * trains_tables) * width
    return passing + shape.table * width * (2 if shape.is_tied else 1) * trains_tables


def _sampler(load: Load, shards_weights: bool) -> float:
    """Its copies of the model, and a KV cache for one group."""
    config, shape, rollout = load.config, load.shape, load.config.rollout
    if rollout.name == "vllm":
        return max(rollout.memory_share * load.capacity, load.copy_bytes / rollout.tp)
    copies = shards_weights + (config.model.lora.is_on and not config.model.quantize)
    tokens = load.longest + (rollout.samples - 1) * min(rollout.max_new_tokens, 1024)
    return copies * load.copy_bytes + tokens * shape.layers * 2 * shape.kv_heads * shape.head_width * load.width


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
