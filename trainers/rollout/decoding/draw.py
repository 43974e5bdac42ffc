"""Drawing tokens from logits, with randomness that belongs to the sample and not to its batch."""

import numpy as np
from torch import Tensor

from trainers import kernels
from trainers.config.errors import Diverged
from trainers.rollout.base import Request, Sampling


class Dice:
    """The random numbers of one sample: two for each token of its response."""

    def __init__(self, request: Request, index: int) -> None:
        self.index = index
        self._generator = np.random.default_rng([*request.key, index])
        self._rolled = np.empty((0, 2), dtype=np.float32)

    def numbers(self, start: int, count: int) -> np.ndarray:
        """Return [count, 2] for the tokens from `start` on. They are the same however often they are asked for."""
        if start + count > len(self._rolled):
            more = self._generator.random((start + count + 32, 2), dtype=np.float32)
            self._rolled = np.concatenate([self._rolled, more])
        return self._rolled[start : start + count]


def draw(logits: Tensor, rows: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return a token and its log-prob for each sample, from its row of `logits` and its dice's numbers."""
    return kernels.draw(logits, rows, uniforms, sampling.temperature, sampling.top_k, sampling.top_p)


def require_finite(log_probs: np.ndarray) -> np.ndarray:
    """Return a response's log-probs. A draw shows logits that are not finite only by these, since it cannot wait."""
    if not np.isfinite(log_probs).all():
        raise Diverged(
            "The model's logits are not finite, so it cannot be sampled. Lower optim.lr, or in fp16 use "
            "train.precision=bf16 or fp32."
        )
    return log_probs
