"""Attention over a prefix tree on any device, at the cost of its branches and not of the whole pack."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.data.tree import Tree
from trainers.models import tiles
from trainers.models.attention import Layer, Reach, soft_cap
from trainers.models.tiles import Tile

SDPA_QUERIES = 1024  # in a tile that needs a mask, to bound it
BY_HAND_QUERIES = 256  # in a tile whose scores are whole


class TreeAttention:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._tiles: dict[tuple[Reach, bool], list[Tile]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        # SDPA has neither soft caps nor sinks, and on a CPU its bf16 is three times slower than two products.
        is_slow = query.is_cpu and query.dtype == torch.bfloat16
        by_hand = layer.softcap is not None or layer.sinks is not None or is_slow
        if (layer.reach, by_hand) not in self._tiles:
            size = BY_HAND_QUERIES if by_hand else SDPA_QUERIES
            self._tiles[layer.reach, by_hand] = list(tiles.cut(self._tree, layer.reach, size, query, not by_hand))
        tiling = self._tiles[layer.reach, by_hand]
        if by_hand:
            return _ByHand.apply(query, key, value, layer.sinks, tiling, layer)
        # One gather and one split: slicing for each tile would give each a gradient as large as the pack.
        index, sizes = torch.cat([tile.keys for tile in tiling]), [len(tile.keys) for tile in tiling]
        queries = query.split([tile.queries.stop - tile.queries.start for tile in tiling])
        keys, values = key.index_select(0, index).split(sizes), value.index_select(0, index).split(sizes)
        return torch.cat([_sdpa(*parts, layer) for parts in zip(queries, keys, values, tiling, strict=True)])


def _sdpa(query: Tensor, key: Tensor, value: Tensor, tile: Tile, layer: Layer) -> Tensor:
    count, bias = len(query), tile.bias
    if bias is None:
        # SDPA aligns a causal mask at the top left, so idle queries stand in for the earlier tokens.
        query = F.pad(query, (0, 0, 0, 0, len(key) - count, 0))
    if not query.is_cpu:  # elsewhere, grouped heads can send SDPA to its slowest kernel
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    grouped = key.shape[1] != query.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=grouped
    )
    return output.squeeze(0).transpose(0, 1)[-count:]


class _ByHand(torch.autograd.Function):
    """It keeps only its inputs. The heads that share keys are rows of one product."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiling: Sequence[Tile], layer: Layer
    ) -> Tensor:
        output = value.new_empty(*query.shape[:2], value.shape[2])
        grouped = _grouped(output, key.shape[1])
        for tile, _, _, values, _, weights in _weigh(query, key, value, sinks, tiling, layer):
            part = grouped[:, tile.queries]
            part.copy_(torch.bmm(weights, values).view_as(part))
        ctx.save_for_backward(query, key, value, sinks)
        ctx.tiling, ctx.layer = tiling, layer
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        layer, kv_heads = ctx.layer, key.shape[1]
        query_grad = query.new_empty(query.shape)
        # In fp32, since a prompt's keys collect from every tile of its group.
        key_grad, value_grad = (torch.zeros(states.shape, device=states.device) for states in (key, value))
        sinks_grad = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for tile, queries, keys, values, slope, weights in _weigh(query, key, value, sinks, ctx.tiling, layer):
            part, own = _grouped(query_grad, kv_heads)[:, tile.queries], _grouped(grad, kv_heads)[:, tile.queries]
            own = own.flatten(1, 2)
            value_grad.index_add_(0, tile.keys, torch.bmm(weights.mT, own).transpose(0, 1).float())
            scores_grad = torch.ops.aten._softmax_backward_data(torch.bmm(own, values.mT), weights, -1, weights.dtype)
            if sinks_grad is not None:  # raising all scores and the sink alike would change nothing
                sinks_grad -= scores_grad.view(*part.shape[:3], -1).sum((1, 3), dtype=torch.float32).flatten()
            if slope is not None:
                scores_grad *= slope
            torch.mul(torch.bmm(scores_grad, keys).view_as(part), layer.scale, out=part)
            key_grad.index_add_(0, tile.keys, torch.bmm(scores_grad.mT, queries).transpose(0, 1).float())
        return query_grad, key_grad, value_grad, sinks_grad, None, None


def _weigh(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiling: Sequence[Tile], layer: Layer
) -> Iterator[tuple[Tile, Tensor, Tensor, Tensor, Tensor | None, Tensor]]:
    """Each tile with its scaled queries, its keys and values, the soft cap's slope, and its weights."""
    grouped = _grouped(query, key.shape[1])
    scaled = torch.mul(grouped, layer.scale, out=grouped.new_empty(grouped.shape))
    key, value = key.contiguous(), value.contiguous()
    for tile in tiling:
        queries = scaled[:, tile.queries]
        keys, values = (states.index_select(0, tile.keys).transpose(0, 1) for states in (key, value))
        scores = soft_cap(torch.bmm(queries.flatten(1, 2), keys.mT), layer.softcap).view(*queries.shape[:3], -1)
        slope = 1 - (scores.flatten(1, 2) / layer.softcap) ** 2 if layer.softcap else None
        if tile.bias is not None:
            scores[..., len(tile.keys) - tile.bias.shape[1] :] += tile.bias[:, None]
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            column = sinks.to(scores.dtype).view(len(scores), 1, -1, 1).expand(*scores.shape[:3], 1)
            weights = torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1].contiguous()
        yield tile, queries.flatten(1, 2), keys, values, slope, weights.flatten(1, 2)


def _grouped(states: Tensor, kv_heads: int) -> Tensor:
    """A view of [tokens, heads, width] as [kv_heads, tokens, heads of each, width]."""
    return states.unflatten(1, (kv_heads, -1)).transpose(0, 1)
