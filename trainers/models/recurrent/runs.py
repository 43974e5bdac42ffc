"""A prefix tree as runs of tokens, each of which goes on from the state in which its parent ends."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainers.data.tree import Tree

SHORTEST_FORK = 16  # Fewer shared tokens are scanned again for each branch, which is cheaper than a scan of their own.
PADDING = 0.25  # Runs are scanned together if none is shorter than the longest by this share, or by SHORTEST_FORK.


class Run(NamedTuple):
    tokens: np.ndarray  # their indices in the pass
    parent: int | None  # the index of an earlier run


def cut_into_runs(tree: Tree, last_tokens: Collection[int] = ()) -> list[Run]:
    """Return runs that cover the tree. Each of `last_tokens` ends one, so that the state there is known."""
    is_first = np.append(True, (np.diff(tree.positions) != 1) | (np.diff(tree.ends) != 0))
    starts = {*np.flatnonzero(is_first).tolist(), *(token + 1 for token in last_tokens), len(tree.tokens)}
    runs: list[Run] = []
    # For each open ancestor: where its subtree ends, and what its children begin with.
    ancestors = [(len(tree.tokens), Run(np.zeros(0, int), None))]
    for start, stop in itertools.pairwise(sorted(starts)):
        while ancestors[-1][0] <= start:
            ancestors.pop()
        _, begun = ancestors[-1]
        run = Run(np.append(begun.tokens, np.arange(start, stop)), begun.parent)
        is_leaf = tree.ends[start] == stop
        if is_leaf or len(run.tokens) >= SHORTEST_FORK or stop - 1 in last_tokens:
            runs.append(run)
            run = Run(np.zeros(0, int), len(runs) - 1)
        ancestors.append((tree.ends[start], run))
    return runs


def in_waves(runs: Sequence[Run]) -> Iterator[list[int]]:
    """Yield the indices of runs of about one length, whose parents have all been yielded before."""
    depths: list[int] = []
    for run in runs:
        depths.append(0 if run.parent is None else depths[run.parent] + 1)
    parents = {run.parent for run in runs}
    # The leaves all wait until the end, where each has the most others of its length.
    depths = [depth if index in parents else len(runs) for index, depth in enumerate(depths)]

    wave: list[int] = []
    for index in sorted(range(len(runs)), key=lambda index: (depths[index], -len(runs[index].tokens))):
        if wave:
            longest = len(runs[wave[0]].tokens)
            is_too_short = longest - len(runs[index].tokens) > max(PADDING * longest, SHORTEST_FORK)
            if is_too_short or depths[index] != depths[wave[0]]:
                yield wave
                wave = []
        wave.append(index)
    yield wave
