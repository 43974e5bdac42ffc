"""The sampler's two attentions: a prefill that fills the cache, and a decode that reads it in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.data.tree import Tree
from trainers.models.attention import Layer, Reach, as_bias, soft_cap
from trainers.models.tree_attention import TreeAttention
from trainers.rollout.kv_cache import BLOCK, KVCache, Lease, Writer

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
    readers: Tensor  # [blocks, seats]: the rows that read each block; -1 is an empty seat
    positions: Tensor  # [blocks, BLOCK]: of the keys; -1 is an empty slot


@dataclass(frozen=True)
class _Plan:
    """The indices and masks that all layers of one shape and reach share."""

    queries: list[Tensor]  # for each shelf
    biases: list[Tensor]
    partials: Tensor  # [rows x heads, most blocks of a row]: where a head's result for each block is
    partials_bias: Tensor


class Decode:
    """For one forward pass over the newest token of each row.

    Each block is attended to on its own, by all the rows that read it at once, and a row's results are
    merged by their log-sum-exps. So a prompt's keys are read once for its group, and a row costs its length.
    """

    def __init__(self, cache: KVCache, rows: Sequence[Held]) -> None:
        self.positions = torch.tensor([p.tokens + r.tokens - 1 for p, r in rows], device=cache.device)
        newest = [r.blocks[-1] * BLOCK + (r.tokens - 1) % BLOCK for _, r in rows]
        self._write = Writer(cache, np.array(newest))
        self._shelves = [
            _shelf([(prompt, 0) for prompt, _ in rows], cache.device),
            _shelf([(response, prompt.tokens) for prompt, response in rows], cache.device),
        ]
        self._plans: dict[tuple[int, int, Reach], _Plan] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self._write(key, value)
        (rows, heads, width), kv_heads = query.shape, key.shape[1]
        if (heads, kv_heads, layer.reach) not in self._plans:
            self._plans[heads, kv_heads, layer.reach] = self._plan(heads, kv_heads, layer.reach)
        plan = self._plans[heads, kv_heads, layer.reach]

        query = (query * layer.scale).reshape(rows * kv_heads, -1)
        outputs, totals = [], []
        for shelf, wanted, bias in zip(self._shelves, plan.queries, plan.biases, strict=True):
            seated = query.index_select(0, wanted).view(len(bias), -1, width)
            scores = torch.bmm(seated, keys[shelf.blocks].flatten(0, 1)).float()
            scores = soft_cap(scores, layer.softcap).add_(bias)
            weights = scores.softmax(-1)
            totals.append((scores.amax(-1) - weights.amax(-1).log_()).view(-1))
            outputs.append(torch.bmm(weights.to(value.dtype), values[shelf.blocks].flatten(0, 1)).flatten(0, 1))

        shares = torch.cat(totals).take(plan.partials).add_(plan.partials_bias)
        if layer.sinks is None:
            shares = shares.softmax(-1)
        else:
            shares = torch.cat([shares, layer.sinks.float().repeat(rows)[:, None]], dim=1).softmax(-1)[:, :-1]
        merged = F.embedding_bag(plan.partials, torch.cat(outputs).float(), per_sample_weights=shares, mode="sum")
        return merged.view(rows, heads, -1).to(value.dtype)

    def _plan(self, heads: int, kv_heads: int, reach: Reach) -> _Plan:
        group = heads // kv_heads
        first = reach.first(self.positions)
        kv_head = torch.arange(kv_heads, device=first.device)[:, None]
        queries, biases, owners, places = [], [], [], []
        start = 0
        for shelf in self._shelves:
            blocks, seats = shelf.readers.shape
            readers = shelf.readers.clamp(min=0)  # an empty seat computes for row 0, and nobody reads it
            queries.append((readers[:, None] * kv_heads + kv_head).flatten())
            bias = as_bias(shelf.positions[:, None] >= first[readers][:, :, None], torch.float32)
            biases.append(bias[:, None, :, None].expand(-1, kv_heads, -1, group, -1).flatten(2, 3).flatten(0, 1))
            place = torch.arange(start, start + blocks * seats * heads, device=first.device)
            places.append(place.view(blocks, kv_heads, seats, group).transpose(1, 2).reshape(-1, heads))
            owners.append(shelf.readers.flatten())
            start += len(place)
        table = _by_row(torch.cat(owners), len(first))
        partials = torch.cat(places)[table.clamp(min=0)].transpose(1, 2).flatten(0, 1).contiguous()
        return _Plan(queries, biases, partials, as_bias(table >= 0, torch.float32).repeat_interleave(heads, 0))


def _shelf(held: Sequence[tuple[Lease, int]], device: torch.device) -> _Shelf:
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
    return _Shelf(
        slice(start, start + len(blocks)),
        torch.from_numpy(readers).to(device),
        torch.from_numpy(positions).view(-1, BLOCK).to(device),
    )


def _by_row(owners: Tensor, rows: int) -> Tensor:
    """[rows, most]: the indices at which `owners` names each row, padded with -1."""
    order = owners.argsort(stable=True)[int((owners < 0).sum()) :]
    counts = torch.bincount(owners[order], minlength=rows)
    is_used = torch.arange(int(counts.max()), device=owners.device) < counts[:, None]
    return torch.full_like(is_used, -1, dtype=torch.int64).masked_scatter_(is_used, order)
