"""The critic's loss."""

import torch
from torch import Tensor


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return half the squared error of each token, and where it was clipped. All tensors have shape [tokens].

    The loss gains nothing from moving a value by more than `clip`.
    """
    clipped_values = values.clamp(old_values - clip, old_values + clip)
    unclipped_error = (values - returns).square()
    clipped_error = (clipped_values - returns).square()
    is_clipped = clipped_error > unclipped_error
    return torch.where(is_clipped, clipped_error, unclipped_error) / 2, is_clipped
