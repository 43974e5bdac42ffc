"""Expert parallelism: each rank of a group holds a run of every layer's experts, and tokens travel to them.

The group is made of data-parallel ranks. It serves the experts of transformers 5, which are stacked parameters in one
module that is called with the hidden states, each token's experts, and their weights.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainers.config.errors import ConfigError
from trainers.engines.parallel.collectives import all_to_all
from trainers.engines.parallel.device_mesh import own_chunk
from trainers.models.patching import replace_forward


class ExpertParallel:
    """Splits experts among the ranks of `mesh["ep"]`. Those of `mesh["replica"]` hold the same ones."""

    def __init__(self, model: torch.nn.Module, mesh: DeviceMesh) -> None:
        self.mesh = mesh["ep"]
        self.replica_mesh = mesh["replica"]
        self.modules = find_experts(model)
        if not self.modules:
            raise ConfigError("engine.ep needs a mixture of experts, and this model has none. Leave it at 1.")
        for experts in self.modules:
            _check_can_split(experts, self.mesh.size())

    def split(self, layer: torch.nn.Module) -> list[torch.nn.Module]:
        """Keep this rank's experts of the layer, in place, and return their modules."""
        found: list[Any] = [module for module in layer.modules() if module in self.modules]
        for experts in found:
            for name, parameter in list(experts.named_parameters()):
                own = own_chunk(parameter.data, 0, self.mesh)
                setattr(experts, name, torch.nn.Parameter(own, parameter.requires_grad))
            experts.num_experts //= self.mesh.size()
            replace_forward(experts, functools.partial(_dispatch, experts.forward, experts.num_experts, self.mesh))
        return found

    def gather(self, own: Tensor) -> Tensor:
        """Return a parameter of all experts, given that of this rank's."""
        whole = own.new_empty(self.mesh.size() * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(whole, own.contiguous(), group=self.mesh.get_group())
        return whole


def find_experts(model: torch.nn.Module) -> set[torch.nn.Module]:
    return {module for name, module in model.named_modules() if name.endswith(".experts")}


def _dispatch(
    forward: Callable[..., Tensor], own_experts: int, mesh: DeviceMesh, hidden: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Return the weighted sum of each token's experts. `hidden` is [tokens, width], and the others [tokens, k]."""
    group = mesh.get_group()
    tokens, k = choices.shape
    choices = choices.flatten()
    order = choices.argsort(stable=True)  # By expert, and so by rank.
    sent_counts = choices.bincount(minlength=mesh.size() * own_experts).view(-1, own_experts)
    received_counts = all_to_all(sent_counts, group)  # [ranks, own experts]
    sent, received = torch.stack([sent_counts.sum(1), received_counts.sum(1)]).tolist()

    rows = all_to_all(hidden.index_select(0, order // k), group, sent, received)
    expert_ids = torch.arange(own_experts, device=hidden.device).repeat(mesh.size())
    expert_of_row = expert_ids.repeat_interleave(received_counts.flatten(), output_size=len(rows))
    # With a stand-in row, a rank that has got no token has the same backward pass as the others.
    rows = F.pad(rows, (0, 0, 0, 1))
    expert_of_row = F.pad(expert_of_row, (0, 1))
    results = forward(rows, expert_of_row[:, None], weights.new_ones(len(rows), 1))[:-1]

    returned = all_to_all(results, group, received, sent).index_select(0, order.argsort())
    weighted = returned.view(tokens, k, -1) * weights[..., None]
    return weighted.sum(1).to(hidden.dtype)


def _check_can_split(experts: Any, ranks: int) -> None:
    count = getattr(experts, "num_experts", 0)
    is_stacked = all("." not in name and len(parameter) == count for name, parameter in experts.named_parameters())
    if not is_stacked or len(inspect.signature(experts.forward).parameters) != 3:
        raise ConfigError(f"engine.ep cannot split a {type(experts).__name__}. Leave it at 1.")
    if count % ranks:
        raise ConfigError(f"engine.ep={ranks} does not divide the model's {count} experts.")
