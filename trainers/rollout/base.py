"""What any sampler is asked, and what it answers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trainers.models.causal_lm import CausalLM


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


@dataclass(frozen=True)
class Response:
    ids: np.ndarray  # with the token that ended it
    log_probs: np.ndarray  # at the temperature, before top-k and top-p
    truncated: bool


# Yields each request's index and responses as they are finished, in any order.
Generate = Callable[[Sequence[Request], Sampling], Iterator[tuple[int, list[Response]]]]


class Sampler(Protocol):
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> AbstractContextManager[Generate]:
        """Take the model's weights as they are now, once for all the rounds of a rollout."""
