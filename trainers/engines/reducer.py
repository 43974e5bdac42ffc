"""Sums gradients over the ranks, a bucket at a time, while the last backward pass is still computing the others."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from trainers.distributed.peers import Peers

BUCKET_BYTES = 25 * 2**20  # As in torch's DistributedDataParallel. A larger gradient has a bucket to itself.
ALIGNMENT = 16  # Each gradient starts at a multiple of this many elements, since kernels load whole vectors.


class GradientBuckets:
    """Flat buffers, of which the masters' gradients are views. The first has the last gradients, which come first."""

    def __init__(self, masters: Sequence[Tensor]) -> None:
        self.buffers: list[Tensor] = []
        self.members = list(_fill_buckets(masters))  # For each buffer, the indices of its gradients.
        views: dict[int, Tensor] = {}
        for indices in self.members:
            sizes = [ALIGNMENT * math.ceil(masters[index].numel() / ALIGNMENT) for index in indices]
            buffer = masters[indices[0]].new_zeros(sum(sizes))
            self.buffers.append(buffer)
            for index, offset in zip(indices, itertools.accumulate([0, *sizes[:-1]]), strict=True):
                layout = torch.empty_like(masters[index], device="meta")  # A gradient has its master's strides.
                views[index] = buffer.as_strided(layout.shape, layout.stride(), offset)
        self._views = [views[index] for index in range(len(masters))]
        self.gradients = [view.detach() for view in self._views]

    def zero(self) -> None:
        for gradient, view in zip(self.gradients, self._views, strict=True):
            gradient.data = view  # A user's optimizer may have assigned other memory, which would never be summed.
        torch._foreach_zero_(self.buffers)


class GradientReducer:
    """The all-reduces of one update. Every rank starts them in the order of the buckets."""

    def __init__(self, buckets: GradientBuckets, peers: Peers) -> None:
        self._buckets = buckets
        self._peers = peers
        self._has_started = False
        self._ready: set[int] = set()
        self._waits: list[Callable[[], object]] = []  # One for each bucket that is on its way.

    def start(self) -> None:
        """Call this before the last backward pass."""
        self._peers.barrier()  # Ranks may differ by more than a collective would wait.
        self._has_started = True

    def mark_ready(self, index: int) -> None:
        """Note that a backward pass has computed that gradient. It is final only if the pass is the last."""
        if not self._has_started:
            return
        self._ready.add(index)
        for bucket in range(len(self._waits), len(self._buckets.buffers)):
            if not self._ready.issuperset(self._buckets.members[bucket]):
                return
            self._waits.append(self._peers.all_reduce_async(self._buckets.buffers[bucket]))

    def finish(self) -> None:
        """Sum the gradients that this rank has not computed too, and wait for all."""
        if not self._has_started:
            self.start()
        for buffer in self._buckets.buffers[len(self._waits) :]:
            self._waits.append(self._peers.all_reduce_async(buffer))
        self._peers.barrier()  # Waiting for a slower rank is to count as idle time.
        for wait in self._waits:
            wait()


def _fill_buckets(masters: Sequence[Tensor]) -> Iterator[list[int]]:
    """Yield the indices of each bucket's masters, from the last to the first."""
    indices: list[int] = []
    size = 0
    for index in reversed(range(len(masters))):
        master = masters[index]
        if indices and (size + master.nbytes > BUCKET_BYTES or master.dtype != masters[indices[0]].dtype):
            yield indices
            indices = []
            size = 0
        indices.append(index)
        size += master.nbytes
    if indices:
        yield indices
