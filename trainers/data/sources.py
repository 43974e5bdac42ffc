"""Where rows come from: the embedded task, the hub, or files."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.config.inputs import files_of
from trainers.config.schema import DataConfig
from trainers.data.arithmetic import arithmetic
from trainers.data.cache import Cache
from trainers.data.forms import Forms
from trainers.data.readers.files import SUFFIXES, read_file, read_parquet, suffix_of
from trainers.data.readers.text import Record

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    origin: str  # where the user finds it, for messages

    def find(self, keys: Iterable[str]) -> str | None:
        """The first of `keys` that has a value here."""
        return next((key for key in keys if self.columns.get(key) is not None), None)


@dataclass(frozen=True)
class Source:
    label: str
    key: Any  # JSON that changes whenever the rows do
    read: Callable[[], Iterator[Row]]

    def rows(self) -> Iterator[Row]:
        rows = self.read()
        if (first := next(rows, None)) is None:
            raise ConfigError(f"{self.label} has no rows.")
        yield first
        yield from rows


def source_name(data: DataConfig) -> str:
    return {"hub": str(data.repo), "arithmetic": data.source}.get(data.source, str(data.train))


def open_source(data: DataConfig, split: str, name: str, cache: Cache) -> Source:
    """One of the names in `data.train` or `data.eval`, as `split` calls the key."""
    label, forms = f"data.{split}={name}", Forms(data)

    def source(key: Any, records: Callable[[], Iterable[Record]]) -> Source:
        return Source(label, [key, forms.spellings], lambda: (Row(forms(*record), record[1]) for record in records()))

    if data.source == "arithmetic":
        return source(name, lambda: ((row, f"arithmetic {name}, row {n}") for n, row in enumerate(arithmetic(name), 1)))
    if data.source == "hub":
        repo, part = str(data.repo), name
    elif paths := _files(name, label):
        key = [[str(path), _digest(path, label)] for path in paths]
        return source(key, lambda: (record for path in paths for record in read_file(path, forms.spellings)))
    elif (found := _HUB_ID.fullmatch(name)) and suffix_of(Path(name)) not in (*SUFFIXES, ".txt"):
        repo, part = found[1], found[2] or ("train" if split == "train" else "test")
    else:
        raise ConfigError(f"Cannot read {label}: there is no such file. Give a file, a folder, a glob or a hub id.")
    download = functools.partial(_download, repo, data.subset, part, label, cache)
    path = download() if Path(repo).is_dir() else cache.fetch(["data", repo, data.subset, part], download)
    return source([repo, part, path.name], lambda: read_parquet(path, f"{repo} {part}"))


def _files(name: str, label: str) -> list[Path]:
    paths = files_of(name)
    if Path(name).expanduser().is_dir():
        paths = [path for path in paths if path.suffix.lower() != ".md" and not path.name.startswith("LICENSE")]
        for path in (path for path in paths if suffix_of(path) not in SUFFIXES):
            raise ConfigError(f"{label} holds {path}, which is no file of rows. Give a glob of those that are.")
    return paths


def _download(repo: str, subset: str | None, split: str, label: str, cache: Cache) -> Path:
    """As a file of our own, which can be read with no word to the hub."""
    import datasets  # takes seconds

    try:
        found = datasets.load_dataset(repo, subset, split=split)
    except Exception as error:  # the hub's client, the network and Arrow share no base class
        raise ConfigError(
            f"Cannot load {label}: it is no file, and the hub does not serve the split {split} of {repo} "
            f"({brief(error)}). Check the name, data.subset and the connection."
        ) from error
    return cache.file("hub", [repo, subset, split, found._fingerprint], found.to_parquet)


def _digest(path: Path, label: str) -> str:
    try:
        if not path.is_file():  # as a pipe, which each rank could not read again
            raise ConfigError(f"Cannot read {label}: {path} is not a regular file.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"Cannot read {label}: {error.strerror}.") from None
