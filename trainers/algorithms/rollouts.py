"""Prompts in, scored groups out, on all ranks together."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.config.errors import CannotLearn
from trainers.config.targets import load_target
from trainers.data.chat import Chat
from trainers.data.prompts import Prompt
from trainers.engines.base import ACTOR, Engine
from trainers.models.saving import as_in_files
from trainers.ranks.peers import Stop
from trainers.reporting.base import Example
from trainers.rewards.base import Attempts, Score
from trainers.rewards.scorers import open_scorer
from trainers.rollout.base import Claims, Generate, Lent, Request, Response, Sampler, Sampling
from trainers.rollout.environment import Environment

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    position: int  # of its prompt in the stream
    prompt: Prompt
    responses: list[Response]
    scores: np.ndarray  # NaN where the reward failed
    failures: list[str]  # why
    parts: list[dict[str, float]] = field(default_factory=list)  # of the scores that have any


# From prompts by their positions to their groups, all of them on every rank.
Collect = Callable[[dict[int, Prompt]], list[Group]]


class Rollouts:
    def __init__(self, context: Context, prompts: Sequence[Prompt], chat: Chat, longest: int) -> None:
        """`prompts` stand for all, when the reward checks its rows."""
        self._context, self._longest = context, longest
        self._shown = ("sampling", 0, 0)  # this rank's finished prompts, of about as many as it will take
        config = context.config
        self._sampler: Sampler = load_target("rollout._target_", config.rollout._target_)(config, context.device)
        self._reward = open_scorer(config, [prompt.row for prompt in prompts], context.device, context.model.open)
        self.scores_are_verdicts = self._reward.gives_verdicts
        self._environment = Environment(config.rollout, chat) if config.rollout.environment else None
        # One thread for the whole run: a reward's process ends with the thread that has started it.
        self._beside = ThreadPoolExecutor(1)

    @contextlib.contextmanager
    def open(self, engine: Engine, sampling: Sampling, stream: int) -> Iterator[Collect]:
        """Sample from the actor as it is now. `stream` is part of every sample's seed."""
        timer = self._context.timer
        with contextlib.ExitStack() as stack:
            with timer("resharding_to_infer"):
                model = stack.enter_context(self._actor(engine))
            with timer("resharding_to_infer" if isinstance(model, Lent) else "rollout"):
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
        files, stock = self._context.model.files, engine.structure(ACTOR).stock
        assert files
        with engine.lending() as fetch:
            yield Lent(files.folder, self._longest, lambda: as_in_files(stock, fetch), self._context.peers.busy)

    def _collect(self, generate: Generate, sampling: Sampling, stream: int, prompts: dict[int, Prompt]) -> list[Group]:
        peers, timer = self._context.peers, self._context.timer
        positions, results, pending = list(prompts), {}, {}
        requests = [self._request(prompts[at], stream, at) for at in positions]
        claims = Claims(len(requests), peers.size, peers.roster.claims())
        self._shown = "sampling", 0, claims.share
        with contextlib.suppress(Stop):  # this rank has heard of it; all agree below
            with timer("rollout"):
                for index, group in generate(requests, sampling, claims):
                    pending[positions[index]] = group, self._begin_scoring(prompts[positions[index]], group)
                    self._shown = "sampling", len(pending), max(len(pending), claims.share)
            with timer("reward"):
                results = {at: (group, finish()) for at, (group, finish) in pending.items()}
        peers.stop_if_asked()
        results = {at: result for part in peers.gather(results) for at, result in part.items()}
        return [_group(at, prompt, *results[at]) for at, prompt in prompts.items()]

    def text(self, response: Response) -> str:
        ids = response.ids[:-1] if response.ids[-1] in self._context.model.stop_ids else response.ids
        return self._context.model.tokenizer.decode(ids.tolist(), skip_special_tokens=True)

    def example(self, group: Group) -> Example:
        return Example(group.prompt.question, self.text(group.responses[0]), float(group.scores[0]))

    def try_reward(self, prompt: Prompt) -> str:
        """For a preview: how it scores the row's own answer, unless that takes a model's weights."""
        answer = prompt.row.columns.get(self._context.config.data.answer_key)
        label, text = ("an empty response", "") if answer is None else (f"the answer, {answer!r:.80},", str(answer))
        if self._reward.uses_device:
            return ""
        ids = self._context.model.tokenizer.encode(text, add_special_tokens=False)
        (score,) = self._reward.score(self._attempts(prompt, [text], [ids]))
        return f"On {label} the reward " + (f"{score}." if isinstance(score, str) else f"gives {score:g}.")

    def close(self) -> None:
        self._beside.shutdown(wait=False, cancel_futures=True)
        self._reward.close()

    def _request(self, prompt: Prompt, stream: int, position: int) -> Request:
        reply = self._environment.for_row(prompt.row) if self._environment else None
        return Request(prompt.ids, (self._context.config.seed, stream, position), reply)

    def _attempts(self, prompt: Prompt, texts: list[str], ids: list[list[int]]) -> Attempts:
        decode = self._context.model.tokenizer.decode
        rendered, raw_texts = decode(prompt.ids.tolist()), [*map(decode, ids)]
        return Attempts(prompt.content, texts, ids, prompt.row.columns, rendered, raw_texts, self._context.steps)

    def _begin_scoring(self, prompt: Prompt, responses: list[Response]) -> Callable[[], list[float | str]]:
        """Beside the sampling of other groups, where it can be. Returns what waits for the scores."""
        attempts = self._attempts(prompt, [self.text(r) for r in responses], [r.ids.tolist() for r in responses])
        future = None if self._reward.uses_device else self._beside.submit(self._reward.score, attempts)

        def finish() -> list[float | str]:
            self._on_progress()
            while future and not wait([future], timeout=0.1).done:
                self._on_progress()  # it has a timeout of its own
            return future.result() if future else self._reward.score(attempts)

        return finish

    def _on_progress(self) -> None:
        self._context.peers.beat()
        self._context.progress(*self._shown)
        if self._context.peers.roster.is_asked_to_stop:
            raise Stop


def count_failures(groups: Sequence[Group]) -> int:
    """Tell the user of responses that the reward failed on, and stop if it failed on all."""
    failed = [group for group in groups if group.failures]
    if not failed:
        return 0
    count, total = sum(len(group.failures) for group in failed), sum(len(group.scores) for group in groups)
    cause = f"On {failed[0].prompt.row.origin}, it {failed[0].failures[0]}."
    if count == total:
        raise CannotLearn(f"The reward failed on all {total} responses. {cause}")
    log.warning(f"The reward failed on {count} of {total} responses, which are left out. {cause}")
    return count


def _group(position: int, prompt: Prompt, responses: list[Response], results: list[float | str]) -> Group:
    scores = np.array([np.nan if isinstance(result, str) else result for result in results])
    failures = [result for result in results if isinstance(result, str)]
    return Group(position, prompt, responses, scores, failures, [r.parts for r in results if isinstance(r, Score)])
