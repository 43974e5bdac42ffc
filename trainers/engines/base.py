"""What an algorithm may ask of an engine. Every rank makes each call, even if it has no samples."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from trainers.config.errors import Diverged, RunError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.state import ReadState, StateItem, StatePart
from trainers.models.base import Model

log = logging.getLogger(__name__)

ACTOR = "actor"
REFERENCE = "reference"

# Takes a model's output and the pack that it came from, and returns that pack's part of the loss and of each metric.
# The parts are summed over packs and ranks, so every token's weight must be fixed before the batch is split.
Loss = Callable[[Any, Any], tuple[Tensor, Mapping[str, Tensor]]]

# Takes names of parameters, and yields each with its whole weight, in the precision that the model computes in.
FetchWeights = Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]


class DoesNotFit(RunError):
    """A single sample is too large for this rank's memory. The other ranks know nothing of it."""


@dataclass(frozen=True)
class Role:
    """One of an algorithm's models, such as the actor, the critic or the reference."""

    build: Callable[[], Model]  # The parameters that require a gradient are trained.
    trainable: bool
    lr_scale: float = 1.0  # Its learning rate, as a multiple of optim.lr.
    is_saved: bool = True  # Otherwise checkpoints leave it out, and a resume builds it again.
    is_actors_base: bool = False  # It is the actor with its adapter off, so an engine may run that in its place.


@dataclass(frozen=True)
class Update:
    """The samples and the loss of one optimizer step."""

    samples: Sequence[Any]  # This rank's part of the batch.
    loss: Loss
    role: str = ACTOR
    # For token weights that only the forward pass knows: a metric whose total divides the gradient and the other sums.
    divisor: str | None = None


class StateSize(NamedTuple):
    """Estimates, in bytes."""

    checkpoint: float
    export: float  # the actor's trained weights


class Engine(ABC):
    """Holds the model of each role, runs it, and updates it."""

    # None if any engine on any number of ranks can load its state. Otherwise, what a resume must find unchanged.
    layout: str | None = None
    # After `update` has raised an error: whether it may have changed the weights or the optimizer's state.
    may_have_stepped = True

    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        self.config = config
        self.device = device
        self.peers = peers
        self.roles = roles
        self.precision = device.resolve_precision(config.train.precision)
        self.dtype = device.dtype_for(self.precision)
        self.last_skip = ""  # The reason for the latest skipped update, with the fix.
        self._skipped = 0
        self._skipped_in_a_row: Counter[str] = Counter()

    @abstractmethod
    def update(self, update: Update, lr: float) -> dict[str, float]:
        """Take an optimizer step. Return `loss`, `grad_norm` and the loss's metrics, the same on every rank.

        If the divisor is 0, or the update is skipped, there is no step and the result is empty.
        """

    @abstractmethod
    def infer(self, role: str, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each pack of `samples` with the model's output on it, without a gradient."""

    @abstractmethod
    def whole_model(self, role: str) -> AbstractContextManager[Any]:
        """Return a context that gives the model with all of its current weights on this device."""

    @abstractmethod
    def state(self, role: str) -> Iterator[StateItem]:
        """Yield the fp32 weights and the optimizer's state, whole, however they are laid out.

        A role that is not trained yields its own values of the weights that the actor trains.
        """

    @abstractmethod
    def load_state(self, role: str, read: ReadState) -> None:
        """Restore what the `state` of any engine has yielded."""

    def state_parts(self, role: str) -> Iterator[StatePart]:
        """Yield what this rank writes of `state`, where all ranks can write to the checkpoint's folder."""
        return self.state_on_main_process(role)

    def state_on_main_process(self, role: str) -> Iterator[StatePart]:
        """Yield all of `state` on the first rank. The others take their part in gathering it, and yield nothing."""
        return (StatePart(*item) for item in self.state(role) if self.peers.is_main_process)

    def state_size(self) -> StateSize | None:
        """Return what a checkpoint and the export will take, if that is known."""
        return None

    def trial(self, update: Update) -> dict[str, float] | None:
        """Return the `loss` and `grad_norm` that an update would have, and change nothing. None if it cannot tell."""
        return None

    def sampling(self) -> AbstractContextManager[Any]:
        """Return a context that gives the whole actor, with as much free memory beside it as the engine can make."""
        return self.whole_model(ACTOR)

    @contextmanager
    def fetching_weights(self) -> Iterator[FetchWeights]:
        """Free memory as `sampling` does, and give a function that fetches the actor's weights a few at a time."""
        with self.sampling() as model:
            parameters = dict(model.named_weights())
            yield lambda names: ((name, parameters[name].detach()) for name in names)

    def structure(self, role: str) -> Any:
        """Return the model for its modules, config and buffers. Its parameters may be empty."""
        with self.whole_model(role) as model:
            return model

    def weights(self, role: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained weights one at a time, whole and in fp32."""
        return ((name, tensor) for kind, name, tensor in self.state(role) if kind == "weight")

    def skip(self, role: str, reason: str, advice: str, is_finite: bool = True) -> None:
        """Record that all ranks go without an update. Too many in a row stop the run."""
        self.last_skip = f"{reason}. {advice}"
        self._skipped += 1
        self._skipped_in_a_row[role] += 1
        count = self._skipped_in_a_row[role]
        if count >= self.config.train.max_skipped:
            error_type = RunError if is_finite else Diverged
            updates = "1 update was" if count == 1 else f"{count} updates in a row were"
            raise error_type(f"{updates} skipped: {self.last_skip}")
        log.warning(f"An update is skipped on all ranks: {self.last_skip}")

    def take_skipped(self) -> int:
        """Return how many updates were skipped since the last call."""
        count = self._skipped
        self._skipped = 0
        return count
