"""Policy gradient with a group baseline. GRPO, DAPO, Dr. GRPO, RLOO and GSPO are presets of it.

Unlike the papers, a step that cannot fill its batch trains on what it has.
"""

import logging
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from trainers.algorithms.losses import kl_estimate
from trainers.algorithms.rl.advantages import group_advantages
from trainers.algorithms.rl.clipped import ClippedPolicy
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.engines.base import Engine, Update
from trainers.models.causal_lm import PolicyOutput

log = logging.getLogger(__name__)


class PolicyGradient(ClippedPolicy):
    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        algo = self.context.config.algo
        groups = self.next_groups(engine, step)
        rewards = [self.rewards(group) for group in groups]
        advantages = [group_advantages(reward, algo.scale_advantages, algo.baseline) for reward in rewards]
        # A KL term has a gradient of its own, which only leads back to the start.
        self.has_signal = bool(np.any(advantages)) or type(self) is not PolicyGradient
        if groups and not np.any(advantages):
            log.warning(
                "In a step, all responses to a prompt had the same reward, so there is nothing to learn from it."
            )
        samples = self.samples(step, groups, reward=rewards, advantage=advantages)
        shares = self.mini_batches(samples, self._may_have_loss)
        self.record_reference(engine, shares)
        # The first update meets the weights that sampled, so its own forward pass gives the old log-probs.
        self.record_old(engine, shares[1:])
        for mine in self.fitting(engine, shares) * algo.epochs_per_rollout:
            yield Update(mine, self.loss)

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        algo = self.context.config.algo
        loss, metrics = self.clipped_loss(scores, pack)
        if algo.kl_coef:
            kl = kl_estimate(scores.log_probs - pack.values("reference_log_prob"), algo.kl_estimator)
            metrics["actor/kl_loss"] = (pack.values("weight") * kl).sum()
            loss = loss + algo.kl_coef * metrics["actor/kl_loss"]
        return loss, metrics

    def _may_have_loss(self, sample: Sample) -> bool:
        """With no KL term, the built-in loss is zero where the advantage is. Nothing is known of a subclass's."""
        if type(self) is not PolicyGradient or self.context.config.algo.kl_coef:
            return True
        return bool(sample.values["advantage"].any())
