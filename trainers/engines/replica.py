"""A whole model on one device, with what it takes to train it."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from trainers.config.schema import OptimConfig
from trainers.engines import optimizers
from trainers.engines.base import StateItem
from trainers.engines.loss_scale import LossScale
from trainers.models.base import Model

LOSS = "<loss>"  # stands for a parameter's name in the state of the loss scale


class Replica:
    """It computes in `dtype`. Its trained weights have fp32 masters, which collect their gradients."""

    def __init__(self, model: Model, dtype: torch.dtype, optim: OptimConfig) -> None:
        self.model, self.scale = model, LossScale.of(dtype)
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, parameter in model.named_weights():
            master: Tensor = parameter
            if parameter.is_floating_point() and dtype != parameter.dtype and not model.needs_fp32(name):
                master = parameter.data
                parameter.data = master.to(dtype)
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
                    self._copies.append((parameter.data, master))
            if parameter.requires_grad:
                master.grad = torch.zeros_like(master)  # kept: a rank with no samples must still sum it
                self.masters[name] = master
        model.compute_in(dtype)
        self.gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        if self.masters:
            tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
            embeddings = [self.masters[name] for name, p in model.named_weights() if p in tables and p.requires_grad]
            self._optimizer = optimizers.make_optimizer(list(self.masters.values()), embeddings, optim)

    def step(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._refresh()

    def state(self) -> Iterator[StateItem]:
        for name, master in self.masters.items():
            for kind, tensor in {"weight": master, **optimizers.state_of(self._optimizer, master)}.items():
                yield kind, name, tensor.detach()
        yield from (("buffer", name, tensor) for name, tensor in self.model.named_state())
        yield from ((kind, LOSS, tensor) for kind, tensor in self.scale.state().items())

    def load_state(self, read: Callable[[str], dict[str, Tensor]]) -> None:
        for name, master in self.masters.items():
            tensors = read(name)
            master.detach().copy_(tensors.pop("weight"))
            optimizers.load_state(self._optimizer, master, tensors)
        for name, tensor in self.model.named_state():
            tensor.copy_(read(name)["buffer"])
        self.scale.load_state(read(LOSS))
        self._refresh()

    def _refresh(self) -> None:
        for copy, master in self._copies:
            copy.copy_(master)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Summing packs in 16 bits would make the result depend on their number."""
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad)
    parameter.grad = None
