"""Drawing tokens from logits, with randomness that belongs to the sample and not to its batch."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.rollout.base import Request, Sampling

BUCKET = 256


class Dice:
    """The random numbers of one sample."""

    def __init__(self, request: Request, index: int) -> None:
        self.index = index
        self._generator = np.random.default_rng([*request.key, index])

    def roll(self) -> np.ndarray:
        return self._generator.random(2, dtype=np.float32)


def draw(logits: Tensor, rows: Sequence[int], dice: Sequence[Dice], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each of `dice`, from its row of `logits`.

    It inverts the CDF twice: over buckets of the vocabulary, then within one. A single CDF would be slower,
    and its steps in the tail are so small that a rounding difference between layouts would often cross one.
    """
    index = torch.as_tensor(rows, device=logits.device)
    probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)[index]
    else:
        uniform = torch.from_numpy(np.stack([die.roll() for die in dice])).to(logits.device)
        kept = _truncate(probs, sampling)
        if short := -kept.shape[1] % BUCKET:
            kept = F.pad(kept, (0, short))
        buckets = kept.view(len(kept), -1, BUCKET)
        bucket = _invert(buckets.sum(-1)[index], uniform[:, :1])
        tokens = bucket * BUCKET + _invert(buckets[index, bucket], uniform[:, 1:])
    return tokens, probs[index, tokens].log()


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(-1)
    # A float32 below 1 times the total is below the total, so the result always has weight.
    return torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True)[:, 0]


def _truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero all but the top k, and of those, all but the fewest that hold `top_p` of their mass."""
    if sampling.top_k is None and sampling.top_p == 1:
        return probs
    top = probs.topk(min(sampling.top_k or probs.shape[1], probs.shape[1])).values
    if sampling.top_p == 1:
        return probs * (probs >= top[:, -1:])
    cdf = top.cumsum(-1)
    last = torch.searchsorted(cdf, sampling.top_p * cdf[:, -1:])
    return probs * (probs >= top.gather(1, last))
