"""Policy gradient with a group baseline. GRPO, DAPO, Dr. GRPO, RLOO, GSPO and CISPO are presets of it.

Unlike the papers, a step that cannot fill its batch trains on what it has.
"""

import logging
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.losses.kl import kl_estimate
from trainers.algorithms.rl.delivery import PlannedSample
from trainers.algorithms.rl.functions import UserAdvantage, advantage_function, describe_function
from trainers.algorithms.rl.mini_batches import drop_too_large, make_mini_batches
from trainers.algorithms.rl.online import OnlineAlgorithm
from trainers.data.pack import Pack
from trainers.engines.base import Engine, Update
from trainers.models.causal_lm import PolicyOutput

log = logging.getLogger(__name__)


class PolicyGradient(OnlineAlgorithm):
    """Each response's advantage is its reward, measured against those of the other responses to its prompt."""

    def __init__(self, context: Context) -> None:
        config = context.config
        self.advantage = advantage_function(config.algo, config.rollout.samples)
        super().__init__(context)
        # Nothing is known of a subclass's loss.
        self._needs_advantage = self.actor_loss.needs_advantage and type(self) is PolicyGradient

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        groups = self.next_groups(engine, step)
        rewards = [self.rewards(group) for group in groups]
        advantages = [self.advantage(group_rewards) for group_rewards in rewards]

        has_advantage = bool(np.any(advantages))
        # A KL term has a gradient of its own, but that only leads back to the start.
        self.has_signal = has_advantage or not self._needs_advantage
        if groups and not has_advantage:
            log.warning(
                "In a step, no prompt had responses whose rewards differ, so there is nothing to learn from it."
            )

        samples = self.samples(step, groups, reward=rewards, advantage=advantages)
        batches = make_mini_batches(self.context, samples, self._may_have_loss)
        self.store_reference_log_probs(engine, batches)
        # The first update meets the weights that sampled, so its own forward pass gives the old log-probs.
        self.store_old_log_probs(engine, batches[1:])
        batches = drop_too_large(self.context, engine, batches)

        for _ in range(self.context.config.algo.epochs_per_rollout):
            for batch in batches:
                yield Update(batch, self.loss)

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actor's loss on a pack with the KL term added, and its metrics."""
        algo = self.context.config.algo
        loss, metrics = super().loss(scores, pack)
        if algo.kl_coef:
            log_ratio = scores.log_probs - pack.values("reference_log_prob")
            kl_loss = (pack.values("weight") * kl_estimate(log_ratio, algo.kl_estimator)).sum()
            loss = loss + algo.kl_coef * kl_loss
            metrics["actor/kl_loss"] = kl_loss
        return loss, metrics

    def plan(self) -> dict[str, str]:
        lines = super().plan()
        if isinstance(self.advantage, UserAdvantage):
            lines["advantage"] = describe_function(str(self.context.config.algo.advantage), self.advantage.function)
        return lines

    def _may_have_loss(self, sample: PlannedSample) -> bool:
        """Return False for a sample whose loss is sure to be zero, which need not be computed."""
        if self._needs_advantage and not self.context.config.algo.kl_coef:
            return bool(sample.values["advantage"])
        return True
