"""Where rows come from: the embedded task, the hub, or files."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.inputs import row_files_of
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.readers.files import SUFFIXES, read_file
from trainers.data.readers.parquet import read_parquet
from trainers.data.readers.streams import suffix_of
from trainers.data.readers.text import Record
from trainers.data.row import Row
from trainers.data.sources.arithmetic import arithmetic
from trainers.data.sources.held_out import without_held_out
from trainers.data.sources.hub import HubSplit, rows_digest
from trainers.data.sources.normalizer import ColumnNormalizer


@dataclass(frozen=True)
class Source:
    label: str
    key: Any  # JSON that changes whenever the rows or their origins do
    read: Callable[[], Iterator[Row]]
    files: Sequence[Path] = ()  # that hold the rows
    digest: str = ""  # of the content alone, wherever it is kept

    def rows(self) -> Iterator[Row]:
        rows = self.read()
        if (first := next(rows, None)) is None:
            raise ConfigError(f"{self.label} has no rows.")
        yield first
        yield from rows


def source_name(data: DataConfig) -> str:
    return {"hub": str(data.repo), "arithmetic": data.source}.get(data.source, str(data.train))


def open_source(data: DataConfig, split: str, name: str, cache: Cache) -> Source:
    """Open one of the names in `data.train` or `data.eval`, as `split` calls the key."""
    label = f"data.{split}={name}"
    if data.source == "arithmetic":
        records = [(row, f"arithmetic {name}, row {n}") for n, row in enumerate(arithmetic(name), 1)]
        return _source(data, label, name, lambda: records, [], name)
    if hub := HubSplit.named(data, split, name):
        path, origin = hub.fetch(cache), f"{hub.repo} {hub.split}"
        digest = rows_digest(path, origin, cache)
        return _source(data, label, origin, lambda: read_parquet(path, origin), [path], digest)
    files = row_files_of(name)
    if not files:
        raise ConfigError(f"Cannot read {label}: there is no such file. Give a file, a folder, a glob or a hub id.")
    if split == "train":
        files = without_held_out(data, files)
    if Path(name).expanduser().is_dir():
        for file in (file for file in files if suffix_of(file) not in SUFFIXES):
            raise ConfigError(f"{label} holds {file}, which is no file of rows. Give a glob of those that are.")
    return open_files(data, label, files)


def open_files(data: DataConfig, label: str, files: list[Path]) -> Source:
    known = ColumnNormalizer(data).spellings

    def records() -> Iterator[Record]:
        for file in files:
            yield from read_file(file, known)

    digest = joint_digest(_file_digest(file, label) for file in files)
    return _source(data, label, list(map(str, files)), records, files, digest)


def joint_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(list(digests)).encode()).hexdigest()[:32]


def _source(
    data: DataConfig, label: str, origin: Any, records: Callable[[], Iterable[Record]], files: list[Path], digest: str
) -> Source:
    forms = ColumnNormalizer(data)

    def rows() -> Iterator[Row]:
        return (Row(forms(record, place), place) for record, place in records())

    return Source(label, [origin, digest, forms.spellings], rows, files, digest)


def _file_digest(path: Path, label: str) -> str:
    try:
        if not path.is_file():  # as a pipe, which each rank could not read again
            raise ConfigError(f"Cannot read {label}: {path} is not a regular file.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"Cannot read {label}: {error.strerror}.") from None
