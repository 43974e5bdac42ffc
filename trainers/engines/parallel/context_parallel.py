"""Context parallelism, after DeepSpeed-Ulysses: each rank of a group computes a run of every pack's tokens.

The group is made of data-parallel ranks, which take up each other's packs in turn, so an algorithm sees no difference.
Around attention, an all-to-all trades a part of the tokens with all heads for all tokens with a part of the heads.
Attention itself stays whole, so tree masks, windows and sinks need nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.engines.lockstep import MicroBatch
from trainers.engines.parallel.collectives import all_to_all, sum_over
from trainers.engines.parallel.device_mesh import own_chunk
from trainers.kernels import AttentionSpec, Convolution, ScanInputs, ScanSpec
from trainers.models.attention import Attend
from trainers.models.causal_lm import PolicyOutput
from trainers.models.recurrent.mixers import Recur


@dataclasses.dataclass(frozen=True)
class PackPart(Pack):
    """A pack as one rank's model sees it: a run of its tokens, and the targets that those predict."""

    mesh: DeviceMesh

    @property
    def computed_tokens(self) -> slice:
        length = len(self.tree.tokens) // self.mesh.size()
        start = self.mesh.get_local_rank() * length
        return slice(start, start + length)

    @functools.cached_property
    def own_targets(self) -> np.ndarray:
        """Their indices among all of the pack's."""
        sources = super().host_sources
        return np.flatnonzero((self.computed_tokens.start <= sources) & (sources < self.computed_tokens.stop))

    # A stand-in target comes last, so that a run of the prompt's tokens has a pass through the head too.

    @property
    def host_targets(self) -> np.ndarray:
        return np.append(super().host_targets[self.own_targets], 0)

    @property
    def host_sources(self) -> np.ndarray:
        return np.append(super().host_sources[self.own_targets] - self.computed_tokens.start, 0)

    def over_whole_tree(self, attend: Attend, recur: Recur | None) -> tuple[Attend, Recur | None]:
        attend = functools.partial(_attend_across_ranks, attend, self.mesh)
        if recur is None:
            return attend, None
        return attend, _RecurAcrossRanks(recur, self.mesh)


class ContextParallel:
    """Shares out packs among the ranks of `mesh`, and puts their outputs together."""

    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self._mesh = mesh
        self._device = device

    def exchange(self, own: Sequence[Pack]) -> list[MicroBatch]:
        """Return the packs of all the group's ranks. The others' count as filler here, since their loss is theirs."""
        outgoing = [(_without_values(pack.samples), pack.tree) for pack in own]
        by_rank: list[Any] = [None] * self._mesh.size()
        dist.all_gather_object(by_rank, outgoing, group=self._mesh.get_group())
        micro_batches = []
        for rank, packs in enumerate(by_rank):
            if rank == self._mesh.get_local_rank():
                micro_batches += [MicroBatch(pack, is_filler=False) for pack in own]
                continue
            for samples, tree in packs:
                micro_batches.append(MicroBatch(Pack(samples, tree, self._device), is_filler=True))
        return micro_batches

    def part_of(self, pack: Pack) -> PackPart:
        """Return this rank's part of a pack whose tokens divide among the ranks."""
        return PackPart(pack.units, pack.tree, pack.device, self._mesh)

    def combine(self, output: PolicyOutput | Tensor, part: PackPart) -> PolicyOutput | Tensor:
        """Return on every rank the output for all of the pack's targets, given that for its own."""
        own = torch.stack(output) if isinstance(output, PolicyOutput) else output[None]  # [fields, own targets + 1]
        indices = torch.from_numpy(part.own_targets).to(self._device)
        spread = own.new_zeros(len(own), sum(part.target_counts)).index_copy(1, indices, own[:, :-1])
        whole = sum_over(spread, self._mesh.get_group(), forward=True, backward=True)
        return PolicyOutput(*whole) if isinstance(output, PolicyOutput) else whole[0]


def _without_values(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples without what only their own rank's loss reads."""
    return [dataclasses.replace(sample, values={}) for sample in samples]


def _attend_across_ranks(
    attend: Attend, mesh: DeviceMesh, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
) -> Tensor:
    """Take and return [own tokens, heads, width]. In between, `attend` gets [all tokens, own heads, width]."""
    ranks = mesh.size()
    repeats = math.lcm(key.shape[1], ranks) // key.shape[1]
    if repeats > 1:  # Each rank needs the keys and values of its queries' heads.
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
    if spec.sinks is not None:
        spec = spec._replace(sinks=own_chunk(spec.sinks, 0, mesh))

    query, key, value = (_to_own_heads(states, mesh) for states in (query, key, value))
    return _to_own_tokens(attend(query, key, value, spec), mesh)


@dataclasses.dataclass(frozen=True)
class _RecurAcrossRanks:
    """Makes the same trade around a convolution, for its channels, and around a scan, for its heads.

    Where those do not divide among the ranks, zeros fill them up.
    """

    recur: Recur
    mesh: DeviceMesh

    def convolve(self, inputs: Tensor, convolution: Convolution) -> Tensor:
        weight, bias, has_silu = convolution
        own = Convolution(self._own(weight), None if bias is None else self._own(bias), has_silu)
        output = self.recur.convolve(_to_own_heads(self._padded(inputs, 1), self.mesh), own)
        return _to_own_tokens(output, self.mesh)[:, : inputs.shape[1]]

    def scan(self, inputs: ScanInputs, spec: ScanSpec) -> Tensor:
        heads = inputs.value.shape[1]
        if inputs.key.shape[1] % self.mesh.size():
            query = inputs.query.repeat_interleave(heads // inputs.query.shape[1], dim=1)
            key = inputs.key.repeat_interleave(heads // inputs.key.shape[1], dim=1)
            inputs = inputs._replace(query=query, key=key)
        if spec.rates is not None:
            spec = spec._replace(rates=self._own(spec.rates))
        own = ScanInputs(*(_to_own_heads(self._padded(tensor, 1), self.mesh) for tensor in inputs))
        return _to_own_tokens(self.recur.scan(own, spec), self.mesh)[:, :heads]

    def _own(self, parameter: Tensor) -> Tensor:
        return own_chunk(self._padded(parameter, 0), 0, self.mesh)

    def _padded(self, tensor: Tensor, dimension: int) -> Tensor:
        missing = -tensor.shape[dimension] % self.mesh.size()
        if not missing:
            return tensor
        later_dimensions = tensor.ndim - 1 - dimension  # `pad` lists the last dimension first.
        return F.pad(tensor, [0, 0] * later_dimensions + [0, missing])


def _to_own_heads(states: Tensor, mesh: DeviceMesh) -> Tensor:
    """Turn [own tokens, heads, ...] into [all tokens, own heads, ...]."""
    by_rank = states.unflatten(1, (mesh.size(), -1)).transpose(0, 1)
    return all_to_all(by_rank, mesh.get_group()).flatten(0, 1)


def _to_own_tokens(states: Tensor, mesh: DeviceMesh) -> Tensor:
    """Turn [all tokens, own heads, ...] into [own tokens, heads, ...]."""
    by_rank = all_to_all(states.unflatten(0, (mesh.size(), -1)), mesh.get_group())
    return by_rank.transpose(0, 1).flatten(1, 2)
