"""The rows of `data.train` or `data.eval`: one table or several, whole or a share of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from trainers.config.blend import FROM_SPLIT, weighted_names
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.proportions import edges, furthest_behind
from trainers.data.sources.source import joint_digest, open_source
from trainers.data.stream import EpochStream
from trainers.data.tokenized.table import RowEncoder, TokenTable

T = TypeVar("T")
PERIOD = 10_000  # positions, after which the order of a mix's sources repeats


@dataclass(frozen=True)
class Part:
    weight: float | None
    table: TokenTable[Any]
    rows: Sequence[int]  # of the table
    digest: str  # of its source's content


class Mixture(Sequence[T], Generic[T]):
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *(len(part.rows) for part in parts)])
        self.digest = joint_digest(part.digest for part in parts)

    @classmethod
    def load(
        cls, data: DataConfig, split: str, encoding: RowEncoder[T], cache: Cache, limit: int | None
    ) -> "Mixture[T]":
        """With `limit`, of about that many rows in all: the first of each source."""
        read = "train" if data.eval == FROM_SPLIT else split
        names, parts = weighted_names(data, read), []
        for weight, name in names:
            most = limit and -(-limit // len(names))
            source = open_source(data, read, name, cache)
            table = TokenTable.load(
                source, encoding, cache.derived_from(source.files), most if read == split else None, data.workers
            )
            rows = (
                _share(len(table), data.split, split == "eval") if data.split and read == "train" else range(len(table))
            )
            if not len(rows):
                raise ConfigError(
                    f"data.split={data.split} leaves none of the {len(table)} rows of {name} for data.{split}."
                )
            parts.append(Part(weight, table, rows[:most], source.digest))
        return cls(parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        table, row = self._locate(index)
        return table[row]

    def origin(self, index: int | np.integer) -> str:
        table, row = self._locate(int(index))
        return table.origin(row)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.table.column(name)[_index(part.rows)] for part in self._parts])

    def stream(self, seed: int, shuffle: bool) -> "EpochStream[T] | WeightedStream[T]":
        if self._parts[0].weight is None:
            return EpochStream(self, seed, shuffle)
        streams = [EpochStream(Mixture[T]([part]), seed + index, shuffle) for index, part in enumerate(self._parts)]
        return WeightedStream(streams, [part.weight or 0 for part in self._parts])

    def _locate(self, index: int) -> tuple[TokenTable[Any], int]:
        index = range(len(self))[index]
        place = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._parts[place].table, int(self._parts[place].rows[index - self._starts[place]])


class WeightedStream(Generic[T]):
    """Each position goes to the source that is furthest behind its share. Each source has its own epochs."""

    def __init__(self, streams: Sequence[EpochStream[T]], weights: Sequence[float]) -> None:
        self._streams, self._counts, self._order = streams, [0] * len(streams), []
        for _ in range(PERIOD):
            source = furthest_behind(weights, self._counts)
            self._order.append((source, self._counts[source]))
            self._counts[source] += 1

    def __getitem__(self, position: int) -> T:
        periods, offset = divmod(position, PERIOD)
        source, count = self._order[offset]
        return self._streams[source][periods * self._counts[source] + count]


def check_vocabulary(table: Mixture[Any], vocabulary: int) -> None:
    if (highest := table.column("highest").max()) >= vocabulary:
        raise ConfigError(
            f"The data has token id {highest}, and the model has {vocabulary} embeddings. "
            "Set model.tokenizer to the model's own, or add rows for its new tokens with model.resize_embeddings=true."
        )


def _share(size: int, shares: Sequence[float], is_held_out: bool) -> Any:
    """The same random rows whatever the run's seed, in the file's order."""
    start, stop = edges(size, shares, int(is_held_out))
    return np.sort(np.random.RandomState(0).permutation(size)[start:stop])


def _index(rows: Sequence[int]) -> Any:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows
