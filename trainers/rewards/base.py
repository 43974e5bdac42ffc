"""What a reward is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

NOT_APPLICABLE = "returned None"  # a failure, unless another part of a mix has a score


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


class Scorer(Protocol):
    """A rank's handle on a reward, wherever that runs."""

    def score(self, attempts: Attempts) -> list[float | str]:
        """For each response, its score or why it has none."""

    def close(self) -> None: ...
