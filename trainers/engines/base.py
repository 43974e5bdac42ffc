"""What an algorithm may ask of an engine. Every rank makes each call, also with no samples."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trainers.config.errors import Diverged, RunError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.models.base import Model

log = logging.getLogger(__name__)

ACTOR = "actor"

# From a model's output on a pack to that pack's part of the loss and of each metric. Parts are summed over
# packs and ranks, so every token's weight must be fixed before the batch is split.
Loss = Callable[[Any, Any], tuple[Tensor, Mapping[str, Tensor]]]

# A kind of tensor ("weight", "exp_avg"...), the name of its parameter, and the whole tensor.
StateItem = tuple[str, str, Tensor]


class DoesNotFit(RunError):
    """A single sample is too large for this rank's memory. Other ranks know nothing of it."""


@dataclass(frozen=True)
class Role:
    """One of an algorithm's models."""

    build: Callable[[], Model]  # the parameters that require a gradient are trained
    trainable: bool
    lr_scale: float = 1.0  # its learning rate over optim.lr


@dataclass(frozen=True)
class Update:
    """One optimizer step."""

    samples: Sequence[Any]  # this rank's share
    loss: Loss
    role: str = ACTOR
    # For weights that only the forward pass knows: a metric whose total divides the gradient and the other sums.
    divisor: str | None = None


class Engine(ABC):
    # None if any engine, on any number of ranks, can take back its state. Else what must be the same, for a message.
    layout: str | None = None
    # Whether an `update` that raised an error may have changed the weights or the optimizer's state by then.
    may_have_stepped = True

    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        self.config, self.device, self.peers, self.roles = config, device, peers, roles
        self.precision = device.resolve_precision(config.train.precision)
        self.dtype = device.dtype_for(self.precision)
        self.last_skip = ""  # why the latest update that was skipped was, with the fix
        self._skipped = 0
        self._skipped_in_a_row: Counter[str] = Counter()

    @abstractmethod
    def update(self, update: Update, lr: float) -> dict[str, float]:
        """Take the step. Returns `loss`, `grad_norm` and the loss's metrics, the same on every rank.

        If the divisor is 0, or the update is skipped, there is no step and nothing is returned.
        """

    @abstractmethod
    def infer(self, role: str, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Each pack of `samples` with the model's output on it, without a gradient."""

    @abstractmethod
    def whole_model(self, role: str) -> AbstractContextManager[Any]:
        """The model with its current weights, all on this device."""

    def trial(self, update: Update) -> dict[str, float] | None:
        """Return the `loss` and `grad_norm` that an update would have, and change nothing. None if it cannot tell."""
        return None

    def skip(self, role: str, reason: str, advice: str, is_finite: bool = True) -> None:
        """All ranks go without an update. Too many in a row stop the run."""
        self.last_skip = f"{reason}. {advice}"
        self._skipped += 1
        self._skipped_in_a_row[role] += 1
        count = self._skipped_in_a_row[role]
        if count >= self.config.train.max_skipped:
            kind = RunError if is_finite else Diverged
            raise kind(f"{count} update{'s in a row were' if count > 1 else ' was'} skipped: {self.last_skip}")
        log.warning(f"An update is skipped on all ranks: {self.last_skip}")

    def take_skipped(self) -> int:
        """Since the last call."""
        count, self._skipped = self._skipped, 0
        return count

    def sampling(self) -> AbstractContextManager[Any]:
        """The whole actor, with as much room beside it as the engine can make."""
        return self.whole_model(ACTOR)

    @contextmanager
    def fetching_weights(self) -> Iterator[Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]]:
        """As `sampling`, but what it gives fetches some of the actor's weights, a few at a time."""
        with self.sampling() as model:
            parameters = dict(model.named_weights())
            yield lambda names: ((name, parameters[name].detach()) for name in names)

    def structure(self, role: str) -> Any:
        """The model's modules, config and buffers. Its parameters may be empty."""
        with self.whole_model(role) as model:
            return model

    def weights(self, role: str) -> Iterator[tuple[str, Tensor]]:
        """The trained ones, whole and in fp32, one at a time."""
        return ((name, tensor) for kind, name, tensor in self.state(role) if kind == "weight")

    @abstractmethod
    def state(self, role: str) -> Iterator[StateItem]:
        """The fp32 weights and the optimizer's state, however they are laid out.

        Of a role that is not trained: its values of the weights that the actor trains.
        """

    @abstractmethod
    def load_state(self, role: str, read: Callable[[str], dict[str, Tensor]]) -> None:
        """Take back what any engine's `state` gave. `read` has a parameter's tensors by kind."""
