"""The norm of a gradient, and the one factor that unscales and clips it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class GradientClipper:
    """Decides from the norm of one summed gradient whether there is a step, and what to multiply the gradient by."""

    divisor: float  # The loss scale, times any count that the loss has not been divided by.
    max_norm: float  # 0 is no clipping.
    allows_step: bool = True
    # Of the true gradient. It stays infinite if DeepSpeed has found an overflow, and has not asked for a factor.
    norm: float = math.inf

    def grad_factor(self, summed_norm: float) -> float | None:
        """Record the norm. Return the factor for the summed gradient, or None if there is to be no step."""
        if not math.isfinite(summed_norm):
            return None
        self.norm = summed_norm / self.divisor
        if not self.allows_step:
            return None
        clip_factor = 1.0
        if self.max_norm > 0 and self.norm > self.max_norm:
            clip_factor = self.max_norm / self.norm
        return clip_factor / self.divisor


def squared_norm(tensors: Iterable[Tensor]) -> float:
    """Return the sum of the squares of all elements. It goes by rows, since one long fp32 sum loses its small terms."""
    row_norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    if not row_norms:
        return 0.0
    return torch.cat(row_norms).square().sum().item()
