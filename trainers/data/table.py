"""Tokenized rows in the cache, as an Arrow file that all ranks map and none loads whole."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from trainers.data.cache import Cache
from trainers.data.loader import load_in_order
from trainers.data.sources import Row, Source

T = TypeVar("T", covariant=True)
CHUNK = 256  # rows in a record batch, and in a loader worker's turn

_FIELDS = {"ids": pa.list_(pa.int32()), "length": pa.int32(), "highest": pa.int32(), "origin": pa.binary()}


class Encoding(Protocol[T]):
    """How rows become records of tokens, and records become what an algorithm reads."""

    @property
    def fields(self) -> dict[str, pa.DataType]:
        """Of a record, beside `ids`."""

    def key(self) -> Any:
        """All that decides the records, but the rows and this package's code."""

    def encode(self, row: Row) -> dict[str, Any]: ...

    def decode(self, record: dict[str, Any]) -> T: ...


class Table(Sequence[T], Generic[T]):
    def __init__(self, path: Path, encoding: Encoding[T]) -> None:
        self._file, self._encoding = pa.ipc.open_file(pa.memory_map(str(path))), encoding
        self._path = path
        self._size = len(self.column("length"))

    @classmethod
    def of(cls, source: Source, encoding: Encoding[T], cache: Cache, limit: int | None, workers: int) -> "Table[T]":
        """Of the first `limit` rows."""
        schema = pa.schema(_FIELDS | encoding.fields)

        def encode(rows: list[Row]) -> pa.RecordBatch:
            return pa.RecordBatch.from_pylist([_record(encoding.encode(row), row) for row in rows], schema)

        def write(path: Path) -> None:
            with pa.ipc.new_file(str(path), schema) as file:
                for batch in load_in_order(encode, _chunks(itertools.islice(source.rows(), limit)), workers):
                    file.write_batch(batch)

        return cls(cache.file("tokens", [source.key, encoding.key(), limit, code_key()], write), encoding)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return self._encoding.decode(self._read(index))

    def column(self, name: str) -> np.ndarray:
        """A number or a flag for each row. All tables have `length`, and the `highest` token id."""
        options = pa.ipc.IpcReadOptions(included_fields=[self._file.schema.get_field_index(name)])
        with pa.OSFile(str(self._path)) as file:  # not through the map, which would bring in the whole file
            return pa.ipc.open_file(file, options=options).read_all()[name].to_numpy()

    def origin(self, index: int | np.integer) -> str:
        return self._read(int(index))["origin"]

    def _read(self, index: int) -> dict[str, Any]:
        chunk, offset = divmod(range(self._size)[index], CHUNK)
        batch = self._file.get_batch(chunk)
        record = {name: _value(batch[name][offset]) for name in batch.schema.names}
        return record | {"origin": record["origin"].decode(errors="surrogateescape")}


def _record(encoded: dict[str, Any], row: Row) -> dict[str, Any]:
    ids, origin = encoded["ids"], row.origin.encode(errors="surrogateescape")
    return encoded | {"length": len(ids), "highest": ids.max(initial=0), "origin": origin}


def _value(scalar: Any) -> Any:
    is_list = isinstance(scalar, pa.ListScalar)
    return scalar.values.to_numpy(zero_copy_only=False, writable=True) if is_list else scalar.as_py()


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while chunk := list(itertools.islice(rows, CHUNK)):
        yield chunk


@functools.cache
def code_key() -> str:
    """So that no upgrade is served tokens that it would not have made itself."""
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(json.dumps([sources, version("transformers")]).encode()).hexdigest()
