"""One row of a data set, before it is tokenized."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    origin: str  # where the user finds it, for messages

    def find(self, keys: Iterable[str]) -> str | None:
        """The first of `keys` that has a value here."""
        return next((key for key in keys if self.columns.get(key) is not None), None)
