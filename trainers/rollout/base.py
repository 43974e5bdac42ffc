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

from trainers.data.images.image import Images

EpisodeId = tuple[int, int]  # The index of its request, and that of its sample.


@dataclass(frozen=True)
class Sampling:
    """How responses are drawn."""

    samples: int  # For each prompt.
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Request:
    """A prompt to sample responses for."""

    prompt_ids: np.ndarray
    key: tuple[int, ...]  # With a sample's index, this is the only source of its randomness.
    reply: None = None  # A sampler has no environment to ask, since each turn of an episode is a request.
    images: Images = ()  # Only the built-in sampler is given any.


@dataclass(frozen=True)
class Response:
    """One finished sample. Its arrays have an entry for each token."""

    ids: np.ndarray  # They include the token that ended it.
    log_probs: np.ndarray  # At the temperature, before top-k and top-p.
    truncated: bool
    is_own: np.ndarray | None = None  # Which ids the model has drawn, if an environment has added any.


@dataclass(frozen=True, eq=False)
class Turn:
    """One stretch of an episode for the model to draw, up to a stop token or to its own limit."""

    episode: EpisodeId
    context: np.ndarray  # All the ids before it.
    max_tokens: int
    key: tuple[int, ...]  # It seeds a stream of random numbers, which has a place for each token of the response.
    offset: int = 0  # The turn's first place in that stream.
    images: Images = ()  # They are its group's prompt's.


class WorkQueue:
    """Hands out the indices of requests that all ranks share, each once."""

    def __init__(self, count: int, ranks: int = 1, next_index: Callable[[], int] | None = None) -> None:
        """`next_index` counts up from 0, over the calls of all ranks."""
        self.share = math.ceil(count / ranks)  # No rank has more unfinished requests, however much room it has.
        self._count = count
        self._next_index = next_index or itertools.count().__next__
        self._is_exhausted = False

    def take(self, in_hand: int) -> int | None:
        """Return a further request's index, if there is one for a rank that has `in_hand` unfinished ones."""
        if self._is_exhausted or in_hand >= self.share:
            return None
        index = self._next_index()
        if index >= self._count:
            self._is_exhausted = True
            return None
        return index


class Generate(Protocol):
    """What a sampler offers while it serves a model."""

    def __call__(
        self, requests: Sequence[Request], sampling: Sampling, queue: WorkQueue | None = None, /
    ) -> Iterator[tuple[int, list[Response]]]:
        """Yield the index and responses of each request that it takes from the queue, or of all, as they finish."""


class Decoder(Protocol):
    """Continuous batching of turns, which may be added between any two steps."""

    ranks: int  # It does the work of this many. On a rank that only follows another's steps, that is 0.

    @property
    def is_idle(self) -> bool:
        """Whether it has no unfinished turn."""

    def has_room(self) -> bool:
        """Return whether to take a further request. One that then had to wait could have run on another rank."""

    def add(self, turn: Turn) -> None: ...

    def step(self) -> list[tuple[Turn, Response]]:
        """Report progress, draw some tokens if there is work, and return the turns that have ended."""

    def release(self, episode: EpisodeId) -> None:
        """Free the cache that was kept for the episode's next turn."""


@dataclass(frozen=True)
class Demand:
    """What a `Decoder` will be asked, so that it can size its cache."""

    prompt_lengths: Sequence[int]  # One for each prompt that may be in hand at once, the longest first.
    requests: int  # The most that are in hand at once.
    longest: int  # The most tokens in any sequence.
    step_tokens: int | None = None  # No response grows by more.
    begun_tokens: int = 0  # Those of all responses that go on from an earlier step.


@dataclass(frozen=True)
class WeightStream:
    """The actor, for a sampler that keeps weights of its own. It is never whole on one device."""

    folder: Path  # It has the model's config.
    longest: int  # The most tokens in a sample.
    # A collective. It yields the weights under their names in the model's files, with any adapter merged.
    weights: Callable[[], Iterator[tuple[str, Tensor]]]
    busy: Callable[[], AbstractContextManager[None]]  # Within it, a long start is not taken for a hang.
    overrides: Mapping[str, Any] = field(default_factory=dict)  # Changes to the config in the folder.


class Sampler(Protocol):
    """Samples from the actor. It gets the whole model, or a `WeightStream` if it sets `keeps_own_weights`."""

    def serve(self, model: Any, on_progress: Callable[[], None]) -> AbstractContextManager[Generate]:
        """Take the model's weights as they are now, once for all the rounds of a rollout.

        `on_progress` is to be called often. It raises to end a rollout early.
        """
