"""Which tokens each tile of a pack must visit, worked out on the host once for all layers.

In depth-first order a tile meets only a few runs of neighbouring blocks, such as its prompt and its own response. So a
walk lists runs, and a kernel's inner loop is that of dense attention.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers.data.tree import Tree
from trainers.kernels.arguments import AttentionWindow, TreeMask
from trainers.kernels.triton.tiles import Tiling


class Walk(NamedTuple):
    """The runs of blocks that each tile visits, in int32. Its unmasked runs come first, and then the masked ones."""

    # [tiles, 4], the busiest first: the tile's first token, its first run, its first masked run, and its runs' end.
    tiles: Tensor
    runs: Tensor  # [runs, 2]: the first block of `step` tokens, and the one after the last


def over_keys(mask: TreeMask, window: AttentionWindow, tiling: Tiling) -> Walk:
    """Return the keys that each tile of queries reads."""

    def make() -> Walk:
        some, every = _block_pairs(mask.tree, window, tiling.held, tiling.step)
        return _walk(some, every, tiling, mask.device)

    return mask.cached(("over keys", window, tiling.held, tiling.step), make)


def over_queries(mask: TreeMask, window: AttentionWindow, tiling: Tiling) -> Walk:
    """Return the queries that read each tile of keys."""

    def make() -> Walk:
        some, every = _block_pairs(mask.tree, window, tiling.step, tiling.held)
        if len(mask.tree.tokens) % tiling.step:
            every[-1] = False  # Only masked steps check for the pack's end.
        return _walk(some.T, every.T, tiling, mask.device)

    return mask.cached(("over queries", window, tiling.held, tiling.step), make)


def _block_pairs(tree: Tree, window: AttentionWindow, query_size: int, key_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two of [query blocks, key blocks]: whether some query may read some key, and whether all read all."""
    count = len(tree.tokens)
    first = window.first_position(torch.from_numpy(tree.positions)).numpy()
    query_starts = np.arange(0, count, query_size)[:, None]
    query_stops = np.minimum(query_starts + query_size, count)
    key_starts = np.arange(0, count, key_size)
    min_first, max_first = _extremes(first, query_size)
    min_end, max_end = _extremes(tree.ends, key_size)
    min_position, max_position = _extremes(tree.positions, key_size)

    is_causal = key_starts < query_stops
    is_still_open = max_end > query_starts
    is_in_window = max_position >= min_first[:, None]
    some = is_causal & is_still_open & is_in_window
    if window != AttentionWindow():
        # Where a block of queries starts a new branch, `first` drops. That must not bring back the old branch's keys,
        # so only the queries before the keys' end count.
        padded = np.pad(first, (0, -count % query_size), mode="edge").reshape(-1, query_size)
        min_so_far = np.minimum.accumulate(padded, axis=1)
        queries, keys = np.nonzero(some)
        last_reader = np.minimum(max_end[keys] - queries * query_size, query_size) - 1
        some[queries, keys] = max_position[keys] >= min_so_far[queries, last_reader]
    is_before = key_starts + key_size <= query_starts
    every = is_before & (min_end >= query_stops) & (min_position >= max_first[:, None])
    return some, every


def _extremes(values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each block of `size` values."""
    starts = np.arange(0, len(values), size)
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _walk(some: np.ndarray, every: np.ndarray, tiling: Tiling, device: torch.device) -> Walk:
    """Turn the two masks of `_block_pairs`, as [tiles, blocks], into runs."""
    count, blocks = some.shape
    # Each tile has two rows, its unmasked blocks and its masked ones. False at both ends closes every run.
    chosen = np.zeros((count, 2, blocks + 2), dtype=bool)
    chosen[:, 0, 1:-1] = every
    chosen[:, 1, 1:-1] = some & ~every
    rows, edges = np.divmod(np.flatnonzero(np.diff(chosen)), blocks + 1)
    runs = edges.reshape(-1, 2)
    firsts = np.searchsorted(rows[::2], np.arange(2 * count + 1))  # each row's first run

    tiles = np.stack([np.arange(count) * tiling.held, firsts[:-1:2], firsts[1::2], firsts[2::2]], axis=1)
    # A long program that started last would leave the rest of the device idle.
    tiles = tiles[np.argsort(-some.sum(1), kind="stable")]
    both = torch.from_numpy(np.concatenate([tiles.ravel(), runs.ravel()]).astype(np.int32))
    both = both.to(device, non_blocking=True)
    return Walk(both[: tiles.size].view(-1, 4), both[tiles.size :].view(-1, 2))
