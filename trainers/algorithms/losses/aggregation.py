"""How tokens' losses add up to a batch's.

Each token gets its weight while the mini-batch is still whole. A loss is then a weighted sum, which comes out the
same however the batch is split into packs and over ranks.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainers.data.sample import Sample


def assign_token_weights(samples: Sequence[Sample], aggregation: str, max_length: int) -> None:
    """Give the samples of a whole mini-batch their `weight`."""
    weights = token_weights([sample.loss_mask.sum() for sample in samples], aggregation, max_length)
    for sample, weight in zip(samples, weights, strict=True):
        sample.fill("weight", weight)


def token_weights(token_counts: Sequence[int], aggregation: str, max_length: int = 1) -> np.ndarray:
    """Return the weight of a token in each sequence, from how many tokens of each carry loss.

    Tokens and sequences without loss are in no denominator.
    """
    counts = np.asarray(token_counts)
    sequences = np.count_nonzero(counts)
    denominators = {
        "token-mean": counts.sum(),
        "seq-mean-token-mean": sequences * counts,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-sum-norm": sequences * max_length,  # Dr. GRPO divides by a constant.
    }
    has_loss = counts > 0
    return has_loss / np.maximum(denominators[aggregation], 1)


def sequence_mean(per_token: Tensor, token_counts: Sequence[int]) -> Tensor:
    """Return for each token the mean over its sequence. The input and the result have shape [tokens]."""
    sequences = per_token.split(list(token_counts))
    return torch.cat([sequence.mean().expand_as(sequence) for sequence in sequences])
