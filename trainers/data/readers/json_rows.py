"""JSON: an object on each line, or an array of them.

Arrow's reader would name no line, and would unify the types of a column. ijson refuses NaN, and names no line either.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.data.readers.limits import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    BlankCounter,
    check_depth,
    too_deep_error,
    too_large_error,
)
from trainers.data.readers.record import Record
from trainers.data.readers.text import BYTE_ORDER_MARK, check_text, checked_lines

_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_BETWEEN_OBJECTS = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")
_LONGEST_LITERAL = 16  # characters, with room for -Infinity and for an escaped pair of surrogates


def read_json(path: Path, chunks: Iterator[str], may_span_lines: bool) -> Iterator[Record]:
    """Yield the objects of an array or, in a file that begins otherwise, objects one after another."""
    first = next(chunks, "")
    chunks = itertools.chain([first], chunks)
    is_array = first.lstrip().startswith("[")
    if is_array or may_span_lines:
        yield from _StreamingParser(path, chunks).records(is_array)
    else:
        yield from _read_lines(path, checked_lines(path, chunks))


def _read_lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix(BYTE_ORDER_MARK)  # Files that were joined have one at each seam.
        if not line or line.isspace():
            continue
        origin = f"{path}, line {number}"
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise _invalid_json_error(origin, error, "Write one object on each line.") from None
        _check_object(value, line, origin)
        yield value, origin


class _StreamingParser:
    """Parses objects that span any number of lines, and holds little more text than one of them."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path = path
        self._chunks = chunks
        self._blanks = BlankCounter(path)
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # of that position
        self._is_exhausted = False

    def records(self, is_array: bool) -> Iterator[Record]:
        separator = _BETWEEN_ITEMS if is_array else _BETWEEN_OBJECTS
        expected_brackets = ["[", "]"] if is_array else []
        while True:
            self._skip(separator)
            if expected_brackets and self._buffer.startswith(expected_brackets[0], self._position):
                expected_brackets.pop(0)
                self._position += 1
            elif self._position == len(self._buffer) and self._is_exhausted:
                break
            else:
                record = self._parse_object()
                if record is None:
                    self._read_more()
                else:
                    yield record
        if expected_brackets:
            raise ConfigError(f"{self._origin}: the file ends before its array does. Copy or save it again.")

    @property
    def _origin(self) -> str:
        return f"{self._path}, line {self._line}"

    def _skip(self, separator: re.Pattern[str]) -> None:
        match = separator.match(self._buffer, self._position)
        assert match  # It matches the empty string.
        self._blanks.add(match.end() - self._position, self._line)
        self._advance_to(match.end())

    def _parse_object(self) -> Record | None:
        """Return the next object, or None if it may go on beyond the buffer."""
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._position)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError):
                is_cut_off = "Unterminated" in error.msg or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if is_cut_off and not self._is_exhausted:
                    return None
                self._advance_to(error.pos)
            raise _invalid_json_error(self._origin, error, "Write an array of objects.") from None
        origin = self._origin
        _check_object(value, self._buffer[self._position : end], origin)
        self._blanks.credit_text()
        self._advance_to(end)
        return value, origin

    def _read_more(self) -> None:
        """At least double the text that is yet to be parsed, so that a long object is tried only a few times."""
        unparsed = self._buffer[self._position :]
        if len(unparsed) > MAX_ROW_CHARACTERS:
            raise too_large_error(self._origin)
        more = ""
        for chunk in self._chunks:
            more += chunk
            if len(more) > len(unparsed):
                break
        self._buffer = unparsed + more
        self._position = 0
        self._is_exhausted = not more
        check_text(self._buffer, self._path, self._line)

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"`{repeated}` is there twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_of_unique_keys)


def _check_object(value: Any, text: str, origin: str) -> None:
    """Refuse a value, parsed from `text`, that is no object or that passes a limit."""
    if not isinstance(value, dict):
        raise ConfigError(f"{origin} is not a JSON object. Write each row as {{...}}.")
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large_error(origin)
    if text.count("[") + text.count("{") > MAX_DEPTH:  # Counting is much faster than the walk that it spares most rows.
        check_depth(value, origin)


def _invalid_json_error(origin: str, error: BaseException, fix: str) -> ConfigError:
    if isinstance(error, RecursionError):
        return too_deep_error(origin)
    cause = brief(error)
    if isinstance(error, json.JSONDecodeError):
        excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        cause = f"{error.msg}: {excerpt!r}" if excerpt else error.msg
    return ConfigError(f"{origin} is not valid JSON ({cause}). {fix}")
