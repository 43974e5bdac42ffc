"""Filling the KV cache for sequences that enter a batch.

A new sequence is computed whole, with the attention of a training pass. One whose beginning is cached, as after a
tool's result, has only its new tokens computed, with the attention of decoding.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.data.images.image import prefix_keys
from trainers.data.tree import Tree, build_trees
from trainers.kernels import BLOCK, AttentionSpec
from trainers.models.causal_lm import PackedLM
from trainers.models.recurrent.over_runs import RunRecurrence
from trainers.models.recurrent.runs import Run, cut_into_runs
from trainers.models.vision.encoder import place_images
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
    keys = [prefix_keys(sequences[index].ids, sequences[index].images) for index in whole]
    for members, tree in build_trees(keys, max_tokens):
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
    counts = [sequence.length - sequence.num_cached for sequence in sequences]
    # All of these have shape [tokens].
    owners = np.repeat(np.arange(len(sequences)), counts)
    tokens = np.concatenate([sequence.ids[sequence.num_cached :] for sequence in sequences]).astype(np.int64)
    positions = np.concatenate([np.arange(sequence.num_cached, sequence.length) for sequence in sequences])
    is_last = np.append(owners[1:] != owners[:-1], True)

    last_hidden = []
    for start in range(0, len(tokens), max_tokens):
        rows = slice(start, start + max_tokens)
        hidden = _run_rows(model, cache, sequences, owners[rows], tokens[rows], positions[rows])
        last_hidden.append(hidden[np.flatnonzero(is_last[rows]).tolist()])
    return torch.cat(last_hidden)


def _run_rows(
    model: PackedLM,
    cache: KVCache,
    sequences: Sequence[SequenceState],
    owners: np.ndarray,
    tokens: np.ndarray,
    positions: np.ndarray,
) -> Tensor:
    """Run each token as a row of a decode step, with the block table of its owner. Return [tokens, hidden]."""
    tables = np.full((len(sequences), max(len(sequence.block_table) for sequence in sequences)), SCRATCH_BLOCK)
    for row, sequence in enumerate(sequences):
        tables[row, : len(sequence.block_table)] = sequence.block_table
    tables = tables[owners]
    slots = np.stack([tables[np.arange(len(tokens)), positions // BLOCK], positions % BLOCK, positions])
    blocks, offsets, device_positions = torch.from_numpy(slots).to(model.device)
    block_tables = kernels.BlockTables(torch.from_numpy(tables).to(model.device), device_positions)
    layer_caches = iter(cache.layers)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        layer_cache = next(layer_caches)
        layer_cache.write(blocks, offsets, key, value)  # A row reads those before it, which run beside it.
        return kernels.decode_attention(query, key, value, layer, layer_cache, block_tables)

    recur = None
    if model.is_hybrid:
        present = np.unique(owners)
        runs = [Run(np.flatnonzero(owners == owner), None) for owner in present]
        recur = _CachingRecurrence(cache, runs, range(len(runs)), [sequences[owner] for owner in present])
    position_offsets = np.array([sequence.position_offset for sequence in sequences])
    return model.run_body(tokens, positions + position_offsets[owners], attend, recur)


def _run_tree(model: PackedLM, cache: KVCache, tree: Tree, sequences: Sequence[SequenceState]) -> Tensor:
    """Run the tree of these sequences, and store each layer's keys and values. Return [nodes, hidden]."""
    tree = tree.with_tokens([sequence.ids for sequence in sequences])
    placed = place_images(tree, [sequence.images for sequence in sequences])
    blocks, offsets, nodes = torch.from_numpy(_slot_mapping(tree, sequences)).to(model.device)
    mask = kernels.TreeMask(tree, model.device)
    layer_caches = iter(cache.layers)

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        next(layer_caches).write(blocks, offsets, key[nodes], value[nodes])
        return kernels.pack_attention(query, key, value, layer, mask)

    recur = None
    if model.is_hybrid:
        last_nodes = [int(path[-1]) for path in tree.paths]
        runs = cut_into_runs(tree, set(last_nodes))
        run_ending_at = {int(run.tokens[-1]): index for index, run in enumerate(runs)}
        recur = _CachingRecurrence(cache, runs, [run_ending_at[node] for node in last_nodes], sequences)
    return model.run_tree(tree, placed, model.attention_with(placed, attend), recur, slice(0, len(tree.tokens)))


class _CachingRecurrence(RunRecurrence):
    """Leaves the state of each run in `kept` in its sequence's slot. Sequences that are cached start from there too."""

    def __init__(
        self, cache: KVCache, runs: Sequence[Run], kept: Sequence[int], sequences: Sequence[SequenceState]
    ) -> None:
        device = cache.states[0].states.device
        super().__init__(runs, device, kept)
        self._layers = (layer.states for layer in cache.states)
        self._slots = torch.tensor([sequence.state_table[0] for sequence in sequences]).to(device)
        self._goes_on = bool(sequences[0].num_cached)

    def first_states(self, zeros: Tensor) -> Tensor:
        self._layer = next(self._layers)
        return self._layer.index_select(0, self._slots) if self._goes_on else zeros

    def keep_states(self, states: Tensor) -> None:
        self._layer.index_copy_(0, self._slots, states)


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
