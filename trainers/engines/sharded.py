"""What ZeRO and the mesh share: a model whose masters and optimizer state are spread over the ranks.

A checkpoint has whole tensors by parameter name, so they are gathered and sliced one parameter at a time.
"""

import contextlib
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
from trainers.engines.sharded_optimizers import ShardedOptimizers
from trainers.engines.shards import ShardMap
from trainers.engines.state import Needed, ReadState, StateItem, StatePart
from trainers.models.base import Model, with_new_parameters
from trainers.optim.base import OptimizerSpec
from trainers.planning.optimizer import check_can_shard

MAX_ROUNDING = 0.1  # As a fraction of the spread of a weight's values. An ordinary weight loses 0.002 of it in bf16.
FAILED = "<failed>"  # A key among the totals of `backward`: the number of ranks on which the loss has raised an error.


class ShardedModel(ParallelModel):
    """A subclass registers its shards in `shards.local`, loads the weights, and then adds its `optimizers`."""

    quantized: ShardedNf4  # Only a subclass that shards the weights has it.

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        super().__init__(engine, model, optimizer_spec)
        check_can_shard(self.config)
        engine.device.limit_heap_growth()
        model.keep_in_lockstep()
        shapes = {name: parameter.shape for name, parameter in model.named_weights() if parameter.requires_grad}
        world = self.peers.world
        self.shards = ShardMap(shapes, world, self.device)
        self.optimizers = ShardedOptimizers(optimizer_spec, self.param_kinds, self.shards, world, self.device)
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

    # Checkpoints

    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.shards.shapes:
            yield name, self.shards.gather(name, lambda master: master)

    def optimizer_state(self) -> Iterator[StateItem]:
        if self.optimizer_spec.state_is_reshardable:
            return self.optimizers.gather_by_parameter()
        return self.optimizers.gather_by_rank()

    def trained_parts(self) -> Iterator[StatePart]:
        """No rank waits for another. Where several have the same shard, the primary one writes it."""
        is_reshardable = self.optimizer_spec.state_is_reshardable
        for name, shard in self.shards.local.items():
            placement = self.shards.placement(name)
            if shard.is_primary and not placement.is_empty:
                yield StatePart("weight", name, shard.master.detach()[shard.span], placement)
                if is_reshardable:
                    yield from self.optimizers.parts_of_shard(name)
        if not is_reshardable:
            yield from self.optimizers.parts_by_rank()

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
                self.optimizers.load_shard(name, tensors)
            self.peers.heartbeat()
        if not is_reshardable:
            self.optimizers.load_by_rank(read)
