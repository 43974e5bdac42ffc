"""Files of rows, as people save them: JSONL, JSON, CSV, TSV and Parquet, gzipped or not. None is read whole."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from trainers.config.errors import ConfigError, brief

ROW_CHARACTERS = 2**24
DEPTH = 64
TITLE_LINES = 20  # that may stand above a header
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

Record = tuple[dict[str, Any], str]  # with where the user finds it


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
            elif suffix_of(path) in (".csv", ".tsv"):
                yield from _table(path, _lines(path, _as_text(file)), known)
            else:
                yield from _json(path, _as_text(file))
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


def _as_text(file: IO[bytes]) -> io.TextIOWrapper:
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    return io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")


def _lines(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise _too_large(f"{path}, line {number}")
        _check_text(line, path, number)
        yield line


def _check_text(text: str, path: Path, line: int) -> None:
    if found := re.search(r"[\x00\udc80-\udcff]", text):
        line += text.count("\n", 0, found.start())
        raise ConfigError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8.")


def _json(path: Path, text: io.TextIOWrapper) -> Iterator[Record]:
    is_array = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    if is_array or suffix_of(path) == ".json":
        yield from _values(path, text, is_array)
        return
    for number, line in enumerate(_lines(path, text), 1):
        if line.strip():
            origin = f"{path}, line {number}"
            try:
                yield _checked(_DECODER.decode(line), line, origin), origin
            except (ValueError, RecursionError) as error:
                raise _invalid(origin, error, "Write one object on each line.") from None


def _values(path: Path, text: io.TextIOWrapper, is_array: bool) -> Iterator[Record]:
    """The items of one array, or objects one after another, over any number of lines."""
    buffer, at, line, is_used_up = "", 0, 1, False
    between, has_opened, has_closed = re.compile(r"[\s,]*" if is_array else r"\s*"), not is_array, not is_array
    while True:
        start = between.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if is_array and buffer[at : at + 1] == ("]" if has_opened else "[") and not has_closed:
            at, has_closed, has_opened = at + 1, has_opened, True
            continue
        if at == len(buffer) and is_used_up:
            if has_closed:
                return
            raise ConfigError(f"{path}, line {line}: the file ends before its array does. Copy or save it again.")
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            is_cut = isinstance(error, json.JSONDecodeError) and (
                "Unterminated" in error.msg or error.pos > len(buffer) - 16
            )
            if is_used_up or not is_cut:
                line += buffer.count("\n", at, getattr(error, "pos", at))
                raise _invalid(f"{path}, line {line}", error, "Write an array of objects.") from None
            if len(buffer) - at > ROW_CHARACTERS:
                raise _too_large(f"{path}, line {line}") from None
            more = text.read(max(2**16, len(buffer) - at))
            buffer, at, is_used_up = buffer[at:] + more, 0, not more
            _check_text(buffer, path, line)
            continue
        yield _checked(value, buffer[at:end], f"{path}, line {line}"), f"{path}, line {line}"
        line, at = line + buffer.count("\n", at, end), end


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"`{next(name for name in names if names.count(name) > 1)}` is there twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _checked(value: Any, written: str, origin: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{origin} is not a JSON object. Write each row as {{...}}.")
    level = [value] if written.count("[") + written.count("{") > DEPTH else []
    for _ in range(DEPTH):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in inner if isinstance(item, dict | list)]  # type: ignore[misc]
        if not level:
            return value
    raise ConfigError(f"{origin} is nested more than {DEPTH} deep. Flatten it.")


def _table(path: Path, lines: Iterator[str], known: Collection[str]) -> Iterator[Record]:
    """Every cell stays text, and an empty one has no value."""
    csv.field_size_limit(ROW_CHARACTERS)
    top = list(itertools.islice(lines, TITLE_LINES))
    skipped, delimiter = _find_header(path, top, known)
    is_spaced = delimiter != "\t" and f"{delimiter} " in top[skipped]  # else a cell's own spaces are text
    unmarked = (
        line.removeprefix("\ufeff") for line in itertools.chain(top[skipped:], lines)
    )  # where files were joined
    reader = csv.reader(unmarked, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    header: list[str] = []
    while True:
        origin = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ConfigError(f'{origin} is not valid CSV ({error}). In a quoted cell, write a quote as "".') from None
        if cells is None:
            return
        if not header:
            header = [cell.strip() for cell in cells]
            for name in (name for name in header if name and header.count(name) > 1):
                raise ConfigError(f"{origin} has the column `{name}` twice. Rename one.")
        elif sorted(_names(cells)) == sorted(_names(header)):  # that of a further file
            if _names(cells) != _names(header):
                raise ConfigError(f"{origin} repeats the header in another order. Give the files apart.")
        elif any(map(str.strip, cells)):
            tabs = [line.count("\t") for line in "\t".join(cells).split("\n")] if delimiter == "\t" else []
            if len(tabs) > 1 and len(header) > 1 and set(tabs) == {len(header) - 1}:  # much TSV knows no quoting
                raise ConfigError(f'{origin} opens a quote that swallows further rows. Quote the cell, with "" for ".')
            if len(cells) < _width(header) or _width(cells) > len(header):
                raise ConfigError(
                    f"{origin} has {len(cells)} cells, and the header has {len(header)}. "
                    f"Put quotes around a cell that holds {delimiter!r} or a line break."
                )
            pairs = enumerate(zip(header, cells, strict=False), 1)
            yield {name or f"column {n}": cell or None for n, (name, cell) in pairs if name or cell}, origin


def _find_header(path: Path, top: list[str], known: Collection[str]) -> tuple[int, str]:
    def cells(line: str, delimiter: str) -> list[str]:
        return [
            cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]

    delimiters = "\t,;|" if suffix_of(path) == ".tsv" else ",;\t|"
    for index, line in enumerate(top):
        if found := [delimiter for delimiter in delimiters if set(cells(line, delimiter)) & set(known)]:
            delimiter = max(found, key=lambda one: len(cells(line, one)))
            for number, above in enumerate(top[:index], 1):
                if sum(map(bool, cells(above, delimiter))) >= max(2, len(cells(line, delimiter))):
                    raise ConfigError(f"{path}, line {number} looks like a row, and stands above the header. Move it.")
            return index, delimiter
    first = next((line.strip()[:200] for line in top if line.strip()), "")
    raise ConfigError(
        f"{path} has no header with a column such as `prompt`, `question` or `text`; it begins with {first!r}. "
        "Add one, or name its columns with data.prompt_key and data.answer_key."
    )


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _width(cells: Iterable[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _invalid(origin: str, error: BaseException, fix: str) -> ConfigError:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else brief(error)
    return ConfigError(f"{origin} is not valid JSON ({cause}). {fix}")


def _too_large(origin: str) -> ConfigError:
    return ConfigError(f"{origin} has more than {ROW_CHARACTERS:,} characters, the most for a row. Split it.")
