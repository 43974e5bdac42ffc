"""An estimate of the memory that a run needs on each device. All sizes are in bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainers.config.schema import Config, EngineConfig
from trainers.planning.deepspeed_json import bucket_size, offloaded, overlaps_reduction
from trainers.planning.optimizer import state_bytes
from trainers.planning.parallel_layout import ParallelLayout
from trainers.planning.shape import Shape

GIB = 2**30
FP32 = 4
NF4 = 0.56  # for each weight, with its share of the scales
CPU_OVERHEAD = 0.55 * GIB  # the interpreter and its libraries
ACCELERATOR_OVERHEAD = 2 * GIB  # the driver's context, and the buffers of collectives

KEPT_LOGITS = 2**26  # A forward pass keeps at most this many for its backward pass.
PASSES_PER_STAGE = 8  # in one round of a pipeline; each round has its own bubble
ASSUMED_LORA_RANK = 16  # of an adapter whose rank only its files tell


@dataclass(frozen=True)
class RunSetup:
    """What is to run, on what."""

    config: Config
    shape: Shape
    longest: int  # tokens in a sample, or in a pair
    devices: int  # of all nodes
    precision: str
    capacity: float  # of each device
    host_capacity: float = math.inf  # for each device
    other_shapes: Mapping[str, Shape] = field(default_factory=dict)  # of the frozen roles with files of their own

    @property
    def value_bytes(self) -> int:
        """The size of a number that the model computes with."""
        return FP32 if self.precision == "fp32" else 2

    @property
    def model_bytes(self) -> float:
        """The size of one whole model, as it computes."""
        shape = self.shape
        layer_weight_bytes = NF4 if self.config.model.quantize else self.value_bytes
        layers = shape.num_layers * shape.layer_parameters * layer_weight_bytes
        return layers + shape.both_tables_parameters * self.value_bytes


@dataclass(frozen=True)
class Estimate:
    """What a run needs on each device. The first four make up the peak of an update."""

    weights: float
    state: float  # master weights, gradients and the optimizer's state
    activations: float
    buffers: float
    sampling: float  # the peak of a rollout, with a KV cache for one group
    host: float  # what each device's rank keeps there

    @property
    def update(self) -> float:
        return self.weights + self.state + self.activations + self.buffers

    @property
    def total(self) -> float:
        return max(self.update, self.sampling)

    def describe(self, capacity: float) -> str:
        """Return the plan's line on memory."""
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


def estimate(setup: RunSetup, engine: EngineConfig) -> Estimate:
    """Return what the run needs under this engine, whichever its config names."""
    config = setup.config
    rank = _RankMemory(setup, engine)
    has_own_memory = config.hw.device != "cpu"
    on_host = offloaded(replace(config, engine=engine)) if has_own_memory else set()

    weights = rank.weights()
    state = rank.training_state()
    host = 0.0
    if "offload_optimizer" in on_host:
        host += rank.offloaded_state()
        state = rank.gradients_beside_offload()
    if "offload_param" in on_host:
        host += weights
        weights = 0

    overhead = ACCELERATOR_OVERHEAD if has_own_memory else CPU_OVERHEAD
    sampling = 0.0
    if config.algo.needs.sampler:
        resident = rank.actors_part_of(weights) if config.rollout.offload else weights + state
        if has_own_memory:
            host += weights + state - resident
        sampling = overhead + resident + rank.sampler()
    return Estimate(weights, state, rank.activations(), overhead + rank.buffers(), sampling, host)


