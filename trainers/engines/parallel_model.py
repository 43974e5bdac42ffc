"""One role's model, laid out over the ranks. This is where the built-in engines differ."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainers.engines.base import Engine, Loss
from trainers.engines.clipping import GradientClipper
from trainers.engines.state import ReadState, StateItem, StatePart, own_share
from trainers.models.base import Model
from trainers.optim.base import OptimizerSpec
from trainers.optim.loss_scale import LossScale

# A key among the totals of `backward`: the number of ranks on which one sample does not fit the memory.
DOES_NOT_FIT = "<does not fit>"


class ParallelModel(ABC):
    """A model with its gradients and its optimizer. Every rank makes each call.

    Each trained weight has a master, which is its fp32 value. The optimizer steps the masters, and the model computes
    with copies of them if the run's precision is lower.
    """

    row_copies = 1  # This many ranks compute each row of a layer's hidden states.

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        self.config = engine.config
        self.peers = engine.peers
        self.dtype = engine.dtype
        self.device = engine.device.torch_device
        self.model = model  # Where weights are sharded, it keeps only the structure.
        self.running = model  # The module that makes the passes.
        self.optimizer_spec = optimizer_spec
        self.param_kinds = optimizer_spec.classify(model)  # Of the trained parameters, by name.
        weights = dict(model.named_weights())
        self.trained_elements = {name: weights[name].numel() for name in self.param_kinds}
        self.loss_scale = LossScale.for_dtype(engine.dtype)
        self.micro_tokens = engine.config.train.micro_tokens

    def own_rows(self, per_token: np.ndarray) -> np.ndarray:
        """Return those of the entries for a pass's tokens that this rank has between a layer's blocks."""
        return per_token

    @abstractmethod
    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        """Compute the gradient of the scaled loss. Return the loss and its metrics, summed over all ranks."""

    @abstractmethod
    def step(self, lr: float, clipper: GradientClipper) -> None:
        """Tell the clipper the gradient's norm, and step if it allows. Either way the next `backward` starts anew."""

    @abstractmethod
    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each pack of `samples` with the model's output on it."""

    def whole_model(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that gives the model with all of its weights on this device."""
        return contextlib.nullcontext(self.model)

    def gather_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield those weights as the model computes with them, whole, and holding only a few at a time."""
        parameters = dict(self.model.named_weights())
        return ((name, parameters[name].detach()) for name in names)

    @abstractmethod
    def set_weight(self, name: str, whole: Tensor) -> None:
        """Set this rank's part of a weight that the model computes with, trained or not. Its master stays."""

    @abstractmethod
    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the master of each trained weight, whole."""

    @abstractmethod
    def optimizer_state(self) -> Iterator[StateItem]:
        """Yield the optimizer's state as a checkpoint stores it."""

    def trained_state(self) -> Iterator[StateItem]:
        """Yield the masters and the optimizer's state, whole."""
        for name, weight in self.master_weights():
            yield "weight", name, weight
        yield from self.optimizer_state()

    def trained_parts(self) -> Iterator[StatePart]:
        """Yield what this rank writes of `trained_state`."""
        world = self.peers.world
        return own_share(self.trained_state(), world.rank, world.size)

    @abstractmethod
    def load_state(self, read: ReadState) -> None:
        """Restore the trained weights and the optimizer's state."""

    @abstractmethod
    def resident_weights(self) -> Iterable[Tensor]:
        """Return the tensors that this rank keeps in order to compute."""

    @abstractmethod
    def resident_state(self) -> Iterable[Tensor]:
        """Return the tensors that this rank keeps only in order to train."""


class LossSums:
    """Adds up the loss and the metrics of one rank's packs, without waiting for the device."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, loss: Tensor, metrics: Mapping[str, Tensor]) -> None:
        for name, value in {"loss": loss, **metrics}.items():
            self._sums[name] = value.detach().reshape(()) + self._sums.get(name, 0)

    def to_floats(self) -> dict[str, float]:
        return {name: value.item() for name, value in self._sums.items()}
