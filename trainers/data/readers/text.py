"""What the readers of text share: encodings, lines, and the limit on a row."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainers.config.errors import ConfigError

ROW_CHARACTERS = 2**24

Record = tuple[dict[str, Any], str]  # with where the user finds it


def as_text(file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, encoding_of(file), errors="surrogateescape")


def encoding_of(file: IO[bytes]) -> str:
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    return "utf-16" if is_utf16 else "utf-8-sig"


def lines_of(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        check_text(line, path, number)
        yield line


def check_text(text: str, path: Path, line: int) -> None:
    if found := re.search(r"[\x00\udc80-\udcff]", text):
        line += text.count("\n", 0, found.start())
        raise ConfigError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8.")


def too_large(origin: str) -> ConfigError:
    return ConfigError(f"{origin} has more than {ROW_CHARACTERS:,} characters, the most for a row. Split it.")
