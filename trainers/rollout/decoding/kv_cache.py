"""Keys and values in blocks. Sequences that begin alike share theirs, until one of them writes there."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from trainers.kernels import BLOCK, LayerCache

SCRATCH_BLOCK = 0  # Nobody holds it. The rows that pad a recorded batch write there.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class BlockPool:
    """Counts, on the host, how many sequences hold each block."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(SCRATCH_BLOCK + capacity, SCRATCH_BLOCK, -1))
        self._holders = [0] * (capacity + 1)

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, blocks: Sequence[int]) -> list[int]:
        """Return the same blocks for one more holder."""
        for block in blocks:
            self._holders[block] += 1
        return list(blocks)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free.append(block)

    def reserve(self, table: list[int], start: int, stop: int) -> list[tuple[int, int]] | None:
        """Give a sequence's `table` blocks of its own for the positions from `start` up to `stop`.

        Returns the copies that this calls for, as pairs of source and place. Without room it returns None, and changes
        nothing.
        """
        shared = [index for index in range(start // BLOCK, len(table)) if self._holders[table[index]] > 1]
        missing = max(0, blocks_for(stop) - len(table))
        if len(shared) + missing > self.free:
            return None
        copies = []
        for index, own in zip(shared, self.allocate(len(shared)), strict=True):
            copies.append((table[index], own))
            self.release([table[index]])
            table[index] = own
        table += self.allocate(missing)
        return copies


class KVCache:
    """The blocks of all layers. It has memory only between `allocate` and `release`, so that the update can have it."""

    def __init__(self, examples: Sequence[tuple[Tensor, Tensor]]) -> None:
        """`examples` has one token's key and value for each layer."""
        self._examples = examples
        self.device = examples[0][0].device
        self.token_bytes = sum(key.nbytes + value.nbytes for key, value in examples)
        self.layers: list[LayerCache] = []
        self._addresses = torch.zeros(len(examples), 2, dtype=torch.int64, device=self.device)

    def allocate(self, capacity: int) -> None:
        """Make room for a pool of that capacity, and for the scratch block."""
        self.layers = [
            LayerCache.allocate(capacity + 1, key, value, addresses)
            for (key, value), addresses in zip(self._examples, self._addresses, strict=True)
        ]

    def release(self) -> None:
        self.layers = []

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        if copies:
            sources, places = torch.tensor(copies).T.contiguous().to(self.device)
            for layer in self.layers:
                layer.copy_blocks(sources, places)
