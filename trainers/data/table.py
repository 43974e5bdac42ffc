"""Tokenized rows in the cache, as an Arrow file that all ranks map and none loads whole."""

import contextlib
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
    def __init__(self, folder: Path, encoding: Encoding[T]) -> None:
        self._folder, self._encoding = folder, encoding
        self._file = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow")))
        self._size = len(self.column("length"))

    @classmethod
    def of(cls, source: Source, encoding: Encoding[T], cache: Cache, limit: int | None, workers: int) -> "Table[T]":
        """Of the first `limit` rows."""
        schema = pa.schema(_FIELDS | encoding.fields)

        def encode(rows: list[Row]) -> pa.RecordBatch:
            return pa.RecordBatch.from_pylist([_record(encoding.encode(row), row) for row in rows], schema)

        def write(folder: Path) -> None:
            folder.mkdir()
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(pa.ipc.new_file(str(folder / "rows.arrow"), schema))
                # Each small column is also kept by itself, so that checking all rows reads none of them.
                names = [field.name for field in schema if pa.types.is_primitive(field.type)]
                columns = {name: stack.enter_context((folder / name).open("wb")) for name in names}
                for batch in load_in_order(encode, _chunks(itertools.islice(source.rows(), limit)), workers):
                    file.write_batch(batch)
                    for name, column in columns.items():
                        column.write(batch[name].to_numpy(zero_copy_only=False).tobytes())

        return cls(cache.file("tokens", [source.key, encoding.key(), limit, code_key()], write), encoding)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return self._encoding.decode(self._read(index))

    def column(self, name: str) -> np.ndarray:
        """A number or a flag for each row. All tables have `length`, and the `highest` token id."""
        kind = pa.array([], self._file.schema.field(name).type).to_numpy(zero_copy_only=False).dtype
        return np.fromfile(self._folder / name, kind)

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
    sources = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(json.dumps([sources, version("transformers")]).encode()).hexdigest()
