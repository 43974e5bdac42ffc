"""Where rows come from: the embedded task, the hub, or a JSONL file."""

import codecs
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import DataConfig
from trainers.data.arithmetic import arithmetic
from trainers.data.cache import Cache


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
    return {"file": data.train, "megatron": str(data.train), "hub": str(data.repo)}.get(data.source, data.source)


def open_source(data: DataConfig, split: str, cache: Cache) -> Source:
    """`data.train` or `data.eval`, as `split` names the key."""
    key, name = f"data.{split}", getattr(data, split)
    if data.source == "file":
        path = Path(name).expanduser()
        return Source(f"{key}={name}", [str(path), _digest(path, key)], lambda: _jsonl(path))
    if data.source == "hub":
        download = functools.partial(_download, data, name, key, cache)
        is_local = Path(str(data.repo)).is_dir()
        path = download() if is_local else cache.fetch(["data", data.repo, data.subset, name], download)
        return Source(
            f"{key}={name}", [data.repo, name, path.name], lambda: _numbered(_parquet(path), f"{data.repo} {name}")
        )
    return Source(f"{key}={name}", name, lambda: _numbered(arithmetic(name), f"arithmetic {name}"))


def _numbered(records: Iterable[dict[str, Any]], name: str) -> Iterator[Row]:
    return (Row(record, f"{name}, row {number}") for number, record in enumerate(records, 1))


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
        yield from batch.to_pylist()


def _download(data: DataConfig, split: str, key: str, cache: Cache) -> Path:
    """As a file of our own, which can be read with no word to the hub."""
    import datasets  # takes seconds

    try:
        found = datasets.load_dataset(data.repo, data.subset, split=split)
    except Exception as error:  # the hub's client, the network and Arrow share no base class
        raise ConfigError(
            f"Cannot load {key}={split} of {data.repo} ({brief(error)}). "
            "Check the connection to the hub, or read a JSONL file with data=file data.train=FILE."
        ) from error
    return cache.file("hub", [data.repo, data.subset, split, found._fingerprint], found.to_parquet)


def _digest(path: Path, key: str) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"Cannot read {key}={path}: {error.strerror}. Give the path of a JSONL file.") from None


def _jsonl(path: Path) -> Iterator[Row]:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line_number} is not UTF-8 text. Save it as UTF-8 JSONL.") from None
    # Not splitlines(): that also breaks at characters which JSON allows inside a string.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            origin = f"{path}, line {number}"
            yield Row(_json_object(line, origin), origin)


def _json_object(line: str, origin: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else brief(error)
        raise ConfigError(f"{origin} is not valid JSON ({cause}). Write one object on each line.") from None
    if not isinstance(record, dict):
        raise ConfigError(f"{origin} is not a JSON object. Write one {{...}} on each line.")
    return record
