"""Tokenized rows in the cache, as an Arrow file that all ranks map and none loads whole."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import psutil
import pyarrow as pa

from trainers.data.cache import Cache
from trainers.data.progress import showing_progress
from trainers.data.row import Row
from trainers.data.sources.source import Source
from trainers.data.workers import map_in_workers

T = TypeVar("T", covariant=True)

# Raise this with any change that gives a row or a document other tokens, or refuses one. All caches are then made anew.
TOKENS_VERSION = 3

CHUNK = 256  # the most rows in a record batch, which is also a worker's turn
CHUNK_CHARACTERS = 2**18  # Long rows make a shorter chunk, so that memory does not grow with their number.
CHUNKS_WITHOUT_WORKERS = 8  # These take less time than workers take to start.
WORKER_BYTES = 2**30

_FIELDS = {"ids": pa.list_(pa.int32()), "length": pa.int32(), "highest": pa.int32(), "origin": pa.binary()}


class RowEncoder(Protocol[T]):
    """How rows become records of tokens, and records become what an algorithm reads."""

    @property
    def fields(self) -> dict[str, pa.DataType]:
        """Of a record, beside `ids`."""

    def key(self) -> Any:
        """All that decides the records, but the rows and TOKENS_VERSION."""

    def draft(self, row: Row) -> Any:
        """Check the row, and return it as text."""

    def encode(self, row: Row, draft: Any = None) -> dict[str, Any]: ...

    def decode(self, record: dict[str, Any]) -> T: ...


class TokenTable(Sequence[T], Generic[T]):
    def __init__(self, folder: Path, encoding: RowEncoder[T]) -> None:
        self._folder, self._encoding = folder, encoding
        self._file = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow")))
        self._starts = np.cumsum([0, *np.fromfile(folder / "chunks", np.int32)])

    @classmethod
    def load(
        cls, source: Source, encoding: RowEncoder[T], cache: Cache, limit: int | None, workers: int | None
    ) -> "TokenTable[T]":
        """Return the table of the first `limit` rows. Where `workers` is None, a large source gets all free cores."""
        schema = pa.schema(_FIELDS | encoding.fields)

        def encode(rows: list[Row]) -> pa.RecordBatch:
            # One stage at a time is faster, since its code stays in the processor's caches.
            drafts = [encoding.draft(row) for row in rows]
            records = [_record(encoding.encode(row, draft), row) for row, draft in zip(rows, drafts, strict=True)]
            return pa.RecordBatch.from_pylist(records, schema)

        def write(folder: Path) -> None:
            folder.mkdir()
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(pa.ipc.new_file(str(folder / "rows.arrow"), schema))
                # Each small column is also kept by itself, so that checking all rows reads none of them.
                names = [field.name for field in schema if pa.types.is_primitive(field.type)]
                columns = {name: stack.enter_context((folder / name).open("wb")) for name in names}
                sizes = stack.enter_context((folder / "chunks").open("wb"))
                advance = stack.enter_context(showing_progress(f"Tokenizing {source.label}"))
                for batch in _encoded(encode, _chunks(itertools.islice(source.rows(), limit)), workers):
                    file.write_batch(batch)
                    sizes.write(np.int32(len(batch)).tobytes())
                    advance(len(batch))
                    for name, column in columns.items():
                        column.write(batch[name].to_numpy(zero_copy_only=False).tobytes())

        return cls(cache.file("tokens", [source.key, encoding.key(), schema.names, limit, code_key()], write), encoding)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        return self._encoding.decode(self._read(index))

    def column(self, name: str) -> np.ndarray:
        """A number or a flag for each row. All tables have `length`, and the `highest` token id."""
        kind = pa.array([], self._file.schema.field(name).type).to_numpy(zero_copy_only=False).dtype
        return np.fromfile(self._folder / name, kind)

    def origin(self, index: int | np.integer) -> str:
        return self._read(int(index))["origin"]

    def _read(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        chunk = int(np.searchsorted(self._starts, index, side="right")) - 1
        batch, offset = self._file.get_batch(chunk), int(index - self._starts[chunk])
        record = {name: _value(batch[name][offset]) for name in batch.schema.names}
        return record | {"origin": record["origin"].decode(errors="surrogateescape")}


def _record(encoded: dict[str, Any], row: Row) -> dict[str, Any]:
    ids, origin = encoded["ids"], row.origin.encode(errors="surrogateescape")
    return encoded | {"length": len(ids), "highest": ids.max(initial=0), "origin": origin}


def _value(scalar: Any) -> Any:
    is_list = isinstance(scalar, pa.ListScalar)
    return scalar.values.to_numpy(zero_copy_only=False, writable=True) if is_list else scalar.as_py()


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += len(str(row.columns))
        if len(chunk) == CHUNK or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _encoded(
    encode: Callable[[list[Row]], pa.RecordBatch], chunks: Iterator[list[Row]], workers: int | None
) -> Iterator[pa.RecordBatch]:
    if workers is None:
        yield from map(encode, itertools.islice(chunks, CHUNKS_WITHOUT_WORKERS))
        following = next(chunks, None)
        if following is None:
            return
        chunks = itertools.chain([following], chunks)
        # All of the node's, since its other ranks only wait for this one.
        cores = min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // WORKER_BYTES)
        workers = cores if cores > 1 else 0
    yield from map_in_workers(encode, chunks, workers)


def code_key() -> str:
    """Return the versions of the code that makes tokens, so that an upgrade is not served what it would not make."""
    return f"{TOKENS_VERSION}, transformers {version('transformers')}"
