"""What the readers of text share: encodings and lines."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.readers.limits import LINE_WIDTH, ROW_CHARACTERS, Blanks, too_large

Record = tuple[dict[str, Any], str]  # with where the user finds it

_NO_TEXT = re.compile(r"[\x00\udc80-\udcff]")


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, encoding_of(file), errors="surrogateescape")


def encoding_of(file: io.BufferedReader) -> str:
    return "utf-16" if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def lines_of(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    blanks = Blanks(path)
    for number, line in enumerate(iter(lambda: text.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        content = line.strip()
        if content.strip(',;|" \t'):  # A spreadsheet's blank row has its delimiters.
            check_text(content, path, number)
            blanks.allow_for_text()
            blanks.add(len(line) - len(content), number)
        else:
            blanks.add(max(len(line), LINE_WIDTH), number)
        yield line


def check_text(text: str, path: Path, line: int) -> None:
    if found := _NO_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        fix = "Take out its NUL character, or save it" if found[0] == "\0" else "Save it"
        raise ConfigError(f"{path}, line {line} is not UTF-8 text. {fix} as UTF-8.")
