"""The sampler's two attentions: a prefill that fills the cache, and a decode that reads it in place."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.data.tree import Tree
from trainers.models.attention import Layer, Reach, as_bias, soft_cap
from trainers.models.tree_attention import TreeAttention
from trainers.rollout.kv_cache import BLOCK, KVCache, Lease, Writer

log = logging.getLogger(__name__)

Held = tuple[Lease, Lease]  # a row's prompt and response


class Prefill:
    """For one forward pass over `tree`, whose sequences are the prompts and responses of `rows`."""

    def __init__(self, cache: KVCache, tree: Tree, rows: Sequence[Held]) -> None:
        slots = np.concatenate([lease.slots() for row in rows for lease in row])
        slots, first = np.unique(slots, return_index=True)  # rows of one group name its prompt again
        self._write = Writer(cache, slots)
        self._tokens = torch.from_numpy(np.concatenate(tree.paths)[first]).to(cache.device)
        self._attend = TreeAttention(tree)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        self._write(key[self._tokens], value[self._tokens])
        return self._attend(query, key, value, layer)


@dataclass(frozen=True)
class _Shelf:
    """One end of the cache."""

    blocks: slice
    readers: np.ndarray  # [blocks, seats]: the rows that read each block; -1 is an empty seat
    positions: np.ndarray  # [blocks, BLOCK]: of the keys; -1 is an empty slot


@dataclass(frozen=True)
class _Plan:
    """What all layers of one shape and reach share. A line is one head of one seat at one block."""

    lines: list[int]  # on each shelf
    queries: Tensor  # for each block, head of keys and seat
    bias: Tensor  # [lines, BLOCK]
    partials: Tensor  # [rows x heads, most blocks of a row]: a head's lines
    partials_bias: Tensor


class Decode:
    """For one forward pass over the newest token of each row.

    Each block is attended to on its own, by all the rows that read it at once, and a row's results are
    merged by their log-sum-exps. So a prompt's keys are read once for its group, and a row costs its length.
    The indices are worked out on the host, so that nothing here waits for the device.
    """

    def __init__(self, cache: KVCache, rows: Sequence[Held]) -> None:
        self.positions, self._device = torch.tensor([p.tokens + r.tokens - 1 for p, r in rows]), cache.device
        newest = [r.blocks[-1] * BLOCK + (r.tokens - 1) % BLOCK for _, r in rows]
        self._write = Writer(cache, np.array(newest))
        self._shelves = [
            _shelf([(prompt, 0) for prompt, _ in rows]),
            _shelf([(response, prompt.tokens) for prompt, response in rows]),
        ]
        self._plans: dict[tuple[int, int, Reach], _Plan] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self._write(key, value)
        (rows, heads, width), kv_heads = query.shape, key.shape[1]
        if (heads, kv_heads, layer.reach) not in self._plans:
            self._plans[heads, kv_heads, layer.reach] = self._plan(heads, kv_heads, layer.reach)
        plan = self._plans[heads, kv_heads, layer.reach]

        seated = (query * layer.scale).reshape(rows * kv_heads, -1).index_select(0, plan.queries).view(-1, width)
        scores = self._products(seated, keys, plan, _score_dtype(query.dtype, query.device))
        scores = soft_cap(scores.float(), layer.softcap).add_(plan.bias)
        weights = scores.softmax(-1)
        totals = scores.amax(-1).sub_(weights.amax(-1).log_())
        outputs = self._products(weights.to(value.dtype), values, plan, value.dtype)

        shares = totals.take(plan.partials).add_(plan.partials_bias)
        if layer.sinks is None:
            shares = shares.softmax(-1)
        else:
            shares = torch.cat([shares, layer.sinks.float().repeat(rows)[:, None]], dim=1).softmax(-1)[:, :-1]
        merged = F.embedding_bag(plan.partials, outputs.float(), per_sample_weights=shares, mode="sum")
        return merged.view(rows, heads, -1).to(value.dtype)

    def _products(self, lines: Tensor, store: Tensor, plan: _Plan, dtype: torch.dtype) -> Tensor:
        """Of each line with its block."""
        output = lines.new_empty(len(lines), store.shape[-1], dtype=dtype)
        wider: Any = {} if dtype == lines.dtype else {"out_dtype": dtype}
        for shelf, part, own in zip(self._shelves, lines.split(plan.lines), output.split(plan.lines), strict=True):
            blocks = store[shelf.blocks].flatten(0, 1)
            count, inner, outer = blocks.shape
            torch.bmm(part.view(count, -1, inner), blocks, **wider, out=own.view(count, -1, outer))
        return output

    def _plan(self, heads: int, kv_heads: int, reach: Reach) -> _Plan:
        group, first = heads // kv_heads, reach.first(self.positions).numpy()
        lines: list[int] = []
        queries, biases, places = [], [], []
        for shelf in self._shelves:
            blocks, seats = shelf.readers.shape
            readers = shelf.readers.clip(min=0)  # an empty seat computes for row 0, and nobody reads it
            queries.append((readers[:, None] * kv_heads + np.arange(kv_heads)[:, None]).ravel())
            bias = as_bias(self._moved(shelf.positions[:, None] >= first[readers][:, :, None]), torch.float32)
            biases.append(bias[:, None, :, None].expand(-1, kv_heads, -1, group, -1).reshape(-1, BLOCK))
            place = sum(lines) + np.arange(blocks * seats * heads).reshape(blocks, kv_heads, seats, group)
            places.append(place.swapaxes(1, 2).reshape(-1, heads))
            lines.append(place.size)
        table = _by_row(np.concatenate([shelf.readers.ravel() for shelf in self._shelves]), len(first))
        partials = np.concatenate(places)[table.clip(min=0)].swapaxes(1, 2).reshape(len(first) * heads, -1)
        is_used = self._moved((table >= 0).repeat(heads, 0))
        indices = self._moved(np.concatenate(queries)), self._moved(partials)
        return _Plan(lines, indices[0], torch.cat(biases), indices[1], as_bias(is_used, torch.float32))

    def _moved(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)


@functools.cache
def _score_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """fp32, as in the kernels of the update, where a product can give it. Some models' scores need it."""
    if dtype == torch.float32 or device.type == "cpu":  # there the update rounds them too, as the stock eager one does
        return dtype
    line, total = torch.tensor([[[256.0, 1.0]]], dtype=dtype, device=device), torch.empty(1, 1, 1, device=device)
    with contextlib.suppress(RuntimeError, TypeError):
        if torch.bmm(line, line.mT, out_dtype=torch.float32, out=total).item() == 256**2 + 1:
            return torch.float32
    log.warning("This device rounds attention's scores to 16 bits while decoding. Watch rollout/logprob_gap.")
    return dtype


def _shelf(held: Sequence[tuple[Lease, int]]) -> _Shelf:
    """From each row's lease on this shelf, and the position of that lease's first token."""
    rows_of: dict[tuple[Lease, int], list[int]] = {}
    for row, item in enumerate(held):
        rows_of.setdefault(item, []).append(row)
    blocks = np.concatenate([lease.blocks for lease, _ in rows_of])
    start = int(blocks.min())
    readers = np.full((len(blocks), max(map(len, rows_of.values()))), -1)
    positions = np.full(len(blocks) * BLOCK, -1)
    for (lease, offset), rows in rows_of.items():
        readers[lease.blocks - start, : len(rows)] = rows
        positions[lease.slots() - start * BLOCK] = np.arange(offset, offset + lease.tokens)
    return _Shelf(slice(start, start + len(blocks)), readers, positions.reshape(-1, BLOCK))


def _by_row(owners: np.ndarray, rows: int) -> np.ndarray:
    """[rows, most]: the indices at which `owners` names each row, padded with -1."""
    order = owners.argsort(kind="stable")[(owners < 0).sum() :]
    counts = np.bincount(owners[order], minlength=rows)
    table = np.full((rows, counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = order
    return table
