"""Prompts in, scored groups out, on all ranks together."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainers.algorithms.base import CannotLearn, Context
from trainers.config.targets import load_target
from trainers.data.prompts import Prompt
from trainers.engines.base import Engine
from trainers.peers import Stop
from trainers.reporting.sink import Example
from trainers.rewards.base import Attempts
from trainers.rewards.scorers import open_scorer
from trainers.rollout.base import Claims, Generate, Request, Response, Sampler, Sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    position: int  # of its prompt in the stream
    prompt: Prompt
    responses: list[Response]
    scores: np.ndarray  # NaN where the reward failed
    failures: list[str]  # why


# From prompts by their positions to their groups, all of them on every rank.
Collect = Callable[[dict[int, Prompt]], list[Group]]


class Rollouts:
    def __init__(self, context: Context, prompts: Sequence[Prompt]) -> None:
        self._context = context
        config = context.config
        self._sampler: Sampler = load_target("rollout._target_", config.rollout._target_)(config, context.device)
        self._reward = open_scorer(config, [prompt.row for prompt in prompts], context.device, context.model.open)

    @contextlib.contextmanager
    def open(self, engine: Engine, sampling: Sampling, stream: int) -> Iterator[Collect]:
        """Sample from the actor as it is now. `stream` is part of every sample's seed."""
        timer = self._context.timer
        with contextlib.ExitStack() as stack:
            with timer("resharding_to_infer"):
                model = stack.enter_context(engine.sampling())
            with timer("rollout"):
                generate = stack.enter_context(self._sampler.serve(model, self._on_progress))
            yield functools.partial(self._collect, generate, sampling, stream)
            with timer("resharding_to_train"):
                stack.close()

    def _collect(self, generate: Generate, sampling: Sampling, stream: int, prompts: dict[int, Prompt]) -> list[Group]:
        peers, timer = self._context.peers, self._context.timer
        positions, results = list(prompts), {}
        requests = [Request(prompts[at].ids, (self._context.config.seed, stream, at)) for at in positions]
        with contextlib.suppress(Stop):  # this rank has heard of it; all agree below
            with timer("rollout"):
                groups = dict(generate(requests, sampling, Claims(len(requests), peers.size, peers.claims())))
            with timer("reward"):
                for index, group in groups.items():
                    results[positions[index]] = group, self._score(prompts[positions[index]], group)
        peers.stop_if_asked()
        results = {at: result for part in peers.gather(results) for at, result in part.items()}
        return [_group(at, prompt, *results[at]) for at, prompt in prompts.items()]

    def text(self, response: Response) -> str:
        ids = response.ids if response.truncated else response.ids[:-1]
        return self._context.model.tokenizer.decode(ids.tolist(), skip_special_tokens=True)

    def example(self, group: Group) -> Example:
        return Example(group.prompt.question, self.text(group.responses[0]), float(group.scores[0]))

    def close(self) -> None:
        self._reward.close()

    def _score(self, prompt: Prompt, responses: list[Response]) -> list[float | str]:
        texts, ids = [self.text(r) for r in responses], [r.ids.tolist() for r in responses]
        self._on_progress()
        with self._context.peers.busy(has_timeout=True):
            return self._reward.score(Attempts(prompt.content, texts, ids, prompt.row.columns))

    def _on_progress(self) -> None:
        self._context.peers.beat()
        if self._context.peers.is_asked_to_stop:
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
    return Group(position, prompt, responses, scores, [r for r in results if isinstance(r, str)])
