"""Drawing tokens by inverting the CDF twice: over buckets of the vocabulary, and then within one.

A single CDF would be slower, and its steps in the tail are so small that a rounding difference between layouts would
often cross one. Every form follows this method, so all draw the same tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.kernels.arguments import BUCKET


def draw(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A logit below its row's floor is never drawn."""
    probs = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)[rows]
    else:
        weights = probs if floors is None else probs * (logits >= floors[:, None])
        buckets = F.pad(weights, (0, -weights.shape[1] % BUCKET)).unflatten(1, (-1, BUCKET))
        bucket = _invert(buckets.sum(-1)[rows], uniforms[:, :1])
        tokens = bucket * BUCKET + _invert(buckets[rows, bucket], uniforms[:, 1:])
        tokens = tokens.clamp(max=logits.shape[1] - 1)
    return tokens, probs[rows, tokens].log()


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(-1)
    # A float32 below 1 times the total is below the total, so the result has weight. Only NaN needs the clamp.
    return torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True)[:, 0].clamp(max=weights.shape[1] - 1)
