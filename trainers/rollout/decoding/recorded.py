"""What graphs and tapes have in common: each records a decode step once, and replays it without the model's Python."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from trainers import kernels
from trainers.models.causal_lm import PackedLM
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.decode import DecodeState
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.sequence import Batch

MIN_TABLE_WIDTH = 256  # A kernel reads only the blocks in use, so a wide table costs just its upload.

Step = Callable[[], object]


class RecordedSteps(ABC):
    """Decode steps by their shapes, which are kept for as long as the weights stay in place."""

    def __init__(self) -> None:
        self._weight_addresses: list[int] = []

    def reset_if_weights_moved(self, model: PackedLM) -> None:
        """A replay reads the weights by address, and some engines gather them anew for each rollout."""
        weights = list(itertools.chain(model.parameters(), model.buffers()))
        addresses = [weight.data_ptr() for weight in weights]
        if addresses != self._weight_addresses:
            self._weight_addresses = addresses
            self._start_over(weights)

    @abstractmethod
    def prepare(self, model: PackedLM, cache: KVCache, batch: Batch, sampling: Sampling) -> tuple[DecodeState, Step]:
        """Return a state that can take the batch, and what runs a step on it: a replay, or else the model's code."""

    @abstractmethod
    def release(self) -> None:
        """Let the update have what memory it can. The recordings stay valid."""

    @abstractmethod
    def _start_over(self, weights: list[Tensor]) -> None:
        """Forget all recordings. The next ones read these weights."""


def table_width(blocks: int) -> int:
    """Return the width of a recorded step's block table."""
    return max(MIN_TABLE_WIDTH, kernels.next_power_of_two(blocks))
