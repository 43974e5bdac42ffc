"""What ZeRO and the mesh share: a model whose masters and optimizer state are spread over the ranks.

A checkpoint has whole tensors by parameter name, so they are gathered and sliced one parameter at a time.
"""

import contextlib
import copy
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError, brief
from trainers.distributed.coordinator import PeerFailed
from trainers.engines import lockstep
from trainers.engines.base import Engine, Loss
from trainers.engines.clipping import GradientClipper
from trainers.engines.lockstep import LockstepLoss, MicroBatch
from trainers.engines.parallel_model import ParallelModel
from trainers.engines.sharded_nf4 import ShardedNf4
from trainers.engines.shards import ParamShard, ShardMap
from trainers.engines.state import Needed, Placement, ReadState, StateItem, StatePart
from trainers.models.base import Model, with_new_parameters
from trainers.optim.base import Optimizer, OptimizerSpec, ParamGroup, ParamKind, State
from trainers.planning.optimizer import check_can_shard

MAX_ROUNDING = 0.1  # As a fraction of the spread of a weight's values. An ordinary weight loses 0.002 of it in bf16.
FAILED = "<failed>"  # A key among the totals of `backward`: the number of ranks on which the loss has raised an error.
SHARDED = ...  # In a template of an optimizer's state, it stands for a tensor that must be gathered.


