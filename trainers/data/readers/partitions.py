"""The columns that Spark and pandas take out of a data set's files, and keep in its folders' names: `language=en/`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from trainers.data.readers.record import Record

_NULL = "__HIVE_DEFAULT_PARTITION__"
# How a part's name begins under Spark and Dask, pandas, DuckDB, and Polars and Hive.
_PART = re.compile(r"part[-.]\d|[0-9a-f]{32}-\d|data_\d+\.|\d+(_\d+)?\.parquet")


def partition_columns(relative_path: Path) -> dict[str, str]:
    """Return the columns that a file's path within its data set names."""
    if not _PART.match(relative_path.name):  # People name folders in this way too: `context=4k/train.parquet`.
        return {}
    columns = {}
    for folder in relative_path.parts[:-1]:
        name, equals, value = folder.partition("=")
        if name and equals and value != _NULL:
            columns[unquote(name)] = unquote(value)
    return columns


def with_columns(partition: dict[str, str], records: Iterable[Record]) -> Iterator[Record]:
    """Yield the records with their partition's columns. One that a record has itself stays."""
    for columns, origin in records:
        yield partition | columns, origin
