"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.data.readers.limits import COLUMNS, ROW_CHARACTERS, too_large
from trainers.data.readers.text import Record

TITLE_LINES = 20  # that may stand above a header
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the likeliest first


def read_table(path: Path, lines: Iterator[str], delimiters: str, known: Collection[str]) -> Iterator[Record]:
    """Every cell stays text, and an empty one has no value."""
    csv.field_size_limit(ROW_CHARACTERS)
    top = list(itertools.islice(lines, TITLE_LINES))
    if not top:
        return
    skipped, delimiter = _find_header(path, top, delimiters, known)
    is_spaced = delimiter != "\t" and f"{delimiter} " in top[skipped]  # else a cell's own spaces are text
    rows = _rows(path, itertools.chain(top[skipped:], lines), skipped, delimiter, is_spaced)
    cells, origin = next(rows)
    header = [cell.strip() for cell in cells]
    for name, count in Counter(header).items():
        if name and count > 1:
            raise ConfigError(f"{origin} has the column `{name}` twice. Rename one.")
    names, width = _names(header), _width(header)
    sorted_names = sorted(names)
    for cells, origin in rows:
        if not any(map(str.strip, cells)):
            continue
        if sorted(_names(cells)) == sorted_names:  # the header of a further file
            if _names(cells) != names:
                raise ConfigError(f"{origin} repeats the header in another order. Give the files apart.")
            continue
        tabs = [line.count("\t") for line in "\t".join(cells).split("\n")] if delimiter == "\t" else []
        if len(tabs) > 1 and len(header) > 1 and set(tabs) == {len(header) - 1}:  # much TSV knows no quoting
            raise ConfigError(f'{origin} opens a quote that swallows further rows. Quote the cell, with "" for ".')
        if len(cells) < width or _width(cells) > len(header):
            raise ConfigError(
                f"{origin} has {len(cells)} cells, and the header has {len(header)}; it begins with {cells[0][:20]!r}. "
                f"Put quotes around a cell that holds {delimiter!r} or a line break."
            )
        pairs = enumerate(zip(header, cells, strict=False), 1)
        yield {name or f"column {n}": cell or None for n, (name, cell) in pairs if name or cell}, origin


def _rows(
    path: Path, lines: Iterable[str], skipped: int, delimiter: str, is_spaced: bool
) -> Iterator[tuple[list[str], str]]:
    """Yield each row's cells and where it begins. A row may span many lines, and its limit holds for their sum."""
    origin, characters = f"{path}, line {skipped + 1}", 0

    def counted() -> Iterator[str]:
        nonlocal characters
        for line in lines:
            characters += len(line)
            if characters > ROW_CHARACTERS:
                raise too_large(origin)
            yield line.removeprefix("\ufeff")  # Files that were joined have a byte-order mark at each seam.

    reader = csv.reader(counted(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            _check_columns(cells, origin)
            yield cells, origin
            origin, characters = f"{path}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise ConfigError(f'{origin} is not valid CSV ({error}). In a quoted cell, write a quote as "".') from None


def _check_columns(cells: list[str], origin: str) -> None:
    if len(cells) > COLUMNS:
        raise ConfigError(f"{origin} has more than {COLUMNS:,} columns, the most for a table. Keep those you need.")


def _find_header(path: Path, top: list[str], delimiters: str, known: Collection[str]) -> tuple[int, str]:
    def cells(line: str, delimiter: str) -> list[str]:
        found = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        _check_columns(found, str(path))
        return _names(found)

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
