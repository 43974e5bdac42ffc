"""Policy gradient with a group baseline. GRPO and DAPO are two presets of it.

Unlike the papers, a step that cannot fill its batch trains on what it has.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from trainers.algorithms.advantages import group_advantages, overlong_penalty
from trainers.algorithms.losses import kl_estimate, policy_loss, token_weights
from trainers.algorithms.online import OnlineAlgorithm, spread
from trainers.algorithms.rollouts import Group
from trainers.data.pack import Pack
from trainers.data.sample import Sample, share
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.causal_lm import Scores
from trainers.reporting.jsonl import write_rollouts

REFERENCE = "reference"
LOSS_METRICS = ("actor/pg_loss", "actor/pg_clipfrac", "actor/ppo_kl", "actor/kl_loss")


class PolicyGradient(OnlineAlgorithm):
    def roles(self) -> dict[str, Role]:
        roles = {ACTOR: self.role(trainable=True)}
        if self.context.config.algo.kl_coef:
            roles[REFERENCE] = self.role(trainable=False)
        return roles

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        config = self.context.config
        groups = self.next_groups(engine, step)
        rewards = [self._rewards(group) for group in groups]
        advantages = [group_advantages(reward, config.algo.scale_advantages) for reward in rewards]
        everything = np.concatenate([[], *rewards])
        self.step_metrics |= spread("reward", everything[~np.isnan(everything)])
        if config.rollout.dump and self.context.peers.is_first:
            write_rollouts(self.context.folder, step, self._records(groups, rewards, advantages))

        samples = [self._samples(group, advantage) for group, advantage in zip(groups, advantages, strict=True)]
        shares = list(self._mini_batches(samples))
        if config.algo.kl_coef:
            self._record(engine, REFERENCE, shares, "reference_log_prob", "reference_model")
        # The first update meets the weights that sampled, so its own forward pass gives the old log-probs.
        self._record(engine, ACTOR, shares[1:], "old_log_prob", "old_log_p")
        for _ in range(config.algo.epochs_per_rollout):
            for mine in shares:
                yield Update(mine, self.loss)

    def loss(self, scores: Scores, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        algo = self.context.config.algo
        if not pack.has("old_log_prob"):
            pack.keep("old_log_prob", scores.log_probs)
        old, weights, mean = (pack.values(name) for name in ("old_log_prob", "weight", "mean_weight"))
        per_token, is_clipped = policy_loss(
            scores.log_probs - old, pack.values("advantage"), algo.clip_low, algo.clip_high, algo.clip_dual
        )
        loss = (weights * per_token).sum()
        metrics = {
            "actor/pg_loss": loss,
            "actor/pg_clipfrac": (mean * is_clipped).sum(),
            "actor/ppo_kl": (mean * (old - scores.log_probs)).sum(),
            "actor/entropy": (mean * scores.entropy).sum(),
            "rollout/logprob_gap": (mean * (old - pack.values("sampled_log_prob")).abs()).sum(),
        }
        if algo.kl_coef:
            kl = kl_estimate(scores.log_probs - pack.values("reference_log_prob"), algo.kl_estimator)
            metrics["actor/kl_loss"] = (weights * kl).sum()
            loss = loss + algo.kl_coef * metrics["actor/kl_loss"]
        return loss, metrics

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        return super().metrics(dict.fromkeys(LOSS_METRICS, 0.0) | measured)

    def _rewards(self, group: Group) -> np.ndarray:
        config = self.context.config
        lengths = np.array([len(response.ids) for response in group.responses])
        return group.scores + overlong_penalty(lengths, config.rollout.max_new_tokens, config.algo.overlong_buffer)

    def _samples(self, group: Group, advantages: np.ndarray) -> list[Sample]:
        samples = []
        for response, score, advantage in zip(group.responses, group.scores, advantages, strict=True):
            is_masked = np.isnan(score) or (response.truncated and self.context.config.algo.mask_truncated)
            sample = Sample(group.prompt.ids, response.ids, np.full(len(response.ids), not is_masked))
            sample.values["sampled_log_prob"] = response.log_probs
            sample.fill("advantage", advantage)
            samples.append(sample)
        return samples

    def _mini_batches(self, groups: Sequence[list[Sample]]) -> Iterator[list[Sample]]:
        """This rank's share of each mini-batch that has any loss, weighted as parts of the whole."""
        config, peers = self.context.config, self.context.peers
        size = config.train.mini_batch_size or config.train.batch_size
        for start in range(0, len(groups), size):
            samples = [s for group in groups[start : start + size] for s in group if s.loss_mask.any()]
            if not samples:
                continue
            weights = token_weights([s.loss_mask.sum() for s in samples], config.algo.loss_aggregation)
            for sample, weight in zip(samples, weights, strict=True):
                sample.fill("weight", weight)
            # With no KL term, a zero advantage has no gradient. It has counted in the weights, and can go.
            samples = [s for s in samples if config.algo.kl_coef or s.values["advantage"].any()]
            computed = sum(s.loss_mask.sum() for s in samples)
            for sample in samples:
                sample.fill("mean_weight", 1 / computed)
            yield share(samples, peers.rank, peers.size)

    def _record(self, engine: Engine, role: str, shares: Sequence[list[Sample]], name: str, phase: str) -> None:
        if shares:
            with self.context.timer(phase):
                for pack, scores in engine.infer(role, [sample for mine in shares for sample in mine]):
                    pack.keep(name, scores.log_probs)

    def _records(
        self, groups: Sequence[Group], rewards: Sequence[np.ndarray], advantages: Sequence[np.ndarray]
    ) -> Iterator[dict[str, object]]:
        for group, reward, advantage in zip(groups, rewards, advantages, strict=True):
            for i, response in enumerate(group.responses):
                yield {
                    "group": group.position,
                    "prompt": group.prompt.content,
                    "response": self.rollouts.text(response),
                    "prompt_ids": group.prompt.ids.tolist(),
                    "response_ids": response.ids.tolist(),
                    "score": float(group.scores[i]),
                    "reward": float(reward[i]),
                    "advantage": float(advantage[i]),
                }
