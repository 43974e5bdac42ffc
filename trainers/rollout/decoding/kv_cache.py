"""The memory on the device that holds keys and values, in blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainers.kernels import LayerCache
from trainers.models.causal_lm import PackedLM
from trainers.rollout.decoding.block_manager import BlockCopy


class KVCache:
    """The blocks of all layers. It has memory only between `allocate` and `release`, so that the update can have it."""

    def __init__(self, model: PackedLM) -> None:
        # One token's key and value give each layer's shapes and dtype.
        self._examples: list[tuple[Tensor, Tensor]] = []
        for query, key, value, _ in model.trace_attention():
            self._examples.append((key.to(query), value.to(query)))
        self.token_bytes = sum(key.nbytes + value.nbytes for key, value in self._examples)
        self.layers: list[LayerCache] = []
        self._device = self._examples[0][0].device
        # Recorded graphs find each new allocation through these.
        self._addresses = torch.zeros(len(self._examples), 2, dtype=torch.int64, device=self._device)

    def allocate(self, num_blocks: int) -> None:
        """Make room for that many blocks, and for the scratch block."""
        self.layers = [
            LayerCache.allocate(num_blocks + 1, key, value, addresses)
            for (key, value), addresses in zip(self._examples, self._addresses, strict=True)
        ]

    def release(self) -> None:
        self.layers = []

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        if not copies:
            return
        sources, destinations = torch.tensor(copies).T.contiguous().to(self._device)
        for layer in self.layers:
            layer.copy_blocks(sources, destinations)