class ShardedModel(ParallelModel):
    """A subclass registers its shards in `shards.local`, loads the weights, and then calls `add_optimizer`."""

    quantized: ShardedNf4  # Only a subclass that shards the weights has it.

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        super().__init__(engine, model, optimizer_spec)
        check_can_shard(self.config)
        engine.device.limit_heap_growth()
        model.keep_in_lockstep()
        shapes = {name: parameter.shape for name, parameter in model.named_weights() if parameter.requires_grad}
        self.shards = ShardMap(shapes, self.peers.world, self.device)
        self.optimizer_of: dict[Tensor, Optimizer] = {}  # By master.
        # All of a user's module stays in fp32, and autocast sets its precision.
        is_all_fp32 = all(model.needs_fp32(name) for name, _ in model.named_weights())
        self.param_dtype = torch.float32 if is_all_fp32 else self.dtype

    # Setting up

    def copy_for_sharding(self) -> None:
        """Make `running` a copy whose weights are to be sharded, and leave `model` only the structure."""
        self.running = with_new_parameters(self.model, lambda parameter: parameter.data)
        self.model = with_new_parameters(self.model, lambda parameter: parameter.new_empty(0))
        self.running.compute_in(self.dtype)
        self.model.compute_in(self.dtype)

    def load_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Take this rank's part of each whole weight."""
        for name, whole in weights:
            self.check_rounding(name, whole)
            self._set_weight_and_master(name, whole)
            self.peers.heartbeat()

    def load_quantized(self, source: Model) -> None:
        for _ in self.quantized.load(source):
            self.peers.heartbeat()

    def add_optimizer(self, groups: Sequence[ParamGroup], names: Sequence[str]) -> Optimizer:
        """Build an optimizer over these masters. It steps the parameters in `names`, with those of the other ranks."""
        hidden = [name for name in names if self.param_kinds[name] is ParamKind.HIDDEN]
        optimizer = self.optimizer_spec.build(groups, functools.partial(self.shards.transform_gradients, hidden))
        for group in groups:
            for master in group.masters:
                self.optimizer_of[master] = optimizer
        return optimizer

    def dtype_of(self, name: str) -> torch.dtype:
        """Return the precision in which the model computes with that parameter."""
        return self.param_dtype

    def check_rounding(self, name: str, whole: Tensor) -> None:
        """Refuse to round away what the model's family keeps in fp32.

        Most such weights lose no more than any other. But a router's biases can be large and nearly equal, and once
        they are rounded, tokens go to other experts.
        """
        is_rounded = whole.is_floating_point() and self.dtype_of(name) != torch.float32
        if not (is_rounded and self.model.needs_fp32(name)):
            return
        spread = whole.std(correction=0)
        error = (whole.to(self.dtype_of(name)) - whole).square().mean().sqrt()
        if spread > 0 and error > MAX_ROUNDING * spread:
            raise ConfigError(
                f"The values of {name} need fp32 to be told apart, and engine={self.config.engine.name} would round "
                "them to 16 bits. Use engine=zero3 without offload, engine=ddp, or train.precision=fp32."
            )

    def _set_weight_and_master(self, name: str, whole: Tensor) -> None:
        self.set_weight(name, whole)
        shard = self.shards.local.get(name)
        if shard:
            shard.write(shard.master, whole)

    # Running

    @abstractmethod
    def run_passes(self, samples: Sequence[Any], loss: LockstepLoss) -> dict[str, float]:
        """Run all packs forward and backward, and return this rank's part of the totals."""

    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        """If the loss raises an error on any rank, all finish their passes and then raise, so that they can save."""
        lockstep_loss = LockstepLoss(loss, self.loss_scale.value)
        sums = self.run_passes(samples, lockstep_loss)
        error = lockstep_loss.error
        totals = self.peers.world.all_reduce_dict(sums if error is None else {FAILED: 1.0})
        if FAILED not in totals:
            return totals

        self.step(lr=0.0, clipper=GradientClipper(divisor=1.0, max_norm=0.0, allows_step=False))  # Clears the gradient.
        messages = self.peers.world.all_gather_object(None if error is None else brief(error))
        if error is not None:
            raise error
        raise PeerFailed(next(message for message in messages if message is not None))

    def split_evenly(self, samples: Sequence[Any], at_least: int = 0) -> list[MicroBatch]:
        """Return this rank's passes, of which all ranks have as many."""
        return lockstep.with_filler(self.model, self.micro_batches(samples), samples, self.peers, at_least)

    def micro_batches(self, samples: Sequence[Any]) -> list[MicroBatch]:
        return [MicroBatch(pack, is_filler=False) for pack in self.model.split(samples, self.micro_tokens)]

    @contextlib.contextmanager
    def structure_with(self, weights: Iterator[tuple[str, Tensor]]) -> Iterator[Model]:
        """Give the structure that `copy_for_sharding` has left, with these weights for the time being."""
        parameters = dict(self.model.named_weights())
        try:
            for name, whole in itertools.chain(weights, self.quantized.gather_weights(self.dtype)):
                parameters[name].data = whole
            yield self.model
        finally:
            for parameter in parameters.values():
                parameter.data = parameter.new_empty(0)

    def optimizer_tensors(self) -> list[Tensor]:
        optimizers = dict.fromkeys(self.optimizer_of.values())
        return [tensor for optimizer in optimizers for tensor in optimizer.state_tensors()]

    # Checkpoints

    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.shards.shapes:
            yield name, self.shards.gather(name, lambda master: master)

    def optimizer_state(self) -> Iterator[StateItem]:
        if not self.optimizer_spec.state_is_reshardable:
            yield from self._state_by_rank()
            return
        templates = self._state_templates()
        for name in self.shards.shapes:
            state = self._gather_state(name, templates.get(self.param_kinds[name], {}))
            for key, tensor in self.optimizer_spec.serialize(state).items():
                yield key, name, tensor

    def trained_parts(self) -> Iterator[StatePart]:
        """No rank waits for another. Where several have the same shard, the primary one writes it."""
        is_reshardable = self.optimizer_spec.state_is_reshardable
        for name, shard in self.shards.local.items():
            placement = self.shards.placement(name)
            if shard.is_primary and not placement.is_empty:
                yield StatePart("weight", name, shard.master.detach()[shard.span], placement)
                if is_reshardable:
                    yield from self._state_parts(name, shard, placement)
        if not is_reshardable:
            for index, master in enumerate(self.masters()):
                for kind, tensor in self.optimizer_spec.serialize(self._state_of(master)).items():
                    yield StatePart(kind, _name_by_rank(self.peers.world.rank, index), tensor)

    def _state_parts(self, name: str, shard: ParamShard, placement: Placement) -> Iterator[StatePart]:
        """Yield the shard's part of the optimizer's state. What is not elementwise goes with the first shard."""
        spec = self.optimizer_spec
        state = self._state_of(shard.master)
        own = {key: value[shard.span] for key, value in state.items() if spec.is_elementwise(key, value)}
        # An optimizer may store a tensor under any key, so stand-ins show where the shards go.
        stand_ins = spec.serialize(state | {key: value.to("meta") for key, value in own.items()})
        for kind, tensor in spec.serialize(state | own).items():
            if stand_ins[kind].is_meta:
                yield StatePart(kind, name, tensor, placement)
            elif placement.offset == 0:
                yield StatePart(kind, name, tensor.clone())  # safetensors refuses one that two parameters share.

    def needed(self, name: str) -> Needed:
        """Return what this rank uses of a parameter's tensors in a checkpoint."""
        placement = self.shards.placement(name)
        return lambda kind: placement

    def load_state(self, read: ReadState) -> None:
        is_reshardable = self.optimizer_spec.state_is_reshardable
        for name in self.shards.shapes:
            tensors = read(name, self.needed(name))
            self._set_weight_and_master(name, tensors.pop("weight"))
            if is_reshardable and name in self.shards.local:
                self._load_shard_state(self.shards.local[name], tensors)
            self.peers.heartbeat()
        if not is_reshardable:
            self._load_state_by_rank(read)

    def _state_of(self, master: Tensor) -> State:
        return self.optimizer_of[master].state.setdefault(master, {})

    def _state_templates(self) -> dict[ParamKind, State]:
        """Return for each kind of parameter its state, with SHARDED for each elementwise tensor. It is empty at first.

        The keys, and values such as the count of steps, are the same for all parameters of a kind. A rank that has no
        shard of one learns them here.
        """
        is_elementwise = self.optimizer_spec.is_elementwise
        one_master_of = {self.param_kinds[name]: shard.master for name, shard in self.shards.local.items()}
        own: dict[ParamKind, State] = {}
        for kind, master in one_master_of.items():
            state = self._state_of(master)
            own[kind] = {
                key: SHARDED if is_elementwise(key, value) else _on_host(value) for key, value in state.items()
            }

        self.peers.barrier()  # The first rank may still be writing the last weight.
        templates: dict[ParamKind, State] = {}
        for of_rank in self.peers.world.all_gather_object(own):
            templates |= {kind: template for kind, template in of_rank.items() if template}
        return templates

    def _gather_state(self, name: str, template: State) -> State:
        """Return the state that the optimizer would have for the whole parameter."""
        state = copy.deepcopy(template)  # safetensors refuses a tensor that two parameters share.
        for key, value in template.items():
            if value is SHARDED:
                state[key] = self.shards.gather(name, functools.partial(self._state_tensor, key))
        return state

    def _state_tensor(self, key: str, master: Tensor) -> Tensor:
        return self._state_of(master)[key]

    def _load_shard_state(self, shard: ParamShard, tensors: dict[str, Tensor]) -> None:
        state = self._state_of(shard.master)
        for key, value in self.optimizer_spec.deserialize(tensors, shard.master.device).items():
            if not self.optimizer_spec.is_elementwise(key, value):
                state[key] = value
                continue
            if key not in state:
                state[key] = torch.zeros_like(shard.master)
            shard.write(state[key], value)

    def _state_by_rank(self) -> Iterator[StateItem]:
        """Yield the state of every rank's masters as it is, for an optimizer whose state cannot be gathered."""
        for rank, name, master in self._all_masters():
            own = {} if master is None else self.optimizer_spec.serialize(self._state_of(master))
            for kind, tensor in self.peers.world.broadcast_tensor_dict(rank, own, self.device).items():
                yield kind, name, tensor

    def _load_state_by_rank(self, read: ReadState) -> None:
        for _, name, master in self._all_masters():
            tensors = read(name)  # Every rank reads each, since the first may have to relay it.
            if tensors and master is not None:
                self.optimizer_of[master].state[master] = self.optimizer_spec.deserialize(tensors, master.device)

    def _all_masters(self) -> Iterator[tuple[int, str, Tensor | None]]:
        """Yield for each master of each rank: that rank, its name in a checkpoint, and the master if it is here."""
        world = self.peers.world
        masters = self.masters()
        for rank, count in enumerate(world.all_gather_object(len(masters))):
            for index in range(count):
                yield rank, _name_by_rank(rank, index), masters[index] if rank == world.rank else None

    @abstractmethod
    def masters(self) -> list[Tensor]:
        """Return this rank's masters. Checkpoints of state that cannot be resharded number them in this order."""


def _name_by_rank(rank: int, index: int) -> str:
    return f"<rank {rank}, shard {index}>"


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
