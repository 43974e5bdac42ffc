"""Sums gradients over the ranks while the last backward pass is still computing the others."""

from collections.abc import Callable, Sequence

from torch import Tensor

from trainers.distributed.peers import Peers


class GradientReducer:
    """The all-reduces of one update. Every rank starts them from the last gradient to the first."""

    def __init__(self, gradients: Sequence[Tensor], peers: Peers) -> None:
        self._gradients = gradients
        self._peers = peers
        self._has_started = False
        self._ready: set[int] = set()
        self._next_index = len(gradients) - 1
        self._waits: list[Callable[[], object]] = []

    def start(self) -> None:
        """Call this before the last backward pass."""
        self._peers.barrier()  # Ranks may differ by more than a collective would wait.
        self._has_started = True

    def mark_ready(self, index: int) -> None:
        """Note that a backward pass has computed that gradient. It is final only if the pass is the last."""
        if not self._has_started:
            return
        self._ready.add(index)
        while self._next_index in self._ready:
            self._waits.append(self._peers.all_reduce_async(self._gradients[self._next_index]))
            self._next_index -= 1

    def finish(self) -> None:
        """Sum the gradients that this rank has not computed too, and wait for all."""
        if not self._has_started:
            self.start()
        for index in range(len(self._gradients)):
            self.mark_ready(index)
        self._peers.barrier()  # Waiting for a slower rank is to count as idle time.
        for wait in self._waits:
            wait()
