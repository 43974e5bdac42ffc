"""The samples of one forward pass, without padding."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from trainers.data.sample import Sample, Unit, samples_of
from trainers.data.tree import Tree, build_bundled_trees
from trainers.devices import get_device


@dataclass(frozen=True)
class Pack:
    """Samples whose inputs are merged into one prefix tree.

    Its targets are the response tokens that carry loss, sample after sample. A model returns one number for each
    target, and `values` lines the samples' own values up with those.
    """

    units: Sequence[Unit]
    tree: Tree
    device: torch.device

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """The samples in the order of their targets. Of a pair, the chosen one comes first."""
        return [sample for unit in self.units for sample in samples_of(unit)]

    @property
    def host_targets(self) -> np.ndarray:
        """The token ids to predict, [targets]."""
        return self._gather_targets([sample.response_ids.astype(np.int64) for sample in self.samples])

    @property
    def host_sources(self) -> np.ndarray:
        """For each target, the index in the tree of the token that predicts it, [targets]."""
        predictors = []
        for sample, path in zip(self.samples, self.tree.paths, strict=True):
            last_prompt_token = len(sample.prompt_ids) - 1
            predictors.append(path[last_prompt_token:])
        return self._gather_targets(predictors)

    @property
    def targets(self) -> torch.Tensor:
        """`host_targets` on the device."""
        return self._to_device(self.host_targets)

    @property
    def sources(self) -> torch.Tensor:
        """`host_sources` on the device."""
        return self._to_device(self.host_sources)

    @property
    def target_counts(self) -> list[int]:
        """The number of targets in each sample."""
        return [int(sample.loss_mask.sum()) for sample in self.samples]

    @property
    def computed_tokens(self) -> slice:
        """The tokens of the tree that this rank computes. Under context parallelism, other ranks have the rest."""
        return slice(0, len(self.tree.tokens))

    @property
    def token_counts(self) -> np.ndarray:
        """For each token of the tree, the number of samples that have it, [tokens]."""
        counts = np.zeros(len(self.tree.tokens), np.float32)
        for sample, path in zip(self.samples, self.tree.paths, strict=True):
            counts[path] += not sample.is_filler
        return counts

    def over_whole_tree(self, attend: Any, recur: Any) -> tuple[Any, Any]:
        """Return attention and recurrence for the computed tokens, given those for the whole tree."""
        return attend, recur

    def padded(self, multiple: int) -> "Pack":
        """Return the pack with one more sequence that nothing reads, so that its tokens divide by `multiple`."""
        tree = self.tree
        length = len(tree.tokens)
        padding = -length % multiple
        if padding == 0:
            return self
        tokens = np.append(tree.tokens, np.zeros(padding, int))
        positions = np.append(tree.positions, np.arange(padding))
        ends = np.append(tree.ends, np.full(padding, length + padding))
        return replace(self, tree=Tree(tokens, positions, ends, tree.paths))

    def has_values(self, name: str) -> bool:
        return all(name in sample.values for sample in self.samples)

    def values(self, name: str) -> torch.Tensor:
        """Return the samples' values of that name, as float32 [targets] on the device."""
        per_sample = [sample.values[name].astype(np.float32) for sample in self.samples]
        return self._to_device(self._gather_targets(per_sample))

    def sample_values(self, name: str) -> torch.Tensor:
        """Return the values that `Sample.fill` has given that name, as float32 [samples] on the device."""
        return self._to_device(np.array([sample.values[name][0] for sample in self.samples], dtype=np.float32))

    def sample_sums(self, per_target: torch.Tensor) -> torch.Tensor:
        """Add up a tensor of [targets] within each sample, to one of [samples]."""
        return torch.stack([part.sum() for part in per_target.split(self.target_counts)])

    def set_values(self, name: str, values: torch.Tensor) -> None:
        """Store a model's output [targets] in the samples, where any later pack of them finds it."""
        per_sample = values.detach().cpu().split(self.target_counts)
        for sample, sample_values in zip(self.samples, per_sample, strict=True):
            sample.set_target_values(name, sample_values.numpy())

    def _gather_targets(self, per_sample: list[np.ndarray]) -> np.ndarray:
        """Turn one array of [response tokens] for each sample into a single one of [targets]."""
        masked = [array[sample.loss_mask] for array, sample in zip(per_sample, self.samples, strict=True)]
        return np.concatenate(masked)

    def _to_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def make_packs(units: Sequence[Unit], max_tokens: int, device: torch.device) -> Iterator[Pack]:
    """Divide samples or pairs into packs of at most `max_tokens`, keeping together those that begin alike."""
    bundles = [[sample.prefix_keys for sample in samples_of(unit)] for unit in units]
    for indices, tree in build_bundled_trees(bundles, max_tokens, get_device(device).saturating_tokens):
        pack = Pack([units[index] for index in indices], tree, device)
        if any(sample.images for sample in pack.samples):
            pack = replace(pack, tree=tree.with_tokens([sample.inputs for sample in pack.samples]))
        yield pack
