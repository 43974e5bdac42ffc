"""Runs episodes beside decoding.

Each episode is a coroutine, which awaits the model's turns and its tools. One thread takes turns between a step of the
decoder and the event loop. So the device decodes while tools work, and nothing needs a lock.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainers.data.images.image import Images
from trainers.rollout.base import Decoder, EpisodeId, Response, Turn, WorkQueue
from trainers.rollout.episode import Episode

IDLE_SECONDS = 0.05  # With nothing to decode, progress is still reported this often.
# A tool's result passes through several futures before it becomes a turn, and each takes a round of the loop.
LOOP_ROUNDS = 8


@dataclass(frozen=True)
class Policy:
    """The model, as one episode sees it."""

    key: tuple[int, ...]  # The episode's only source of randomness.
    episode: EpisodeId
    submit: Callable[[Turn], Awaitable[Response]]
    images: Images = ()  # of its prompt

    async def draw(self, context: np.ndarray, max_tokens: int, offset: int, stream: Sequence[int] = ()) -> Response:
        """Return the tokens after `context`. `stream` tells apart the responses of an episode that has several."""
        return await self.submit(Turn(self.episode, context, max_tokens, (*self.key, *stream), offset, self.images))


@dataclass(frozen=True)
class GroupJob:
    """The episodes of one prompt that are still to be played, by the index of their sample."""

    key: tuple[int, ...]
    plays: Mapping[int, Callable[[Policy], Awaitable[Episode]]]
    images: Images = ()


class Driver:
    """Plays the groups that this rank takes from the queue."""

    def __init__(self, loop: asyncio.AbstractEventLoop, decoder: Decoder, max_episodes: int, has_io: bool) -> None:
        """No group is begun while `max_episodes` are open. Without `has_io`, they wait for nothing but the model."""
        self._loop = loop
        self._decoder = decoder
        self._max_episodes = max_episodes
        self._has_io = has_io
        self._turns: dict[Turn, asyncio.Future[Response]] = {}
        self._groups: dict[int, dict[int, asyncio.Task[Episode]]] = {}  # By unfinished job, and then by sample.
        self._open_episodes = 0
        self._has_news = asyncio.Event()  # A turn has been added, or an episode has ended.

    def run(self, jobs: Sequence[GroupJob], queue: WorkQueue) -> Iterator[tuple[int, dict[int, Episode]]]:
        """Yield each job's index and episodes, as they finish."""
        queue.share *= self._decoder.ranks
        try:
            while True:
                self._open_groups(jobs, queue)
                if not self._groups:
                    return
                finished_turns = self._decoder.step()
                for turn, response in finished_turns:
                    waiter = self._turns.pop(turn)
                    if not waiter.cancelled():
                        waiter.set_result(response)
                if finished_turns or self._has_io or self._decoder.is_idle:
                    self._loop.run_until_complete(self._let_episodes_run(may_wait=self._decoder.is_idle))
                    yield from self._finished_groups()
        finally:
            self._cancel_all()

    def _open_groups(self, jobs: Sequence[GroupJob], queue: WorkQueue) -> None:
        while not self._groups or (self._open_episodes < self._max_episodes and self._decoder.has_room()):
            index = queue.take(len(self._groups))
            if index is None:
                return
            job = jobs[index]
            self._groups[index] = {}
            for sample, play in job.plays.items():
                policy = Policy((*job.key, sample), (index, sample), self._draw, job.images)
                self._groups[index][sample] = self._loop.create_task(self._play(play, policy))
            self._open_episodes += len(job.plays)
            self._loop.run_until_complete(asyncio.sleep(0))  # Their first turns count against the decoder's room.

    async def _play(self, play: Callable[[Policy], Awaitable[Episode]], policy: Policy) -> Episode:
        try:
            return await play(policy)
        finally:
            self._decoder.release(policy.episode)
            self._open_episodes -= 1
            self._has_news.set()

    def _draw(self, turn: Turn) -> Awaitable[Response]:
        self._turns[turn] = self._loop.create_future()
        self._decoder.add(turn)
        self._has_news.set()
        return self._turns[turn]

    async def _let_episodes_run(self, may_wait: bool) -> None:
        if may_wait:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), IDLE_SECONDS)
        for _ in range(LOOP_ROUNDS):
            await asyncio.sleep(0)

    def _finished_groups(self) -> Iterator[tuple[int, dict[int, Episode]]]:
        if not self._has_news.is_set():
            return
        self._has_news.clear()
        for index, tasks in list(self._groups.items()):
            if all(task.done() for task in tasks.values()):
                del self._groups[index]
                yield index, {sample: task.result() for sample, task in tasks.items()}

    def _cancel_all(self) -> None:
        tasks = [task for group in self._groups.values() for task in group.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
