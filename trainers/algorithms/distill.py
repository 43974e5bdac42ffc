"""algo=distill: the student samples, and a frozen teacher scores the same ids.

A token's advantage is the teacher's log-prob less the student's, so the policy gradient lowers the reverse KL.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import SetScores, Term, held_out_metrics, sum_over_ranks
from trainers.algorithms.inference import chunks_of, infer_parts
from trainers.algorithms.next_token import cross_entropy_terms
from trainers.algorithms.rl.delivery import deal_samples
from trainers.algorithms.rl.evaluation import SampledSet
from trainers.algorithms.rl.functions import advantage_function
from trainers.algorithms.rl.mini_batches import drop_too_large, make_mini_batches, plan_episode, store_outputs
from trainers.algorithms.rl.online import OnlineAlgorithm
from trainers.data.pack import Pack
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.causal_lm import PolicyOutput
from trainers.planning.shape import Shape

TEACHER = "teacher"


class Distillation(OnlineAlgorithm):
    """With a reward, each response's advantage within its group is added to those of its tokens."""

    evaluated_with = (TEACHER,)

    def __init__(self, context: Context) -> None:
        config = context.config
        self._advantage = advantage_function(config.algo, config.rollout.samples)
        super().__init__(context)
        self._teacher = self.open_model(context.model.open_language_model, "algo.teacher", str(config.algo.teacher))

    def roles(self) -> dict[str, Role]:
        # Both score at one temperature, so the loss is least where the student equals the teacher.
        build = functools.partial(self.context.model.frozen, self._teacher, self.sampling.temperature, self.longest)
        return super().roles() | {TEACHER: Role(build, trainable=False, is_saved=False)}

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        algo = self.context.config.algo
        groups = self.next_groups(engine, step)
        rewards = [self.rewards(group) for group in groups]
        advantages = [algo.reward_coef * self._advantage(group_rewards) for group_rewards in rewards]
        batches = make_mini_batches(self.context, self.samples(step, groups, reward=rewards, advantage=advantages))

        store_outputs(self.context, engine, batches, role=TEACHER, name="teacher_log_prob", phase="teacher")
        self.store_old_log_probs(engine, batches[1:])
        batches = drop_too_large(self.context, engine, batches)
        for _ in range(algo.epochs_per_rollout):
            for batch in batches:
                yield Update(batch, self.loss)

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        kl = self.actor_loss.old_log_probs(scores, pack) - pack.values("teacher_log_prob")  # [targets]
        loss, metrics = self.actor_loss(scores, pack, advantages=pack.values("advantage") - kl)
        return loss, metrics | {"distill/kl": (pack.values("mean_weight") * kl).sum()}

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if not self.prompts.held_out:
            return {}
        # Only tokens that are drawn from the student's whole distribution give an estimate of the KL.
        sampling = dataclasses.replace(self.sampling, samples=self.context.config.eval.samples, top_p=1.0, top_k=None)
        sets = self.evaluation.sample(engine, sampling)
        self.show_first_response(sets[0].rows)
        metrics = held_out_metrics([self._measure_kl(engine, sampled) for sampled in sets])
        if self.evaluation.grader.has_scores:
            return metrics | super().evaluate(engine)
        self.evaluation.save_unscored(sets)
        return metrics | self.overlong_metrics()

    def plan(self) -> dict[str, str]:
        algo = self.context.config.algo
        lines = super().plan()
        if "reward" in lines:
            lines["reward"] += f", its advantage times {algo.reward_coef:g}" if algo.reward_coef else ", only reported"
        return {"model": lines["model"], "teacher": str(algo.teacher)} | lines

    def fetch(self) -> None:
        super().fetch()
        self._teacher.fetch_weights()

    def sources(self) -> dict[str, Any]:
        return super().sources() | {"teacher_fingerprint": self._teacher.fingerprint()}

    def other_shapes(self) -> dict[str, Shape]:
        shape = self._teacher.shape()
        return {TEACHER: shape} if shape else {}

    def why_no_gradient(self) -> str:
        if self.collector.rows_finished == 0:
            return super().why_no_gradient()
        return "The teacher gave every token the student's own probability. Give another model as algo.teacher."

    def _measure_kl(self, engine: Engine, sampled: SampledSet) -> SetScores:
        """Return the student's log-probs less the teacher's, over the tokens of each row's responses."""
        planned = []
        for row, group in enumerate(sampled.rows):
            for index in range(len(group.episodes)):
                planned += plan_episode(group, index, values={"row": row})
        parts = deal_samples(self.context.peers, chunks_of(self.context, planned))

        terms = []
        for term in cross_entropy_terms(infer_parts(self.context, engine, ACTOR, parts)):
            terms.append(Term(term.row, "kl", -term.total, term.weight))
        for term in cross_entropy_terms(infer_parts(self.context, engine, TEACHER, parts)):
            terms.append(Term(term.row, "kl", term.total, weight=0))  # Its tokens are counted already.
        return SetScores(sampled, sum_over_ranks(self.context, terms, len(sampled.rows)))
