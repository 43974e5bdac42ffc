"""The events of a run, as each console, file and logger gets them."""

from collections.abc import Sequence
from dataclasses import dataclass

Metrics = dict[str, float]


@dataclass(frozen=True)
class Example:
    """A sampled response as text, for people to read."""

    prompt: str
    response: str
    score: float


class Sink:
    """Receives a run's events, on the first rank only. A subclass overrides those that it has a use for."""

    def progress(self, what: str, done: int, total: int) -> None:
        """Report progress within a step or an evaluation. This may be called for every token."""

    def length(self, steps: int) -> None:
        """Report the run's number of steps. It shrinks where dynamic sampling uses up the epochs."""

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        """Report a few of the step's responses, if it has any. They come before its metrics."""

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        """Report a finished step. Step 0 is the evaluation before training."""

    def close(self, status: str) -> None:
        """Report the end of the run. `status` is "finished", "stopped", "interrupted" or "failed"."""
