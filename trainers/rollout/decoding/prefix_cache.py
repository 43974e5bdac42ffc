"""What a sequence that enters a batch can take from the cache: its episode's last turn, or its group's prompt."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trainers.data.tree import common_prefix_length
from trainers.rollout.base import EpisodeId
from trainers.rollout.decoding.block_manager import BlockManager, BlockTable


class Prefix(NamedTuple):
    """Tokens, the blocks in which they lie, and in a hybrid the slot of the state after the last of them."""

    ids: np.ndarray
    block_table: BlockTable
    state_table: BlockTable


def longest_match(ids: np.ndarray, prefixes: Iterable[Prefix], needs_state: bool = False) -> tuple[int, Prefix]:
    """Return the most tokens that `ids` has in common with the start of any prefix, and that prefix.

    A state cannot be cut back to an earlier token, so where one is needed, only a whole prefix counts.
    """
    matches = [(common_prefix_length(ids, prefix.ids), prefix) for prefix in prefixes]
    if needs_state:
        matches = [(length, prefix) for length, prefix in matches if prefix.state_table and length == len(prefix.ids)]
    return max(matches, key=lambda match: match[0], default=(0, Prefix(ids[:0], [], [])))


class PausedEpisodes:
    """Holds the blocks of episodes that are between two turns, until they go on or the room is needed."""

    def __init__(self, blocks: BlockManager, states: BlockManager) -> None:
        self._blocks = blocks
        self._states = states
        self._prefixes: dict[EpisodeId, Prefix] = {}  # The oldest comes first.

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def keep(self, episode: EpisodeId, prefix: Prefix) -> None:
        self.release(episode)
        tables = self._blocks.share(prefix.block_table), self._states.share(prefix.state_table)
        self._prefixes[episode] = Prefix(prefix.ids, *tables)

    def of_group(self, group: int) -> list[Prefix]:
        return [prefix for (other, _), prefix in self._prefixes.items() if other == group]

    def release(self, episode: EpisodeId) -> None:
        if episode in self._prefixes:
            prefix = self._prefixes.pop(episode)
            self._blocks.release(prefix.block_table)
            self._states.release(prefix.state_table)

    def evict(self) -> None:
        """Release the newest, since its tool is likely to answer last."""
        self.release(next(reversed(self._prefixes)))
