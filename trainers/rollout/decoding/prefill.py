"""Filling the KV cache for sequences that enter a batch.

A new sequence is computed whole, with the attention of a training pass. One whose beginning is cached, as after a
tool's result, has only its new tokens computed, with the attention of decoding.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.data.tree import Tree, build_trees
from trainers.kernels import BLOCK, AttentionSpec
from trainers.models.causal_lm import PackedLM
from trainers.rollout.decoding.block_manager import SCRATCH_BLOCK
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.sequence import SequenceState


def prefill(model: PackedLM, cache: KVCache, sequences: Sequence[SequenceState], max_tokens: int) -> Tensor:
    """Return the hidden state at each sequence's last token, as [sequences, hidden].

    A pass takes up to `max_tokens` tokens. Whole sequences go as trees, in which common prefixes appear once.
    """
    whole = [index for index, sequence in enumerate(sequences) if not sequence.num_cached]
    extended = [index for index, sequence in enumerate(sequences) if sequence.num_cached]
    order: list[int] = []
    last_hidden = []
    for members, tree in build_trees([sequences[index].ids for index in whole], max_tokens):
        indices = [whole[member] for member in members]
        hidden = _run_tree(model, cache, tree, [sequences[index] for index in indices])
        last_nodes = [int(path[-1]) for path in tree.paths]
        last_hidden.append(hidden[last_nodes])
        order += indices
    if extended:
        last_hidden.append(_extend(model, cache, [sequences[index] for index in extended], max_tokens))
        order += extended
    return torch.cat(last_hidden)[np.argsort(order).tolist()]


def _extend(model: PackedLM, cache: KVCache, sequences: Sequence[SequenceState], max_tokens: int) -> Tensor:
    """Run the tokens that follow each sequence's cached ones, and return the last hidden states."""
    tables = np.full((len(sequences), max(len(sequence.block_table) for sequence in sequences)), SCRATCH_BLOCK)
    for row, sequence in enumerate(sequences):
        tables[row, : len(sequence.block_table)] = sequence.block_table
    counts = [sequence.length - sequence.num_cached for sequence in sequences]
    # All of these have shape [tokens].
    owners = np.repeat(np.arange(len(sequences)), counts)
    tokens = np.concatenate([sequence.ids[sequence.num_cached :] for sequence in sequences]).astype(np.int64)
    positions = np.concatenate([np.arange(sequence.num_cached, sequence.length) for sequence in sequences])
    is_last = np.append(owners[1:] != owners[:-1], True)

    last_hidden = []
    for start in range(0, len(tokens), max_tokens):
        rows = slice(start, start + max_tokens)
        hidden = _run_rows(model, cache, tokens[rows], positions[rows], tables[owners[rows]])
        last_hidden.append(hidden[np.flatnonzero(is_last[rows]).tolist()])
    return torch.cat(last_hidden)


def _run_rows(model: PackedLM, cache: KVCache, tokens: np.ndarray, positions: np.ndarray, tables: np.ndarray) -> Tensor:
    """Run each token as a row of a decode step, with its sequence's block table. Return [tokens, hidden]."""
    slots = np.stack([tables[np.arange(len(tokens)), positions // BLOCK], positions % BLOCK, positions])
    blocks, offsets, device_positions = torch.from_numpy(slots).to(model.device)
    block_tables = kernels.BlockTables(torch.from_numpy(tables).to(model.device), device_positions)
    layer_caches = iter(cache.layers)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        layer_cache = next(layer_caches)
        layer_cache.write(blocks, offsets, key, value)  # A row reads those before it, which run beside it.
        return kernels.decode_attention(query, key, value, layer, layer_cache, block_tables)

    return model.run_body(tokens, positions, attend)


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
