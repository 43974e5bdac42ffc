"""What a reward is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Attempts:
    """The responses to one prompt."""

    prompt: str | list[dict[str, Any]]  # as the row has it
    texts: list[str]
    ids: list[list[int]]
    columns: dict[str, Any]


class Reward(Protocol):
    """Built from the Config, in the reward process."""

    def check(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Raise ConfigError for a row, given as origin and columns, that could never be scored."""

    def __call__(self, attempts: Attempts) -> Sequence[Any]:
        """A number for each response."""
