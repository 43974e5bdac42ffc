"""A language model's head, which can score targets without making all of their logits."""

from typing import Any

import torch
from torch import Tensor

from trainers import kernels


class Head(torch.nn.Linear):
    """It scores within its own forward, since under ZeRO-3 its weight exists nowhere else."""

    def forward(self, hidden: Tensor, scoring: tuple[kernels.LogitRule, kernels.Targets] | None = None) -> Any:
        """With `scoring`, it returns each target's log-prob and entropy in place of the raw logits."""
        if scoring is None:
            return super().forward(hidden)
        return kernels.log_probs(hidden, self.weight, self.bias, *scoring)
