"""The KL divergence from the reference model."""

import torch
from torch import Tensor

from trainers.algorithms.losses.policy import LOG_RATIO_LIMIT

K3_LIMIT = 10.0


def kl_estimate(log_ratio: Tensor, estimator: str) -> Tensor:
    """Estimate KL(policy || reference) at each token that the policy drew.

    `log_ratio` is the policy's log-prob minus the reference's, of shape [tokens].
    """
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    k3 = torch.expm1(-log_ratio) + log_ratio
    return k3.clamp(max=K3_LIMIT)


def adapt_kl_coef(coef: float, kl: float, target: float, share_of_horizon: float) -> float:
    """Return the next coefficient, by Ziegler et al. 2019, "Fine-Tuning Language Models from Human Preferences"."""
    relative_error = kl / target - 1
    clipped_error = min(max(relative_error, -0.2), 0.2)
    return coef * (1 + clipped_error * min(share_of_horizon, 1.0))
