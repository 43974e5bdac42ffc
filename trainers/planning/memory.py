"""An estimate of the memory that a run needs on each device. All sizes are in bytes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from trainers.config.schema import EngineConfig
from trainers.planning.activations import Activations
from trainers.planning.deepspeed_json import bucket_size, offloaded, overlaps_reduction
from trainers.planning.optimizer import state_bytes
from trainers.planning.parallel_layout import ParallelLayout
from trainers.planning.run_setup import FP32, NF4, RunSetup
from trainers.planning.shape import Shape

GIB = 2**30
CPU_OVERHEAD = 0.55 * GIB  # the interpreter and its libraries
ACCELERATOR_OVERHEAD = 2 * GIB  # the driver's context, and the buffers of collectives

ASSUMED_LORA_RANK = 16  # of an adapter whose rank only its files tell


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
        host += weights - rank.quantized_shards()  # Those are not in DeepSpeed's hands.
        weights = rank.quantized_shards()

    overhead = ACCELERATOR_OVERHEAD if has_own_memory else CPU_OVERHEAD
    sampling = 0.0
    if config.algo.needs.sampler:
        resident = rank.actors_part_of(weights) if config.rollout.offload else weights + state
        if has_own_memory:
            host += weights + state - resident
        sampling = overhead + resident + rank.sampler()

    moments = rank.moments()
    peak = max(moments, key=sum)
    if not has_own_memory:  # A heap does not reuse one moment's memory for the other sizes of the next.
        peak = _Moment(*map(max, zip(*moments, strict=True)))
    return Estimate(weights, state, peak.activations, overhead + peak.buffers, sampling, host)


class _Moment(NamedTuple):
    """What is live beside the weights and the training state, at a moment when a pass may peak."""

    activations: float
    buffers: float  # what exists whole for a while: gathered weights, and gradients on their way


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

        # Single rows may train beside LoRA, which only the data tells. The embedding and the head then stay whole.
        shape = self.shape
        splits_vocabulary = self.trains_tables and shape.vocab_size % engine.tp == 0

        # These count parameters of one role on this rank, before they are sharded over the data dimension.
        self.table = shape.table_parameters / (engine.tp if splits_vocabulary else 1)
        self.tables = self.table * (1 if shape.is_tied or engine.pp > 1 else 2)
        self.layers = shape.num_layers / engine.pp * _layer_part(shape, engine.tp, ep=1)
        self.trained_tables = self.tables if self.trains_tables else 0
        self.trained = self.layers + self.tables
        if lora.is_on:
            adapter = shape.adapter_parameters(lora.rank or ASSUMED_LORA_RANK, engine.tp)
            self.trained = adapter / engine.pp + self.trained_tables

    def weights(self) -> float:
        """Return the size of all roles' weights, as they compute."""
        adapters = self.related_roles * self.trained * self.value_bytes if self.has_lora else 0
        if not self.shards_weights:
            return self._whole_models() * self.setup.model_bytes + adapters + self._other_models()
        unquantized = self.tables if self.config.model.quantize else self.tables + self.layers
        shards = (self.all_roles * unquantized * self.value_bytes + adapters) / self.dp
        return shards + self.quantized_shards() + self._other_models()

    def quantized_shards(self) -> float:
        """Return the size of this rank's part of all roles' nf4 layers, under an engine that shards weights."""
        return self.all_roles * self.layers * NF4 / self.dp if self.config.model.quantize else 0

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

    def moments(self) -> list[_Moment]:
        """Return the moments of a pass at one of which it peaks."""
        activations = Activations(self.setup, self.engine)
        if self.engine.name == "zero3":
            return self._zero3_moments(activations)
        if self.engine.name == "mesh":
            return self._mesh_moments(activations)
        return [_Moment(activations.peak, self._unsharded_buffers())]

    def _unsharded_buffers(self) -> float:
        gradients = max(self._table_gradients, self.shape.largest_layer_weight * self.value_bytes)
        if self.engine.name == "ddp":
            return gradients
        if self.engine.name == "zero1":  # It has room for all gradients, and casts one at a time to fp32.
            return max(gradients, self._trained_table * FP32) + self._buckets
        size = gradients + self._buckets + self._trained_table * FP32
        if overlaps_reduction(self.config, stage=2):
            # A second bucket fills while the first is reduced. A gradient too large for one waits its turn.
            size += (bucket_size(self.shape.hidden_size) + self._trained_table) * self.value_bytes
        return size

    def _zero3_moments(self, activations: Activations) -> list[_Moment]:
        """A gradient is reduced as soon as it is complete, from a copy in fp32."""
        largest = self._largest_shape
        layer = self._gathered_layer * self.value_bytes
        table = 2 * largest.table_parameters * self.value_bytes  # with the buffer of its all-gather, or its gradient
        reduction_bytes = self.value_bytes + FP32
        tied_gradient = self._trained_table * self.value_bytes if self.shape.is_tied else 0
        in_layer = 2 * layer + self.shape.largest_layer_weight * reduction_bytes + tied_gradient
        moments = {
            "the head is fetched and runs": (activations.kept + activations.around_head, layer + table),
            "its gradient is reduced": (activations.kept, layer + self._trained_table * reduction_bytes),
            "the last layer's backward pass": (activations.kept + activations.layer_backward, in_layer),
            "the first's, while the embedding is fetched": (activations.layer_backward, in_layer + table),
            "the embedding's": (0, 2 * layer + table + self._table_gradients + self._trained_table * FP32),
        }
        return [_Moment(live, buffers + self._buckets) for live, buffers in moments.values()]

    def _mesh_moments(self, activations: Activations) -> list[_Moment]:
        """The embedding and the head are one unit, which stays gathered until its gradients are reduced at the end."""
        layer = self._gathered_layer
        tables = self.tables * self.value_bytes
        # A layer is gathered, and so is the next, from a buffer. Its gradient is reduced from a copy in fp32.
        gathered_layers = 3 * layer * self.value_bytes
        layer_gradient = 0 if self.has_lora else layer * (self.value_bytes + FP32)
        in_layer = tables + self._trained_table * self.value_bytes + gathered_layers + layer_gradient
        # Frozen tables peak as they are gathered, at twice their size.
        in_flight = self._table_gradients + self.tables * FP32 if self.trains_tables else tables
        at_end = tables + in_flight + gathered_layers
        other_passes = activations.kept * (self.engine.pp - 1) / self.engine.pp
        return [_Moment(activations.peak, in_layer), _Moment(other_passes, at_end)]

    @property
    def _largest_shape(self) -> Shape:
        return max([self.shape, *self.setup.other_shapes.values()], key=lambda one: one.layer_parameters)

    @property
    def _gathered_layer(self) -> float:
        """The parameters of a layer that a rank gathers at once. In nf4 that is one weight at a time."""
        if self.config.model.quantize and not self.setup.other_shapes:
            return self.shape.largest_layer_weight
        return _layer_part(self._largest_shape, self.engine.tp, self.engine.ep)

    @property
    def _trained_table(self) -> float:
        return self.table if self.trains_tables else 0

    @property
    def _table_gradients(self) -> float:
        """The size of a table's gradient. A tied one gets two, which are then added."""
        return self._trained_table * self.value_bytes * (2 if self.shape.is_tied else 1)

    @property
    def _buckets(self) -> float:
        return 2 * bucket_size(self.shape.hidden_size) * FP32

    def sampler(self) -> float:
        """Return the size of the sampler's copies of the model, and of a KV cache for one group."""
        setup = self.setup
        rollout = self.config.rollout
        model = setup.sampler_model_bytes(self.engine)
        if rollout.name == "vllm":
            return max(rollout.memory_share * setup.capacity, model / rollout.tp)
        merges_adapter = self.has_lora and (self.shards_weights or not self.config.model.quantize)
        copies = int(self.shards_weights) + int(merges_adapter)
        tokens = setup.longest + (rollout.samples - 1) * min(rollout.max_new_tokens, 1024)
        kv_values_per_token = self.shape.num_layers * 2 * self.shape.num_kv_heads * self.shape.head_dim
        return copies * model + tokens * kv_values_per_token * self.value_bytes

    def _other_models(self) -> float:
        """Return the size of the models that have shapes of their own."""
        size = sum(shape.parameters for shape in self.setup.other_shapes.values()) * self.value_bytes
        return size / self.setup.devices if self.shards_weights else size

    def _whole_models(self) -> int:
        """Return how many models an engine holds that does not shard weights."""
        return self.all_roles - self.related_roles + 1 if self.has_lora else self.all_roles

    def _optimizer_bytes(self) -> float:
        """Return the size of the optimizer's state for each trained parameter, on average."""
        embedding = min(self.trained_tables, self.table)
        head = self.trained_tables - embedding
        return state_bytes(self.config.optim.needs, self.trained, embedding, head) / self.trained


def _layer_part(shape: Shape, tp: int, ep: int) -> float:
    """Return the parameters of a layer that one rank computes with. Experts are split by `ep`, and the rest by `tp`."""
    return (shape.layer_parameters - shape.expert_parameters) / tp + shape.expert_parameters / ep
