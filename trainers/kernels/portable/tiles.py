"""A prefix tree cut into tiles of neighbouring queries, each with the keys that it reads.

In depth-first order, all that a tile reads outside itself is the way from the root to its first token.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainers.data.tree import Tree
from trainers.kernels.arguments import AttentionWindow
from trainers.kernels.sizes import ceil_div

MERGED_QUERIES = 128  # short branches share a tile up to this size, to save calls


@dataclass(frozen=True)
class Tile:
    """Some queries, which follow those of the tile before, and the keys that any of them reads."""

    query_count: int
    keys: Tensor  # their indices in the pack
    allowed: Tensor | None  # [queries, keys]; None if simply causal


def cut(tree: Tree, window: AttentionWindow, size: int, device: torch.device, may_be_causal: bool) -> Iterator[Tile]:
    """Yield tiles of up to `size` queries. If it `may_be_causal`, a branch that needs no other mask stays whole."""
    positions = torch.from_numpy(tree.positions)
    ends = torch.from_numpy(tree.ends)
    first = window.first_position(positions)

    def keys_read_by(start: int, stop: int) -> Tensor:
        is_still_open = ends[:stop] > start
        is_in_window = positions[:stop] >= first[start:stop].min()
        return torch.nonzero(is_still_open & is_in_window)[:, 0]

    for start, stop, is_chain in _spans(tree):
        length = stop - start
        prefix_length = int(positions[start])
        # The causal kernel needs no mask and skips half its work, which pays for idle queries in the prefix's place.
        causal_is_faster = prefix_length == 0 or length > max(size, prefix_length // 3)
        sees_whole_prefix = first[stop - 1] == 0
        if may_be_causal and is_chain and causal_is_faster and sees_whole_prefix:
            yield Tile(length, keys_read_by(start, stop).to(device), allowed=None)
            continue
        all_queries = torch.arange(start, stop)[:, None]
        for queries in all_queries.tensor_split(ceil_div(length, size)):
            keys = keys_read_by(int(queries[0]), int(queries[-1]) + 1)
            allowed = (keys <= queries) & (queries < ends[keys]) & (positions[keys] >= first[queries])
            yield Tile(len(queries), keys.to(device), allowed.to(device))


def _spans(tree: Tree) -> Iterator[tuple[int, int, bool]]:
    """Yield the start and stop of each run of whole branches, and whether it is a single unbranched chain."""
    branch_stops = (np.flatnonzero(np.diff(tree.positions) != 1) + 1).tolist()
    branch_stops.append(len(tree.positions))
    start = stop = branches = 0
    for branch_stop in branch_stops:
        if branches and branch_stop - start > MERGED_QUERIES:
            yield start, stop, branches == 1
            start = stop
            branches = 0
        stop = branch_stop
        branches += 1
    yield start, stop, branches == 1
