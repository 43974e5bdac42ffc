"""A language model's head, which can score targets without making all of their logits."""

from typing import Any

import torch
from torch import Tensor

from trainers import kernels

Scoring = tuple[kernels.LogitTransform, kernels.Targets]


class Head(torch.nn.Linear):
    """A linear layer that scores within its own forward, since under ZeRO-3 its weight exists nowhere else."""

    def forward(self, hidden: Tensor, scoring: Scoring | None = None) -> Any:
        """Return the raw logits, or with `scoring` what `kernels.log_probs` gives."""
        if scoring is None:
            return super().forward(hidden)
        transform, targets = scoring
        return kernels.log_probs(hidden, self.weight, self.bias, transform, targets)
