"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from trainers.config.errors import ConfigError
from trainers.data.readers.compression import open_decompressed
from trainers.data.readers.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, too_deep_error, too_large_error
from trainers.data.readers.record import Record

# A batch is decoded before its size is known. So it has few rows, and only one where they are long on average.
BATCH_ROWS = 32
LONG_ROW_BYTES = 2**14


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    """Yield the file's records, whose origins call it `name`."""
    with open_decompressed(path) as file:
        if not file.seekable():
            raise ConfigError(f"{path} is a compressed Parquet file, which cannot be read in order. Unpack it.")
        yield from _records(pyarrow.parquet.ParquetFile(file), name)


def _records(file: pyarrow.parquet.ParquetFile, name: str) -> Iterator[Record]:
    number = 0
    for batch in file.iter_batches(_batch_rows(file), use_threads=False):
        is_large = batch.nbytes > MAX_ROW_CHARACTERS
        for cells in _rows_one_by_one(batch) if is_large else batch.to_pylist():
            number += 1
            origin = f"{name}, row {number}"
            columns = {key: _without_nulls(value, origin, depth=2) for key, value in cells.items()}
            if is_large and _count_characters(columns) > MAX_ROW_CHARACTERS:
                raise too_large_error(origin)
            yield columns, origin


def _batch_rows(file: pyarrow.parquet.ParquetFile) -> int:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if group.total_byte_size > LONG_ROW_BYTES * max(group.num_rows, 1):
            return 1
    return BATCH_ROWS


def _rows_one_by_one(batch: pyarrow.RecordBatch) -> Iterator[dict[str, Any]]:
    """Yield the rows of a large batch without making Python's objects of them all at once."""
    for index in range(len(batch)):
        yield from batch.slice(index, 1).to_pylist()


def _without_nulls(value: Any, origin: str, depth: int) -> Any:
    """Remove the nulls with which Parquet gives each map of a column the keys of all. A template would write them."""
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise too_deep_error(origin)
    if isinstance(value, list):
        return [_without_nulls(item, origin, depth + 1) for item in value]
    return {key: _without_nulls(item, origin, depth + 1) for key, item in value.items() if item is not None}


def _count_characters(value: Any) -> int:
    """Return the length of all text and bytes within the value. Any other item counts as one."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_count_characters, value))
    return len(value) if isinstance(value, str | bytes) else 1
