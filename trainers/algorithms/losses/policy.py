"""The built-in choices of `algo.policy_loss`.

A policy loss takes three tensors of shape [tokens] and returns a loss for each token. It may also return further
values for each token, whose means are logged under `actor/`. Its keyword parameters come from the `algo` config.
"""

import torch
from torch import Tensor

LOG_RATIO_LIMIT = 20.0  # Beyond this, the ratio could overflow.


def importance_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return each token's probability now over its probability when it was sampled."""
    log_ratio = log_probs - old_log_probs
    return log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def clip(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    *,
    clip_low: float,
    clip_high: float,
    clip_dual: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return PPO's clipped loss, with DAPO's separate bounds and the dual clip for negative advantages."""
    ratio = importance_ratio(log_probs, old_log_probs)
    unclipped_loss = -advantages * ratio
    clipped_loss = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    is_clipped = clipped_loss > unclipped_loss
    loss = torch.where(is_clipped, clipped_loss, unclipped_loss)

    dual_clipped_loss = loss.clamp(max=-advantages * clip_dual)
    loss = torch.where(advantages < 0, dual_clipped_loss, loss)
    return loss, {"pg_clipfrac": is_clipped}


def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, *, clip_high: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return CISPO's loss. It caps the importance weight and not the update, so no token loses its gradient."""
    ratio = importance_ratio(log_probs, old_log_probs).detach()
    weight = ratio.clamp(max=1 + clip_high)
    return -weight * advantages * log_probs, {"pg_clipfrac": ratio > 1 + clip_high}
