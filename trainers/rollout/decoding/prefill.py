"""Fills the KV cache for rows that enter, with the attention of a training pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.data.tree import Tree, build_trees
from trainers.kernels import BLOCK, AttentionSpec
from trainers.models.causal_lm import PackedLM
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.scheduler import Row


def prefill(model: PackedLM, cache: KVCache, rows: Sequence[Row], budget: int) -> Tensor:
    """Return the hidden state after each row's last token. A pass takes up to `budget` tokens."""
    sequences = [np.append(row.group.prompt_ids, np.array(row.tokens, dtype=np.int32)) for row in rows]
    order: list[int] = []
    last = []
    for members, tree in build_trees(sequences, budget):
        hidden = _fill(model, cache, tree, [rows[index] for index in members])
        last.append(hidden[[int(path[-1]) for path in tree.paths]])
        order += members
    return torch.cat(last)[np.argsort(order).tolist()]


def _fill(model: PackedLM, cache: KVCache, tree: Tree, rows: Sequence[Row]) -> Tensor:
    """Run the tree of these rows' sequences, and store each layer's keys and values in their blocks."""
    slots = [(np.array(row.blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: row.length] for row in rows]
    unique, first = np.unique(np.concatenate(slots), return_index=True)  # Rows of one group name its prompt again.
    places = np.stack([*np.divmod(unique, BLOCK), np.concatenate(tree.paths)[first]])
    blocks, offsets, tokens = torch.from_numpy(places).to(model.device)
    mask = kernels.TreeMask(tree, model.device)
    layers = iter(cache.layers)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        next(layers).write(blocks, offsets, key[tokens], value[tokens])
        return kernels.pack_attention(query, key, value, layer, mask)

    return model.run_body(tree.tokens, tree.positions, attend)
