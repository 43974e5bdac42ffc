"""Attention over a prefix tree with plain SDPA, at the cost of its branches and not of the whole pack.

The tree is cut into tiles of neighbouring queries. In depth-first order, all that a tile reads outside
itself is the way from the root to its first token.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainers.data.tree import Tree
from trainers.models.attention import Layer, Reach, as_bias, soft_cap

MERGED_QUERIES = 128  # short branches share a tile up to this size, to save calls
MASKED_QUERIES = 1024  # a tile that needs a mask is cut to this size, to bound it
BY_HAND_QUERIES = 256  # and to this size where its scores are whole


@dataclass(frozen=True)
class Tiling:
    queries: list[int]  # how many in each tile
    keys: list[int]
    key_index: Tensor  # the keys of all tiles, one tile after another
    biases: list[Tensor | None]  # None where the tile is simply causal


class TreeAttention:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._tilings: dict[tuple[Reach, bool], Tiling] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        # SDPA has neither soft caps nor sinks, and on a CPU its bf16 is three times slower than two products.
        is_slow = query.is_cpu and query.dtype == torch.bfloat16
        by_hand = layer.softcap is not None or layer.sinks is not None or is_slow
        if (layer.reach, by_hand) not in self._tilings:
            self._tilings[layer.reach, by_hand] = _tile(self._tree, layer.reach, by_hand, query)
        tiling = self._tilings[layer.reach, by_hand]
        # One gather and one split: slicing for each tile would give each a gradient as large as the pack.
        keys = key.index_select(0, tiling.key_index).split(tiling.keys)
        values = value.index_select(0, tiling.key_index).split(tiling.keys)
        tiles = zip(query.split(tiling.queries), keys, values, tiling.biases, strict=True)
        if by_hand:
            recomputed = functools.partial(checkpoint, _by_hand, use_reentrant=False, preserve_rng_state=False)
            attend: Callable[..., Tensor] = recomputed if torch.is_grad_enabled() else _by_hand
            return torch.cat([attend(*tile, layer) for tile in tiles])
        return torch.cat([_fused(*tile, layer) for tile in tiles])


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, layer: Layer) -> Tensor:
    count = len(query)
    if bias is None:
        # SDPA aligns a causal mask at the top left, so idle queries stand in for the earlier tokens.
        query = F.pad(query, (0, 0, 0, 0, len(key) - count, 0))
    if not query.is_cpu:  # elsewhere, grouped heads can send SDPA to its slowest kernel
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    grouped = key.shape[1] != query.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=grouped
    )
    return output.squeeze(0).transpose(0, 1)[-count:]


def _by_hand(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, layer: Layer) -> Tensor:
    (count, heads, width), kv_heads = query.shape, key.shape[1]
    grouped = (query * layer.scale).transpose(0, 1).reshape(kv_heads, -1, width)
    scores = torch.bmm(grouped, key.permute(1, 2, 0)).view(heads, count, -1)
    scores = soft_cap(scores, layer.softcap) + bias
    if layer.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = layer.sinks.to(scores.dtype).view(-1, 1, 1).expand(-1, count, 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    output = torch.bmm(weights.reshape(kv_heads, -1, len(key)), value.transpose(0, 1))
    return output.view(heads, count, -1).transpose(0, 1)


def _for_each_head(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def _tile(tree: Tree, reach: Reach, by_hand: bool, like: Tensor) -> Tiling:
    positions, ends = torch.from_numpy(tree.positions), torch.from_numpy(tree.ends)
    first = reach.first(positions)
    queries: list[Tensor] = []
    keys: list[Tensor] = []
    biases: list[Tensor | None] = []

    def read_by(start: int, stop: int) -> Tensor:
        return torch.nonzero((ends[:stop] > start) & (positions[:stop] >= first[start:stop].min()))[:, 0]

    for start, stop, is_chain in _spans(tree):
        before = int(positions[start])
        # The causal kernel needs no mask and skips half its work, which pays for some idle queries.
        is_worth_it = before == 0 or stop - start > max(MASKED_QUERIES, before // 3)
        is_causal = is_chain and is_worth_it and not by_hand and first[stop - 1] == 0
        size = stop - start if is_causal else BY_HAND_QUERIES if by_hand else MASKED_QUERIES
        for tile in torch.arange(start, stop).split(size):
            read = read_by(int(tile[0]), int(tile[-1]) + 1)
            queries.append(tile)
            keys.append(read)
            if is_causal:
                biases.append(None)
            else:
                query = tile[:, None]
                allowed = (read <= query) & (query < ends[read]) & (positions[read] >= first[query])
                biases.append(as_bias(allowed.to(like.device), like.dtype))
    return Tiling(list(map(len, queries)), list(map(len, keys)), torch.cat(keys).to(like.device), biases)


def _spans(tree: Tree) -> Iterator[tuple[int, int, bool]]:
    """Runs of whole branches, and whether each is a single unbranched chain."""
    edges = [*np.flatnonzero(np.diff(tree.positions) != 1) + 1, len(tree.positions)]
    start = stop = branches = 0
    for edge in map(int, edges):
        if branches and edge - start > MERGED_QUERIES:
            yield start, stop, branches == 1
            start, branches = stop, 0
        stop, branches = edge, branches + 1
    yield start, stop, branches == 1
