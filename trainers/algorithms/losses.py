"""Losses per token, and the weights that aggregate them. Pure functions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LOG_RATIO_LIMIT = 20.0
K3_LIMIT = 10.0


def policy_loss(
    log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, clip_dual: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss with separate bounds and the dual clip, and where the bounds took hold."""
    ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
    free = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    is_clipped = bounded > free
    loss = torch.where(is_clipped, bounded, free)
    return torch.where(advantages < 0, loss.clamp(max=-advantages * clip_dual), loss), is_clipped


def kl_estimate(log_ratio: Tensor, estimator: str) -> Tensor:
    """KL(policy, reference) from `log_ratio` = policy - reference, on tokens drawn from the policy."""
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(max=K3_LIMIT)


def token_weights(counts: Sequence[int], aggregation: str) -> np.ndarray:
    """The weight of each token of each sequence of a whole mini-batch, given how many carry loss.

    Tokens and sequences without loss are in no denominator.
    """
    tokens = np.asarray(counts)
    sequences = np.count_nonzero(tokens)
    denominator = {
        "token-mean": tokens.sum(),
        "seq-mean-token-mean": sequences * tokens,
        "seq-mean-token-sum": sequences,
    }[aggregation]
    return (tokens > 0) / np.maximum(denominator, 1)
