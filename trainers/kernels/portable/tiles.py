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

MERGED_QUERIES = 128  # short branches share a tile up to this size, to save calls


@dataclass(frozen=True)
class Tile:
    queries: int  # how many; they follow those of the tile before
    keys: Tensor
    allowed: Tensor | None  # [queries, keys]; None if simply causal


def cut(tree: Tree, window: AttentionWindow, size: int, device: torch.device, may_be_causal: bool) -> Iterator[Tile]:
    """Yield tiles of up to `size` queries. If it `may_be_causal`, a branch that needs no other mask stays whole."""
    positions, ends = torch.from_numpy(tree.positions), torch.from_numpy(tree.ends)
    first = window.first_position(positions)

    def read_by(start: int, stop: int) -> Tensor:
        return torch.nonzero((ends[:stop] > start) & (positions[:stop] >= first[start:stop].min()))[:, 0]

    for start, stop, is_chain in _spans(tree):
        before = int(positions[start])
        # The causal kernel needs no mask and skips half its work, which pays for some idle queries.
        is_worth_it = before == 0 or stop - start > max(size, before // 3)
        if may_be_causal and is_chain and is_worth_it and first[stop - 1] == 0:
            yield Tile(stop - start, read_by(start, stop).to(device), None)
            continue
        for query in torch.arange(start, stop)[:, None].tensor_split(-(-(stop - start) // size)):
            read = read_by(int(query[0]), int(query[-1]) + 1)
            allowed = (read <= query) & (query < ends[read]) & (positions[read] >= first[query])
            yield Tile(len(query), read.to(device), allowed.to(device))


def _spans(tree: Tree) -> Iterator[tuple[int, int, bool]]:
    """Runs of whole branches, and whether each is a single unbranched chain."""
    edges = [*np.flatnonzero(np.diff(tree.positions) != 1) + 1, len(tree.positions)]
    start = stop = branches = 0
    for edge in map(int, edges):
        if branches and edge - start > MERGED_QUERIES:
            yield start, stop, branches == 1
            start, branches = stop, 0
        stop, branches = edge, branches + 1
    yield start, stop, branches == 1
