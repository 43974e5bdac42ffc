"""What an engine trains."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

M = TypeVar("M", bound=torch.nn.Module)


class Model(torch.nn.Module):
    """Its forward takes one of the micro-batches that `split` gives.

    As built, its parameters may be stand-ins that take no memory. An engine lays them out, and then fills them from
    `initial_weights`, so that no rank needs room for more than it keeps.
    """

    def split(self, samples: Sequence[Any], micro_tokens: int) -> Iterator[Any]:
        """The forward passes that cover `samples`."""
        raise NotImplementedError

    def filler(self) -> Any:
        """A sample for a rank that must take part in a pass and has none. With None, it borrows another rank's."""
        return None

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Parameters by the names that they have in checkpoints. Frozen ones may be another model's too."""
        return self.named_parameters()

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """The values of those parameters, whole and one at a time."""
        return ((name, parameter.detach()) for name, parameter in self.named_weights() if name in wanted)

    def load(self) -> Any:
        """Fill it in, as it is, for use without an engine."""
        parameters = dict(self.named_weights())
        for name, value in self.initial_weights(parameters):
            parameters[name].data = value.to(parameters[name].device)
        return self

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        """What training changes without a gradient, such as running statistics."""
        return iter(())

    def layers(self) -> list[torch.nn.Module]:
        """The repeated blocks, in order."""
        return []

    def branching(self) -> list[torch.nn.Module]:
        """Modules that choose by the data which of their parameters to use. Each takes a float tensor first."""
        return []

    def needs_fp32(self, name: str) -> bool:
        return False

    def compute_in(self, dtype: torch.dtype) -> None:
        """Told the precision once the engine has cast the weights, for what a cast does not reach."""


def with_new_parameters(module: M, value_for: Callable[[Tensor], Tensor]) -> M:
    """A copy that shares the buffers, and keeps the ties between parameters."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    memo |= {id(old): torch.nn.Parameter(value_for(old), old.requires_grad) for old in module.parameters()}
    return copy.deepcopy(module, memo)
