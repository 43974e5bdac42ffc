"""A sampler draws either turns, as a `Decoder`, or whole groups, as a `Generate`. Here each is made from the other."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from trainers.rollout.base import Decoder, Demand, EpisodeId, Generate, Request, Response, Sampling, Turn, WorkQueue
from trainers.rollout.episode import Trajectory

OpenDecoder = Callable[[Sampling, Demand], AbstractContextManager[Decoder]]


class TurnSampler:
    """The `Generate` of a sampler that has a `Decoder`. Each response is a single turn."""

    def __init__(self, open_decoder: OpenDecoder) -> None:
        self.open_decoder = open_decoder

    def __call__(
        self, requests: Sequence[Request], sampling: Sampling, queue: WorkQueue | None = None, /
    ) -> Iterator[tuple[int, list[Response]]]:
        if not requests:
            return
        queue = queue or WorkQueue(len(requests))
        lengths = sorted((len(request.prompt_ids) for request in requests), reverse=True)
        demand = Demand(lengths[: queue.share], queue.share, longest=lengths[0] + sampling.max_new_tokens)
        with self.open_decoder(sampling, demand) as decoder:
            queue.share *= decoder.ranks
            yield from _draw_groups(decoder, requests, sampling, queue)


def _draw_groups(
    decoder: Decoder, requests: Sequence[Request], sampling: Sampling, queue: WorkQueue
) -> Iterator[tuple[int, list[Response]]]:
    samples = range(sampling.samples)
    groups: dict[int, dict[int, Response]] = {}  # By unfinished request, and then by sample.
    while True:
        while decoder.has_room():
            index = queue.take(len(groups))
            if index is None:
                break
            groups[index] = {}
            request = requests[index]
            for sample in samples:
                key = (*request.key, sample)
                decoder.add(Turn((index, sample), request.prompt_ids, sampling.max_new_tokens, key, 0, request.images))
        if decoder.is_idle:
            return

        for turn, response in decoder.step():
            decoder.release(turn.episode)
            index, sample = turn.episode
            groups[index][sample] = response
            if len(groups[index]) == len(samples):
                responses = groups.pop(index)
                yield index, [responses[sample] for sample in samples]


def open_decoder(
    generate: Generate, sampling: Sampling, demand: Demand, on_progress: Callable[[], None]
) -> AbstractContextManager[Decoder]:
    """Give the sampler's own decoder, or else one that works in rounds."""
    if isinstance(generate, TurnSampler):
        return generate.open_decoder(sampling, demand)
    return contextlib.nullcontext(_Rounds(generate, sampling, on_progress))


class _Rounds:
    """A `Decoder` whose step draws all waiting turns, each as a request with its context for a prompt.

    One call of `generate` has one limit of tokens, and later turns all have their own. So each asks for the largest
    power of two within its limit, and goes on in the next round if that was not enough.
    """

    ranks = 1

    def __init__(self, generate: Generate, sampling: Sampling, on_progress: Callable[[], None]) -> None:
        self._generate = generate
        self._sampling = sampling
        self._on_progress = on_progress
        self._drawn: dict[Turn, Trajectory] = {}

    @property
    def is_idle(self) -> bool:
        return not self._drawn

    def has_room(self) -> bool:
        return True

    def add(self, turn: Turn) -> None:
        self._drawn[turn] = Trajectory(turn.context)

    def step(self) -> list[tuple[Turn, Response]]:
        self._on_progress()
        turns_by_limit = defaultdict(list)
        for turn, drawn in self._drawn.items():
            left = turn.max_tokens - len(drawn.response.ids)
            limit = left if left == self._sampling.max_new_tokens else 2 ** (left.bit_length() - 1)
            turns_by_limit[limit].append(turn)
        for limit, turns in turns_by_limit.items():
            self._draw(turns, limit)

        responses = [(turn, drawn.response) for turn, drawn in self._drawn.items()]
        finished = [(turn, one) for turn, one in responses if not one.truncated or len(one.ids) >= turn.max_tokens]
        for turn, _ in finished:
            del self._drawn[turn]
        return finished

    def release(self, episode: EpisodeId) -> None:
        """No cache is kept."""

    def _draw(self, turns: Sequence[Turn], limit: int) -> None:
        requests = []
        for turn in turns:
            drawn = self._drawn[turn]
            requests.append(Request(drawn.ids, (*turn.key, turn.offset + len(drawn.response.ids))))
        sampling = dataclasses.replace(self._sampling, samples=1, max_new_tokens=limit)
        for index, (response,) in self._generate(requests, sampling, WorkQueue(len(requests))):
            self._drawn[turns[index]] = self._drawn[turns[index]].with_drawn(response)
