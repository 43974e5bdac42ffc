"""The limits on a file of rows, which keep a damaged or mistaken one from taking hours or all memory."""

from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError

ROW_CHARACTERS = 2**24
DEPTH = 64
COLUMNS = 2**14  # as many as Excel has
BLANK_LINES = 2**21  # twice the rows of an Excel sheet
LINE_WIDTH = 64  # A longer run of blanks counts as one line for each this many characters.
BLANKS_PER_LINE = 4  # blank lines that are not counted, for each line of text


class Blanks:
    """Counts the blanks that a reader passes over. A small compressed file can hold gigabytes of them."""

    def __init__(self, path: Path) -> None:
        self._path, self._characters = path, 0

    def add(self, characters: int, line: int) -> None:
        self._characters += characters
        if self._characters > BLANK_LINES * LINE_WIDTH:
            raise ConfigError(
                f"{self._path} has more than {BLANK_LINES:,} blank lines, or {BLANK_LINES * LINE_WIDTH:,} blank "
                f"characters, by line {line}. That is the most for a file. Take them out."
            )

    def allow_for_text(self) -> None:
        """Call this for each line or row of text, so that a large file may be double-spaced."""
        self._characters -= BLANKS_PER_LINE * LINE_WIDTH


def check_depth(value: Any, origin: str) -> None:
    """Refuse lists and maps that are nested too deep. It does not recurse, so no depth overflows the stack."""
    level = [value] if isinstance(value, dict | list | tuple) else []
    for _ in range(DEPTH):
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in inner if isinstance(item, dict | list | tuple)]
        if not level:
            return
    raise too_deep(origin)


def too_deep(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is nested more than {DEPTH} deep, the most for a row. Flatten it.")


def too_large(origin: str) -> ConfigError:
    return ConfigError(f"{origin} has more than {ROW_CHARACTERS:,} characters, the most for a row. Split it.")
