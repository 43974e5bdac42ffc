"""CSV and TSV, as spreadsheets save them. Every cell stays text, and an empty one has no value."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.data.readers.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS, too_large_error
from trainers.data.readers.record import Record, refuse_repeated_columns
from trainers.data.readers.text import BYTE_ORDER_MARK

HEADER_LINES = 20  # at the top, among which the header is looked for
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # by suffix, the likeliest first


def read_csv(path: Path, lines: Iterator[str], delimiters: str, known_columns: Collection[str]) -> Iterator[Record]:
    """Yield the rows below the header, which is the first line that has one of `known_columns`."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(itertools.islice(lines, HEADER_LINES))
    if not top:
        return
    header_index, delimiter = _find_header(path, top, delimiters, known_columns)
    # Only where the header has a space after its delimiters is that space no part of a cell.
    skips_spaces = delimiter != "\t" and f"{delimiter} " in top[header_index]
    rows = _parse_rows(path, itertools.chain(top[header_index:], lines), header_index + 1, delimiter, skips_spaces)

    cells, origin = next(rows)
    header = _Header(cells, delimiter, origin)
    for cells, origin in rows:
        is_blank = not any(map(str.strip, cells))
        if not is_blank and not header.is_repeated_by(cells, origin):
            yield header.to_columns(cells, origin), origin


class _Header:
    """The names of a file's columns, which each row's cells must fit."""

    def __init__(self, cells: list[str], delimiter: str, origin: str) -> None:
        self._names = [cell.strip() for cell in cells]
        self._delimiter = delimiter
        self._normalized = _normalize(cells)
        self._sorted = sorted(self._normalized)
        self._width = _filled_width(cells)
        refuse_repeated_columns(filter(None, self._names), origin)

    def is_repeated_by(self, cells: list[str], origin: str) -> bool:
        """Return whether the cells are the header of a further file that was appended."""
        names = _normalize(cells)
        if sorted(names) != self._sorted:
            return False
        if names != self._normalized:
            raise ConfigError(f"{origin} repeats the header in another order. Give the files apart.")
        return True

    def to_columns(self, cells: list[str], origin: str) -> dict[str, str | None]:
        """Return the cells by name. One that is filled under no name is called by its number."""
        if self._delimiter == "\t" and self._holds_several_rows(cells):
            raise ConfigError(f'{origin} opens a quote that swallows further rows. Quote the cell, with "" for ".')
        if len(cells) < self._width or _filled_width(cells) > len(self._names):
            raise ConfigError(
                f"{origin} has {len(cells)} cells, and the header has {len(self._names)}; it begins with "
                f"{cells[0][:20]!r}. Put quotes around a cell that holds {self._delimiter!r} or a line break."
            )
        columns = {}
        for number, (name, cell) in enumerate(zip(self._names, cells, strict=False), 1):
            if name or cell:
                columns[name or f"column {number}"] = cell or None
        return columns

    def _holds_several_rows(self, cells: list[str]) -> bool:
        """Return whether the cells span lines that each have the tabs of a whole row.

        Much TSV knows no quoting, so a quotation mark that begins a cell may be only text.
        """
        lines = "\t".join(cells).split("\n")
        tabs_in_row = len(self._names) - 1
        return len(lines) > 1 and tabs_in_row > 0 and all(line.count("\t") == tabs_in_row for line in lines)


def _parse_rows(
    path: Path, lines: Iterable[str], first_line: int, delimiter: str, skips_spaces: bool
) -> Iterator[tuple[list[str], str]]:
    """Yield each row's cells and where it begins. A row may span many lines, and its limit holds for their sum."""
    origin = f"{path}, line {first_line}"
    row_characters = 0

    def counted_lines() -> Iterator[str]:
        nonlocal row_characters
        for line in lines:
            row_characters += len(line)
            if row_characters > MAX_ROW_CHARACTERS:
                raise too_large_error(origin)
            yield line.removeprefix(BYTE_ORDER_MARK)  # Files that were joined have one at each seam.

    reader = csv.reader(counted_lines(), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)
    try:
        for cells in reader:
            _check_column_count(cells, origin)
            yield cells, origin
            origin = f"{path}, line {first_line + reader.line_num}"
            row_characters = 0
    except csv.Error as error:
        raise ConfigError(f'{origin} is not valid CSV ({error}). In a quoted cell, write a quote as "".') from None


def _find_header(path: Path, top: list[str], delimiters: str, known_columns: Collection[str]) -> tuple[int, str]:
    """Return the index of the header among the top lines, and the delimiter that cuts it into the most cells."""
    for index, line in enumerate(top):
        widths = {}
        for delimiter in delimiters:
            names = _split_line(path, line, delimiter)
            if any(name in known_columns for name in names):
                widths[delimiter] = len(names)
        if widths:
            delimiter = max(widths, key=widths.__getitem__)
            _check_titles(path, top[:index], delimiter, widths[delimiter])
            return index, delimiter

    first_text = next((line.strip()[:200] for line in top if line.strip()), "")
    raise ConfigError(
        f"{path} has no header with a column such as `prompt`, `question` or `text`; it begins with {first_text!r}. "
        "Add one, or name its columns with data.prompt_key and data.answer_key."
    )


def _check_titles(path: Path, lines: list[str], delimiter: str, header_width: int) -> None:
    """Refuse a line above the header that is as full as a row, since it would be passed over as a title."""
    for number, line in enumerate(lines, 1):
        filled_cells = [cell for cell in _split_line(path, line, delimiter) if cell]
        if len(filled_cells) >= max(2, header_width):
            raise ConfigError(f"{path}, line {number} looks like a row, and stands above the header. Move it.")


def _split_line(path: Path, line: str, delimiter: str) -> list[str]:
    """Return the cells of a single line, as names to compare."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    _check_column_count(cells, str(path))
    return _normalize(cells)


def _check_column_count(cells: list[str], origin: str) -> None:
    if len(cells) > MAX_COLUMNS:
        raise ConfigError(f"{origin} has more than {MAX_COLUMNS:,} columns, the most for a table. Keep those you need.")


def _normalize(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _filled_width(cells: Iterable[str]) -> int:
    """Return the number of cells up to the last one that is not blank."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)
