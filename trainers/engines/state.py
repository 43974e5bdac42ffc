"""An engine's state on its way to a checkpoint and back: whole tensors, or the part of them that one rank has."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# One entry of a checkpoint: its kind ("weight", "exp_avg"...), the name of its parameter, and the whole tensor.
StateItem = tuple[str, str, Tensor]


class Placement(NamedTuple):
    """Where a shard lies in its contiguous whole, as a strided view. Checkpoints store these fields in this order."""

    whole_shape: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, whole_shape: Sequence[int], slice_whole: Callable[[Tensor], Tensor]) -> "Placement":
        view = slice_whole(torch.empty(list(whole_shape), device="meta"))
        return cls(list(whole_shape), list(view.shape), view.stride(), int(view.storage_offset()))

    @property
    def is_empty(self) -> bool:
        return math.prod(self.shape) == 0

    def view(self, whole: Tensor) -> Tensor:
        return whole.as_strided(list(self.shape), list(self.strides), self.offset)

    def may_overlap(self, other: "Placement") -> bool:
        """Return whether the two reach into one range of the flattened whole."""
        if self.is_empty or other.is_empty:
            return False
        return self.offset <= other._last_index() and other.offset <= self._last_index()

    def _last_index(self) -> int:
        return self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class StatePart(NamedTuple):
    """What one rank, and no other, writes of an entry. The tensor may be a view of what training goes on to change."""

    kind: str
    name: str
    tensor: Tensor
    placement: Placement | None = None  # Without one, the tensor is whole.


Needed = Callable[[str], Placement | None]  # Takes a kind, and returns what a rank will use of it, or None for all.


class ReadState(Protocol):
    def __call__(self, name: str, needed: Needed | None = None, /) -> dict[str, Tensor]:
        """Return a parameter's tensors in a checkpoint, by kind. Beyond what is `needed` they may be unset."""


def own_share(items: Iterable[StateItem], rank: int, world_size: int) -> Iterator[StatePart]:
    """Yield a rank's part of entries that every rank has whole. Each weight goes, with its state, to the least busy."""
    loads = [0] * world_size
    owners: dict[str, int] = {}
    for kind, name, tensor in items:
        if kind == "weight":
            owners[name] = loads.index(min(loads))
            loads[owners[name]] += tensor.nbytes
        if owners.get(name, 0) == rank:
            yield StatePart(kind, name, tensor)
