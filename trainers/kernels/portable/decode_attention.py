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
    newest_blocks = blocks.gather(1, positions[:, None] // BLOCK)[:, 0]
    cache.write(newest_blocks, positions % BLOCK, key, value)

    slots = torch.arange(blocks.shape[1] * BLOCK, device=query.device)
    first = spec.window.first_position(positions)
    allowed = (slots <= positions[:, None]) & (slots >= first[:, None])  # [rows, slots]
    # The heads that share keys take the place of a sequence of queries.
    grouped_query = query.unflatten(1, (key.shape[1], -1))  # [rows, key heads, group, width]
    group = grouped_query.shape[2]

    budget = CPU_GATHERED if query.is_cpu else ACCELERATOR_GATHERED
    rows_at_once = max(1, budget // (len(slots) * key[0].numel()))
    outputs = []
    for start in range(0, len(query), rows_at_once):
        rows = slice(start, start + rows_at_once)
        # Both become [rows, key heads, slots, width].
        keys = cache.keys[blocks[rows]].permute(0, 2, 1, 4, 3).flatten(2, 3).contiguous()
        values = cache.values[blocks[rows]].transpose(1, 2).flatten(2, 3)
        mask = allowed[rows, None, None].expand(-1, 1, group, -1)
        outputs.append(dense_attention.attend(grouped_query[rows], keys, values, mask, spec))
    return torch.cat(outputs).flatten(1, 2)
