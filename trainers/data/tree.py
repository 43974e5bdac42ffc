"""Token sequences merged into prefix trees, so that a beginning they share is computed once.

That covers a group's prompt, the system prompt that all groups have, and responses that start alike.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Tokens in depth-first order: token j is on the way to token i exactly when j <= i < ends[j]."""

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    paths: list[np.ndarray]  # for each sequence, where its tokens are

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "Tree":
        """Each sequence shares what it can with the one before it, which is the most if they are sorted."""
        tokens, positions, paths = [], [], []
        previous = path = np.empty(0, dtype=np.int64)
        size = 0
        for sequence in sequences:
            shared = common_prefix_length(previous, sequence)
            added = len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            paths.append(path)
            previous, size = sequence, size + added
        ends = np.zeros(size, dtype=np.int64)
        for path in paths:
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        return cls(np.concatenate(tokens).astype(np.int64), np.concatenate(positions), ends, paths)


def build_trees(
    sequences: Sequence[np.ndarray], budget: int, enough: float = math.inf
) -> Iterator[tuple[list[int], Tree]]:
    """Trees of at most `budget` tokens, each with the indices of its sequences. A longer one goes alone.

    One ends earlier once it has `enough` tokens, and twice as many more as the next would repeat.
    """
    members: list[int] = []
    size = 0
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes()):
        sequence = sequences[index]
        added = len(sequence) - (common_prefix_length(sequences[members[-1]], sequence) if members else 0)
        if members and (size + added > budget or size >= enough + 2 * (len(sequence) - added)):
            yield members, Tree.of([sequences[i] for i in members])
            members, size, added = [], 0, len(sequence)
        members.append(index)
        size += added
    if members:
        yield members, Tree.of([sequences[i] for i in members])


def common_prefix_length(a: np.ndarray, b: np.ndarray) -> int:
    """Of the beginning that they share."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
