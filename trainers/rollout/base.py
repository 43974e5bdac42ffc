"""What any sampler is asked, and what it answers."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    samples: int  # for each prompt
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Request:
    prompt_ids: np.ndarray
    key: tuple[int, ...]  # with a sample's index, the only source of its randomness
    # From the model's turns so far to the ids that an environment adds. With none of those, the response is over.
    reply: Callable[[Sequence[list[int]]], list[int]] | None = None


@dataclass(frozen=True)
class Response:
    ids: np.ndarray  # with the token that ended it
    log_probs: np.ndarray  # at the temperature, before top-k and top-p
    truncated: bool
    is_own: np.ndarray | None = None  # which ids the model has drawn, if an environment has added any


class WorkQueue:
    """Hands out the indices of requests that all ranks share, each once."""

    def __init__(self, count: int, ranks: int = 1, draw: Callable[[], int] | None = None) -> None:
        self._count, self._draw = count, draw or itertools.count().__next__
        self.share = math.ceil(count / ranks)  # no rank has more in hand at once, however much room it has
        self._is_used_up = False

    def take(self, in_hand: int) -> int | None:
        """Another request, for a rank that has room and has not finished `in_hand` of those it took."""
        if self._is_used_up or in_hand >= self.share:
            return None
        self._is_used_up = (index := self._draw()) >= self._count
        return None if self._is_used_up else index


class Generate(Protocol):
    def __call__(
        self, requests: Sequence[Request], sampling: Sampling, queue: WorkQueue | None = None
    ) -> Iterator[tuple[int, list[Response]]]:
        """The index and responses of each request that it claims, by default all, as they are finished."""


@dataclass(frozen=True)
class WeightStream:
    """The actor, for a sampler that keeps weights of its own. It is never whole on one device."""

    folder: Path  # with its config
    longest: int  # tokens in a sample
    weights: Callable[[], Iterator[tuple[str, Tensor]]]  # named as in its files, any adapter merged; a collective
    busy: Callable[[], AbstractContextManager[None]]  # for a long start
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the config in its folder


class Sampler(Protocol):
    """It is served the whole model, or a `WeightStream` if it has the attribute `keeps_own_weights`."""

    def serve(self, model: Any, on_progress: Callable[[], None]) -> AbstractContextManager[Generate]:
        """Take the model's weights as they are now, once for all the rounds of a rollout.

        `on_progress` is to be called often. It raises to end a rollout early.
        """
