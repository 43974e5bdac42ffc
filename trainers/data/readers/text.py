"""A file's text, in chunks or in lines. It is UTF-8, or UTF-16 with a byte-order mark."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from trainers.config.errors import ConfigError
from trainers.data.readers.compression import read_bytes
from trainers.data.readers.limits import BLANK_LINE_WIDTH, MAX_ROW_CHARACTERS, BlankCounter, too_large_error

BYTE_ORDER_MARK = "\ufeff"

# How binary files begin that are often given by mistake. They are refused by name, and not for some byte in them.
_ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\x0000|  \x00)", re.DOTALL)
_PARQUET = b"PAR1\x15"
_NOT_TEXT = re.compile(r"[\x00\udc80-\udcff]")  # NUL, and what "surrogateescape" makes of an invalid byte


def read_text(path: Path, errors: str) -> Iterator[str]:
    """Yield the file's text in chunks. `errors` is as for `bytes.decode`."""
    chunks = read_bytes(path)
    first = next(chunks, b"")
    if _ARCHIVE.match(first):
        raise ConfigError(f"{path} is a workbook or an archive. Unpack it, or save it as CSV or JSONL.")
    if first.startswith(_PARQUET):
        raise ConfigError(f"{path} is a Parquet file. Give it the suffix .parquet.")
    try:
        yield from decode(itertools.chain([first], chunks), errors)
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as that.") from None


def decode(chunks: Iterable[bytes], errors: str) -> Iterator[str]:
    r"""Yield the text of the bytes, with every line ending as "\n"."""
    texts, _ = webencodings.iter_decode(chunks, "utf-8", errors)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for text in texts:
        yield newlines.decode(text)
    yield newlines.decode("", final=True)


def split_lines(chunks: Iterable[str], max_length: int) -> Iterator[str]:
    """Yield lines with their endings. Like `readline(max_length)`, it yields a longer line in several parts."""
    pending = ""
    for chunk in chunks:
        pending += chunk
        if "\n" not in chunk and len(pending) < max_length:
            continue
        buffer = io.StringIO(pending)
        while True:
            line = buffer.readline(max_length)
            if not line.endswith("\n") and len(line) < max_length:
                break
            yield line
        pending = line
    if pending:
        yield pending


def checked_lines(path: Path, chunks: Iterable[str]) -> Iterator[str]:
    """Yield the lines of a file of rows, and refuse one that is no text or that passes a limit."""
    blanks = BlankCounter(path)
    for number, line in enumerate(split_lines(chunks, MAX_ROW_CHARACTERS + 1), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large_error(f"{path}, line {number}")
        content = line.strip()
        if content.strip(',;|" \t'):  # A spreadsheet's blank row has its delimiters.
            check_text(content, path, number)
            blanks.credit_text()
            blanks.add(len(line) - len(content), number)
        else:
            blanks.add(max(len(line), BLANK_LINE_WIDTH), number)
        yield line


def check_text(text: str, path: Path, first_line: int) -> None:
    """Refuse a NUL character or an invalid byte, by its line."""
    match = _NOT_TEXT.search(text)
    if match:
        line = first_line + text.count("\n", 0, match.start())
        fix = "Take out its NUL character, or save it" if match[0] == "\0" else "Save it"
        raise ConfigError(f"{path}, line {line} is not UTF-8 text. {fix} as UTF-8.")
