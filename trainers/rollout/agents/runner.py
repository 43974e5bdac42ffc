"""From prompts to their episodes, under any sampler and any player."""

import asyncio
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trainers.data.tokenized.prompts import Prompt
from trainers.rollout.agents.player import Play, Player
from trainers.rollout.base import Demand, Generate, Request, Sampling, WorkQueue
from trainers.rollout.decoders import open_decoder
from trainers.rollout.driver import Driver, GroupJob, Policy
from trainers.rollout.episode import Episode, Trajectory


@dataclass(frozen=True)
class Task:
    """A prompt to play a group of episodes for."""

    prompt: Prompt
    key: tuple[int, ...]  # With a sample's index, this is the only source of its randomness.
    begun: list[Episode] | None = None  # What earlier steps have made of it. It may be empty if another rank goes on.


class EpisodeRunner:
    """Owns the event loop in which a rank's episodes run."""

    def __init__(self, player: Player, longest: int, on_progress: Callable[[], None]) -> None:
        """No sequence has more than `longest` tokens."""
        self._player = player
        self._longest = longest
        self._on_progress = on_progress
        self._longest_made_prompt = 0  # Of those that an environment or an agent has made so far.
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(
        self, generate: Generate, tasks: Sequence[Task], sampling: Sampling, queue: WorkQueue, step_tokens: int | None
    ) -> Iterator[tuple[int, list[Episode]]]:
        """Yield the index and the episodes of each task that this rank takes from the queue, as they finish."""
        has_begun = any(task.begun is not None for task in tasks)
        if self._player.host or self._player.config.stop or step_tokens or has_begun:
            yield from self._run_in_turns(generate, tasks, sampling, queue, step_tokens)
            return
        requests = [Request(task.prompt.ids, task.key, images=task.prompt.images) for task in tasks]
        for index, responses in generate(requests, sampling, queue):
            yield index, [Episode([Trajectory(tasks[index].prompt.ids, response)]) for response in responses]

    def close(self) -> None:
        if self._loop:
            self._loop.run_until_complete(self._player.close())
            self._loop.close()

    def _run_in_turns(
        self, generate: Generate, tasks: Sequence[Task], sampling: Sampling, queue: WorkQueue, step_tokens: int | None
    ) -> Iterator[tuple[int, list[Episode]]]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.run_until_complete(self._player.start())
        groups = [task.begun or [Episode.new(task.prompt.ids) for _ in range(sampling.samples)] for task in tasks]
        jobs = [self._job(task, episodes, step_tokens) for task, episodes in zip(tasks, groups, strict=True)]

        lengths = sorted((max(len(task.prompt.ids), self._longest_made_prompt) for task in tasks), reverse=True)
        begun_tokens = sum(episode.length for episodes in groups for episode in episodes if not episode.is_finished)
        demand = Demand(lengths[: queue.share], queue.share, self._longest, step_tokens, begun_tokens)
        with open_decoder(generate, sampling, demand, self._on_progress) as decoder:
            driver = Driver(self._loop, decoder, self._player.config.max_sequences, has_io=bool(self._player.host))
            for index, played in driver.run(jobs, queue):
                for episode in played.values():
                    if episode.prompt:
                        self._longest_made_prompt = max(self._longest_made_prompt, len(episode.last.prompt_ids))
                yield index, [played.get(sample, episode) for sample, episode in enumerate(groups[index])]

    def _job(self, task: Task, episodes: list[Episode], step_tokens: int | None) -> GroupJob:
        async def play(episode: Episode, policy: Policy) -> Episode:
            own_copy = copy.deepcopy(episode) if task.begun else episode  # The step may yet be cut short, and saved.
            return await self._player.play(Play(task.prompt, own_copy, policy), step_tokens)

        unfinished = {sample: episode for sample, episode in enumerate(episodes) if not episode.is_finished}
        plays = {sample: functools.partial(play, episode) for sample, episode in unfinished.items()}
        return GroupJob(task.key, plays, task.prompt.images)
