"""The columns that Spark and pandas take out of a data set's files, and keep in its folders' names: `language=en/`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from trainers.config.files import PARQUET_SUFFIXES, suffix_of
from trainers.data.readers.record import Record

_NULL = "__HIVE_DEFAULT_PARTITION__"
_SPARKS_PREFIX = "part-"


def partition_columns(relative_path: Path) -> dict[str, str]:
    """Return the columns that a file's path within its data set names."""
    is_part = suffix_of(relative_path) in PARQUET_SUFFIXES or relative_path.name.startswith(_SPARKS_PREFIX)
    if not is_part:  # People name folders in this way too, as in `context=4k/train.jsonl`.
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
