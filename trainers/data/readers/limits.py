"""The limits on a file of rows, which keep a damaged or mistaken one from taking hours or all memory."""

from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError

MAX_ROW_CHARACTERS = 2**24
MAX_DEPTH = 64
MAX_COLUMNS = 2**14  # as many as Excel has
MAX_BLANK_LINES = 2**21  # twice the rows of an Excel sheet
BLANK_LINE_WIDTH = 64  # A longer run of blanks counts as one line for each this many characters.
FREE_BLANK_LINES = 4  # that are not counted, for each line of text

_CONTAINERS = (dict, list, tuple)


class BlankCounter:
    """Counts the blanks that a reader passes over. A small compressed file can hold gigabytes of them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._characters = 0

    def add(self, characters: int, line: int) -> None:
        self._characters += characters
        max_characters = MAX_BLANK_LINES * BLANK_LINE_WIDTH
        if self._characters > max_characters:
            raise ConfigError(
                f"{self._path} has more than {MAX_BLANK_LINES:,} blank lines, or {max_characters:,} blank "
                f"characters, by line {line}. That is the most for a file. Take them out."
            )

    def credit_text(self) -> None:
        """Allow for the blanks beside one line or row of text, so that a large file may be double-spaced."""
        self._characters -= FREE_BLANK_LINES * BLANK_LINE_WIDTH


def check_depth(value: Any, origin: str) -> None:
    """Refuse lists and maps that are nested too deep. It does not recurse, so no depth overflows the stack."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            next_level += [item for item in items if isinstance(item, _CONTAINERS)]
        if not next_level:
            return
        level = next_level
    raise too_deep_error(origin)


def too_deep_error(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is nested more than {MAX_DEPTH} deep, the most for a row. Flatten it.")


def too_large_error(origin: str) -> ConfigError:
    return ConfigError(f"{origin} has more than {MAX_ROW_CHARACTERS:,} characters, the most for a row. Split it.")
