"""Files of rows, as people save them: JSONL, JSON, CSV, TSV and Parquet, compressed or not. None is read whole."""

from collections.abc import Collection, Iterator
from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.data.readers.objects import read_objects
from trainers.data.readers.parquet import read_parquet
from trainers.data.readers.streams import open_bytes, suffix_of
from trainers.data.readers.tables import DELIMITERS, read_table
from trainers.data.readers.text import Record, as_text, lines_of

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_file(path: Path, known: Collection[str]) -> Iterator[Record]:
    """A table's header is the first line that has one of the `known` column names, which are in lower case."""
    suffix = suffix_of(path)
    with open_bytes(path) as file:
        if file.peek().startswith(b"PAR1"):
            if not file.seekable():
                raise ConfigError(f"{path} is a compressed Parquet file, which cannot be read in order. Unpack it.")
            yield from read_parquet(file, str(path))
        elif suffix in DELIMITERS:
            yield from read_table(path, lines_of(path, as_text(file)), DELIMITERS[suffix], known)
        else:
            yield from read_objects(path, file, may_span_lines=suffix == ".json")
