"""Tokenized rows in the cache, as an Arrow file that all ranks map and none loads whole.

A table's folder holds `rows.arrow`, with one record batch for each chunk of rows, and `chunks`, with their sizes. Each
column of numbers or flags also has a raw file of its own, so that a check of all rows reads none of their tokens.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from trainers.data.cache import Cache
from trainers.data.images import reader
from trainers.data.images.reader import ImageReader
from trainers.data.progress import showing_progress
from trainers.data.row import Row
from trainers.data.sources.source import Source
from trainers.data.tokenized.shares import Ranks, Share, make_together
from trainers.data.workers import map_on_free_cores

T = TypeVar("T", covariant=True)

# Raise this with any change that gives a row or a document other tokens, or refuses one. All caches are then made anew.
TOKENS_VERSION = 5

CHUNK_ROWS = 256  # the most rows in a record batch, which is also one task of a worker
CHUNK_CHARACTERS = 2**18  # Long rows make a shorter chunk, so that memory does not grow with their number.
CHUNKS_WITHOUT_WORKERS = 8  # These take less time than workers take to start.
WORKER_BYTES = 2**30  # the free memory that each worker needs

_ROWS_FILE = "rows.arrow"
_CHUNK_SIZES_FILE = "chunks"
_COMMON_FIELDS = {"ids": pa.list_(pa.int32()), "length": pa.int32(), "max_id": pa.int32(), "origin": pa.binary()}


class RowEncoder(Protocol[T]):
    """Turns rows into records of tokens, and those records into what an algorithm reads."""

    @property
    def fields(self) -> dict[str, pa.DataType]:
        """The fields that its records have beside `ids`."""

    def key(self) -> Any:
        """Return, as JSON, all that decides the records but for the rows and TOKENS_VERSION."""

    def render(self, row: Row) -> Any:
        """Check the row, and return it as text in the form that `encode` takes."""

    def encode(self, row: Row, rendered: Any = None) -> dict[str, Any]:
        """Return the row's record. `rendered` is the result of `render`, if the caller has that already."""

    def decode(self, record: Mapping[str, Any]) -> T:
        """Return what an algorithm reads of a stored record."""


class TokenTable(Sequence[T], Generic[T]):
    """The tokenized rows of one source."""

    def __init__(self, folder: Path, encoder: RowEncoder[T]) -> None:
        self._folder = folder
        self._encoder = encoder
        self._file = pa.ipc.open_file(pa.memory_map(str(folder / _ROWS_FILE)))
        chunk_sizes = np.fromfile(folder / _CHUNK_SIZES_FILE, np.int32)
        self._chunk_starts = np.cumsum([0, *chunk_sizes])

    @classmethod
    def load(
        cls,
        source: Source,
        encoder: RowEncoder[T],
        cache: Cache,
        limit: int | None,
        workers: int | None,
        ranks: Ranks | None = None,
        images: ImageReader | None = None,
    ) -> "TokenTable[T]":
        """Return the table of the first `limit` rows, and tokenize them unless the cache has it.

        Where `workers` is None, a large source gets all free cores. With `ranks`, each of them makes the call.
        """
        schema = pa.schema(_COMMON_FIELDS | encoder.fields | (reader.FIELDS if images else {}))
        key = [source.key, encoder.key(), schema.names, limit, code_key()]
        if images:
            find_key = functools.partial(images.key, source, cache)
            key.append(ranks.coordinator.run_on_main_process(find_key) if ranks else find_key())
        encode = functools.partial(_encode_chunk, encoder, images, schema)

        def chunks() -> Iterator[list[Row]]:
            return _chunked(itertools.islice(source.rows(), limit))

        def encoded(own: Iterator[list[Row]], ranks_at_work: int) -> Iterator[pa.RecordBatch]:
            return map_on_free_cores(encode, own, workers, CHUNKS_WITHOUT_WORKERS, WORKER_BYTES, ranks_at_work)

        def write_alone(folder: Path) -> None:
            batches = encoded(chunks(), ranks_at_work=1)
            _write_table(folder, schema, _with_progress(f"Tokenizing {source.label}", batches))

        def write_share(share: Share) -> None:
            batches = encoded(share.own(chunks()), share.on_node)
            share.write(schema, _with_progress(f"Tokenizing 1/{share.count} of {source.label}", batches))

        def join(share: Share) -> None:
            cache.file("tokens", key, lambda folder: _write_table(folder, schema, share.joined()))

        if ranks:
            make_together(ranks, cache, not cache.has("tokens", key), write_share, join)
        return cls(cache.file("tokens", key, write_alone), encoder)

    def __len__(self) -> int:
        return int(self._chunk_starts[-1])

    def __getitem__(self, index: Any) -> Any:
        return self._encoder.decode(self._read_record(index))

    def column(self, name: str) -> np.ndarray:
        """Return a field that is a number or a flag, [rows]. Every table has `length` and `max_id`."""
        arrow_type = self._file.schema.field(name).type
        dtype = pa.array([], arrow_type).to_numpy(zero_copy_only=False).dtype
        return np.fromfile(self._folder / name, dtype)

    def origin(self, index: int | np.integer) -> str:
        """Return where the user finds that row."""
        return self._read_record(int(index))["origin"]

    def _read_record(self, index: int) -> "_Record":
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError.
        chunk = int(np.searchsorted(self._chunk_starts, index, side="right")) - 1
        offset = int(index - self._chunk_starts[chunk])
        return _Record(self._file.get_batch(chunk), offset)


