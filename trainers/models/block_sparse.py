"""Attention over a prefix tree in one kernel, FlexAttention's, which skips the blocks that no query reads."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from trainers.config.errors import brief
from trainers.data.tree import Tree
from trainers.models.attention import Attend, Layer, Reach
from trainers.models.tree_attention import TreeAttention

log = logging.getLogger(__name__)

BLOCK = 128
TOLERANCE = 0.02  # of a tensor's norm; bf16's rounding gives about 0.004


class Demand(NamedTuple):
    """What a kernel is compiled for."""

    shapes: tuple[torch.Size, ...]  # [heads, width] of query, key and value
    layer: Layer
    has_sinks: bool

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> "Demand":
        shapes = tuple(states.shape[1:] for states in (query, key, value))
        return cls(shapes, Layer(layer.scale, layer.reach, layer.softcap, None), layer.sinks is not None)


class BlockSparseAttention:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._masks: dict[Reach, BlockMask] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        if layer.reach not in self._masks:
            self._masks[layer.reach] = block_mask(self._tree, layer.reach, query.device)
        mask, count = self._masks[layer.reach], len(query)
        # Contiguous and in whole blocks, so that every pack meets the same kernel.
        padded = [
            F.pad(states.transpose(0, 1), (0, 0, 0, mask.shape[-1] - count)).contiguous()[None]
            for states in (query, key, value)
        ]
        output = _kernel()(*padded, _capping(layer.softcap), mask, layer.scale, enable_gqa=True)
        return output[0, :, :count].transpose(0, 1)


def block_mask(tree: Tree, reach: Reach, device: torch.device) -> BlockMask:
    """From each block's extremes, and never from a mask over all tokens. Padding sees only itself."""
    count = len(tree.tokens)
    blocks = max(2, -(-count // BLOCK))  # a size of 1 would be compiled anew
    spare = np.arange(count, blocks * BLOCK)
    ends, positions = (torch.from_numpy(np.append(*p)) for p in ((tree.ends, spare + 1), (tree.positions, 0 * spare)))
    first = reach.first(positions)
    (least_end, most_end), (lowest, highest), (earliest, latest) = (
        values.view(blocks, BLOCK).aminmax(dim=1) for values in (ends, positions, first)
    )
    starts = BLOCK * torch.arange(blocks)
    start = starts[:, None]  # of the queries
    some = (starts <= start) & (most_end > start) & (highest >= earliest[:, None])
    full = (starts < start) & (least_end >= start + BLOCK) & (lowest >= latest[:, None])
    ends, positions, first = (values.to(device) for values in (ends, positions, first))

    def is_allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[key] >= first[query])

    partly, fully = (_listed(chosen, device) for chosen in (some & ~full, full))
    return BlockMask.from_kv_blocks(*partly, *fully, BLOCK, is_allowed)


def _listed(chosen: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys, and which."""
    order = chosen.int().argsort(dim=1, descending=True, stable=True)
    return chosen.sum(1)[None, None].to(device, torch.int32), order[None, None].to(device, torch.int32)


@functools.cache
def _kernel() -> Callable[..., Any]:
    # With fullgraph it raises where it would fall back to scores over the whole pack.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(flex_attention, fullgraph=True)


@functools.cache
def _capping(cap: float | None) -> Callable[..., Tensor] | None:
    return (lambda score, batch, head, query, key: torch.tanh(score / cap) * cap) if cap else None


@functools.cache
def choose(demands: frozenset[Demand], dtype: torch.dtype, device: torch.device) -> Callable[[Tree], Attend]:
    """This attention if it gives what the portable one gives, forward and backward, on this device."""
    try:
        obstacle = next(filter(None, (_compare(demand, dtype, device) for demand in demands)), None)
    except Exception as error:  # a compiler can fail in any way
        obstacle = f"it fails here ({brief(error)})"
    if obstacle:
        log.warning(f"Attention takes the portable path, which is slower than the block-sparse one: {obstacle}.")
    return TreeAttention if obstacle else BlockSparseAttention


@torch.enable_grad()
def _compare(demand: Demand, dtype: torch.dtype, device: torch.device) -> str | None:
    if demand.has_sinks:
        return "that has no attention sinks"
    generator = torch.Generator().manual_seed(0)
    for prompt in (150, 290):  # the second size has it compiled for any
        tree = Tree.of([np.append(np.zeros(prompt), np.full(size, size)) for size in (3, 70, 200)])
        shapes = [*demand.shapes, (demand.shapes[0][0], demand.shapes[2][1])]
        *inputs, grad = (torch.randn(len(tree.tokens), *s, generator=generator).to(device, dtype) for s in shapes)
        results = []
        for kind, precision in ((TreeAttention, torch.float32), (BlockSparseAttention, dtype)):
            query, key, value = (states.detach().to(precision).requires_grad_() for states in inputs)
            output = kind(tree)(query, key, value, demand.layer)
            with torch.no_grad():  # which is compiled on its own
                inferred = kind(tree)(query, key, value, demand.layer)
            results.append([inferred, output, *torch.autograd.grad(output, (query, key, value), grad.to(precision))])
        gap = torch.stack([(got - due).norm() / due.norm() for due, got in zip(*results, strict=True)]).max().item()
        if not gap < TOLERANCE:
            return f"its results differ by {gap:.2g}"
    return None
