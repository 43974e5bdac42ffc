"""Parquet, a few rows at a time."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from trainers.config.errors import ConfigError
from trainers.data.readers.compression import open_decompressed
from trainers.data.readers.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, too_deep_error, too_large_error
from trainers.data.readers.record import Record, refuse_repeated_columns
from trainers.data.row import parse_if_json

# A batch is decoded before its size is known. So it has few rows, and only one where they are long on average.
BATCH_ROWS = 32
LONG_ROW_BYTES = 2**14

_ANSWER_FIELDS = ("answer", "completion", "ground_truth")

_Convert = Callable[[Any, str], Any]  # It takes a value that is not null, and its row's origin.


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    """Yield the file's records, whose origins call it `name`."""
    with open_decompressed(path) as file:
        if not file.seekable():
            raise ConfigError(f"{path} is a compressed Parquet file, which cannot be read in order. Unpack it.")
        yield from _records(pyarrow.parquet.ParquetFile(file), name)


def _records(file: pyarrow.parquet.ParquetFile, name: str) -> Iterator[Record]:
    schema = file.schema_arrow
    refuse_repeated_columns(schema.names, name)
    converters = {field.name: _converter(field, name, depth=2) for field in schema}

    number = 0
    for batch in file.iter_batches(_batch_rows(file), use_threads=False):
        is_large = batch.nbytes > MAX_ROW_CHARACTERS
        for cells in _rows_one_by_one(batch) if is_large else batch.to_pylist():
            number += 1
            origin = f"{name}, row {number}"
            if is_large and _count_characters(cells) > MAX_ROW_CHARACTERS:
                raise too_large_error(origin)
            yield {key: _converted(value, converters[key], origin) for key, value in cells.items()}, origin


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


def _converter(field: pyarrow.Field, name: str, depth: int) -> _Convert | None:
    """Return what makes a value of this field as JSONL would have it, or None if it is so already."""
    kind = field.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        # `datasets` stores as JSON whatever has no fixed fields, such as messages with tool calls.
        return functools.partial(_parse_json, field.name) if kind.extension_name == "arrow.json" else None
    if pyarrow.types.is_decimal(kind):
        return lambda number, _: f"{number:f}"
    if not pyarrow.types.is_nested(kind):
        return None
    if depth > MAX_DEPTH:
        raise too_deep_error(name)

    if pyarrow.types.is_struct(kind):
        fields = {inner.name: _converter(inner, name, depth + 1) for inner in kind}
        # Nulls give each struct of a column the keys of all, and a template would write them.
        return lambda struct, origin: {
            key: _converted(item, fields[key], origin) for key, item in struct.items() if item is not None
        }
    if pyarrow.types.is_map(kind):
        convert_item = _converter(kind.item_field, name, depth + 1)
        return lambda pairs, origin: {str(key): _converted(item, convert_item, origin) for key, item in pairs}
    convert_item = _converter(kind.value_field, name, depth + 1)
    if convert_item is None:
        return None
    return lambda items, origin: [_converted(item, convert_item, origin) for item in items]


def _parse_json(field: str, text: str, origin: str) -> Any:
    """`datasets` stores text that is valid JSON, such as 1.10, without quotes. Where text is expected, it stays so."""
    value = parse_if_json(text, origin)
    if field == "content":
        is_parts = isinstance(value, list) and any(isinstance(part, dict) and "type" in part for part in value)
        return value if isinstance(value, str) or is_parts else text
    if field in _ANSWER_FIELDS and not isinstance(value, str | list | dict):
        return text
    return value


def _converted(value: Any, convert: _Convert | None, origin: str) -> Any:
    if value is None or convert is None:
        return value
    return convert(value, origin)


def _count_characters(value: Any) -> int:
    """Return the length of all text and bytes within the value. Any other item counts as one."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_count_characters, value))
    return len(value) if isinstance(value, str | bytes) else 1