class _Record(Mapping[str, Any]):
    """A stored row. A field is read only when it is asked for, and ids are a read-only view of the file."""

    def __init__(self, batch: pa.RecordBatch, offset: int) -> None:
        self._batch = batch
        self._offset = offset

    def __getitem__(self, name: str) -> Any:
        scalar = self._batch[name][self._offset]
        if isinstance(scalar, pa.ListScalar) and name != "images":
            return scalar.values.to_numpy(zero_copy_only=False)
        return scalar.as_py().decode(errors="surrogateescape") if name == "origin" else scalar.as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch.schema.names)

    def __len__(self) -> int:
        return self._batch.num_columns


def code_key() -> str:
    """Return the versions of the code that makes tokens, so that an upgrade is not served what it would not make."""
    return f"{TOKENS_VERSION}, transformers {version('transformers')}"


def _chunked(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += len(str(row.columns))
        if len(chunk) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _encode_chunk(
    encoder: RowEncoder[Any], images: ImageReader | None, schema: pa.Schema, rows: list[Row]
) -> pa.RecordBatch:
    if images:
        rows = list(map(images.attach, rows))
    # One stage at a time is faster, since its code stays in the processor's caches.
    rendered_rows = [encoder.render(row) for row in rows]
    records = []
    for row, rendered in zip(rows, rendered_rows, strict=True):
        record = encoder.encode(row, rendered) | reader.as_fields(row.images)
        record["length"] = len(record["ids"])
        record["max_id"] = record["ids"].max(initial=0)
        record["origin"] = row.origin.encode(errors="surrogateescape")  # A file's name need not be UTF-8.
        records.append(record)
    return pa.RecordBatch.from_pylist(records, schema)


def _with_progress(description: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with showing_progress(description) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))


def _write_table(folder: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    folder.mkdir()
    scalar_names = [field.name for field in schema if pa.types.is_primitive(field.type)]
    with contextlib.ExitStack() as stack:
        rows_file = stack.enter_context(pa.ipc.new_file(str(folder / _ROWS_FILE), schema))
        sizes_file = stack.enter_context((folder / _CHUNK_SIZES_FILE).open("wb"))
        column_files = {name: stack.enter_context((folder / name).open("wb")) for name in scalar_names}
        for batch in batches:
            rows_file.write_batch(batch)
            sizes_file.write(np.int32(len(batch)).tobytes())
            for name, column_file in column_files.items():
                column_file.write(batch[name].to_numpy(zero_copy_only=False).tobytes())
