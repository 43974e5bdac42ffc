"""JSON: an object on each line, or an array of them. Arrow's reader would name no line, and unify types."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.data.readers.limits import DEPTH, ROW_CHARACTERS, Blanks, check_depth, too_deep, too_large
from trainers.data.readers.text import Record, as_text, check_text, encoding_of, lines_of


def read_objects(path: Path, file: io.BufferedReader, may_span_lines: bool) -> Iterator[Record]:
    is_array = file.peek()[:4096].decode(encoding_of(file), errors="replace").lstrip().startswith("[")
    text = as_text(file)
    if is_array or may_span_lines:
        yield from _values(path, text, is_array)
        return
    for number, line in enumerate(lines_of(path, text), 1):
        if line.strip():
            origin = f"{path}, line {number}"
            try:
                yield _checked(_DECODER.decode(line), line, origin), origin
            except (ValueError, RecursionError) as error:
                raise _invalid(origin, error, "Write one object on each line.") from None


def _values(path: Path, text: io.TextIOWrapper, is_array: bool) -> Iterator[Record]:
    """The items of one array, or objects one after another, over any number of lines."""
    buffer, at, line, is_used_up = "", 0, 1, False
    blanks = Blanks(path)
    between, has_opened, has_closed = re.compile(r"[\s,]*" if is_array else r"\s*"), not is_array, not is_array
    while True:
        start = between.match(buffer, at).end()  # type: ignore[union-attr]
        blanks.add(start - at, line)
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
                raise too_large(f"{path}, line {line}") from None
            more = text.read(max(2**16, len(buffer) - at))
            buffer, at, is_used_up = buffer[at:] + more, 0, not more
            check_text(buffer, path, line)
            continue
        blanks.allow_for_text()
        yield _checked(value, buffer[at:end], f"{path}, line {line}"), f"{path}, line {line}"
        line, at = line + buffer.count("\n", at, end), end


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        repeated, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"`{repeated}` is there twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _checked(value: Any, written: str, origin: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{origin} is not a JSON object. Write each row as {{...}}.")
    if len(written) > ROW_CHARACTERS:
        raise too_large(origin)
    if written.count("[") + written.count("{") > DEPTH:
        check_depth(value, origin)
    return value


def _invalid(origin: str, error: BaseException, fix: str) -> ConfigError:
    if isinstance(error, RecursionError):
        return too_deep(origin)
    cause = brief(error)
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        cause = f"{error.msg}: {found!r}" if found else error.msg
    return ConfigError(f"{origin} is not valid JSON ({cause}). {fix}")
