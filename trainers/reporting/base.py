"""Somewhere that a run's progress goes."""

from collections.abc import Sequence
from dataclasses import dataclass

Metrics = dict[str, float]


@dataclass(frozen=True)
class Example:
    prompt: str
    response: str
    score: float


class Sink:
    """Sinks exist on the first rank only. Each overrides what it has a use for."""

    def progress(self, what: str, done: int, total: int) -> None:
        """Within a step or an evaluation. It may come for every token."""

    def length(self, steps: int) -> None:
        """The run's length. It shrinks where dynamic sampling uses up the epochs."""

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        """A few of the step's responses, if it has any. They come before its metrics."""

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        """Step 0 is the evaluation before training."""

    def close(self, status: str) -> None:
        """`status` is finished, stopped, interrupted or failed."""
