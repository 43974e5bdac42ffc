"""Drawing tokens from logits, with randomness that belongs to the sample and not to its batch."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers import kernels
from trainers.config.errors import Diverged
from trainers.rollout.base import Sampling


class SampleRng:
    """The random numbers of one sample: two for each token of its response."""

    def __init__(self, key: tuple[int, ...], offset: int = 0) -> None:
        """The first `offset` tokens of the response exist already."""
        self._generator = np.random.default_rng(key)
        self._generator.random((offset, 2), dtype=np.float32)
        self._drawn = np.empty((0, 2), dtype=np.float32)

    def uniforms(self, start: int, count: int) -> np.ndarray:
        """Return [count, 2] for the tokens from `start` on. They are the same however often they are asked for."""
        stop = start + count
        if stop > len(self._drawn):
            more = self._generator.random((stop + 32, 2), dtype=np.float32)
            self._drawn = np.concatenate([self._drawn, more])
        return self._drawn[start:stop]


def sample_tokens(
    logits: Tensor, rows: Tensor, uniforms: Tensor, sampling: Sampling, banned: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Return a token and its log-prob for each sample, both as [samples]. No `banned` token is drawn.

    `logits` is [sequences, vocabulary], `rows` has each sample's row of it, and `uniforms` is [samples, 2].
    """
    settings = (sampling.temperature, sampling.top_k, sampling.top_p)
    if not banned:
        return kernels.draw(logits, rows, uniforms, *settings)
    banned_logits = torch.stack([logits[:, token] for token in banned], 1)
    for token in banned:
        logits[:, token].fill_(-torch.inf)
    tokens, log_probs = kernels.draw(logits, rows, uniforms, *settings)
    # As under top-k, the log-prob is that in the whole vocabulary, which the trainer computes too.
    temperature = sampling.temperature or 1.0
    log_partition = logits[rows, tokens] / temperature - log_probs
    banned_mass = (banned_logits / temperature).logsumexp(1)[rows]
    return tokens, log_probs - F.softplus(banned_mass - log_partition)


def check_finite(log_probs: np.ndarray) -> None:
    """Raise if a response came from logits that were not finite. A draw cannot, since it never waits for the device."""
    if not np.isfinite(log_probs).all():
        raise Diverged(
            "The model's logits are not finite, so it cannot be sampled. Lower optim.lr, or in fp16 use "
            "train.precision=bf16 or fp32."
        )
