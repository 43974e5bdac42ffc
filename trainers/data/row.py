"""One row of a data set, before it is tokenized."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.data.images.image import Images
from trainers.data.readers.limits import check_depth, too_deep_error


@dataclass(frozen=True)
class Row:
    """A row's columns, and where the user finds it."""

    columns: dict[str, Any]
    origin: str  # for error messages, such as "train.jsonl, line 7"
    folder: Path | None = None  # Its paths are relative to this. A row from the hub has none.
    images: Images = ()

    def find(self, names: Iterable[str]) -> str | None:
        """Return the first of those columns that has a value."""
        for name in names:
            if self.columns.get(name) is not None:
                return name
        return None


def is_missing(value: Any) -> bool:
    """Return whether a value is None, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and value != value)


def parse_if_json(value: Any, origin: str) -> Any:
    """Return what JSON text holds, and any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise too_deep_error(origin) from None
    check_depth(parsed, origin)
    return parsed
