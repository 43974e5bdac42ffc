"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import pyarrow.parquet

from trainers.data.readers.limits import DEPTH, ROW_CHARACTERS, too_deep, too_large
from trainers.data.readers.text import Record

# A batch is decoded before its size is known. So it has few rows, and only one where they are long on average.
BATCH_ROWS, LONG_ROW_BYTES = 32, 2**14


def read_parquet(source: Any, name: str) -> Iterator[Record]:
    file, number = pyarrow.parquet.ParquetFile(source), 0
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    has_long_rows = any(group.total_byte_size > LONG_ROW_BYTES * max(group.num_rows, 1) for group in groups)
    for batch in file.iter_batches(1 if has_long_rows else BATCH_ROWS, use_threads=False):
        is_large = batch.nbytes > ROW_CHARACTERS
        # The rows of a large batch become Python's objects one at a time.
        parts = [batch.slice(index, 1) for index in range(len(batch))] if is_large else [batch]
        for part in parts:
            for record in part.to_pylist():
                number += 1
                origin = f"{name}, row {number}"
                row = {key: _unpadded(value, origin, depth=2) for key, value in record.items()}
                if is_large and _characters(row) > ROW_CHARACTERS:
                    raise too_large(origin)
                yield row, origin


def _unpadded(value: Any, origin: str, depth: int) -> Any:
    """Parquet gives every map of a column the keys of all, with nulls, which a chat template would write out."""
    if not isinstance(value, dict | list):
        return value
    if depth > DEPTH:
        raise too_deep(origin)
    if isinstance(value, list):
        return [_unpadded(item, origin, depth + 1) for item in value]
    return {key: _unpadded(item, origin, depth + 1) for key, item in value.items() if item is not None}


def _characters(value: Any) -> int:
    """Return the length of all text and bytes within the value. Any other item counts as one."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str | bytes) else 1
