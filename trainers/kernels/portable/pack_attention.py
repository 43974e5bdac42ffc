"""Attention over a prefix tree, tile by tile, at the cost of its branches and not of the whole pack."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainers.kernels.arguments import AttentionSpec, TreeMask
from trainers.kernels.portable import dense_attention, tiles

SDPA_QUERIES = 1024  # in a tile that needs a mask, to bound it
WHOLE_SCORES_QUERIES = 256  # in a tile whose scores are whole


def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
    needs_whole_scores = dense_attention.needs_whole_scores(spec)

    def cut_tiles() -> list[tiles.Tile]:
        size = WHOLE_SCORES_QUERIES if needs_whole_scores else SDPA_QUERIES
        return list(tiles.cut(mask.tree, spec.window, size, mask.device, may_be_causal=not needs_whole_scores))

    tiling = mask.cached(("tiles", spec.window, needs_whole_scores), cut_tiles)
    queries = query.split([tile.query_count for tile in tiling])
    outputs = []
    if needs_whole_scores:
        # In fp32, since a prompt's keys collect gradients from every tile of its group.
        key, value = key.float(), value.float()
        for tile_query, tile in zip(queries, tiling, strict=True):
            # The backward pass computes each tile's scores again, so that only one tile's exist at a time.
            outputs.append(checkpoint(_gather_and_attend, tile_query, key, value, tile, spec, use_reentrant=False))
    else:
        # One gather and one split: gathering for each tile would give each a gradient as large as the pack.
        index = torch.cat([tile.keys for tile in tiling])
        sizes = [len(tile.keys) for tile in tiling]
        keys = key.index_select(0, index).split(sizes)
        values = value.index_select(0, index).split(sizes)
        for tile_query, tile_key, tile_value, tile in zip(queries, keys, values, tiling, strict=True):
            outputs.append(_attend_tile(tile_query, tile_key, tile_value, tile, spec))
    return torch.cat(outputs)


def _gather_and_attend(query: Tensor, key: Tensor, value: Tensor, tile: tiles.Tile, spec: AttentionSpec) -> Tensor:
    return _attend_tile(query, key.index_select(0, tile.keys), value.index_select(0, tile.keys), tile, spec)


def _attend_tile(query: Tensor, key: Tensor, value: Tensor, tile: tiles.Tile, spec: AttentionSpec) -> Tensor:
    """Attend with a tile's own queries and its gathered keys and values, all [tokens, heads, width]."""
    if tile.allowed is None:
        # SDPA aligns a causal mask at the top left, so idle queries stand in for the earlier tokens.
        query = F.pad(query, (0, 0, 0, 0, len(key) - tile.query_count, 0))
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    output = dense_attention.attend(query, key, value, tile.allowed, spec)
    return output.squeeze(0).transpose(0, 1)[-tile.query_count :]
