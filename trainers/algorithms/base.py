"""What the loop asks of an algorithm. Every rank makes each call."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainers.algorithms.context import Context
from trainers.config.errors import ConfigError
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.hf.saving import save_language_model
from trainers.planning.shape import Shape
from trainers.reporting.base import Example
from trainers.reporting.preview import Preview


class Algorithm(ABC):
    """Its constructor reads and checks the data, with no collective; no weights are loaded until that has passed."""

    rows: int | None  # in one epoch, if that is known
    longest: int  # tokens in a sample
    example: Example | None = None  # the latest response worth showing
    examples: Sequence[Example] = ()  # a few of the step just taken
    has_signal = True  # False after a step whose gradient, if it had one, is known to have taught nothing

    def __init__(self, context: Context) -> None:
        self.context = context
        self.step_metrics: dict[str, float] = {}  # of the step just taken, with `tokens` among them

    def fetch(self) -> None:
        """Download what building the roles will read."""
        self.context.model.fetch()

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """The models that the engine is to hold. The one named `actor` is exported."""

    @abstractmethod
    def plan(self) -> dict[str, str]:
        """Lines for the plan, by their labels."""

    @abstractmethod
    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        """The step's updates. Each has been applied by the time the next is asked for."""

    def rows_taken(self) -> int | None:
        """Return the place in the stream of rows. With None, every step is known to take a whole batch."""
        return None

    def rows_in_run(self) -> int | None:
        """Return the length of the run's epochs in rows, or None if the run is counted in steps."""
        train = self.context.config.train
        if train.steps:
            return None
        if self.rows is None:
            raise ConfigError("The dataset has no length, so it has no epochs to count. Set train.steps.")
        return math.ceil(round((train.epochs or 1) * self.rows, 6))

    def within_run(self, positions: range) -> range:
        """Return those of the stream's positions that come before the end of the last epoch."""
        end = self.rows_in_run()
        return positions if end is None else range(positions.start, min(positions.stop, end))

    def last_step(self, done: int) -> int:
        """Return the run's length after `done` steps. It shrinks if a step takes more rows than a batch."""
        train, end, taken = self.context.config.train, self.rows_in_run(), self.rows_taken()
        if end is None:
            return train.steps or 0
        if taken is None:
            return math.ceil(end / train.batch_size)
        return done + math.ceil(max(end - taken, 0) / train.batch_size)

    def is_learned(self, loss: float, earlier_loss: float) -> bool:
        """Return whether a batch that had a gradient may rightly have none at this loss."""
        return loss <= earlier_loss

    def why_no_gradient(self) -> str:
        """Return the likely cause and its fix, for a run in which no step had a gradient."""
        return "The loss does not depend on the trained weights. Check the loss and the data."

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        """The metrics of the step just taken, from its timings and the means over its updates."""
        metrics = measured | self.step_metrics
        return metrics | {"e2e_tps": self.rate(metrics, "all"), "update_tps": self.rate(metrics, "update")}

    def rate(self, metrics: dict[str, float], phase: str) -> float:
        """Tokens a second on each device."""
        seconds = metrics[f"timing/{phase}"]
        return metrics["tokens"] / self.context.peers.world.size / seconds if seconds else 0.0

    @abstractmethod
    def evaluate(self, engine: Engine) -> dict[str, float]:
        """Metrics on the held-out data, or none if there is none."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a resume needs beside the engine's state, as JSON that is the same on every rank."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None: ...

    @contextlib.contextmanager
    def writer(self, engine: Engine) -> Iterator[Callable[[Path], None]]:
        """What writes the trained model for other tools. The first rank alone calls it."""
        weights = engine.weights(ACTOR)
        yield functools.partial(save_language_model, self.context.model, engine.structure(ACTOR).hf_model, weights)
        deque(weights, maxlen=0)  # the others take their part in gathering it here

    def preview(self, count: int) -> Preview:
        """The first rows, as the model will see them."""
        raise ConfigError(f"algo={self.context.config.algo.name} has no rows of tokens to preview.")

    def sources(self) -> dict[str, Any]:
        """Return what a resume must find the same. Checkpoints store these keys, so none may be renamed."""
        context = self.context
        return {"rows": self.rows, "data_digest": context.data_digest, "model_fingerprint": context.model.fingerprint()}

    def demand(self) -> tuple[Shape, int] | None:
        """For the estimate of memory: the model's shape, and the longest sequence."""
        shape = self.context.model.shape
        return (shape, self.longest) if shape else None

    def close(self) -> None:  # noqa: B027
        """End whatever the algorithm has started."""
