"""The samples of one forward pass, without padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trainers.data.sample import Sample
from trainers.data.tree import Tree, build_trees
from trainers.devices import get_device


@dataclass(frozen=True)
class Pack:
    """Its targets are the response tokens that carry loss, sample after sample.

    A model returns one number for each target, and `values` lines the samples' own numbers up with those.
    """

    samples: list[Sample]
    tree: Tree
    device: torch.device

    @property
    def host_targets(self) -> np.ndarray:
        return self._join([sample.response_ids.astype(np.int64) for sample in self.samples])

    @property
    def host_sources(self) -> np.ndarray:
        """For each target, the token of the tree that predicts it."""
        pairs = zip(self.samples, self.tree.paths, strict=True)
        return self._join([path[len(sample.prompt_ids) - 1 :] for sample, path in pairs])

    @property
    def targets(self) -> torch.Tensor:
        return self._upload(self.host_targets)

    @property
    def sources(self) -> torch.Tensor:
        return self._upload(self.host_sources)

    @property
    def target_counts(self) -> list[int]:
        """How many targets each sample has."""
        return [int(sample.loss_mask.sum()) for sample in self.samples]

    def has_values(self, name: str) -> bool:
        return all(name in sample.values for sample in self.samples)

    def values(self, name: str) -> torch.Tensor:
        return self._upload(self._join([sample.values[name].astype(np.float32) for sample in self.samples]))

    def set_values(self, name: str, per_target: torch.Tensor) -> None:
        """Store a model's output in the samples, as `values` will find it in any later pack."""
        for sample, part in zip(self.samples, per_target.detach().cpu().split(self.target_counts), strict=True):
            sample.set_target_values(name, part.numpy())

    def _join(self, per_sample: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([array[sample.loss_mask] for array, sample in zip(per_sample, self.samples, strict=True)])

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def make_packs(samples: Sequence[Sample], budget: int, device: torch.device) -> Iterator[Pack]:
    enough = get_device(device).saturating_tokens
    for members, tree in build_trees([sample.inputs for sample in samples], budget, enough):
        yield Pack([samples[i] for i in members], tree, device)
