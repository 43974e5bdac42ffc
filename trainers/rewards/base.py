"""What a reward is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

NOT_APPLICABLE = "returned None"  # a failure, unless another part of a mix has a score


@dataclass(frozen=True)
class Attempts:
    """The responses to one prompt."""

    prompt: str | list[dict[str, Any]]  # as the row has it
    texts: list[str]
    ids: list[list[int]]
    columns: dict[str, Any]
    rendered: str = ""  # the prompt as the model has read it
    raw_texts: list[str] = field(default_factory=list)  # the responses with their special tokens
    steps: tuple[int, int] = (0, 0)  # taken so far, and in all


class Score(float):
    """With the named numbers that it is made of, which are logged."""

    parts: dict[str, float]

    @classmethod
    def of(cls, total: float, parts: dict[str, float]) -> "Score":
        (score := cls(total)).parts = parts
        return score


class Reward(Protocol):
    """Built from the Config, in the reward process."""

    def check(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Raise ConfigError for a row, given as origin and columns, that could never be scored."""

    def __call__(self, attempts: Attempts) -> Sequence[Any]:
        """A number for each response."""


class Scorer(Protocol):
    """A rank's handle on a reward, wherever that runs."""

    uses_device: bool  # then it must wait until the sampler has done with that
    gives_verdicts: bool  # whether a score of 1 or more means "right"

    def score(self, attempts: Attempts) -> list[float | str]:
        """For each response, its score or why it has none."""

    def close(self) -> None: ...
