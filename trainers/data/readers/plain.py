"""Plain text, in passages that a tokenizer can take in little memory and that `data.split` can divide."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainers.config.errors import ConfigError
from trainers.data.readers.text import read_text, split_lines

# These are in characters. A tokenizer needs some 200 bytes for each that it is given.
MIN_PASSAGE = 2048  # after which a passage ends at the next good place
MAX_PASSAGE = 2**16  # within which such a place is looked for inside a line
LONG_TEXT = 2**20  # above which a text is cut inside its lines

# Places that tokens seldom reach across, the best first: before a space between words, and at the end of a word.
_CUT_POINTS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\w)\W"))


class Passage(NamedTuple):
    """A document, or a part of one."""

    text: str
    ends_document: bool


def read_plain(path: Path) -> Iterator[Passage]:
    """Yield the passages of a file that is one document. They end between lines, unless those are very long."""
    passage = ""
    max_length = LONG_TEXT
    for line in _lines(path):
        if len(passage) >= MIN_PASSAGE and passage.endswith("\n") and not line[0].isspace():
            yield Passage(passage, ends_document=False)
            passage = ""
        passage += line
        if len(passage) > max_length:
            max_length = MAX_PASSAGE  # The rest of such a file is cut as finely as its start.
            *finished, passage = _cut_inside_lines(passage)
            for text in finished:
                yield Passage(text, ends_document=False)
    if not passage:
        raise ConfigError(f"{path} is empty.")
    yield Passage(passage, ends_document=True)


def split_document(document: str) -> Iterator[Passage]:
    """Yield a row's text as one passage, or as several if it is very long."""
    if len(document) > LONG_TEXT:
        *finished, document = _cut_inside_lines(document)
        for text in finished:
            yield Passage(text, ends_document=False)
    yield Passage(document, ends_document=True)


def _lines(path: Path) -> Iterator[str]:
    blank_run = 0
    for line in split_lines(read_text(path, errors="strict"), LONG_TEXT + 1):
        blank_run = blank_run + len(line) if line.isspace() else 0
        if blank_run > LONG_TEXT:
            raise ConfigError(f"{path} has over {LONG_TEXT:,} blanks in a row, the most for a text. Take them out.")
        yield line


def _cut_inside_lines(text: str) -> list[str]:
    """Return parts of at most MAX_PASSAGE characters that join to the text."""
    parts = []
    start = 0
    while len(text) - start > MAX_PASSAGE:
        end = _find_cut(text, start + MIN_PASSAGE, start + MAX_PASSAGE)
        parts.append(text[start:end])
        start = end
    parts.append(text[start:])
    return parts


def _find_cut(text: str, earliest: int, latest: int) -> int:
    for pattern in _CUT_POINTS:
        match = pattern.search(text, earliest, latest)
        if match:
            return match.start()
    return latest
