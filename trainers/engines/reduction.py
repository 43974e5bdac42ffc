"""Sums gradients over the ranks while the last backward pass is still making the others."""

from collections.abc import Callable, Sequence

from torch import Tensor

from trainers.distributed.peers import Peers


class Reduction:
    """Of one update. Every rank sums them in the same order, the last first, whichever it has computed."""

    def __init__(self, gradients: Sequence[Tensor], peers: Peers) -> None:
        self._gradients, self._peers = gradients, peers
        self._waits: list[Callable[[], object]] = []
        self._complete: set[int] = set()
        self._has_begun = False

    def begin(self) -> None:
        """Before the last backward pass. Ranks meet first, since they may differ by more than a collective waits."""
        self._peers.barrier()
        self._has_begun = True

    def complete(self, index: int) -> None:
        """That gradient has had its part of a backward pass."""
        if self._has_begun:
            self._complete.add(index)
            while (following := len(self._gradients) - 1 - len(self._waits)) in self._complete:
                self._waits.append(self._peers.all_reduce_async(self._gradients[following]))

    def finish(self) -> None:
        if not self._has_begun:
            self.begin()
        for index in range(len(self._gradients)):
            self.complete(index)
        self._peers.barrier()  # so that waiting for a slower rank counts as idle
        for wait in self._waits:
            wait()
