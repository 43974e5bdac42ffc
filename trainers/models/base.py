"""What an engine needs to know of the model that it trains."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)
ModelT = TypeVar("ModelT", bound="Model")


class Model(torch.nn.Module):
    """A module whose forward takes one of the micro-batches that `split` gives.

    As built, its parameters may be placeholders that take almost no memory. An engine lays them out, and then fills
    them from `initial_weights`, so that no rank needs room for more than it keeps.
    """

    router_loss = 0.0  # the weight of the balancing loss, for a mixture of experts

    def split(self, samples: Sequence[Any], micro_tokens: int) -> Iterator[Any]:
        """Yield the micro-batches that cover `samples`, one for each forward pass."""
        raise NotImplementedError

    def filler(self) -> Any:
        """Return a dummy sample, for a rank that must take part in a pass and has no work.

        With None, the rank borrows a sample from another.
        """
        return None

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Yield the parameters by the names that they have in checkpoints. Another model may share the frozen ones."""
        return self.named_parameters()

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the starting values of the `wanted` parameters, each whole, one at a time."""
        for name, parameter in self.named_weights():
            if name in wanted:
                yield name, parameter.detach()

    def load(self: ModelT) -> ModelT:
        """Give all parameters their starting values and return the model, for use without an engine."""
        parameters = dict(self.named_weights())
        for name, value in self.initial_weights(parameters):
            parameters[name].data = value.to(parameters[name].device)
        return self

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers that training changes, such as running statistics."""
        return iter(())

    def layers(self) -> list[torch.nn.Module]:
        """Return the repeated blocks in order. Engines shard the model by them."""
        return []

    def branching(self) -> list[torch.nn.Module]:
        """Return the modules that choose by the data which of their parameters to use.

        Each takes a float tensor as its first argument.
        """
        return []

    def keep_in_lockstep(self) -> None:
        """From now on, call the same modules in every pass, whatever its data. A sharding engine asks for this."""

    def layers_to_quantize(self) -> dict[str, torch.nn.Module]:
        """Return the frozen layers that a sharding engine is to keep in nf4, by the names of their weights."""
        return {}

    def needs_fp32(self, name: str) -> bool:
        """Return whether this parameter must stay in fp32 when the others are cast to 16 bits."""
        return False

    def compute_in(self, dtype: torch.dtype) -> None:
        """Set the precision of whatever a cast of the weights does not reach. An engine calls it after that cast."""


def with_new_parameters(module: ModuleT, value_for: Callable[[Tensor], Tensor]) -> ModuleT:
    """Return a copy in which each parameter holds `value_for(parameter)`. Ties are kept, and buffers are shared."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    for parameter in module.parameters():
        memo[id(parameter)] = torch.nn.Parameter(value_for(parameter), parameter.requires_grad)
    return copy.deepcopy(module, memo)
