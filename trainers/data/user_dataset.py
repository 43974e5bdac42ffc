"""Loading in worker processes, and a user's own Dataset as micro-batches that are the same on any layout."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from trainers.config.errors import ConfigError

ROW, MICRO_BATCH, FORWARD = range(3)  # what a seed is for


def seed_all(key: tuple[int, ...]) -> int:
    """Whatever the user's code draws then belongs to its rows, and not to the process that has them."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow to call for each row
    return seed


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


@dataclass(frozen=True)
class Batch:
    content: Any  # from the collator
    key: tuple[int, ...]  # seeds its forward pass


class MicroBatchLoader:
    """Collates the rows at given positions of a stream, which must be asked for in rising order."""

    def __init__(self, dataset: Any, order: Any, collate: Callable[[list[Any]], Any], key: tuple[int, ...]) -> None:
        """`order` gives a map-style dataset's index for each position. An iterable has its own."""
        self._dataset, self._order, self._collate, self._key = dataset, order, collate, key
        self._rows: Iterator[Any] | None = None
        self._position = 0

    def __call__(self, positions: range) -> Batch:
        rows = [self._row(position) for position in positions]
        seed_all((*self._key, MICRO_BATCH, positions.start))
        return Batch(self._collate(rows), (*self._key, FORWARD, positions.start))

    def _row(self, position: int) -> Any:
        if not is_iterable(self._dataset):
            seed_all((*self._key, ROW, position))
            return self._dataset[self._order[position]]
        # Every rank reads the whole stream and keeps its own rows, so a dataset need not know of ranks.
        self._rows = self._rows or self._epochs()
        while self._position <= position:
            seed_all((*self._key, ROW, self._position))
            row = next(self._rows)
            self._position += 1
        return row

    def _epochs(self) -> Iterator[Any]:
        for epoch in itertools.count():
            start = self._position
            if epoch and hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            yield from self._dataset
            if self._position == start:
                raise ConfigError(
                    f"The dataset yields no rows in its pass {epoch + 1}. Each `iter` must start it again."
                )
