"""A sample, which is the unit of training, and how a batch of them is divided among ranks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from trainers.data.images.image import Images, prefix_keys
from trainers.data.tree import common_prefix_length


@dataclass(eq=False)
class Sample:
    """A prompt and a response. The response tokens that carry loss are its targets."""

    prompt_ids: np.ndarray  # [prompt tokens]
    response_ids: np.ndarray  # [response tokens]
    loss_mask: np.ndarray  # [response tokens], true at the targets
    # What a loss needs, by name, such as weights, advantages and old log-probs. Each is [response tokens].
    values: dict[str, np.ndarray] = field(default_factory=dict)
    images: Images = ()
    is_filler: bool = False  # It is there only so that a rank makes a pass, and counts for nothing.

    @classmethod
    def of(cls, ids: np.ndarray, is_target: np.ndarray, images: Images = ()) -> "Sample":
        """Return the sample whose response runs from the first of these targets to the last."""
        targets = np.flatnonzero(is_target)
        response = slice(targets[0], targets[-1] + 1)
        return cls(ids[: response.start], ids[response], is_target[response], images=images)

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that the model reads, which are all but the last. That one is only ever predicted."""
        return np.concatenate([self.prompt_ids, self.response_ids[:-1]])

    @property
    def prefix_keys(self) -> np.ndarray:
        """The inputs in the form that decides what samples share."""
        return prefix_keys(self.inputs, self.images)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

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


class Pair(NamedTuple):
    """Two samples with one loss. They stay on one rank and in one pack, where their prompt is computed once."""

    chosen: Sample
    rejected: Sample

    @property
    def length(self) -> int:
        """The tokens of both, with those that they share counted once."""
        shared = common_prefix_length(self.chosen.inputs, self.rejected.inputs)
        return self.chosen.length + self.rejected.length - shared


Unit = Sample | Pair  # A batch is divided between these, and never within one.
UnitT = TypeVar("UnitT", bound=Unit)


def samples_of(unit: Unit) -> Sequence[Sample]:
    return unit if isinstance(unit, Pair) else [unit]


def split_for_rank(samples: Sequence[UnitT], rank: int, world_size: int) -> list[UnitT]:
    """Return a rank's part of a batch. The parts are contiguous, and have about the same number of tokens."""
    token_counts = np.array([sample.length for sample in samples])
    for index, (previous, sample) in enumerate(itertools.pairwise(samples), start=1):
        if isinstance(previous, Sample) and isinstance(sample, Sample):
            shares_prompt = np.array_equal(sample.prompt_ids, previous.prompt_ids)
            token_counts[index] -= len(sample.prompt_ids) if shares_prompt else 0  # A group's is computed once.

    owners = balanced_owners(token_counts, world_size)
    return [sample for sample, owner in zip(samples, owners, strict=True) if owner == rank]


def own_part(token_counts: np.ndarray, rank: int, world_size: int) -> slice:
    """Return the run of a batch's rows that a rank takes, from their sizes alone."""
    start, stop = np.searchsorted(balanced_owners(token_counts, world_size), [rank, rank + 1])
    return slice(int(start), int(stop))


def balanced_owners(token_counts: np.ndarray, world_size: int) -> np.ndarray:
    """Cut a batch's tokens into equal ranges, and return for each sample the rank whose range has its midpoint."""
    midpoints = np.cumsum(token_counts) - token_counts / 2
    total_tokens = max(token_counts.sum(), 1)
    return (midpoints * world_size / total_tokens).astype(int)
