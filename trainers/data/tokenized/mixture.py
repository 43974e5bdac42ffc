"""The rows of `data.train` or `data.eval`: one table or several, whole or a part of each."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from trainers.config.blend import FROM_SPLIT, weighted_names
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.images.reader import ImageReader
from trainers.data.proportions import EVAL_PART, TRAIN_PART, furthest_behind, part_bounds
from trainers.data.row import Row
from trainers.data.sources.source import Source, joint_digest, open_source
from trainers.data.stream import EpochStream
from trainers.data.tokenized.shares import Ranks
from trainers.data.tokenized.table import RowEncoder, TokenTable

T = TypeVar("T")

PERIOD = 10_000  # positions, after which the order of a weighted mixture's sources repeats


@dataclass(frozen=True)
class Component:
    """The rows that one source adds to a mixture."""

    weight: float | None
    table: TokenTable[Any]
    rows: Sequence[int]  # indices into the table
    source: Source

    def column(self, name: str) -> np.ndarray:
        values = self.table.column(name)
        if isinstance(self.rows, range):  # NumPy would turn it into an array, one number at a time.
            return values[self.rows.start : self.rows.stop]
        return values[self.rows]


class Mixture(Sequence[T], Generic[T]):
    """The rows of all components, one after another. Their weights count only in `order`."""

    def __init__(self, components: Sequence[Component]) -> None:
        self._components = components
        sizes = [len(component.rows) for component in components]
        self._starts = np.cumsum([0, *sizes])
        self._columns: dict[str, np.ndarray] = {}
        self.digest = joint_digest(component.source.digest for component in components)

    @classmethod
    def load(
        cls,
        data: DataConfig,
        split: str,
        encoder: RowEncoder[T],
        cache: Cache,
        limit: int | None,
        ranks: Ranks | None = None,
        images: ImageReader | None = None,
    ) -> "Mixture[T]":
        """Return the rows of "train" or "eval". With `limit`, each source gives its first rows, in equal numbers.

        With `ranks`, each of them makes the call, and they share the work.
        """
        source_split = "train" if data.eval == FROM_SPLIT else split
        names = weighted_names(data, source_split)
        source_limit = math.ceil(limit / len(names)) if limit else limit
        # Rows that are held out of data.train lie all over it, so it is tokenized whole.
        table_limit = source_limit if source_split == split else None

        components = []
        for weight, name in names:
            source = _open_on_first_rank_first(data, source_split, name, cache, ranks)
            own_cache = cache.derived_from(source.files)
            table = TokenTable.load(source, encoder, own_cache, table_limit, data.workers, ranks, images)
            rows: Sequence[int] = range(len(table))
            if data.split and source_split == "train":
                rows = _random_part(len(table), data.split, EVAL_PART if split == "eval" else TRAIN_PART)
            if len(rows) == 0:
                raise ConfigError(
                    f"data.split={data.split} leaves none of the {len(table)} rows of {name} for data.{split}."
                )
            components.append(Component(weight, table, rows[:source_limit], source))
        return cls(components)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        table, row = self._locate(index)
        return table[row]

    def origin(self, index: int | np.integer) -> str:
        """Return where the user finds that row."""
        table, row = self._locate(int(index))
        return table.origin(row)

    def source_rows(self) -> Iterator[Row]:
        """Yield the rows with all their columns, which a table need not keep. This reads the sources again."""
        for component in self._components:
            wanted = set(map(int, component.rows))
            rows = itertools.islice(component.source.rows(), max(wanted) + 1)
            yield from (row for index, row in enumerate(rows) if index in wanted)

    def where(self, is_kept: np.ndarray, reason: str) -> "Mixture[T]":
        """Return the rows that `is_kept` marks, [rows]. `reason` begins the message for a source that has none."""
        components = []
        for component, (start, stop) in zip(self._components, itertools.pairwise(self._starts), strict=True):
            rows: Any = np.asarray(component.rows)[is_kept[start:stop]]
            if len(rows) == 0:
                raise ConfigError(
                    f"{reason} leaves no row of {component.source.label}. Raise the limit, or leave it out."
                )
            components.append(replace(component, rows=rows))
        return Mixture(components)

    def column(self, name: str) -> np.ndarray:
        """Return a field that is a number or a flag, [rows]."""
        if name not in self._columns:
            self._columns[name] = np.concatenate([component.column(name) for component in self._components])
        return self._columns[name]

    def order(self, seed: int, shuffle: bool) -> "EpochStream[int] | WeightedStream[int]":
        """Return the endless order in which the rows are trained on, as their indices."""
        if self._components[0].weight is None:
            return EpochStream(range(len(self)), seed, shuffle)
        streams = [
            EpochStream(range(start, stop), seed + index, shuffle)
            for index, (start, stop) in enumerate(itertools.pairwise(self._starts))
        ]
        return WeightedStream(streams, weights=[component.weight or 0 for component in self._components])

    def _locate(self, index: int) -> tuple[TokenTable[Any], int]:
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError.
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        component = self._components[number]
        return component.table, int(component.rows[index - self._starts[number]])


class WeightedStream(Generic[T]):
    """Streams interleaved by weight. Each position goes to the one that is furthest behind its share."""

    def __init__(self, streams: Sequence[EpochStream[T]], weights: Sequence[float]) -> None:
        self._streams = streams
        self._draws_per_period = [0] * len(streams)
        self._schedule = []  # for each position of a period: its stream, and how often that was drawn from before
        for _ in range(PERIOD):
            stream = furthest_behind(weights, self._draws_per_period)
            self._schedule.append((stream, self._draws_per_period[stream]))
            self._draws_per_period[stream] += 1

    def __getitem__(self, position: int) -> T:
        periods, offset = divmod(position, PERIOD)
        stream, earlier_draws = self._schedule[offset]
        return self._streams[stream][periods * self._draws_per_period[stream] + earlier_draws]


def check_vocabulary(rows: Mixture[Any], embeddings: int) -> None:
    """Refuse rows with a token id that the model has no embedding for."""
    max_id = rows.column("max_id").max()
    if max_id >= embeddings:
        raise ConfigError(
            f"The data has token id {max_id}, and the model has {embeddings} embeddings. "
            "Set model.tokenizer to the model's own, or add rows for its new tokens with model.resize_embeddings=true."
        )


def _open_on_first_rank_first(data: DataConfig, split: str, name: str, cache: Cache, ranks: Ranks | None) -> Source:
    """Open a source. The first rank downloads and hashes it for all that have its cache, and shows the progress."""
    if ranks:
        ranks.coordinator.run_on_main_process(lambda: open_source(data, split, name, cache).digest)
    return open_source(data, split, name, cache)


def _random_part(size: int, weights: Sequence[float], part: int) -> Any:
    """Return the sorted indices of one part of `data.split`. They are the same whatever the run's seed."""
    start, stop = part_bounds(size, weights, part)
    shuffled = np.random.RandomState(0).permutation(size)
    return np.sort(shuffled[start:stop])
