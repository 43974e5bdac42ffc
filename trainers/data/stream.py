"""The endless order in which rows are met. It depends on the seed alone."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class EpochStream(Generic[T]):
    """Any position can be asked for, so a place in the data is one integer."""

    def __init__(self, items: Sequence[T], seed: int, shuffle: bool) -> None:
        self._items, self._seed, self._shuffle = items, seed, shuffle
        self._epoch = -1
        self._order = np.arange(len(items))

    def __getitem__(self, position: int) -> T:
        epoch, index = divmod(position, len(self._items))
        if self._shuffle and epoch != self._epoch:
            # NumPy promises a stable stream for RandomState only, and a resume may come after an upgrade.
            generator = np.random.RandomState(np.random.MT19937([self._seed, epoch]))
            self._epoch, self._order = epoch, generator.permutation(len(self._items))
        return self._items[self._order[index]]
