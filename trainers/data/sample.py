"""The unit of training."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Sample:
    prompt_ids: np.ndarray
    response_ids: np.ndarray
    loss_mask: np.ndarray  # over the response
    # What a loss needs, one number for each response token: its weight, advantage, old log-prob...
    values: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def inputs(self) -> np.ndarray:
        """What the model reads. The last token is only ever predicted."""
        return np.concatenate([self.prompt_ids, self.response_ids[:-1]])

    def fill(self, name: str, value: float) -> None:
        """Give every response token the same number."""
        self.values[name] = np.broadcast_to(np.float32(value), self.response_ids.shape)

    def target_values(self, name: str) -> np.ndarray:
        """The numbers of the tokens that carry loss."""
        return self.values[name][self.loss_mask].astype(np.float64)

    def set_target_values(self, name: str, numbers: np.ndarray) -> None:
        self.values[name] = np.zeros(len(self.response_ids), dtype=np.float32)
        self.values[name][self.loss_mask] = numbers


def split_for_rank(samples: Sequence[Sample], rank: int, size: int) -> list[Sample]:
    """A rank's part of a batch: neighbours stay together, and parts have about the same number of tokens."""
    costs = np.array([len(sample.response_ids) for sample in samples])
    for i, sample in enumerate(samples):
        if i == 0 or sample.prompt_ids is not samples[i - 1].prompt_ids:
            costs[i] += len(sample.prompt_ids)
    middles = np.cumsum(costs) - costs / 2
    owners = (middles * size / max(costs.sum(), 1)).astype(int)
    return [sample for sample, owner in zip(samples, owners, strict=True) if owner == rank]
