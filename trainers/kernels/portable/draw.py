"""Drawing tokens by inverting the CDF twice: over buckets of the vocabulary, and then within one.

A single CDF would be slower, and its steps in the tail are so small that a rounding difference between layouts would
often cross one. Every backend follows this method, so all draw the same tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.kernels.arguments import BUCKET


def draw(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Do what `operations.draw` says. A logit below its row's floor is never drawn."""
    scaled = logits if temperature in (0, 1) else logits / temperature
    probs = scaled.softmax(-1)  # [rows, vocabulary]
    if temperature == 0:
        tokens = logits.argmax(-1)[rows]
    else:
        vocabulary = logits.shape[1]
        weights = probs if floors is None else probs * (logits >= floors[:, None])
        padded = F.pad(weights, (0, -vocabulary % BUCKET))
        buckets = padded.unflatten(1, (-1, BUCKET))  # [rows, buckets, BUCKET]
        bucket = _invert_cdf(buckets.sum(-1)[rows], uniforms[:, :1])
        offset = _invert_cdf(buckets[rows, bucket], uniforms[:, 1:])
        tokens = (bucket * BUCKET + offset).clamp(max=vocabulary - 1)
    return tokens, probs[rows, tokens].log()


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return an index into each row of `weights`, [samples, choices], by its number in `uniforms`, [samples, 1]."""
    cdf = weights.cumsum(-1)
    thresholds = uniforms * cdf[:, -1:]
    # A float32 below 1 times the total is below the total, so the result has weight. Only NaN needs the clamp.
    return torch.searchsorted(cdf, thresholds, right=True)[:, 0].clamp(max=weights.shape[1] - 1)
