"""What the loop asks of an algorithm. Every rank makes each call."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.errors import RunError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.engines.base import Engine, Role, Update
from trainers.models.source import ModelSource
from trainers.peers import Peers
from trainers.reporting.sink import Example
from trainers.timing import Timer


@dataclass(frozen=True)
class Context:
    config: Config
    folder: Path
    device: Device
    peers: Peers
    timer: Timer
    model: ModelSource


class CannotLearn(RunError):
    """Raised on all ranks at once, before a step has changed anything. The run is saved and stopped."""


class Algorithm(ABC):
    """Its constructor reads and checks the data; no weights are loaded until that has passed."""

    rows: int  # in one epoch
    example: Example | None = None  # the latest response worth showing

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """The models that the engine is to hold. The one named `actor` is exported."""

    @abstractmethod
    def plan(self) -> dict[str, str]:
        """Lines for the plan, by their labels."""

    @abstractmethod
    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        """The step's updates. Each has been applied by the time the next is asked for."""

    @abstractmethod
    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        """The metrics of the step just taken, from its timings and the means over its updates."""

    @abstractmethod
    def evaluate(self, engine: Engine) -> dict[str, float]:
        """Metrics on the held-out data, or none if there is none."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a resume needs beside the engine's state, as JSON that is the same on every rank."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:  # noqa: B027
        """End whatever the algorithm has started."""
