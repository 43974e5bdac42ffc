"""Token sequences merged into prefix trees, so that a prefix that they share is computed once.

That covers a group's prompt, the system prompt that all groups have, and responses that start alike. The sequences
`a b c` and `a b d e` become:

    index      0  1  2  3  4
    tokens     a  b  c  d  e
    positions  0  1  2  2  3
    ends       5  5  3  5  5
    paths      [0, 1, 2] and [0, 1, 3, 4]
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order. Token i attends to token j exactly when j <= i < ends[j]."""

    tokens: np.ndarray  # [tokens], their ids
    positions: np.ndarray  # [tokens], each one's position in its sequences
    ends: np.ndarray  # [tokens], the index at which each one's subtree ends
    paths: list[np.ndarray]  # for each sequence, the indices of its tokens

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "Tree":
        """Merge each sequence with the one before it. Sorted sequences share the most."""
        tokens = []
        positions = []
        paths = []
        previous_sequence = np.empty(0, dtype=np.int64)
        previous_path = np.empty(0, dtype=np.int64)
        size = 0
        for sequence in sequences:
            shared = common_prefix_length(previous_sequence, sequence)
            added = len(sequence) - shared
            path = np.concatenate([previous_path[:shared], np.arange(size, size + added)])
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            paths.append(path)
            size += added
            previous_sequence = sequence
            previous_path = path

        # A subtree ends after the last leaf that is reached through its root.
        ends = np.zeros(size, dtype=np.int64)
        for path in paths:
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        return cls(np.concatenate(tokens).astype(np.int64), np.concatenate(positions), ends, paths)

    def with_tokens(self, sequences: Sequence[np.ndarray]) -> "Tree":
        """Return a tree that was merged by other keys than its ids, with the ids of these sequences."""
        tokens = np.empty_like(self.tokens)
        for path, sequence in zip(self.paths, sequences, strict=True):
            tokens[path] = sequence
        return replace(self, tokens=tokens)


def build_trees(
    sequences: Sequence[np.ndarray], max_tokens: int, saturating_tokens: float = math.inf
) -> Iterator[tuple[list[int], Tree]]:
    """Yield trees of at most `max_tokens`, each after the indices of its sequences. A longer sequence goes alone."""
    return build_bundled_trees([[sequence] for sequence in sequences], max_tokens, saturating_tokens)


def build_bundled_trees(
    bundles: Sequence[Sequence[np.ndarray]], max_tokens: int, saturating_tokens: float = math.inf
) -> Iterator[tuple[list[int], Tree]]:
    """Do as `build_trees` does, with bundles of sequences that each stay in one tree, and in their order.

    Beyond `saturating_tokens` a larger tree is no faster. So a tree ends early once it exceeds that size by four times
    the prefix that the next tree would have to compute again.
    """

    def tree_of(members: list[int]) -> Tree:
        return Tree.of([sequence for member in members for sequence in bundles[member]])

    members: list[int] = []
    size = 0
    for index in _lexicographic_order([bundle[0] for bundle in bundles]):
        bundle = bundles[index]
        length = sum(map(len, bundle)) - sum(itertools.starmap(common_prefix_length, itertools.pairwise(bundle)))
        shared = common_prefix_length(bundles[members[-1]][-1], bundle[0]) if members else 0
        is_full = size + length - shared > max_tokens
        is_saturated = size >= saturating_tokens + 4 * shared
        if members and (is_full or is_saturated):
            yield members, tree_of(members)
            members = []
            size = 0
            shared = 0
        members.append(index)
        size += length - shared
    if members:
        yield members, tree_of(members)


def common_prefix_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _lexicographic_order(sequences: Sequence[np.ndarray]) -> list[int]:
    # Big-endian bytes compare as the ids do, and much faster than lists.
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())
