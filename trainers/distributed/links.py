"""Messages between the ranks' hosts. They go over gloo on any device, so they never wait for one or take its memory.

gloo's own collectives are rings, in which each rank sends a message for each other rank. So what is small goes up and
down a binary tree instead, in which no rank sends more than three.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_TAG = 0  # One serves all, since the messages between two ranks arrive in the order in which they were sent.


class HostLinks:
    """One rank's connections to the others. All ranks make theirs at the same time."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._rank = rank
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)  # torch's stubs lack `send` and `recv`.

    def exchange(self, outgoing: Mapping[int, bytes], sources: Collection[int]) -> dict[int, bytes]:
        """Send each message to its rank, and return the one from each of `sources`. No message may be empty."""
        sends = []
        for rank, message in outgoing.items():
            sends.append(self._gloo.send([torch.tensor([len(message)])], rank, _TAG))
            sends.append(self._gloo.send([torch.frombuffer(bytearray(message), dtype=torch.uint8)], rank, _TAG))

        lengths = self._receive({rank: np.empty(1, np.int64) for rank in sources})
        buffers = self._receive({rank: np.empty(length.item(), np.uint8) for rank, length in lengths.items()})
        _wait_for(sends)
        return {rank: buffer.tobytes() for rank, buffer in buffers.items()}

    def all_reduce(self, members: range, message: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        """Return the same bytes on all members: their messages, merged in rank order a few at a time."""
        parent, children = _place_in_tree(members, self._rank)
        if children:
            message = merge([message, *self.exchange({}, children).values()])
        if parent is not None:
            message = self.exchange({parent: message}, [parent])[parent]
        self.exchange(dict.fromkeys(children, message), [])
        return message

    def _receive(self, buffers: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        _wait_for([self._gloo.recv([torch.from_numpy(buffer)], rank, _TAG) for rank, buffer in buffers.items()])
        return buffers


def _place_in_tree(members: range, rank: int) -> tuple[int | None, list[int]]:
    """Return the rank's parent and children. A subtree is a run of ranks, and its root is the first of them."""
    parent = None
    subtree = members
    while True:
        middle = len(subtree) // 2 + 1
        halves = [half for half in (subtree[1:middle], subtree[middle:]) if half]
        if subtree[0] == rank:
            return parent, [half[0] for half in halves]
        parent = subtree[0]
        subtree = next(half for half in halves if rank in half)


def _wait_for(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()  # The watchdog knows a rank that waits for others by this line in its stack.
