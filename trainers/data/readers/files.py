"""Files of rows, as people save them: JSONL, JSON, CSV, TSV and Parquet, gzipped or not. None is read whole."""

import contextlib
import gzip
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from trainers.config.errors import ConfigError, brief
from trainers.data.readers.objects import read_objects
from trainers.data.readers.tables import DELIMITERS, read_table
from trainers.data.readers.text import Record, as_text, lines_of

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, known: Collection[str]) -> Iterator[Record]:
    """A table's header is the first line that has one of the `known` column names, which are in lower case."""
    try:
        with _open(path) as file:
            start = file.read(4)
            file.seek(0)
            if start == b"PAR1":
                yield from read_parquet(file, str(path))
            elif start == b"PK\x03\x04":
                raise ConfigError(f"{path} is a workbook or a zip archive. Save it as CSV or JSONL.")
            elif delimiters := DELIMITERS.get(suffix_of(path)):
                yield from read_table(path, lines_of(path, as_text(file)), delimiters, known)
            else:
                yield from read_objects(path, as_text(file), may_span_lines=suffix_of(path) == ".json")
    except (OSError, EOFError, zlib.error, UnicodeError, pyarrow.ArrowException) as error:
        raise ConfigError(f"{path} is damaged or cut short ({brief(error)}). Copy or save it again.") from None


def read_parquet(source: Any, name: str) -> Iterator[Record]:
    batches = pyarrow.parquet.ParquetFile(source).iter_batches(256)
    for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
        yield {key: _unpadded(value) for key, value in record.items()}, f"{name}, row {number}"


def _unpadded(value: Any) -> Any:
    """Parquet gives every map of a column the keys of all, with nulls, which a chat template would write out."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return [_unpadded(item) for item in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        is_zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        yield gzip.GzipFile(fileobj=file) if is_zipped else file
