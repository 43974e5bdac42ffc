"""Drawing tokens from logits, with randomness that belongs to the sample and not to its batch."""

import numpy as np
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


def sample_tokens(logits: Tensor, rows: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return a token and its log-prob for each sample, both as [samples].

    `logits` is [sequences, vocabulary], `rows` has each sample's row of it, and `uniforms` is [samples, 2].
    """
    return kernels.draw(logits, rows, uniforms, sampling.temperature, sampling.top_k, sampling.top_p)


def check_finite(log_probs: np.ndarray) -> None:
    """Raise if a response came from logits that were not finite. A draw cannot, since it never waits for the device."""
    if not np.isfinite(log_probs).all():
        raise Diverged(
            "The model's logits are not finite, so it cannot be sampled. Lower optim.lr, or in fp16 use "
            "train.precision=bf16 or fp32."
        )
