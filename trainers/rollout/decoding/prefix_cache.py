"""What a sequence that enters a batch can take from the cache: its episode's last turn, or its group's prompt."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trainers.data.tree import common_prefix_length
from trainers.rollout.base import EpisodeId
from trainers.rollout.decoding.block_manager import BlockManager, BlockTable


class Prefix(NamedTuple):
    """Tokens, and the blocks in which they lie."""

    ids: np.ndarray
    block_table: BlockTable


def longest_match(ids: np.ndarray, prefixes: Iterable[Prefix]) -> tuple[int, BlockTable]:
    """Return the most tokens that `ids` has in common with the start of any prefix, and that prefix's blocks."""
    matches = [(common_prefix_length(ids, prefix.ids), prefix.block_table) for prefix in prefixes]
    return max(matches, key=lambda match: match[0], default=(0, []))


class PausedEpisodes:
    """Holds the blocks of episodes that are between two turns, until they go on or the room is needed."""

    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._prefixes: dict[EpisodeId, Prefix] = {}  # The oldest comes first.

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def keep(self, episode: EpisodeId, prefix: Prefix) -> None:
        self.release(episode)
        self._prefixes[episode] = Prefix(prefix.ids, self._blocks.share(prefix.block_table))

    def of_group(self, group: int) -> list[Prefix]:
        return [prefix for (other, _), prefix in self._prefixes.items() if other == group]

    def release(self, episode: EpisodeId) -> None:
        if episode in self._prefixes:
            self._blocks.release(self._prefixes.pop(episode).block_table)

    def evict(self) -> None:
        """Release the newest, since its tool is likely to answer last."""
        self.release(next(reversed(self._prefixes)))
