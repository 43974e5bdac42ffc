"""A sample, which is the unit of training, and how a batch of them is divided among ranks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Sample:
    """A prompt and a response. The response tokens that carry loss are its targets."""

    prompt_ids: np.ndarray  # [prompt tokens]
    response_ids: np.ndarray  # [response tokens]
    loss_mask: np.ndarray  # [response tokens], true at the targets
    # What a loss needs, by name, such as weights, advantages and old log-probs. Each is [response tokens].
    values: dict[str, np.ndarray] = field(default_factory=dict)
    episode: Hashable = None  # Samples that share one count as a single sequence in the weights of a loss.

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that the model reads, which are all but the last. That one is only ever predicted."""
        return np.concatenate([self.prompt_ids, self.response_ids[:-1]])

    def fill(self, name: str, value: float) -> None:
        """Give every response token the same value."""
        self.values[name] = np.broadcast_to(np.float32(value), self.response_ids.shape)

    def target_values(self, name: str) -> np.ndarray:
        """Return the values of the targets, as float64 [targets]."""
        return self.values[name][self.loss_mask].astype(np.float64)

    def set_target_values(self, name: str, values: np.ndarray) -> None:
        """Store `values` [targets]. The other response tokens get zero."""
        self.values[name] = np.zeros(len(self.response_ids), dtype=np.float32)
        self.values[name][self.loss_mask] = values


def split_for_rank(samples: Sequence[Sample], rank: int, world_size: int) -> list[Sample]:
    """Return a rank's part of a batch. The parts are contiguous, and have about the same number of tokens."""
    token_counts = np.array([len(sample.response_ids) for sample in samples])
    for index, sample in enumerate(samples):
        shares_previous_prompt = index > 0 and np.array_equal(sample.prompt_ids, samples[index - 1].prompt_ids)
        if not shares_previous_prompt:  # A group's prompt is computed once.
            token_counts[index] += len(sample.prompt_ids)

    # Cut the batch's tokens into equal ranges, and give each sample to the rank whose range has its midpoint.
    midpoints = np.cumsum(token_counts) - token_counts / 2
    total_tokens = max(token_counts.sum(), 1)
    owners = (midpoints * world_size / total_tokens).astype(int)
    return [sample for sample, owner in zip(samples, owners, strict=True) if owner == rank]
