"""The evaluation of an algorithm that samples: responses to each held-out set, scored and saved."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import HeldOutSet, Mean, SetScores, held_out_metrics
from trainers.algorithms.rl import statistics
from trainers.algorithms.rl.delivery import send_to_first
from trainers.algorithms.rl.failures import check_failures
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.rollouts import EVAL_STREAM, Rollouts, require_finite
from trainers.algorithms.rl.statistics import ScoreRange
from trainers.config.reward_mix import held_out_reward
from trainers.config.secrets.scrubbing import scrub
from trainers.data.images.decoding import pictures_of
from trainers.data.tokenized.prompts import Prompt
from trainers.engines.base import Engine
from trainers.reporting import held_out_responses
from trainers.rollout.base import Sampling

SampledSet = HeldOutSet[Group]


@dataclasses.dataclass(frozen=True)
class _Judged:
    """One set's responses, as its metrics count them."""

    sampled: SampledSet
    score_range: ScoreRange | None = None  # It is None where figures of the scores would mean nothing.
    verdicts: np.ndarray | None = None  # [rows, samples], if the reward tells what is right


class Evaluation:
    """Each set is sampled and judged as it would be alone, so adding one changes no figure of another."""

    def __init__(self, context: Context, sets: Sequence[HeldOutSet[Prompt]], rollouts: Rollouts) -> None:
        self._context = context
        self._sets = sets
        self._rollouts = rollouts
        self._own_reward = held_out_reward(context.config)
        self.grader = rollouts.held_out_grader

    def sample(self, engine: Engine, sampling: Sampling) -> list[SampledSet]:
        """Return the graded groups of each set. Their positions count on from one set to the next."""
        positions = itertools.count()
        sampled = []
        with self._rollouts.open(engine, sampling, EVAL_STREAM) as collect:
            for held_out in self._sets:
                groups = collect(dict(enumerate(held_out.rows)))
                require_finite(groups)
                groups = [dataclasses.replace(group, position=next(positions)) for group in groups]
                sampled.append(HeldOutSet(held_out.name, groups, held_out.values))
        return sampled

    def score(self, sets: Sequence[SampledSet], of_training: ScoreRange) -> dict[str, float]:
        """Save the responses, and return their metrics. This raises CannotLearn if too many have no score."""
        judged = [self._judge(sampled, of_training) for sampled in sets]
        self._save(judged)  # It comes first, since the file shows what has failed.
        reward = self._own_reward or self._context.config.reward
        for sampled in sets:
            check_failures(sampled.rows, reward.max_failed, [], self.grader.expects_scores)
        return held_out_metrics([self._row_scores(one) for one in judged])

    def save_unscored(self, sets: Sequence[SampledSet]) -> None:
        """Save the responses of a run that has no reward."""
        self._save([_Judged(sampled) for sampled in sets])

    def _judge(self, sampled: SampledSet, of_training: ScoreRange) -> _Judged:
        groups = sampled.rows
        if not self.grader.has_scored(groups):
            return _Judged(sampled)
        earlier = ScoreRange() if self._own_reward else of_training
        score_range = earlier.including(groups)
        scores_are_verdicts = self.grader.gives_verdicts and score_range.is_binary
        verdicts = statistics.verdicts(groups, scores_are_verdicts, self._context.config.eval.pass_score)
        return _Judged(sampled, score_range, verdicts)

    def _row_scores(self, judged: _Judged) -> SetScores:
        groups = judged.sampled.rows
        means = {}
        counts = {}
        if judged.score_range:
            means = statistics.held_out_means(groups, judged.score_range, judged.verdicts)
            counts["failures"] = np.array([np.isnan(group.scores).sum() for group in groups])
        if self._context.config.rollout.has_turns:
            means["tool_use"] = Mean.of_rows([statistics.tool_use([group]) for group in groups])
        return SetScores(judged.sampled, means, counts)

    def _save(self, sets: Sequence[_Judged]) -> None:
        """Each rank sends the texts of its own groups, to the first alone."""
        context = self._context
        groups = [group for judged in sets for group in judged.sampled.rows]
        texts = send_to_first(context.peers, groups, self._texts)
        if context.peers.is_main_process:
            step, _ = context.steps
            with context.peers.busy():
                held_out_responses.write(context.folder, step, _records(sets, texts))

    def _texts(self, group: Group) -> list[dict[str, Any]]:
        """Return, for each response, the fields that only the group's holder has."""
        texts: list[dict[str, Any]] = []
        for episode, grade in zip(group.whole_episodes, group.grades, strict=True):
            fields: dict[str, Any] = {
                "prompt": episode.prompt or group.prompt.content,
                "response": self._rollouts.transcript.text(episode.last.response),
                "extras": grade.extras,
            }
            texts.append(fields | {"messages": episode.messages} if episode.messages else fields)
        if group.prompt.images:
            texts[0]["pictures"] = pictures_of(group.prompt.images)
        return texts


def _records(sets: Sequence[_Judged], texts: Sequence[list[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """Yield a record for each response. `texts` are by the groups' positions."""
    for judged in sets:
        sampled = judged.sampled
        for index, group in enumerate(sampled.rows):
            rewards = judged.score_range.counted(group) if judged.score_range else group.scores
            for sample, grade in enumerate(group.grades):
                yield {
                    "set": sampled.name,
                    "index": index,
                    "sample": sample,
                    **({"by": sampled.values[index]} if sampled.values else {}),
                    **texts[group.position][sample],
                    "truncated": group.episodes[sample].is_truncated,
                    "reward": float(rewards[sample]),
                    "score": grade.score,
                    "correct": None if judged.verdicts is None else bool(judged.verdicts[index, sample]),
                    "parts": grade.parts,
                    "failure": grade.failure and scrub(grade.failure),
                    "row": group.prompt.row.columns,
                }
