"""Prompts in, scored groups out, on all ranks together."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.config.errors import ConfigError
from trainers.config.targets import load_target
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.tokenized.prompts import Prompt
from trainers.distributed.peers import Stop
from trainers.engines.base import ACTOR, Engine
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.hf.saving import as_in_files
from trainers.reporting.base import Example
from trainers.rewards.base import Grade, RewardInput
from trainers.rewards.scorers import Mix, open_scorer
from trainers.rollout.agents.environment import Environment, Episodes
from trainers.rollout.base import Generate, Request, Response, Sampler, Sampling, WeightStream, WorkQueue
from trainers.rollout.builtin import BuiltinSampler
from trainers.rollout.transcript import Transcript


@dataclass(frozen=True)
class Group:
    position: int  # of its prompt in the stream
    prompt: Prompt
    responses: list[Response]
    scores: np.ndarray  # NaN where there is none
    grades: list[Grade]
    tool_calls: int = 0


# From prompts by their positions to their groups, all of them on every rank.
Collect = Callable[[dict[int, Prompt]], list[Group]]


class Rollouts:
    def __init__(self, context: Context, prompts: Sequence[Prompt], chat: ChatFormatter, longest: int) -> None:
        """`prompts` stand for all, when the reward checks its rows."""
        self._context, self._longest = context, longest
        self._shown = ("sampling", 0, 0)  # this rank's finished prompts, of about as many as it will take
        config = context.config
        self._sampler: Sampler = load_target("rollout._target_", config.rollout._target_)(config, context.device)
        self._transcript = Transcript(context.model.tokenizer, context.model.stop_ids)
        self._environment: Environment | None = None
        with contextlib.ExitStack() as opened:
            self._reward = open_scorer(config, prompts, context.device, context.model.open, context.day)
            opened.callback(self._reward.close)
            if config.rollout.environment:
                self._environment = Environment(config, chat, self._transcript, self._on_progress)
                opened.callback(self._environment.close)
            self.close = opened.pop_all().close
        self.scores_are_verdicts = self._reward.gives_verdicts
        self._parts = self._reward.scorers if isinstance(self._reward, Mix) else {}

    def check_policy(self, model: CausalLM) -> None:
        """Refuse a model that the sampler cannot give an environment's replies to. Its weights need not be read yet."""
        if self._environment and isinstance(self._sampler, BuiltinSampler) and not isinstance(model, PackedLM):
            raise ConfigError(
                "rollout.environment needs a model on the fast path. Choose another model, or use rollout=vllm."
            )

    @contextlib.contextmanager
    def open(self, engine: Engine, sampling: Sampling, stream: int) -> Iterator[Collect]:
        """Sample from the actor as it is now. `stream` is part of every sample's seed."""
        timer = self._context.timer
        with contextlib.ExitStack() as stack:
            with timer("resharding_to_infer"):
                model = stack.enter_context(self._actor(engine))
            with timer("resharding_to_infer" if isinstance(model, WeightStream) else "rollout"):
                generate = stack.enter_context(self._sampler.serve(model, self._on_progress))
            yield functools.partial(self._collect, generate, sampling, stream)
            with timer("resharding_to_train"):
                stack.close()

    @contextlib.contextmanager
    def _actor(self, engine: Engine) -> Iterator[Any]:
        if not getattr(self._sampler, "keeps_own_weights", False):
            with engine.sampling() as model:
                yield model
            return
        files, hf_model = self._context.model.files, engine.structure(ACTOR).hf_model
        assert files
        with engine.fetching_weights() as fetch:
            weights = functools.partial(as_in_files, hf_model, fetch)
            yield WeightStream(
                files.folder, self._longest, weights, self._context.peers.busy, self._context.model.overrides
            )

    def _collect(self, generate: Generate, sampling: Sampling, stream: int, prompts: dict[int, Prompt]) -> list[Group]:
        peers, timer = self._context.peers, self._context.timer
        positions, ordered = list(prompts), list(prompts.values())
        episodes = [self._environment.episodes(prompt.row) if self._environment else None for prompt in ordered]
        requests = [
            Request(prompt.ids, (self._context.config.seed, stream, position), own.reply if own else None)
            for position, prompt, own in zip(positions, ordered, episodes, strict=True)
        ]
        queue = WorkQueue(len(requests), peers.size, peers.coordinator.new_shared_counter())
        self._shown = "sampling", 0, queue.share
        pending, results = {}, {}
        with contextlib.suppress(Stop):  # this rank has heard of it; all agree below
            with timer("rollout"):
                for index, responses in generate(requests, sampling, queue):
                    pending[index] = responses, self._begin_scoring(ordered[index], responses, episodes[index])
                    self._shown = "sampling", len(pending), max(len(pending), queue.share)
            with timer("reward"):
                for index, (responses, finish) in pending.items():
                    own = episodes[index]
                    results[index] = responses, finish(), sum(map(own.calls, responses)) if own else 0
        peers.stop_if_asked()
        results = {index: result for part in peers.all_gather_object(results) for index, result in part.items()}
        groups = []
        for index, (position, prompt) in enumerate(prompts.items()):
            responses, grades, calls = results[index]
            groups.append(Group(position, prompt, responses, np.array([one.score for one in grades]), grades, calls))
        return groups

    def text(self, response: Response) -> str:
        return self._transcript.text(response)

    def example(self, group: Group) -> Example:
        return Example(group.prompt.question, self.text(group.responses[0]), float(group.scores[0]))

    def records(self, group: Group, columns: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
        """Yield each response as rollout.dump writes it. `columns` have a further number for each."""
        for index, (response, grade) in enumerate(zip(group.responses, group.grades, strict=True)):
            record = {
                "group": group.position,
                "prompt": group.prompt.content,
                "response": self.text(response),
                "truncated": bool(response.truncated),
                "score": grade.score,
                **{name: float(column[index]) for name, column in columns.items()},
                "parts": grade.parts,
                "extras": grade.extras,
                "failure": grade.failure,
                "row": group.prompt.row.columns,
                "prompt_ids": group.prompt.ids.tolist(),
                "response_ids": response.ids.tolist(),
            }
            if response.is_own is not None:
                record["loss_mask"] = response.is_own.astype(int).tolist()
            yield json.loads(json.dumps(record), parse_constant=lambda _: None)  # JSON has no NaN, at any depth.

    def part_seconds(self) -> dict[str, float]:
        """Return for how long each part of a mix has been at work on this rank so far."""
        return {name: scorer.seconds for name, scorer in self._parts.items()}

    def try_reward(self, prompt: Prompt) -> str:
        """For a preview: how it scores the row's own answer, unless that takes a model's weights."""
        answer = prompt.row.columns.get(self._context.config.data.answer_key)
        label, text = ("an empty response", "") if answer is None else (f"the answer, {answer!r:.80},", str(answer))
        if self._reward.uses_device:
            return ""
        tokenizer = self._context.model.tokenizer
        ids, rendered = tokenizer.encode(text, add_special_tokens=False), tokenizer.decode(prompt.ids.tolist())
        inputs = RewardInput(prompt.content, [text], [ids], prompt.row.columns, rendered, [text], [[text]])
        (grade,) = self._reward.submit(inputs)(self._context.peers.heartbeat)
        verdict = f"gives {grade.score:g}" if grade.has_score else grade.failure or "returned None"
        return f"On {label} the reward {verdict}."

    def _reward_input(self, prompt: Prompt, responses: list[Response]) -> RewardInput:
        decode = self._context.model.tokenizer.decode
        ids = [response.ids.tolist() for response in responses]
        return RewardInput(
            prompt=prompt.content,
            texts=[self.text(response) for response in responses],
            ids=ids,
            columns=prompt.row.columns,
            rendered=decode(prompt.ids.tolist()),
            raw_texts=[decode(one) for one in ids],
            turns=[self._transcript.own_words(response) for response in responses],
            steps=self._context.steps,
        )

    def _begin_scoring(
        self, prompt: Prompt, responses: list[Response], episodes: Episodes | None
    ) -> Callable[[], list[Grade]]:
        """Beside the sampling of other groups, where it can be. Returns what waits for the grades."""
        failures = [episodes.failure(response) if episodes else None for response in responses]
        whole = [response for response, failure in zip(responses, failures, strict=True) if not failure]
        pending = self._reward.submit(self._reward_input(prompt, whole)) if whole else None

        def finish() -> list[Grade]:
            self._on_progress()
            grades = iter(pending(self._on_progress) if pending else ())
            return [Grade(failure=failure, is_dropped=True) if failure else next(grades) for failure in failures]

        return finish

    def _on_progress(self) -> None:
        self._context.peers.heartbeat()
        self._context.progress(*self._shown)
        if self._context.peers.coordinator.is_asked_to_stop:
            raise Stop
