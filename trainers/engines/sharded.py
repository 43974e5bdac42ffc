"""A model whose optimizer state is in pieces on many ranks, and whole only one parameter at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError
from trainers.engines import lockstep
from trainers.engines.base import Engine, StateItem
from trainers.engines.parallel_model import ParallelModel, Read
from trainers.models.base import Model, with_new_parameters
from trainers.optim import optimizers

MAX_ROUNDING = 0.1  # of the spread of a weight's values; an ordinary one loses 0.002 of it in bf16


@dataclass(frozen=True)
class ParamShard:
    """This rank's part of a trained parameter."""

    cut: Callable[[Tensor], Tensor]  # the view of the whole that it is
    master: Tensor  # what the optimizer steps
    within: Any = ...  # its place in that, if that holds others too
    is_original: bool = True  # on just one of the ranks that have the same piece


class ShardedModel(ParallelModel):
    optimizer: Any = None

    def __init__(self, engine: Engine, model: Model) -> None:
        super().__init__(engine, model)
        engine.device.limit_heap_growth()
        self.shapes = {name: parameter.shape for name, parameter in model.named_weights() if parameter.requires_grad}
        self.pieces: dict[str, ParamShard] = {}
        self.masters: list[Tensor] = []
        # A user's module is its own master, and autocast sets its precision.
        self.stored_dtype = (
            torch.float32 if all(model.needs_fp32(name) for name, _ in model.named_weights()) else self.dtype
        )

    def shard_weights(self) -> Model:
        """For engines that shard the weights too: a copy to do it to, while `model` keeps only the structure."""
        live = with_new_parameters(self.model, lambda parameter: parameter.data)
        self.model = with_new_parameters(self.model, lambda parameter: parameter.new_empty(0))
        for model in (live, self.model):
            model.compute_in(self.dtype)
        return live

    def fill(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            self.check_rounding(name, whole)
            self._set_weight(name, whole)
            self.peers.heartbeat()

    def dtype_of(self, name: str) -> torch.dtype:
        """Return the precision in which the model computes with that parameter."""
        return self.stored_dtype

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

    def begin(self, tables: Sequence[Tensor]) -> None:
        """`tables` are the masters that hold embeddings."""
        for master in tables if optimizers.is_8bit(self.optimizer) else ():
            optimizers.keep_exact(self.optimizer, master)
        for master in () if optimizers.is_8bit(self.optimizer) else self.masters:
            optimizers.begin(self.optimizer, master)

    def passes(self, samples: Sequence[Any], at_least: int = 0) -> list[lockstep.Pass]:
        return lockstep.even_passes(self.model, samples, self.micro_tokens, self.peers, at_least)

    @contextlib.contextmanager
    def lend(self, weights: Iterator[tuple[str, Tensor]]) -> Iterator[Model]:
        """The structure, with those weights for the time being."""
        parameters = dict(self.model.named_weights())
        try:
            for name, whole in weights:
                parameters[name].data = whole
            yield self.model
        finally:
            for parameter in parameters.values():
                parameter.data = parameter.new_empty(0)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._join(name, None)) for name in self.shapes)

    def optimizer_state(self) -> Iterator[StateItem]:
        world = self.peers.world
        if optimizers.is_8bit(self.optimizer):  # its blocks straddle parameters, so each rank's are kept as they are
            for rank, index, name in self._shards():
                own = optimizers.state_of(self.optimizer, self.masters[index]) if rank == world.rank else {}
                yield from (
                    (kind, name, tensor) for kind, tensor in world.broadcast_tensor_dict(rank, own, self.place).items()
                )
            return
        steps = max(
            world.all_gather_object(max((float(self.optimizer.state[m]["step"]) for m in self.masters), default=0.0))
        )
        for name in self.shapes:
            yield from ((kind, name, self._join(name, kind)) for kind in optimizers.MOMENTS)
            yield "step", name, torch.tensor(steps)

    def load(self, read: Read) -> None:
        for name in self.shapes:
            tensors = read(name)
            self._set_weight(name, tensors["weight"])
            if "step" in tensors and (piece := self.pieces.get(name)):
                for kind in optimizers.MOMENTS:
                    self._own(piece, kind).copy_(piece.cut(tensors[kind]))
            self.peers.heartbeat()
        if optimizers.is_8bit(self.optimizer):
            for rank, index, name in self._shards():
                if (tensors := read(name)) and rank == self.peers.world.rank:
                    optimizers.load_state(self.optimizer, self.masters[index], tensors)
        elif "step" in tensors:  # there is none before a role's first update
            for master in self.masters:
                self.optimizer.state[master]["step"].fill_(float(tensors["step"]))

    def _set_weight(self, name: str, whole: Tensor) -> None:
        self.assign(name, whole)
        if piece := self.pieces.get(name):
            self._own(piece, None).copy_(piece.cut(whole))

    def _join(self, name: str, kind: str | None) -> Tensor:
        self.peers.barrier()  # the first rank may still be writing what came before
        whole = torch.zeros(self.shapes[name], device=self.place)
        if (piece := self.pieces.get(name)) and piece.is_original:
            piece.cut(whole).copy_(self._own(piece, kind))
        self.peers.world.all_reduce([whole])
        return whole

    def _own(self, piece: ParamShard, kind: str | None) -> Tensor:
        return (self.optimizer.state[piece.master][kind] if kind else piece.master.detach())[piece.within]

    def _shards(self) -> Iterator[tuple[int, int, str]]:
        for rank, count in enumerate(self.peers.world.all_gather_object(len(self.masters))):
            yield from ((rank, index, f"<rank {rank}, shard {index}>") for index in range(count))
