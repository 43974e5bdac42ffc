"""What an engine asks of an optimizer.

An optimizer steps masters: fp32 tensors, each of which is a whole parameter, a shard of one, or a flat partition of
many. The engine makes them, and puts the summed gradient in their `grad`.

An optimizer is two classes. The `OptimizerSpec` is the config's choice: it sorts parameters into groups, and says how
their state is stored. It builds an `Optimizer` to take the steps, one for each role, or under ZeRO for each partition.
"""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainers.config.schema import Config, OptimConfig
from trainers.devices import Device
from trainers.models.base import Model

# What an optimizer keeps for one master, such as {"step": ..., "exp_avg": ...}.
State = dict[Any, Any]

# Replaces the gradient of each hidden matrix with a function of the whole of it, wherever its shards are.
TransformHidden = Callable[[Callable[[Tensor], Tensor]], None]


class ParamKind(enum.Enum):
    """The groups of parameters. Checkpoints of 8-bit moments number ZeRO's partitions in this order."""

    HIDDEN = enum.auto()  # Matrices that the optimizer must see whole. Only Muon tells them from the others.
    MATRIX = enum.auto()
    EMBEDDING = enum.auto()
    VECTOR = enum.auto()  # Biases and norms.


@dataclass(frozen=True)
class ParamGroup:
    """Masters that are stepped alike."""

    kind: ParamKind
    masters: Sequence[Tensor]

    def weight_decay(self, optim: OptimConfig) -> float:
        return 0.0 if self.kind is ParamKind.VECTOR else optim.weight_decay


class Optimizer(ABC):
    """Steps some masters on one rank."""

    state: dict[Tensor, State]  # By master. An entry may be missing until the first step.

    @abstractmethod
    def step(self, lr: float, grad_factor: float, copies: Mapping[Tensor, Tensor]) -> None:
        """Take a step on the gradients times `grad_factor`, which may overwrite them.

        `copies` has, for some masters, a tensor of lower precision that must get the master's new value.
        """

    def state_tensors(self) -> list[Tensor]:
        """Return all tensors in `state`, however deep."""
        return [leaf for leaf in tree_leaves(list(self.state.values())) if isinstance(leaf, Tensor)]

    def global_state(self) -> dict[str, Tensor]:
        """Return the state that belongs to no single master, ready to be stored."""
        return {}

    def load_global_state(self, tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Restore what `global_state` returned."""


class OptimizerSpec(ABC):
    """The optimizer that a config chooses. Its constructor raises ConfigError for settings that cannot work."""

    # The keys of a master's state whose tensors have a value for each of its elements, and are sharded as it is.
    elementwise_state: Sequence[str] = ()
    # Without this, the state of a sharded master is stored as it is, and resumes only in the same layout.
    state_is_reshardable = True

    def __init__(self, config: Config, device: Device) -> None:
        self.config = config
        self.device = device

    @abstractmethod
    def build(self, groups: Sequence[ParamGroup], transform_hidden: TransformHidden) -> Optimizer:
        """Return an optimizer over these masters, which have their initial values."""

    def classify(self, model: Model) -> dict[str, ParamKind]:
        """Return the kind of each trained parameter, by name. The model is not sharded yet."""
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        kinds = {}
        for name, parameter in model.named_weights():
            if not parameter.requires_grad:
                continue
            if id(parameter) in embeddings:
                kinds[name] = ParamKind.EMBEDDING
            elif parameter.ndim <= 1:
                kinds[name] = ParamKind.VECTOR
            else:
                kinds[name] = ParamKind.MATRIX
        return kinds

    def is_elementwise(self, key: Any, value: Any) -> bool:
        """Return whether this entry of a master's state is sharded as the master is.

        Any array is, since a user's class may add one late in a run. The key decides for a master that is a scalar.
        """
        return isinstance(value, Tensor) and (value.ndim > 0 or key in self.elementwise_state)

    def max_master_elements(self, device_type: str) -> float:
        """Return the size of the largest master that it can step on such a device."""
        return math.inf

    def serialize(self, state: State) -> dict[str, Tensor]:
        """Return a master's state as the tensors that a checkpoint stores. Their keys become names of files."""
        return dict(state)

    def deserialize(self, tensors: dict[str, Tensor], device: torch.device) -> State:
        """Return the state that `serialize` was given, for a master on `device`."""
        return {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}


def make_groups(masters: Mapping[str, Tensor], kinds: Mapping[str, ParamKind]) -> list[ParamGroup]:
    """Return a group for each kind that is among these masters, which are keyed by their parameters' names."""
    groups = []
    for kind in ParamKind:
        members = [master for name, master in masters.items() if kinds[name] is kind]
        if members:
            groups.append(ParamGroup(kind, members))
    return groups


def gradient_of(master: Tensor) -> Tensor:
    """Return the master's gradient. Engines give zeros to a parameter that a step has not used."""
    assert master.grad is not None
    return master.grad


def scale_gradients(masters: Sequence[Tensor], factor: float) -> None:
    if factor != 1:
        torch._foreach_mul_([gradient_of(master) for master in masters], factor)


def refresh_copies(copies: Mapping[Tensor, Tensor]) -> None:
    for master, copy in copies.items():
        copy.copy_(master.detach())
