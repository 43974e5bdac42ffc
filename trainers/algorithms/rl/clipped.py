"""What algorithms with PPO's clipped loss share, wherever their advantages come from."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from trainers.algorithms.losses import policy_loss, sequence_mean, weigh
from trainers.algorithms.rl.advantages import overlong_penalty
from trainers.algorithms.rl.online import OnlineAlgorithm
from trainers.algorithms.rl.rollouts import Group
from trainers.algorithms.rl.statistics import spread
from trainers.data.pack import Pack
from trainers.data.sample import Sample, split_for_rank
from trainers.engines.base import ACTOR, DoesNotFit, Engine, Role
from trainers.models.causal_lm import PolicyOutput
from trainers.planning.fit import remedies
from trainers.reporting.records import write_rollouts

log = logging.getLogger(__name__)

REFERENCE = "reference"
LOSS_METRICS = ("actor/pg_loss", "actor/pg_clipfrac", "actor/ppo_kl", "actor/kl_loss")


class LocalBatch(list[Sample]):
    """This rank's part of a mini-batch."""

    is_unfit = False  # one of its sequences is too large for the rank's memory


Shares = Sequence[LocalBatch]


class ClippedPolicy(OnlineAlgorithm):
    def roles(self) -> dict[str, Role]:
        roles = {ACTOR: self.role(trainable=True)}
        if self.context.config.algo.kl_coef:
            roles[REFERENCE] = self.role(trainable=False)
        return roles

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        # An update in which no sample had a gradient computes none of these. A step with no update has none.
        zeros = dict.fromkeys(LOSS_METRICS, 0.0) if np.isfinite(measured["loss"]) else {}
        return super().metrics(zeros | measured)

    def rewards(self, group: Group) -> np.ndarray:
        config = self.context.config
        lengths = np.array([len(response.ids) for response in group.responses])
        return group.scores + overlong_penalty(lengths, config.rollout.max_new_tokens, config.algo.overlong_buffer)

    def samples(self, step: int, groups: Sequence[Group], **columns: Sequence[np.ndarray]) -> list[list[Sample]]:
        """Each group's samples. `columns`, `reward` among them, have a number for each, which is also reported."""
        if groups:
            counted = np.concatenate([self._counted(*pair) for pair in zip(groups, columns["reward"], strict=True)])
            self.step_metrics |= spread("reward", counted) | {"reward/std": float(counted.std())}
        rows = [{name: column[i] for name, column in columns.items()} for i in range(len(groups))]
        if self.context.config.rollout.dump and self.context.peers.is_main_process:
            records = (record for pair in zip(groups, rows, strict=True) for record in self.rollouts.records(*pair))
            write_rollouts(self.context.folder, step, records)
        return [list(self._samples(*pair)) for pair in zip(groups, rows, strict=True)]

    def mini_batches(
        self, groups: Sequence[list[Sample]], is_needed: Callable[[Sample], bool] = lambda _: True
    ) -> list[LocalBatch]:
        """This rank's share of each mini-batch that has any loss, weighted as parts of the whole.

        A sample that is not needed counts in the weights, and is not computed.
        """
        config, peers = self.context.config, self.context.peers
        size, shares = config.train.mini_batch_size or config.train.batch_size, []
        for start in range(0, len(groups), size):
            if samples := [s for group in groups[start : start + size] for s in group if s.loss_mask.any()]:
                weigh(samples, config.algo.loss_aggregation, config.rollout.max_new_tokens)
                samples = list(filter(is_needed, samples))
                computed = sum(s.loss_mask.sum() for s in samples)
                for sample in samples:
                    sample.fill("mean_weight", 1 / computed)
                shares.append(LocalBatch(split_for_rank(samples, peers.rank, peers.size)))
        if groups and not shares:
            log.warning("No response of a step carries loss, so it trains nothing. See algo.mask_truncated.")
        return shares

    def record_old(self, engine: Engine, shares: Shares) -> None:
        self.record(engine, ACTOR, shares, "old_log_prob", "old_log_p")

    def record_reference(self, engine: Engine, shares: Shares) -> None:
        if self.context.config.algo.kl_coef:
            self.record(engine, REFERENCE, shares, "reference_log_prob", "reference_model")

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actor's loss on a pack, and its metrics. A subclass adds its own terms here."""
        return self.clipped_loss(scores, pack)

    def clipped_loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        algo = self.context.config.algo
        if not pack.has_values("old_log_prob"):
            pack.set_values("old_log_prob", scores.log_probs)
        old, weights, mean = (pack.values(name) for name in ("old_log_prob", "weight", "mean_weight"))
        log_ratio = scores.log_probs - old
        if algo.ratio == "sequence":
            log_ratio = sequence_mean(log_ratio, pack.target_counts)
        per_token, is_clipped = policy_loss(
            log_ratio, pack.values("advantage"), algo.clip_low, algo.clip_high, algo.clip_dual
        )
        if cap := self.context.config.rollout.importance_cap:  # the samples came from a slightly different policy
            per_token = per_token * (old - pack.values("sampled_log_prob")).exp().clamp(max=cap)
        loss = (weights * per_token).sum()
        return loss, {
            "actor/pg_loss": loss,
            "actor/pg_clipfrac": (mean * is_clipped).sum(),
            "actor/ppo_kl": (mean * (old - scores.log_probs)).sum(),
            "actor/entropy": (mean * scores.entropy).sum(),
            "rollout/logprob_gap": (mean * (old - pack.values("sampled_log_prob")).abs()).sum(),
        }

    def record(self, engine: Engine, role: str, shares: Shares, name: str, phase: str) -> None:
        """Keep a role's output in the samples."""
        for mine in shares:  # in the packs of its update, so that rounding alone never moves a ratio from 1
            self.context.peers.stop_if_asked()
            with self.context.timer(phase):
                try:
                    for pack, output in engine.infer(role, mine):
                        pack.set_values(name, output.log_probs if isinstance(output, PolicyOutput) else output)
                except DoesNotFit:
                    mine.is_unfit = True

    def fitting(self, engine: Engine, shares: Shares) -> list[LocalBatch]:
        """Those that every rank could record."""
        self.context.peers.barrier()
        marks = np.any(self.context.peers.all_gather_object([mine.is_unfit for mine in shares]), axis=0)
        for _ in np.flatnonzero(marks):
            engine.skip(ACTOR, "one sequence does not fit a device's memory", f"Try {remedies(self.context.config)}.")
        return [mine for mine, is_unfit in zip(shares, marks, strict=True) if not is_unfit]

    def _counted(self, group: Group, rewards: np.ndarray) -> np.ndarray:
        """Return the rewards as metrics count them, with one for each response that has no score."""
        if not np.isnan(rewards).any():
            return rewards
        filled = self.rewards(dataclasses.replace(group, scores=self.score_range.counted(group)))
        return np.where(np.isnan(rewards), np.nan_to_num(filled, nan=self.score_range.floor), rewards)

    def _samples(self, group: Group, columns: dict[str, np.ndarray]) -> Iterator[Sample]:
        for i, (response, score) in enumerate(zip(group.responses, group.scores, strict=True)):
            is_masked = np.isnan(score) or (response.truncated and self.context.config.algo.mask_truncated)
            mask = np.full(len(response.ids), not is_masked) & (True if response.is_own is None else response.is_own)
            sample = Sample(group.prompt.ids, response.ids, mask)
            sample.values["sampled_log_prob"] = response.log_probs
            for name, column in columns.items():
                sample.fill(name, column[i])
            yield sample
