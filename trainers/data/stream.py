"""The endless order in which rows are trained on. It depends on the seed alone."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


def epoch_order(size: int, seed: int | None, epoch: int) -> np.ndarray:
    """Return the indices of so many items, in the order of one epoch. Without a seed they are not shuffled."""
    if seed is None:
        return np.arange(size)
    # NumPy promises a stable stream for RandomState only, and a resume may come after an upgrade.
    return np.random.RandomState(np.random.MT19937([seed, epoch])).permutation(size)


class EpochStream(Generic[T]):
    """The items, epoch after epoch. Any position can be asked for, so a checkpoint stores just one integer."""

    def __init__(self, items: Sequence[T], seed: int, shuffle: bool) -> None:
        self._items = items
        self._seed = seed
        self._shuffle = shuffle
        self._order = np.arange(len(items))
        self._shuffled_epoch: int | None = None

    def __getitem__(self, position: int) -> T:
        epoch, index = divmod(position, len(self._items))
        if self._shuffle and epoch != self._shuffled_epoch:
            self._order = epoch_order(len(self._items), self._seed, epoch)
            self._shuffled_epoch = epoch
        return self._items[self._order[index]]
