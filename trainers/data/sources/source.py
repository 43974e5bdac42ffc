"""One name in `data.train` or `data.eval`, opened as a source of rows."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.files import ROW_SUFFIXES, row_files_of, suffix_of
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.readers.files import read_file
from trainers.data.readers.parquet import read_parquet
from trainers.data.readers.partitions import partition_columns, with_columns
from trainers.data.readers.record import Record
from trainers.data.row import Row
from trainers.data.sources.arithmetic import arithmetic
from trainers.data.sources.digests import remembered_digest
from trainers.data.sources.held_out import without_held_out
from trainers.data.sources.hub import HubSplit, rows_digest
from trainers.data.sources.normalizer import ColumnNormalizer
from trainers.run.paths import missing_source


@dataclass(frozen=True)
class Source:
    """Rows that can be read any number of times, and what identifies them."""

    label: str  # the setting that names it, for messages
    location: str | list[str]  # what the origins of its rows call it
    files: Sequence[Path]  # that hold the rows
    digest: str  # of the content alone, wherever it is kept. Checkpoints store it.
    read_parts: Callable[[], Iterable[tuple[Path | None, Iterable[Record]]]]  # Each has its rows' `folder`.
    normalizer: ColumnNormalizer
    partitions: Sequence[dict[str, str]] = ()  # for each file, the columns that its folders name

    @property
    def key(self) -> Any:
        """JSON that changes whenever the rows or their origins do."""
        return [self.location, self.digest, self.normalizer.known_columns, self.partitions]

    def rows(self) -> Iterator[Row]:
        is_empty = True
        for folder, records in self.read_parts():
            for columns, origin in records:
                is_empty = False
                yield Row(self.normalizer(columns, origin), origin, folder)
        if is_empty:
            raise ConfigError(f"{self.label} has no rows.")


def source_name(data: DataConfig) -> str:
    """Return what a run's plan calls its training data."""
    if data.source == "hub":
        return str(data.repo)
    if data.source == "arithmetic":
        return data.source
    return str(data.train)


def open_source(data: DataConfig, split: str, name: str, cache: Cache) -> Source:
    """Open one of the names in `data.train` or `data.eval`. `split` is "train" or "eval"."""
    label = f"{data.key_of(split)}={name}"
    if data.source == "arithmetic":
        return _open_arithmetic(data, label, name)
    hub_split = HubSplit.named(data, split, name)
    if hub_split:
        return _open_hub_split(data, label, hub_split, cache)

    files = row_files_of(name)
    if not files:
        raise missing_source(label)
    if split == "train":
        files = without_held_out(data, files)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return open_files(data, label, files)
    for file in files:
        if suffix_of(file) == ".arrow":
            raise ConfigError(f"{label} holds {file}, as `save_to_disk` writes it. Save the rows with `to_parquet`.")
        if suffix_of(file) not in ROW_SUFFIXES:
            raise ConfigError(f"{label} holds {file}, which is no file of rows. Give a glob of those that are.")
    return open_files(data, label, files, folder)


def open_files(data: DataConfig, label: str, files: list[Path], folder: Path | None = None) -> Source:
    """Return the rows of the files, one after another, as one source. `folder` is the one that stands for them."""
    normalizer = ColumnNormalizer(data)
    partitions = [partition_columns(file.relative_to(folder)) if folder else {} for file in files]

    def read_parts() -> Iterator[tuple[Path, Iterator[Record]]]:
        for file, partition in zip(files, partitions, strict=True):
            is_from_python = file.is_relative_to(Cache().folder)
            records = with_columns(partition, read_file(file, normalizer.known_columns))
            yield Path.cwd() if is_from_python else file.parent, records

    return Source(
        label=label,
        location=[str(file) for file in files],
        files=files,
        digest=remembered_digest("rows", files, lambda: joint_digest(_file_digest(file, label) for file in files)),
        read_parts=read_parts,
        normalizer=normalizer,
        partitions=partitions,
    )


def joint_digest(digests: Iterable[str]) -> str:
    """Return one digest for several, which depends on their order."""
    return hashlib.sha256(json.dumps(list(digests)).encode()).hexdigest()[:32]


def _open_arithmetic(data: DataConfig, label: str, name: str) -> Source:
    def read_records() -> Iterator[Record]:
        for number, columns in enumerate(arithmetic(name), 1):
            yield columns, f"arithmetic {name}, row {number}"

    return Source(
        label=label,
        location=name,
        files=[],
        digest=name,
        read_parts=lambda: [(None, read_records())],
        normalizer=ColumnNormalizer(data),
    )


def _open_hub_split(data: DataConfig, label: str, hub_split: HubSplit, cache: Cache) -> Source:
    path = hub_split.fetch(cache)
    location = f"{hub_split.repo} {hub_split.split}"
    local = Path(hub_split.repo).expanduser()
    folder = local if local.is_dir() else None
    return Source(
        label=label,
        location=location,
        files=[path],
        digest=rows_digest(path, location, cache),
        read_parts=lambda: [(folder, read_parquet(path, location))],
        normalizer=ColumnNormalizer(data),
    )


def _file_digest(path: Path, label: str) -> str:
    try:
        if not path.is_file():  # A pipe, for one, could not be read again by each rank.
            raise ConfigError(f"Cannot read {label}: {path} is not a regular file.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"Cannot read {label}: {error.strerror}.") from None