class _RankMemory:
    """The terms of the estimate, for one rank. A role has the actor's shape, unless it is in `other_shapes`."""

    def __init__(self, setup: RunSetup, engine: EngineConfig) -> None:
        self.setup = setup
        self.config = setup.config
        self.shape = setup.shape
        self.engine = engine
        self.value_bytes = setup.value_bytes
        self.dp = ParallelLayout.of(setup.devices, tp=engine.tp, pp=engine.pp).dp
        self.shards_weights = engine.shards_weights

        lora = self.config.model.lora
        self.has_lora = lora.is_on
        self.trains_tables = lora.train_embeddings or not lora.is_on
        self.trained_roles = len(self.config.algo.needs.trained)
        frozen = [role for role in self.config.algo.frozen_roles if role not in setup.other_shapes]
        is_reference_the_base = lora.is_on and not (lora.init or lora.train_embeddings)
        if self.shards_weights and is_reference_the_base:  # The actor runs in its place.
            frozen = [role for role in frozen if role != "reference"]
        # Under LoRA these have adapters on the actor's base. Any other frozen role is whole.
        self.related_roles = self.trained_roles + frozen.count("reference")
        self.all_roles = self.trained_roles + len(frozen)

        # These count parameters of one role on this rank, before they are sharded over the data dimension.
        shape = self.shape
        tables = shape.table_parameters if engine.pp > 1 else shape.both_tables_parameters
        self.parameters = shape.num_layers * shape.layer_parameters / (engine.tp * engine.pp) + tables
        self.trained_tables = tables if self.trains_tables else 0
        self.trained = self.parameters
        if lora.is_on:
            self.trained = shape.adapter_parameters(lora.rank or ASSUMED_LORA_RANK) / engine.pp + self.trained_tables

    def weights(self) -> float:
        """Return the size of all roles' weights, as they compute."""
        adapters = self.related_roles * self.trained * self.value_bytes if self.has_lora else 0
        if self.shards_weights:
            return (self.all_roles * self.parameters * self.value_bytes + adapters) / self.dp + self._other_models()
        return self._whole_models() * self.setup.model_bytes + adapters + self._other_models()

    def actors_part_of(self, weights: float) -> float:
        """Return how much of the weights must stay on the device while the actor samples."""
        weights = max(weights - self._other_models(), 0)
        return weights / (self.all_roles if self.shards_weights else self._whole_models())

    def training_state(self) -> float:
        """Return the size of the master weights, the gradients and the optimizer's state."""
        is_mixed = self.value_bytes < FP32
        master = FP32 if is_mixed else 0  # In fp32 the weights are their own masters.
        low_precision_gradient = self.value_bytes if is_mixed else 0
        optimizer = self._optimizer_bytes()
        per_parameter = {
            "ddp": master + FP32 + optimizer,
            "zero1": FP32 + low_precision_gradient + (2 * FP32 + optimizer) / self.dp,
            "zero2": (3 * FP32 + optimizer) / self.dp,
            "zero3": (master + FP32 + optimizer) / self.dp,
            "mesh": (2 * FP32 - self.value_bytes + optimizer) / self.dp,  # Its masters are the weights, counted above.
        }
        return self.trained_roles * self.trained * per_parameter[self.engine.name]

    def offloaded_state(self) -> float:
        """Return what ZeRO keeps on the host when it offloads the optimizer."""
        return self.trained_roles * self.trained * (3 * FP32 + self._optimizer_bytes()) / self.dp

    def gradients_beside_offload(self) -> float:
        """Return what then stays on the device."""
        per_parameter = {"zero1": FP32 + FP32 / self.dp, "zero2": FP32 / self.dp, "zero3": 0}
        return self.trained_roles * self.trained * per_parameter[self.engine.name]

    def buffers(self) -> float:
        """Return the size of what exists whole for a moment: gathered weights, and gradients on their way."""
        shape = self.shape
        bucket = bucket_size(shape.hidden_size)
        buckets = 2 * bucket * FP32
        trained_table = shape.table_parameters if self.trains_tables else 0
        table_gradients = trained_table * self.value_bytes * (2 if shape.is_tied else 1)

        if self.engine.name == "ddp":
            return table_gradients
        if self.engine.name == "zero1":
            return table_gradients + buckets
        if self.engine.name == "zero2":
            size = table_gradients + buckets + trained_table * FP32
            if overlaps_reduction(self.config, stage=2):
                # A second bucket fills while the first is reduced. A gradient too large for one waits its turn.
                size += (bucket + trained_table) * self.value_bytes
            return size
        largest = max([shape, *self.setup.other_shapes.values()], key=lambda one: one.layer_parameters)
        if self.engine.name == "zero3":
            gathered = 2 * (largest.layer_parameters + largest.table_parameters) * self.value_bytes
            return table_gradients + buckets + gathered + trained_table * FP32
        gathered_layers = 3 * largest.layer_parameters / self.engine.tp * self.value_bytes
        per_table_parameter = self.value_bytes + (FP32 if self.trains_tables else 0)
        return table_gradients + gathered_layers + shape.both_tables_parameters * per_table_parameter

    def sampler(self) -> float:
        """Return the size of the sampler's copies of the model, and of a KV cache for one group."""
        setup = self.setup
        rollout = self.config.rollout
        if rollout.name == "vllm":
            return max(rollout.memory_share * setup.capacity, setup.model_bytes / rollout.tp)
        merges_adapter = self.has_lora and not self.config.model.quantize
        copies = int(self.shards_weights) + int(merges_adapter)
        tokens = setup.longest + (rollout.samples - 1) * min(rollout.max_new_tokens, 1024)
        kv_values_per_token = self.shape.num_layers * 2 * self.shape.num_kv_heads * self.shape.head_dim
        return copies * setup.model_bytes + tokens * kv_values_per_token * self.value_bytes

    def activations(self) -> float:
        """Return what a forward pass keeps for its backward pass, in a model with no fused blocks."""
        shape = self.shape
        engine = self.engine
        tokens = self._micro_batch_tokens()

        # These are values for each token, outside and inside the blocks that tensor parallelism splits.
        residual = shape.hidden_size / (engine.tp if engine.sp else 1)
        attention = 4 * shape.num_heads * shape.head_dim  # It keeps its keys and values for every head.
        ffn = (shape.ffn_matrices + 1) * shape.active_ffn_size
        norms_bytes = residual * 2 * (FP32 + 2 * self.value_bytes)  # Each keeps its input in fp32, and two more copies.
        layer = tokens * (norms_bytes + (attention + ffn) / engine.tp * self.value_bytes)

        # The first stage holds as many micro-batches as there are stages, so a pipeline saves none of this.
        kept_per_layer = tokens * residual * self.value_bytes if self.config.model.gradient_checkpointing else layer
        between_stages = 0
        if engine.pp > 1:
            between_stages = 2 * PASSES_PER_STAGE * engine.pp * tokens * shape.hidden_size * self.value_bytes
        logits = FP32 * min(tokens * shape.vocab_size, KEPT_LOGITS)
        return shape.num_layers * kept_per_layer + 2 * layer + between_stages + logits

    def _other_models(self) -> float:
        """Return the size of the models that have shapes of their own."""
        size = sum(shape.parameters for shape in self.setup.other_shapes.values()) * self.value_bytes
        return size / self.setup.devices if self.shards_weights else size

    def _whole_models(self) -> int:
        """Return how many models an engine holds that does not shard weights."""
        return self.all_roles - self.related_roles + 1 if self.has_lora else self.all_roles

    def _optimizer_bytes(self) -> float:
        """Return the size of the optimizer's state for each trained parameter, on average."""
        embedding = min(self.trained_tables, self.shape.table_parameters)
        head = self.trained_tables - embedding
        return state_bytes(self.config.optim.needs, self.trained, embedding, head) / self.trained

    def _micro_batch_tokens(self) -> int:
        """Return the tokens of the largest forward pass. A sample is never split, and a rank has only its share."""
        samples = self.config.train.batch_size
        if self.config.algo.needs.sampler:
            samples *= self.config.rollout.samples
        if self.config.algo.needs.includes("labels"):
            samples *= 2  # A row may be a pair, which gives two.
        samples_on_rank = math.ceil(samples * self.engine.tp * self.engine.pp / self.setup.devices)
        budget = max(self.config.train.micro_tokens, self.setup.longest)
        return min(budget, samples_on_rank * self.setup.longest)
