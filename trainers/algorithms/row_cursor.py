"""The place in a stream of rows, for algorithms that need nothing else to resume."""

from typing import Any

from trainers.algorithms.base import Algorithm


class RowCursor(Algorithm):
    """A subclass adds the rows of each batch that it takes to `_cursor`."""

    _cursor = 0

    def rows_taken(self) -> int:
        return self._cursor

    def state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    def load_state(self, state: dict[str, Any]) -> None:
        self._cursor = state["cursor"]
