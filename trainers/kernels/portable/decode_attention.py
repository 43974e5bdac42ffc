"""Attention of each row's newest token, over a copy of the blocks that its table names."""

import torch
from torch import Tensor

from trainers.kernels.arguments import BLOCK, AttentionSpec, BlockTables, LayerCache
from trainers.kernels.portable import dense_attention

CPU_GATHERED = 2**20  # numbers of keys that are copied at once; these stay in the cache
ACCELERATOR_GATHERED = 2**26


def attend(
    query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
) -> Tensor:
    blocks, positions = tables
    newest = blocks.gather(1, positions[:, None] // BLOCK)[:, 0]
    cache.write(newest, positions % BLOCK, key, value)

    slots = torch.arange(blocks.shape[1] * BLOCK, device=query.device)
    allowed = (slots <= positions[:, None]) & (slots >= spec.window.first_position(positions)[:, None])
    # The heads that share keys take the place of a sequence of queries.
    grouped = query.unflatten(1, (key.shape[1], -1))
    budget = CPU_GATHERED if query.is_cpu else ACCELERATOR_GATHERED
    at_once = max(1, budget // (len(slots) * key[0].numel()))
    outputs = []
    for start in range(0, len(query), at_once):
        rows = slice(start, start + at_once)
        keys = cache.keys[blocks[rows]].permute(0, 2, 1, 4, 3).flatten(2, 3)  # [rows, heads, slots, width]
        values = cache.values[blocks[rows]].transpose(1, 2).flatten(2, 3)
        own = allowed[rows, None, None].expand(-1, 1, grouped.shape[2], -1)
        outputs.append(dense_attention.attend(grouped[rows], keys.contiguous(), values, own, spec))
    return torch.cat(outputs).flatten(1, 2)
