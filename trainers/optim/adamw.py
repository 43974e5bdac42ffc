"""optim=adamw, on a kernel that clips the gradient, steps and refreshes the 16-bit copy in one pass over memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainers import kernels
from trainers.config.schema import OptimConfig
from trainers.optim.base import Optimizer, OptimizerSpec, ParamGroup, TransformHidden, gradient_of


class AdamW(Optimizer):
    """AdamW, with the state and the results of `torch.optim.AdamW`."""

    def __init__(self, groups: Sequence[ParamGroup], optim: OptimConfig) -> None:
        self.state = {}
        self._groups = groups
        self._optim = optim

    def step(self, lr: float, grad_factor: float, copies: Mapping[Tensor, Tensor]) -> None:
        beta1, beta2 = self._optim.adam_betas
        for group in self._groups:
            settings = kernels.AdamSettings(
                lr=lr,
                beta1=beta1,
                beta2=beta2,
                eps=self._optim.adam_eps,
                weight_decay=group.weight_decay(self._optim),
                grad_factor=grad_factor,
            )
            kernels.adamw([self._tensors_of(master, copies.get(master)) for master in group.masters], settings)

    def _tensors_of(self, master: Tensor, copy: Tensor | None) -> kernels.AdamTensors:
        if not self.state.get(master):
            self.state[master] = {
                "step": torch.zeros((), device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
        return kernels.AdamTensors(master=master.detach(), grad=gradient_of(master), copy=copy, **self.state[master])


class AdamWSpec(OptimizerSpec):
    """AdamW on every parameter."""

    elementwise_state: Sequence[str] = ("exp_avg", "exp_avg_sq")

    def build(self, groups: Sequence[ParamGroup], transform_hidden: TransformHidden) -> Optimizer:
        return AdamW(groups, self.config.optim)
