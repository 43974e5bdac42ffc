"""What the loop asks of an algorithm. Every rank makes each call."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.config.errors import ConfigError
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.hf.saving import Weights, save_language_model
from trainers.planning.shape import Shape
from trainers.reporting.base import Example
from trainers.reporting.preview import Preview


class Algorithm(ABC):
    """An algorithm says what to train on, and with which loss.

    Its constructor reads and checks the data, and makes no collective call. No weights are loaded until it has passed.
    """

    rows: int | None  # The rows in one epoch, if that is known.
    longest: int  # The most tokens that a sample can have.
    example: Example | None = None  # The latest response worth showing.
    examples: Sequence[Example] = ()  # A few responses of the step just taken.
    evaluated_with: Sequence[str] = ()  # The roles that `evaluate` reads beside the actor.
    has_signal = True  # It is False after a step whose gradient, if it had one, is known to have taught nothing.

    def __init__(self, context: Context) -> None:
        self.context = context
        self.step_metrics: dict[str, float] = {}  # `batches` sets these, with `tokens` among them.

    # A subclass writes these six.

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """Return the models that the engine is to hold. The one named `actor` is exported."""

    @abstractmethod
    def plan(self) -> dict[str, str]:
        """Return the lines that describe the run before it starts, by their labels."""

    @abstractmethod
    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        """Yield the step's updates. Each has been applied by the time the next is asked for."""

    @abstractmethod
    def evaluate(self, engine: Engine) -> dict[str, float]:
        """Return the metrics on the held-out data, which are none if there is no such data."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return, as JSON, what a resume needs beside the engine's state. It is the same on every rank."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned."""

    def own_arrays(self) -> dict[str, np.ndarray]:
        """Return what a resume needs of this rank alone. Later steps must not change these arrays."""
        return {}

    def load_arrays(self, parts: Sequence[Mapping[str, np.ndarray]]) -> None:  # noqa: B027
        """Take over the `own_arrays` of some ranks of the run that was saved. Each went to one rank of this one."""

    def begin_stage(self, state: dict[str, Any]) -> None:
        """Begin after the run whose `state` this is, perhaps on other data. A resume calls `load_state` instead."""
        raise ConfigError(f"algo={self.context.config.algo.name} has no stages. Leave out train.stage_from.")

    # These count the run's length.

    def rows_taken(self) -> int | None:
        """Return the place in the stream of rows. With None, every step is known to take a whole batch."""
        return None

    def rows_for_budget(self) -> int:
        """Return how many rows of the stream it takes to reach train.tokens."""
        raise ConfigError(f"algo={self.context.config.algo.name} does not count train.tokens. Set train.steps.")

    def rows_in_run(self) -> int | None:
        """Return the length of the run's epochs in rows, or None if the run is counted in steps or tokens."""
        train = self.context.config.train
        if train.steps or train.tokens:
            return None
        if self.rows is None:
            raise ConfigError("The dataset has no length, so it has no epochs to count. Set train.steps.")
        rows = (train.epochs or 1) * self.rows
        return math.ceil(round(rows, 6))  # Without rounding, 1.1 epochs of 100 rows would be 111.

    def within_run(self, positions: range) -> range:
        """Return those of the stream's positions that come before the end of the last epoch."""
        end = self.rows_in_run()
        if end is None:
            return positions
        return range(positions.start, min(positions.stop, end))

    def next_positions(self) -> range:
        """Return the next batch's positions in the stream, for an algorithm that has `rows_taken`."""
        start = self.rows_taken() or 0
        return self.within_run(range(start, start + self.context.config.train.batch_size))

    def last_step(self, done: int) -> int:
        """Return the run's length after `done` steps. It shrinks if a step takes more rows than a batch."""
        train = self.context.config.train
        if train.tokens:  # The last batch is whole too, so that a longer run has the same steps.
            return done + math.ceil((self.rows_for_budget() - (self.rows_taken() or 0)) / train.batch_size)
        end = self.rows_in_run()
        if end is None:
            return train.steps or 0
        taken = self.rows_taken()
        if taken is None:
            return math.ceil(end / train.batch_size)
        rows_left = max(end - taken, 0)
        return done + math.ceil(rows_left / train.batch_size)

    # These judge and report a step.

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        """Return the metrics of the step just taken. `measured` has its timings and the means over its updates."""
        metrics = measured | self.step_metrics
        return metrics | {"e2e_tps": self.rate(metrics, "all"), "update_tps": self.rate(metrics, "update")}

    def rate(self, metrics: dict[str, float], phase: str) -> float:
        """Return the step's tokens for each device and each second of the phase."""
        seconds = metrics[f"timing/{phase}"]
        if not seconds:
            return 0.0
        return metrics["tokens"] / self.context.peers.world.size / seconds

    def is_learned(self, loss: float, earlier_loss: float) -> bool:
        """Return whether a batch that had a gradient may rightly have none at this loss."""
        return loss <= earlier_loss

    def why_no_gradient(self) -> str:
        """Return the likely cause and its fix, for a run in which no step had a gradient."""
        return "The loss does not depend on the trained weights. Check the loss and the data."

    # These serve the start and the end of a run. The defaults suit a language model.

    def fetch(self) -> None:
        """Download what building the roles will read."""
        self.context.model.fetch()

    def sources(self) -> dict[str, Any]:
        """Return what a resume must find the same. Checkpoints store these keys, so none may be renamed."""
        return {
            "rows": self.rows,
            "data_digest": self.context.data_digest,
            "model_fingerprint": self.context.model.fingerprint(),
        }

    def demand(self) -> tuple[Shape, int] | None:
        """Return the model's shape and the longest sequence, for the estimate of memory, if they are known."""
        shape = self.context.model.shape
        return (shape, self.longest) if shape else None

    def other_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the frozen roles that come from files of their own, by their names."""
        return {}

    def preview(self, count: int) -> Preview:
        """Return the first rows as the model will see them."""
        raise ConfigError(f"algo={self.context.config.algo.name} has no rows of tokens to preview.")

    def writer(self, engine: Engine) -> AbstractContextManager[Callable[[Path], None]]:
        """Give a function that exports the trained model to a folder. The first rank alone calls it."""
        save = functools.partial(save_language_model, self.context.model, engine.structure(ACTOR).hf_model)
        return gathering_for(save, engine.weights(ACTOR))

    def close(self) -> None:  # noqa: B027
        """End whatever the algorithm has started."""


@contextlib.contextmanager
def gathering_for(save: Callable[[Weights, Path], None], weights: Weights) -> Iterator[Callable[[Path], None]]:
    """Give `save` with its weights. The ranks that do not call it take their part in gathering those afterwards."""
    yield functools.partial(save, weights)
    deque(weights, maxlen=0)
