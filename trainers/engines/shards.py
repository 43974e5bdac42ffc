"""The shards of a model's trained parameters on one rank, and the collectives that make them whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainers.distributed.peers import Peers
from trainers.engines.state import Placement
from trainers.optim.base import gradient_of


@dataclass(frozen=True)
class ParamShard:
    """This rank's part of a trained parameter."""

    slice_whole: Callable[[Tensor], Tensor]  # Returns the view of a whole tensor that belongs to this rank.
    master: Tensor  # What the optimizer steps.
    span: Any = ...  # Where the shard is in the master, if that is a flat partition of many parameters.
    is_primary: bool = True  # True on just one of the ranks that have the same shard.

    def read(self, local: Tensor, whole: Tensor) -> None:
        """Copy the shard from `local`, which is shaped like the master, to its place in `whole`."""
        self.slice_whole(whole).copy_(local.detach()[self.span])

    def write(self, local: Tensor, whole: Tensor) -> None:
        """Copy the shard from its place in `whole` to `local`, which is shaped like the master."""
        local.detach()[self.span].copy_(self.slice_whole(whole))


# Takes a master, and returns a tensor of its shape: the master itself, its gradient or one of its moments.
SelectLocal = Callable[[Tensor], Tensor]


class ShardMap:
    """Where each trained parameter lies. A rank may have no shard of one, and still takes part in its collectives."""

    def __init__(self, shapes: dict[str, torch.Size], world: Peers, device: torch.device) -> None:
        self.shapes = shapes  # Of the whole parameters, by name, the same on every rank.
        self.local: dict[str, ParamShard] = {}
        self._world = world
        self._device = device

    def placement(self, name: str) -> Placement:
        """Return where this rank's shard lies in the whole. It is empty if the rank has none."""
        shard = self.local.get(name)
        if shard is None:
            return Placement.of(self.shapes[name], lambda whole: whole.flatten()[:0])
        return Placement.of(self.shapes[name], shard.slice_whole)

    def gather(self, name: str, select: SelectLocal) -> Tensor:
        """Return the whole tensor on every rank."""
        self._world.barrier()  # The first rank may still be writing the tensor before this one.
        whole = self._zero_padded(name, select)
        self._world.all_reduce([whole])
        return whole

    def transform_gradients(self, names: Sequence[str], function: Callable[[Tensor], Tensor]) -> None:
        """Replace each of these gradients with a function of the whole of it. The ranks take one each at a time."""
        by_size = sorted(names, key=lambda name: self.shapes[name].numel())  # Those of one round take about as long.
        for start in range(0, len(by_size), self._world.size):
            self._transform_round(by_size[start : start + self._world.size], function)
            self._world.heartbeat()

    def _transform_round(self, names: Sequence[str], function: Callable[[Tensor], Tensor]) -> None:
        """Rank i collects the gradient of `names[i]`, transforms it, and sends it back."""
        owned: dict[str, Tensor] = {}
        for owner, name in enumerate(names):
            whole = self._zero_padded(name, gradient_of)
            dist.reduce(whole, dst=owner)
            if owner == self._world.rank:
                owned[name] = whole
        for whole in owned.values():
            whole.copy_(function(whole))
        for owner, name in enumerate(names):
            whole = owned[name] if name in owned else torch.empty(self.shapes[name], device=self._device)
            dist.broadcast(whole, src=owner)
            shard = self.local.get(name)
            if shard:
                shard.write(gradient_of(shard.master), whole)

    def _zero_padded(self, name: str, select: SelectLocal) -> Tensor:
        """Return a tensor of the whole shape with this rank's shard in it. The sum over all ranks is the whole."""
        whole = torch.zeros(self.shapes[name], device=self._device)
        shard = self.local.get(name)
        if shard and shard.is_primary:
            shard.read(select(shard.master), whole)
        return whole
