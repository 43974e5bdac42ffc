"""Keys and values in blocks: a prompt's are held once for its group, a response's by its row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 32  # tokens


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass(eq=False)
class Lease:
    """The blocks that hold a run of tokens. To copy them, give another lease the same `blocks`."""

    tokens: int = 0
    blocks: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))

    def slots(self) -> np.ndarray:
        """Where each token is, counted in tokens from the start of the cache."""
        return (self.blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: self.tokens]


class LayerShape(NamedTuple):
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


class KVCache:
    """Prompts fill it from the bottom and responses from the top, both without gaps.

    Attention can then read each end as one tensor, and never has to gather keys.
    """

    def __init__(self, shapes: Sequence[LayerShape], capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device

        def store(shape: LayerShape, *block: int) -> Tensor:
            # Zeros, because unused slots are still multiplied by their zero weights.
            return torch.zeros(capacity, shape.heads, *block, dtype=shape.dtype, device=device)

        # Keys are stored transposed, which makes their product with a few queries three times faster.
        self.layers = [(store(s, s.key_width, BLOCK), store(s, BLOCK, s.value_width)) for s in shapes]

    def arrange(self, prompts: Sequence[Lease], responses: Sequence[Lease]) -> None:
        """Give each lease blocks of its own for its tokens, with their contents. All others are released."""
        top = self.capacity - sum(blocks_for(lease.tokens) for lease in responses)
        moves = np.concatenate([_settle(prompts, 0), _settle(responses, top)], axis=1)
        if moves.size:
            sources, places = torch.from_numpy(moves).to(self.device)
            for layer in self.layers:
                for store in layer:
                    store.index_copy_(0, places, store.index_select(0, sources))


class Writer:
    """Stores one forward pass's keys and values at `slots`, layer after layer."""

    def __init__(self, cache: KVCache, slots: np.ndarray) -> None:
        self._layers = iter(cache.layers)
        self._blocks, self._offsets = torch.from_numpy(np.stack(np.divmod(slots, BLOCK))).to(cache.device)
        self._indices: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all of this layer's keys and values."""
        keys, values = next(self._layers)
        keys.put_(self._index(keys.mT), key)
        values.put_(self._index(values), value)
        return keys, values

    def _index(self, store: Tensor) -> Tensor:
        """Flat, and shared by layers of one shape: indexing by dimension costs more than the copy."""
        block, head, slot, channel = strides = store.stride()
        if strides not in self._indices:
            heads, channels = (torch.arange(store.shape[dim], device=store.device) for dim in (1, 3))
            starts = self._blocks * block + self._offsets * slot
            self._indices[strides] = starts[:, None, None] + heads[:, None] * head + channels * channel
        return self._indices[strides]


def _settle(leases: Sequence[Lease], start: int) -> np.ndarray:
    """Fit leases into the blocks from `start` on, moving as few as possible. Returns [sources, places]."""
    edges = np.cumsum([0, *(blocks_for(lease.tokens) for lease in leases)])
    held = np.full(edges[-1], -1)
    for lease, edge in zip(leases, edges, strict=False):
        held[edge : edge + len(lease.blocks)] = lease.blocks
    stays = np.zeros(len(held), dtype=bool)
    stays[np.unique(held, return_index=True)[1]] = True  # of two that hold one block, the second gets a copy
    stays &= (held >= start) & (held < start + len(held))
    placed = held.copy()
    placed[~stays] = np.setdiff1d(np.arange(start, start + len(held)), held[stays])
    for lease, edge, next_edge in zip(leases, edges, edges[1:], strict=False):
        lease.blocks = placed[edge:next_edge]
    moved = ~stays & (held >= 0)
    return np.stack([held[moved], placed[moved]])
