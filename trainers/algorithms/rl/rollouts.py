"""Prompts in, graded groups out, on all ranks together."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.rl.grading import Grader
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.prompts import PromptData
from trainers.config.errors import ConfigError, Diverged
from trainers.config.targets import load_target
from trainers.data.tokenized.prompts import Prompt
from trainers.distributed.peers import Stop
from trainers.engines.base import ACTOR, Engine
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.hf.saving import as_in_files
from trainers.reporting.base import Example
from trainers.rewards.base import Grade
from trainers.rollout.agents.environment import Environment
from trainers.rollout.base import Generate, Request, Response, Sampler, Sampling, WeightStream, WorkQueue
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.transcript import Transcript

# One of these is part of every sample's seed, so that evaluating never changes what training draws.
TRAIN_STREAM = 0
EVAL_STREAM = 1

# It takes prompts by their positions in the stream, and returns all of their groups on every rank.
Collect = Callable[[Mapping[int, Prompt]], list[Group]]

# A group as it travels between ranks, which all have its prompt: the responses, the grades, and the calls of tools.
_Graded = tuple[list[Response], list[Grade], int]


class Rollouts:
    """The sampler, the environment and the reward of a run."""

    def __init__(self, context: Context, prompts: PromptData, max_length: int) -> None:
        config = context.config
        self._context = context
        self._max_length = max_length
        self._finished_prompts = 0  # These two are this rank's, and only for the progress bar.
        self._expected_prompts = 0

        self._sampler: Sampler = load_target("rollout._target_", config.rollout._target_)(config, context.device)
        self.transcript = Transcript(context.model.tokenizer, context.model.stop_ids)
        self._environment: Environment | None = None
        with contextlib.ExitStack() as stack:
            self.grader = Grader(context, prompts.representatives(), self.transcript)
            stack.callback(self.grader.close)
            if config.rollout.environment:
                self._environment = Environment(config, prompts.chat, self.transcript, self._on_progress)
                stack.callback(self._environment.close)
            self._resources = stack.pop_all()

    def check_policy(self, model: CausalLM) -> None:
        """Refuse a model that the sampler cannot give an environment's replies to. It needs no weights yet."""
        if self._environment and isinstance(self._sampler, BuiltinSampler) and not isinstance(model, PackedLM):
            raise ConfigError(
                "rollout.environment needs a model on the fast path. Choose another model, or use rollout=vllm."
            )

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

    def example(self, group: Group) -> Example:
        """Return the group's first response, to be shown."""
        return Example(group.prompt.question, self.transcript.text(group.responses[0]), group.grades[0].score)

    def close(self) -> None:
        self._resources.close()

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
        self, generate: Generate, sampling: Sampling, stream: int, prompts: Mapping[int, Prompt]
    ) -> list[Group]:
        peers = self._context.peers
        local_results: dict[int, _Graded] = {}
        with contextlib.suppress(Stop):  # Only this rank may have heard of it. All agree on the next line.
            local_results = self._sample_and_grade(generate, sampling, stream, prompts)
        peers.stop_if_asked()

        results: dict[int, _Graded] = {}
        for ranks_results in peers.all_gather_object(local_results):
            results |= ranks_results
        return [Group(position, prompt, *results[position]) for position, prompt in prompts.items()]

    def _sample_and_grade(
        self, generate: Generate, sampling: Sampling, stream: int, prompts: Mapping[int, Prompt]
    ) -> dict[int, _Graded]:
        """Return the groups that this rank took from the shared queue, by their positions."""
        context = self._context
        positions = list(prompts)
        episodes = {}
        requests = []
        for position, prompt in prompts.items():
            if self._environment:
                episodes[position] = self._environment.episodes(prompt.row)
            reply = episodes[position].reply if self._environment else None
            requests.append(Request(prompt.ids, key=(context.config.seed, stream, position), reply=reply))
        queue = WorkQueue(len(requests), context.peers.size, context.peers.coordinator.new_shared_counter())
        self._finished_prompts = 0
        self._expected_prompts = queue.share

        pending = []
        with context.timer("rollout"):
            for index, responses in generate(requests, sampling, queue):
                position = positions[index]
                wait = self.grader.submit(prompts[position], responses, episodes.get(position), self._on_progress)
                pending.append((position, responses, wait))
                self._finished_prompts += 1

        results = {}
        with context.timer("reward"):
            for position, responses, wait in pending:
                tool_calls = sum(map(episodes[position].calls, responses)) if self._environment else 0
                results[position] = (responses, wait(), tool_calls)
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
        if any(np.isnan(response.log_probs).any() for response in group.responses):
            raise Diverged("The model's probabilities are not finite.")
