"""Filling the KV cache for sequences that enter a batch, with the attention of a training pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.data.tree import Tree, build_trees
from trainers.kernels import BLOCK, AttentionSpec
from trainers.models.causal_lm import PackedLM
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.sequence import SequenceState


def prefill(model: PackedLM, cache: KVCache, sequences: Sequence[SequenceState], max_tokens: int) -> Tensor:
    """Return the hidden state at each sequence's last token, as [sequences, hidden].

    A pass takes up to `max_tokens` tokens, as a tree in which common prefixes appear once.
    """
    token_ids = [np.append(sequence.prompt_ids, np.array(sequence.tokens, dtype=np.int32)) for sequence in sequences]
    order: list[int] = []
    last_hidden = []
    for members, tree in build_trees(token_ids, max_tokens):
        hidden = _run_tree(model, cache, tree, [sequences[index] for index in members])
        last_nodes = [int(path[-1]) for path in tree.paths]
        last_hidden.append(hidden[last_nodes])
        order += members
    return torch.cat(last_hidden)[np.argsort(order).tolist()]


def _run_tree(model: PackedLM, cache: KVCache, tree: Tree, sequences: Sequence[SequenceState]) -> Tensor:
    """Run the tree of these sequences, and store each layer's keys and values. Return [nodes, hidden]."""
    blocks, offsets, nodes = torch.from_numpy(_slot_mapping(tree, sequences)).to(model.device)
    mask = kernels.TreeMask(tree, model.device)
    layer_caches = iter(cache.layers)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        next(layer_caches).write(blocks, offsets, key[nodes], value[nodes])
        return kernels.pack_attention(query, key, value, layer, mask)

    return model.run_body(tree.tokens, tree.positions, attend)


def _slot_mapping(tree: Tree, sequences: Sequence[SequenceState]) -> np.ndarray:
    """Return [3, slots]: for each slot of the cache to fill, its block, its offset there, and its node of the tree."""
    slots_by_sequence = []
    for sequence in sequences:
        slots = np.array(sequence.block_table)[:, None] * BLOCK + np.arange(BLOCK)  # [blocks, BLOCK]
        slots_by_sequence.append(slots.ravel()[: sequence.length])
    # The sequences of a group share the slots of its prompt, which are written once.
    unique_slots, first_use = np.unique(np.concatenate(slots_by_sequence), return_index=True)
    blocks, offsets = np.divmod(unique_slots, BLOCK)
    nodes = np.concatenate(tree.paths)[first_use]
    return np.stack([blocks, offsets, nodes])
