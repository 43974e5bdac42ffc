"""Files of rows, as people save them: JSONL, JSON, CSV, TSV and Parquet. The suffix chooses the reader."""

from collections.abc import Collection, Iterator
from pathlib import Path

from trainers.config.files import PARQUET_SUFFIXES, suffix_of
from trainers.data.readers.csv_rows import DELIMITERS, read_csv
from trainers.data.readers.json_rows import read_json
from trainers.data.readers.parquet import read_parquet
from trainers.data.readers.record import Record
from trainers.data.readers.text import checked_lines, read_text


def read_file(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    """Return the file's records. A file with an unknown suffix is read as JSONL.

    The header of a CSV file is the first line that has one of `known_columns`, which are in lower case.
    """
    suffix = suffix_of(path)
    if suffix in PARQUET_SUFFIXES:
        return read_parquet(path, str(path))
    chunks = read_text(path, errors="surrogateescape")  # The readers refuse an invalid byte by its line.
    if suffix in DELIMITERS:
        return read_csv(path, checked_lines(path, chunks), DELIMITERS[suffix], known_columns)
    return read_json(path, chunks, may_span_lines=suffix == ".json")
