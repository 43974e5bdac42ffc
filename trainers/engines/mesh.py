"""engine=mesh: FSDP2 over the data dimension, with tensor, pipeline, context and expert parallelism under it."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines import lockstep
from trainers.engines.base import Engine, Role
from trainers.engines.clipping import GradientClipper, squared_norm
from trainers.engines.lockstep import LockstepLoss, MicroBatch
from trainers.engines.parallel.context_parallel import ContextParallel
from trainers.engines.parallel.device_mesh import own_chunk, process_groups, split_data_ranks
from trainers.engines.parallel.expert_parallel import ExpertParallel, find_experts
from trainers.engines.parallel.pipeline import Pipeline
from trainers.engines.parallel.tensor_parallel import TensorParallel
from trainers.engines.parallel.vocabulary_parallel import split_vocabulary
from trainers.engines.parallel_engine import ParallelEngine
from trainers.engines.parallel_model import ParallelModel
from trainers.engines.sharded import ShardedModel
from trainers.engines.sharded_nf4 import ShardedNf4
from trainers.engines.shards import ParamShard
from trainers.models.base import Model
from trainers.models.causal_lm import PackedLM
from trainers.models.critic import Critic
from trainers.optim.base import OptimizerSpec, gradient_of
from trainers.planning.parallel_layout import ParallelLayout


class MeshEngine(ParallelEngine):
    """The ranks form the grid of a `ParallelLayout`."""

    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        for name, role in roles.items():
            if config.engine.tp * config.engine.pp > 1 and role.is_saved and not role.trainable:
                raise ConfigError(f"Under engine.tp and engine.pp, a frozen {name} cannot be saved. Leave them at 1.")
        super().__init__(config, device, peers, roles)

    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        settings = self.config.engine
        if settings.tp * settings.pp > 1 and not isinstance(model, PackedLM):
            raise ConfigError("engine.tp and engine.pp need a model on the fast path. Leave them at 1, or use zero3.")
        body = model.body if isinstance(model, Critic) else model
        if settings.cp > 1 and not isinstance(body, PackedLM):
            raise ConfigError(
                "engine.cp needs every model on the fast path, and one takes the plain path. Leave it at 1."
            )
        if settings.sp and getattr(model, "is_hybrid", False):
            raise ConfigError("engine.sp would cut a hybrid's recurrent layers off from their past. Use engine.cp.")
        layout = ParallelLayout.of(
            self.peers.world.size, tp=settings.tp, pp=settings.pp, cp=settings.cp, ep=settings.ep
        )
        return MeshModel(self, model, self.optimizer_spec, layout, is_trained)

    def describe_layout(self) -> str:
        settings = self.config.engine
        experts = f", ep {settings.ep}" if settings.ep > 1 else ""
        return f"engine=mesh with tp {settings.tp}{experts} and pp {settings.pp} on {self.peers.world.size} ranks"


class _Location(NamedTuple):
    """Where a module keeps a parameter. Sharding replaces the parameter itself, and leaves this as it is."""

    module: torch.nn.Module
    attribute: str

    def exists(self) -> bool:
        return self.attribute in self.module._parameters

    def get(self) -> Any:
        return getattr(self.module, self.attribute)


class MeshModel(ShardedModel):
    """Each trained parameter is a DTensor in fp32, whose local part is its master. FSDP2 casts what it gathers."""

    def __init__(
        self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec, layout: ParallelLayout, is_trained: bool
    ) -> None:
        super().__init__(engine, model, optimizer_spec)
        self._layout = layout
        self.row_copies = 1 if self.config.engine.sp else layout.tp
        self._mesh, self._pipeline_ends = process_groups(self.device.type, layout)
        self.copy_for_sharding()
        locations = _locate_parameters(self.running)
        self._apply_parallelism(is_trained)

        # From here on, only what this stage of the pipeline has kept. A tied weight has one name, and two locations.
        self._locations: dict[str, _Location] = {}
        self._tied_across_stages: set[str] = set()
        for name, all_locations in locations.items():
            kept = [location for location in all_locations if location.exists()]
            if kept:
                self._locations[name] = kept[0]
            if 0 < len(kept) < len(all_locations):
                self._tied_across_stages.add(name)
        self._parameters = {name: location.get() for name, location in self._locations.items()}

        for name in self.shards.shapes:
            if name in self._parameters:
                self._register_shard(name)
        self.load_weights(model.initial_weights(self._parameters))
        self.load_quantized(model)
        masters = {name: shard.master for name, shard in self.shards.local.items()}
        if masters:
            self._optimizer = self.optimizers.add(masters, list(self.shards.shapes))
        elif self.shards.shapes:
            raise ConfigError("A stage of the pipeline has nothing to train. Lower engine.pp, or adapt more layers.")

    def _apply_parallelism(self, is_trained: bool) -> None:
        """Keep this stage's layers, split them among the tensor ranks, and shard what is left over the data ranks."""
        model: Any = self.running
        layout = self._layout
        layers = model.layers()
        self._context_parallel: ContextParallel | None = None
        if layout.cp > 1:
            mesh = split_data_ranks(self.device.type, layout, "cp")
            self._context_parallel = ContextParallel(mesh["cp"], self.device)
        self._expert_parallel: ExpertParallel | None = None
        if layout.ep > 1:
            mesh = split_data_ranks(self.device.type, layout, "ep")
            if is_trained or find_experts(model):  # A teacher may be dense beside an actor that is not.
                self._expert_parallel = ExpertParallel(model, mesh)
        self._pipeline: Pipeline | None = None
        if layout.pp > 1:
            self._pipeline = Pipeline(model, self._mesh["pp"], self.param_dtype, self._count_computed_tokens)
            layers = self._pipeline.layers
        self.quantized = ShardedNf4(model, self._mesh["dp"].get_group(), self.device)
        self._tensor_parallel: TensorParallel | None = None
        if layout.tp > 1:
            self._tensor_parallel = TensorParallel(model, layers, self._mesh["tp"], self.config.engine.sp)
        for module in model.branching():
            lockstep.give_all_parameters_gradients(module)

        self._fsdp_units: list[Any] = []
        for layer in layers:
            self._cast_frozen_weights(layer)
            if self._tensor_parallel:
                self._tensor_parallel.split(layer)
            if self._expert_parallel:
                for experts in self._expert_parallel.split(layer):
                    self._apply_fsdp(experts, self._expert_parallel.replica_mesh)
            self._apply_fsdp(layer, self._mesh["dp"])
        self._cast_frozen_weights(model)
        if self._tensor_parallel:
            split_vocabulary(model.hf_model, self._mesh["tp"])
        self._apply_fsdp(model, self._mesh["dp"])  # This unit has all that is outside the layers.

    def _cast_frozen_weights(self, unit: torch.nn.Module) -> None:
        """Frozen weights need no master, so they are kept in the precision that they compute in."""
        for parameter in unit.parameters():
            if not (parameter.requires_grad or isinstance(parameter, DTensor)):
                parameter.data = parameter.data.to(self.param_dtype)

    def _apply_fsdp(self, unit: torch.nn.Module, mesh: DeviceMesh) -> None:
        policy = MixedPrecisionPolicy(self.param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fsdp_unit: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
        # Gradients are summed, and not averaged.
        fsdp_unit.set_gradient_divide_factor(1.0)
        fsdp_unit.set_force_sum_reduction_for_comms(True)
        self._fsdp_units.append(fsdp_unit)

    def _register_shard(self, name: str) -> None:
        repeats_first_stage = name in self._tied_across_stages and self._mesh["pp"].get_local_rank() > 0
        repeats_first_tp_rank = self._tp_dimension(name) is None and self._mesh["tp"].get_local_rank() > 0
        self.shards.local[name] = ParamShard(
            slice_whole=functools.partial(self._slice_whole, name),
            master=self._local_weight(name),
            is_primary=not (repeats_first_stage or repeats_first_tp_rank),
        )

    def _local_weight(self, name: str) -> Tensor:
        return self._parameters[name].to_local().detach()

    def _tp_dimension(self, name: str) -> int | None:
        """Return the dimension along which the tensor ranks split that parameter, or None if each has all of it."""
        parameter = self._parameters[name]
        if parameter.device_mesh.ndim == 1:  # Only FSDP has sharded it.
            return None
        return getattr(parameter.placements[-1], "dim", None)

    def _slice_whole(self, name: str, whole: Tensor) -> Tensor:
        """Return this rank's part as DTensor cuts it: first among the tensor ranks, then by rows among the others."""
        experts = self._expert_parallel_of(name)
        if experts:
            own_experts = own_chunk(whole, 0, experts.mesh)
            return own_chunk(own_experts, 0, experts.replica_mesh)
        tp_dimension = self._tp_dimension(name)
        if tp_dimension is not None:
            whole = own_chunk(whole, tp_dimension, self._mesh["tp"])
        return own_chunk(whole, 0, self._mesh["dp"])

    def _expert_parallel_of(self, name: str) -> ExpertParallel | None:
        """Return the expert parallelism, if it has split that parameter."""
        experts = self._expert_parallel
        return experts if experts and self._locations[name].module in experts.modules else None

    def own_rows(self, per_token: np.ndarray) -> np.ndarray:
        if not self.config.engine.sp:
            return per_token
        return np.split(per_token, self._layout.tp)[self._mesh["tp"].get_local_rank()]

    def micro_batches(self, samples: Sequence[Any]) -> list[MicroBatch]:
        if not self._context_parallel:
            return super().micro_batches(samples)
        packs = list(self.model.split(samples, self.micro_tokens * self._layout.cp))
        self.peers.barrier()
        return self._context_parallel.exchange(packs)

    def run_passes(self, samples: Sequence[Any], loss: LockstepLoss) -> dict[str, float]:
        micro_batches = self.split_evenly(samples, at_least=self._layout.pp)
        if self._pipeline:
            self._pipeline.train(micro_batches, self._forward, loss)
        else:
            for micro_batch in micro_batches:
                loss(self._forward(micro_batch.pack), micro_batch).backward()
        # All tensor ranks have the same sums. Of a pipeline's stages, only the last has any.
        return loss.sums.to_floats() if self._mesh["tp"].get_local_rank() == 0 else {}

    def _forward(self, pack: Any) -> Any:
        self.peers.heartbeat()
        if self._token_multiple > 1:
            pack = pack.padded(self._token_multiple)
        if not self._context_parallel:
            return self.running(pack)
        part = self._context_parallel.part_of(pack)
        output = self.running(part)
        has_output = not self._pipeline or self._pipeline.is_last  # The other stages give hidden states.
        return self._context_parallel.combine(output, part) if has_output else output

    @property
    def _token_multiple(self) -> int:
        """The number of ranks among which a pack's tokens are divided."""
        return self._layout.cp * (self._layout.tp if self.config.engine.sp else 1)

    def _count_computed_tokens(self, pack: Any) -> int:
        padded_tokens = math.ceil(len(pack.tree.tokens) / self._token_multiple) * self._token_multiple
        return padded_tokens // self._layout.cp

    def step(self, lr: float, clipper: GradientClipper) -> None:
        shards = self.shards.local
        for name, shard in shards.items():
            shard.master.grad = self._complete_gradient(name)
        own_square = squared_norm(gradient_of(shard.master) for shard in shards.values() if shard.is_primary)
        norm = math.sqrt(self.peers.world.sum(own_square))
        grad_factor = clipper.grad_factor(norm)
        if grad_factor is not None:
            self._optimizer.step(lr, grad_factor, copies={})
        for name, shard in shards.items():
            shard.master.grad = None
            self._parameters[name].grad = None

    def _complete_gradient(self, name: str) -> Tensor:
        """Return the gradient of this rank's shard. FSDP has summed it over the data ranks, and over no others."""
        gradient = self._parameters[name].grad
        local = torch.zeros_like(self.shards.local[name].master) if gradient is None else gradient.to_local()
        if self._tensor_parallel and self._tp_dimension(name) is None:
            self._tensor_parallel.reduce_replicated_gradient(self._locations[name].module, local)
        if name in self._tied_across_stages:
            dist.all_reduce(local, group=self._pipeline_ends)
        return local

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for pack, is_filler in self.split_evenly(samples):
            output = self._pipeline.infer(pack, self._forward) if self._pipeline else self._forward(pack)
            if not is_filler:
                yield pack, output
        root = self._fsdp_units[-1]
        root.reshard()  # It stays gathered for a backward pass, and would miss the next update.

    def whole_model(self) -> contextlib.AbstractContextManager[Any]:
        return self.structure_with(self.gather_weights(self._parameters))

    def gather_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """This goes a layer at a time, each in one all-gather."""
        pending = {name: self._locations[name] for name in names}
        for unit in self._fsdp_units:
            modules = set(unit.modules())
            names_in_unit = [name for name, location in pending.items() if location.module in modules]
            if not names_in_unit:
                continue
            self.peers.barrier()
            unit.unshard()
            for name in names_in_unit:
                own = pending.pop(name).get().detach()
                experts = self._expert_parallel_of(name)
                yield name, experts.gather(own) if experts else own.clone()
            unit.reshard()

    def set_weight(self, name: str, whole: Tensor) -> None:
        is_own_master = name in self.shards.local  # A trained weight is, and is set with its master.
        if name in self._parameters and not is_own_master:
            self._local_weight(name).copy_(self._slice_whole(name, whole))

    def resident_weights(self) -> Iterable[Tensor]:
        return [self._local_weight(name) for name in self._parameters] + self.quantized.resident()

    def resident_state(self) -> Iterable[Tensor]:
        return self.optimizers.state_tensors()


def _locate_parameters(model: Model) -> dict[str, list[_Location]]:
    """Return all the locations of each weight, by its name."""
    names = {id(parameter): name for name, parameter in model.named_weights()}
    locations: dict[str, list[_Location]] = {name: [] for name in names.values()}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            locations[names[id(parameter)]].append(_Location(module, attribute))
    return locations
