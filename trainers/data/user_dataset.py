"""A user's own dataset as micro-batches that are the same on any layout of ranks and workers."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from trainers.config.errors import ConfigError

# What a seed is for. These go into the seeds, so a resumed run depends on their values.
ROW = 0
MICRO_BATCH = 1
FORWARD = 2


def seed_all(key: tuple[int, ...]) -> int:
    """Seed Python, NumPy and torch from the key, and return the seed.

    Whatever the user's code then draws depends on its rows, and not on the process that has them.
    """
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow to call for each row.
    return seed


def is_iterable(dataset: Any) -> bool:
    """Return whether a dataset can only be iterated over, as opposed to a map-style one."""
    is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or not is_map_style


@dataclass(frozen=True)
class Batch:
    """One micro-batch of a user's dataset."""

    content: Any  # what the collator returned
    key: tuple[int, ...]  # seeds its forward pass


class MicroBatchLoader:
    """Loads and collates the rows at given positions of the stream, which must be asked for in rising order."""

    def __init__(self, dataset: Any, order: Any, collate: Callable[[list[Any]], Any], key: tuple[int, ...]) -> None:
        """`order[position]` is an index into a map-style dataset. All seeds are derived from `key`."""
        self._dataset = dataset
        self._order = order
        self._collate = collate
        self._key = key
        self._iterator: Iterator[Any] | None = None  # It is made in the worker that reads it.
        self._next_position = 0

    def __call__(self, positions: range) -> Batch:
        load_row = self._iterate_to if is_iterable(self._dataset) else self._look_up
        rows = [load_row(position) for position in positions]
        seed_all((*self._key, MICRO_BATCH, positions.start))
        return Batch(self._collate(rows), key=(*self._key, FORWARD, positions.start))

    def _look_up(self, position: int) -> Any:
        seed_all((*self._key, ROW, position))
        return self._dataset[self._order[position]]

    def _iterate_to(self, position: int) -> Any:
        # Every rank reads the whole stream and keeps its own rows, so a dataset need not know of ranks.
        if self._iterator is None:
            self._iterator = self._repeat_dataset()
        while self._next_position <= position:
            seed_all((*self._key, ROW, self._next_position))
            row = next(self._iterator)
            self._next_position += 1
        return row

    def _repeat_dataset(self) -> Iterator[Any]:
        for epoch in itertools.count():
            epoch_start = self._next_position
            if epoch > 0 and hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            yield from self._dataset
            if self._next_position == epoch_start:
                raise ConfigError(
                    f"The dataset yields no rows in its pass {epoch + 1}. Each `iter` must start it again."
                )
