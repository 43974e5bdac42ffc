"""engine=mesh: FSDP2 over the data dimension, with tensor, sequence and pipeline parallelism under it."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from trainers.config.errors import ConfigError
from trainers.engines import lockstep
from trainers.engines.base import Engine, Loss
from trainers.engines.parallel.pipeline import Pipeline
from trainers.engines.parallel.tensor_parallel import TensorParallel
from trainers.engines.parallel_model import Decide, ParallelEngine, ParallelModel, squared_norm
from trainers.engines.sharded import ParamShard, ShardedModel
from trainers.models.base import Model
from trainers.models.causal_lm import PackedLM
from trainers.optim import optimizers


class MeshEngine(ParallelEngine):
    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        settings, dp = self.config.engine, self.peers.size
        if settings.tp * settings.pp > 1 and not isinstance(model, PackedLM):
            raise ConfigError("engine.tp and engine.pp need a model on the fast path. Leave them at 1, or use zero3.")
        if self.config.optim.name == "adamw_8bit":
            self.layout = f"engine=mesh with tp {settings.tp} and pp {settings.pp} on {self.peers.world.size} ranks"
        return MeshModel(self, model, *_groups(self.device.torch_device.type, settings.pp, dp, settings.tp))


class MeshModel(ShardedModel):
    def __init__(self, engine: Engine, model: Model, mesh: DeviceMesh, ends: Any) -> None:
        super().__init__(engine, model)
        self._mesh, self._ends, settings = mesh, ends, self.config.engine
        live: Any = self.shard_weights()
        self._live, places = live, _places(live)
        layers = live.layers()
        self._pipeline = Pipeline(live, mesh["pp"], self.stored_dtype) if settings.pp > 1 else None
        layers = self._pipeline.layers if self._pipeline else layers
        self._tensors = TensorParallel(live, layers, mesh["tp"], settings.sp) if settings.tp > 1 else None
        for module in live.branching():
            lockstep.anchor(module)
        self._units = [*layers, live]
        for unit in self._units:
            self._shard(unit)
        # A tied weight is under one name, at whichever of its places this stage has kept.
        self._places = {
            name: kept for name, found in places.items() if (kept := [p for p in found if p[1] in p[0]._parameters])
        }
        self._parameters: dict[str, Any] = {name: getattr(*found[0]) for name, found in self._places.items()}
        self._tied = [name for name in self.shapes if 0 < len(self._places.get(name, ())) < len(places[name])]
        for name in (name for name in self.shapes if name in self._parameters):  # a set's order would round the norm
            is_copy = (name in self._tied and mesh["pp"].get_local_rank() > 0) or (
                self._tp_dimension(name) is None and mesh["tp"].get_local_rank() > 0
            )
            self.pieces[name] = ParamShard(
                functools.partial(self._cut, name), self._local(name), is_original=not is_copy
            )
        self.fill(model.initial_weights(self._parameters))
        if masters := {name: piece.master for name, piece in self.pieces.items()}:
            tables = optimizers.tables_of(model) & masters.keys()
            self.optimizer = optimizers.make_optimizer(masters, tables, self.config.optim)
            self.masters = list(masters.values())
            self.begin([masters[name] for name in tables])
        elif self.shapes:
            raise ConfigError("A stage of the pipeline has nothing to train. Lower engine.pp, or adapt more layers.")

    def assign(self, name: str, whole: Tensor) -> None:
        if name in self._parameters and name not in self.pieces:  # a trained one is its own master
            self._local(name).copy_(self._cut(name, whole))

    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        sums: dict[str, Tensor] = {}

        def scaled_loss(output: Any, one: lockstep.Pass) -> Tensor:
            return lockstep.loss_of(output, one, loss, sums) * self.scale.value

        passes = self.passes(samples, at_least=self.config.engine.pp)
        if self._pipeline:
            self._pipeline.train(passes, self._forward, scaled_loss)
        else:
            for one in passes:
                scaled_loss(self._forward(one[0]), one).backward()
        is_counted = self._mesh["tp"].get_local_rank() == 0  # and only the last stage has any
        return self.peers.world.all_reduce_dict({name: value.item() for name, value in sums.items() if is_counted})

    def step(self, lr: float, decide: Decide) -> None:
        for name, piece in self.pieces.items():
            parameter, master = self._parameters[name], piece.master
            master.grad = torch.zeros_like(master) if parameter.grad is None else parameter.grad.to_local()
            if self._tensors and self._tp_dimension(name) is None:
                self._tensors.complete(self._places[name][0][0], master.grad)
            if name in self._tied:
                dist.all_reduce(master.grad, group=self._ends)
        own = squared_norm(p.master.grad for p in self.pieces.values() if p.is_original and p.master.grad is not None)
        if (factor := decide(math.sqrt(sum(self.peers.world.all_gather_object(own))))) is not None:
            optimizers.step(self.optimizer, lr, factor)
        for name, piece in self.pieces.items():
            piece.master.grad = self._parameters[name].grad = None

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        for pack, is_real in self.passes(samples):
            output = self._pipeline.infer(pack, self._forward) if self._pipeline else self._forward(pack)
            if is_real:
                yield pack, output
        self._live.reshard()  # the root stays gathered for a backward pass, and would miss the next update

    def whole(self) -> contextlib.AbstractContextManager[Any]:
        return self.lend(self.gathered(self._parameters))

    def resident_weights(self) -> Iterable[Tensor]:
        return map(self._local, self._parameters)

    def resident_state(self) -> Iterable[Tensor]:
        return optimizers.tensors_in(self.optimizer)

    def _forward(self, pack: Any) -> Any:
        self.peers.heartbeat()
        return self._live(self._tensors.padded(pack) if self._tensors else pack)

    def _shard(self, unit: torch.nn.Module) -> None:
        for parameter in unit.parameters():
            if not (parameter.requires_grad or hasattr(parameter, "to_local")):  # frozen weights have no master
                parameter.data = parameter.data.to(self.stored_dtype)
        if self._tensors and unit is not self._live:
            self._tensors.split(unit)
        policy = MixedPrecisionPolicy(self.stored_dtype, torch.float32, cast_forward_inputs=False)
        sharded: Any = fully_shard(unit, mesh=self._mesh["dp"], mp_policy=policy)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    def _local(self, name: str) -> Tensor:
        return self._parameters[name].to_local().detach()

    def _tp_dimension(self, name: str) -> int | None:
        parameter = self._parameters[name]
        return getattr(parameter.placements[-1], "dim", None) if parameter.device_mesh.ndim == 2 else None

    def _cut(self, name: str, whole: Tensor) -> Tensor:
        """As DTensor cuts: first among a tensor's ranks, and then the rows among those of the data."""
        for dimension, group in ((self._tp_dimension(name), self._mesh["tp"]), (0, self._mesh["dp"])):
            if dimension is not None:
                size = math.ceil(whole.shape[dimension] / group.size())
                start = min(size * group.get_local_rank(), whole.shape[dimension])
                whole = whole.narrow(dimension, start, min(size, whole.shape[dimension] - start))
        return whole

    def gathered(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """A layer at a time, each in one all-gather."""
        pending = {name: self._places[name][0] for name in names}
        for unit in self._units:
            modules = set(unit.modules())
            if inside := [name for name, (module, _) in pending.items() if module in modules]:
                self.peers.barrier()
                unit.unshard()
                yield from ((name, getattr(*pending.pop(name)).detach().clone()) for name in inside)
                unit.reshard()


def _places(model: Model) -> dict[str, list[tuple[torch.nn.Module, str]]]:
    """The modules that hold each weight, and under which attribute. Sharding replaces the parameters themselves."""
    names = {id(parameter): name for name, parameter in model.named_weights()}
    places: dict[str, list[tuple[torch.nn.Module, str]]] = {name: [] for name in names.values()}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            places[names[id(parameter)]].append((module, attribute))
    return places


@functools.cache
def _groups(device_type: str, pp: int, dp: int, tp: int) -> tuple[DeviceMesh, Any]:
    """The mesh, and the group of this rank's first and last stage."""
    mesh = init_device_mesh(device_type, (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp"))
    pairs = mesh.mesh[[0, -1]].flatten(1).T.tolist()
    return mesh, dist.new_subgroups_by_enumeration(pairs)[0] if pp > 1 else None
