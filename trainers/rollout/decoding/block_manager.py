"""Which sequences hold which blocks of the KV cache. Those that begin alike share theirs, until one writes there."""

from collections.abc import Iterable, Sequence

from trainers.kernels import BLOCK

SCRATCH_BLOCK = 0  # No sequence holds it. The rows that pad a recorded batch write there.

BlockTable = list[int]  # A sequence's blocks. Its position p is in block `table[p // BLOCK]`.
BlockCopy = tuple[int, int]  # The source and the destination.


def blocks_for(tokens: int) -> int:
    return (tokens + BLOCK - 1) // BLOCK


class BlockManager:
    """Allocates blocks and counts their references, on the host."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(SCRATCH_BLOCK + capacity, SCRATCH_BLOCK, -1))
        self._ref_counts = [0] * (capacity + 1)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> BlockTable:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, blocks: Sequence[int]) -> BlockTable:
        """Return a table of the same blocks, for one more sequence."""
        for block in blocks:
            self._ref_counts[block] += 1
        return list(blocks)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                self._free.append(block)

    def reserve(self, table: BlockTable, start: int, stop: int) -> list[BlockCopy] | None:
        """Give `table` blocks of its own for the positions from `start` up to `stop`.

        Return the copies of shared blocks that this calls for. Without room, return None and change nothing.
        """
        shared = [index for index in range(start // BLOCK, len(table)) if self._ref_counts[table[index]] > 1]
        missing = max(0, blocks_for(stop) - len(table))
        if len(shared) + missing > self.num_free:
            return None
        copies = []
        for index, own_block in zip(shared, self.allocate(len(shared)), strict=True):
            copies.append((table[index], own_block))
            self.release([table[index]])
            table[index] = own_block
        table += self.allocate(missing)
        return copies
