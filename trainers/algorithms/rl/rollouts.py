"""Prompts in, graded groups out, on all ranks together."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.rl.delivery import Graded, share_groups
from trainers.algorithms.rl.grading import Grader
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.prompts import PromptData
from trainers.algorithms.rl.unfinished import Unfinished
from trainers.config.errors import ConfigError, Diverged
from trainers.config.reward_mix import held_out_reward
from trainers.config.targets import load_target
from trainers.data.images.decoding import pictures_of
from trainers.data.tokenized.prompts import Prompt
from trainers.distributed.peers import Stop
from trainers.engines.base import ACTOR, Engine
from trainers.models.hf.saving import as_in_files
from trainers.reporting.base import Example
from trainers.rewards.base import Grade
from trainers.rollout.agents.loading import EpisodeCode
from trainers.rollout.agents.player import Player
from trainers.rollout.agents.runner import EpisodeRunner, Task
from trainers.rollout.base import Generate, Sampler, Sampling, WeightStream, WorkQueue
from trainers.rollout.episode import Episode
from trainers.rollout.transcript import Transcript

# One of these is part of every sample's seed, so that evaluating never changes what training draws.
TRAIN_STREAM = 0
EVAL_STREAM = 1


class Collect(Protocol):
    def __call__(
        self, prompts: Mapping[int, Prompt], begun: Unfinished = ..., step_tokens: int | None = ...
    ) -> list[Group]:
        """Return, on every rank, the group of each prompt. Prompts are keyed by their positions in the stream.

        Those in `begun` go on from their episodes. With `step_tokens`, groups may come back unfinished.
        """


class Rollouts:
    """The sampler, the episodes and the reward of a run."""

    def __init__(self, context: Context, prompts: PromptData, code: EpisodeCode | None, max_length: int) -> None:
        config = context.config
        self._context = context
        self._max_length = max_length
        self._finished_prompts = 0  # These two are this rank's, and only for the progress bar.
        self._expected_prompts = 0

        self._sampler: Sampler = load_target("rollout._target_", config.rollout._target_)(config, context.device)
        self.transcript = Transcript(context.model.tokenizer, context.model.stop_ids)
        representatives = prompts.representatives()
        self.player = Player(config.rollout, self.transcript)
        if code:
            code.check_rows(representatives + prompts.held_out)
            self.player = code.player(prompts.chat, self.transcript, context.model, prompts.max_length)
            self._refuse_embedded_rows(prompts.train[0])
        self.grader, self.held_out_grader = self._open_graders(representatives, prompts.held_out, code)
        self._runner = EpisodeRunner(self.player, max_length, self._on_progress)

    @contextlib.contextmanager
    def open(self, engine: Engine, sampling: Sampling, stream: int) -> Iterator[Collect]:
        """Give a function that samples from the actor as it is now, and that may be called for several rounds."""
        timer = self._context.timer
        with contextlib.ExitStack() as stack:
            with timer("resharding_to_infer"):
                actor = stack.enter_context(self._actor(engine))
            with timer("resharding_to_infer" if isinstance(actor, WeightStream) else "rollout"):
                generate = stack.enter_context(self._sampler.serve(actor, self._on_progress))
            yield functools.partial(self._collect, generate, sampling, stream)
            with timer("resharding_to_train"):
                stack.close()

    def example(self, group: Group, index: int = 0) -> Example:
        """Return one of the group's episodes, to be shown. Only its holder can."""
        episode = group.whole_episodes[index]
        question = episode.prompt[-1]["content"] if episode.prompt else group.prompt.question
        score = group.grades[index].score if self.grader.expects_scores or group.grades[index].has_score else None
        example = Example(question, self.transcript.text(episode.last.response), score)
        if episode.messages:
            example = Example.of_messages(question, episode.messages, score)
        return dataclasses.replace(example, pictures=pictures_of(group.prompt.images))

    def close(self) -> None:
        for grader in {self.grader, self.held_out_grader}:
            grader.close()
        self._runner.close()

    def _open_graders(
        self, train: list[Prompt], held_out: list[Prompt], code: EpisodeCode | None
    ) -> tuple[Grader, Grader]:
        """Return the graders of training and of evaluation. Each reward need fit only the rows that it scores."""
        config = self._context.config
        own_reward = held_out_reward(config)
        if not (own_reward and held_out):
            grader = Grader(self._context, train + held_out, self.transcript, code)
            return grader, grader
        with contextlib.ExitStack() as on_error:
            own_grader = Grader(self._context, held_out, self.transcript, code, own_reward)
            on_error.callback(own_grader.close)
            is_trained = config.command != "evaluate"
            grader = Grader(self._context, train, self.transcript, code) if is_trained else own_grader
            on_error.pop_all()
        return grader, own_grader

    def _refuse_embedded_rows(self, prompt: Prompt) -> None:
        """TRL needs no data where an environment sets the task. Here it would be added to the default one."""
        if self._context.config.data.source != "arithmetic":
            return
        ids, _ = self.player.preview(prompt)
        if not np.array_equal(ids, prompt.ids):
            raise ConfigError(
                "rollout.environment sets a task of its own, and the data is the embedded arithmetic. Give rows with "
                'data=file data.train=FILE. They need no prompt: {"id": 1}, {"id": 2} and so on will do.'
            )

    @contextlib.contextmanager
    def _actor(self, engine: Engine) -> Iterator[Any]:
        """Give the whole model, or a stream of its weights to a sampler that keeps its own."""
        if not getattr(self._sampler, "keeps_own_weights", False):
            with engine.sampling() as model:
                yield model
            return
        source = self._context.model
        assert source.files
        hf_model = engine.structure(ACTOR).hf_model
        with engine.fetching_weights() as fetch:
            yield WeightStream(
                folder=source.files.folder,
                longest=self._max_length,
                weights=functools.partial(as_in_files, hf_model, fetch),
                busy=self._context.peers.busy,
                overrides=source.overrides,
            )

    def _collect(
        self,
        generate: Generate,
        sampling: Sampling,
        stream: int,
        prompts: Mapping[int, Prompt],
        begun: Unfinished | None = None,
        step_tokens: int | None = None,
    ) -> list[Group]:
        peers = self._context.peers
        seed = self._context.config.seed
        begun = begun or {}
        tasks = {
            position: Task(prompt, (seed, stream, position), begun[position].episodes if position in begun else None)
            for position, prompt in prompts.items()
        }
        queue = self._queue([begun[position].holder if position in begun else None for position in prompts])
        grader = self.held_out_grader if stream == EVAL_STREAM else self.grader
        own: dict[int, Graded] = {}
        with contextlib.suppress(Stop):  # Only this rank may have heard of it. All agree on the next line.
            own = self._sample_and_grade(generate, sampling, grader, tasks, queue, step_tokens)
        peers.stop_if_asked()
        return share_groups(peers, prompts, own)

    def _queue(self, holders: Sequence[int | None]) -> WorkQueue:
        """Return a queue that gives this rank the tasks that it holds, and then shares out those that none does."""
        peers = self._context.peers
        held = [index for index, holder in enumerate(holders) if holder == peers.rank]
        free = [index for index, holder in enumerate(holders) if holder is None]
        next_number = peers.coordinator.new_shared_counter()

        def next_index() -> int:
            if held:
                return held.pop(0)
            number = next_number()
            return free[number] if number < len(free) else len(holders)

        return WorkQueue(len(holders), peers.size, next_index)

    def _sample_and_grade(
        self,
        generate: Generate,
        sampling: Sampling,
        grader: Grader,
        tasks: Mapping[int, Task],
        queue: WorkQueue,
        step_tokens: int | None,
    ) -> dict[int, Graded]:
        """Return the groups that this rank took from the queue, by their positions."""
        context = self._context
        positions = list(tasks)
        self._finished_prompts = 0
        self._expected_prompts = queue.share

        pending: list[tuple[int, list[Episode], Callable[[], list[Grade]]]] = []
        with context.timer("rollout"):
            for index, episodes in self._runner.run(generate, list(tasks.values()), sampling, queue, step_tokens):
                position = positions[index]
                wait: Callable[[], list[Grade]] = list  # An unfinished group has no grades.
                if all(episode.is_finished for episode in episodes):
                    wait = grader.submit(tasks[position].prompt, episodes, self._on_progress)
                pending.append((position, episodes, wait))
                self._finished_prompts += 1

        results = {}
        with context.timer("reward"):
            for position, episodes, wait in pending:
                results[position] = (episodes, wait())
                self.player.discard(episodes)
        return results

    def _on_progress(self) -> None:
        context = self._context
        context.peers.heartbeat()
        context.progress("sampling", self._finished_prompts, max(self._finished_prompts, self._expected_prompts))
        if context.peers.coordinator.is_asked_to_stop:
            raise Stop


def require_finite(groups: list[Group]) -> None:
    """Raise Diverged for log-probs that are NaN. A sampler draws some token even so, and the reward would score it."""
    for group in groups:
        if not all(episode.is_finite for episode in group.episodes):
            raise Diverged("The model's probabilities are not finite.")
