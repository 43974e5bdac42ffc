"""Losses per token, and the weights that aggregate them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainers.data.sample import Sample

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


def sequence_mean(per_token: Tensor, counts: Sequence[int]) -> Tensor:
    """Each token gets the mean over its sequence, which makes GSPO's ratio of the tokens' log-ratios."""
    return torch.cat([part.mean().expand_as(part) for part in per_token.split(list(counts))])


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Half the squared error, which gains nothing from moving a value by more than `clip`, and where that held."""
    free = (values - returns).square()
    bounded = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    is_clipped = bounded > free
    return torch.where(is_clipped, bounded, free) / 2, is_clipped


def kl_estimate(log_ratio: Tensor, estimator: str) -> Tensor:
    """KL(policy, reference) from `log_ratio` = policy - reference, on tokens drawn from the policy."""
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(max=K3_LIMIT)


def weigh(samples: Sequence[Sample], aggregation: str, longest: int) -> None:
    """Give the samples of a whole mini-batch their `weight`, before it is split."""
    weights = token_weights([sample.loss_mask.sum() for sample in samples], aggregation, longest)
    for sample, weight in zip(samples, weights, strict=True):
        sample.fill("weight", weight)


def token_weights(counts: Sequence[int], aggregation: str, longest: int = 1) -> np.ndarray:
    """The weight of each token of each sequence of a whole mini-batch, given how many carry loss.

    Tokens and sequences without loss are in no denominator.
    """
    tokens = np.asarray(counts)
    sequences = np.count_nonzero(tokens)
    denominator = {
        "token-mean": tokens.sum(),
        "seq-mean-token-mean": sequences * tokens,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-sum-norm": sequences * longest,  # the limit on lengths, so a constant
    }[aggregation]
    return (tokens > 0) / np.maximum(denominator, 1)
