"""algo=ppo: advantages by GAE from a learned critic, and the KL penalty in the reward."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.losses.kl import adapt_kl_coef
from trainers.algorithms.losses.value import value_loss
from trainers.algorithms.rl.advantages import gae
from trainers.algorithms.rl.mini_batches import drop_too_large, make_mini_batches, store_outputs
from trainers.algorithms.rl.online import OnlineAlgorithm
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine, Role, Update

log = logging.getLogger(__name__)

CRITIC = "critic"
DEFAULT_CRITIC_LR_SCALE = 10.0


class PPO(OnlineAlgorithm):
    """Each mini-batch updates the critic, and then the actor."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        algo = context.config.algo
        self._kl_coef = algo.kl_coef  # It adapts under algo.kl_target.
        steps = context.config.train.steps
        if steps and algo.critic_warmup >= steps:
            log.warning("algo.critic_warmup covers all of train.steps, so the policy will not change.")
        self._critic_files = None
        if algo.critic_path:
            self._critic_files = self.open_model(context.model.open_relative, "algo.critic_path", algo.critic_path)

    def fetch(self) -> None:
        super().fetch()
        if self._critic_files:
            self._critic_files.fetch_weights()

    def roles(self) -> dict[str, Role]:
        config = self.context.config
        lr_scale = config.algo.critic_lr / config.optim.lr if config.algo.critic_lr else DEFAULT_CRITIC_LR_SCALE
        critic = Role(
            build=lambda: self.context.model.critic(self.longest, self._critic_files),
            trainable=True,
            lr_scale=lr_scale,
        )
        return super().roles() | {CRITIC: critic}

    def plan(self) -> dict[str, str]:
        config = self.context.config
        lr = self.roles()[CRITIC].lr_scale * config.optim.lr
        critic = f"from {config.algo.critic_path or 'the policy'}, at {lr:g}"
        if config.algo.critic_warmup:
            critic += f", alone for {config.algo.critic_warmup} steps"
        return super().plan() | {"critic": critic}

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        algo = self.context.config.algo
        groups = self.next_groups(engine, step)
        samples = self.samples(step, groups, reward=[self.rewards(group) for group in groups])
        batches = make_mini_batches(self.context, samples)

        self.store_reference_log_probs(engine, batches)
        # Without a KL penalty, the first update's own forward pass gives its old log-probs in time.
        self.store_old_log_probs(engine, batches if algo.kl_coef else batches[1:])
        store_outputs(self.context, engine, batches, role=CRITIC, name="old_value", phase="values")
        batches = drop_too_large(self.context, engine, batches)
        if not batches:
            return
        self._assign_advantages([sample for batch in batches for sample in batch])

        for _ in range(algo.epochs_per_rollout):
            for batch in batches:
                yield Update(batch, self.critic_loss, CRITIC)
                if step > algo.critic_warmup:
                    yield Update(batch, self.loss)

    def critic_loss(self, values: Tensor, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the critic's loss on a pack, and its metrics. `values` has shape [tokens]."""
        clip = self.context.config.algo.clip_value
        token_losses, is_clipped = value_loss(values, pack.values("old_value"), pack.values("return"), clip)
        loss = (pack.values("weight") * token_losses).sum()
        clip_fraction = (pack.values("mean_weight") * is_clipped).sum()
        return loss, {"critic/vf_loss": loss, "critic/vf_clipfrac": clip_fraction}

    def state(self) -> dict[str, Any]:
        return super().state() | {"kl_coef": self._kl_coef, "first_kl_coef": self.context.config.algo.kl_coef}

    def load_state(self, state: dict[str, Any]) -> None:
        state = dict(state)
        adapted_coef = state.pop("kl_coef")
        configured_coef = state.pop("first_kl_coef")
        super().load_state(state)
        algo = self.context.config.algo
        if algo.kl_target and configured_coef == algo.kl_coef:  # Otherwise the user has set it anew.
            self._kl_coef = adapted_coef

    def _assign_advantages(self, samples: Sequence[Sample]) -> None:
        """Give this rank's samples their returns, and their advantages whitened over the whole batch."""
        algo = self.context.config.algo
        sample_kls = []
        advantages = []
        returns = []
        for sample in samples:
            values = sample.target_values("old_value")
            token_kls = self._token_kls(sample)
            rewards = -self._kl_coef * token_kls
            rewards[-1] += sample.values["reward"][-1]
            advantage = gae(rewards, values, algo.gamma, algo.lam)
            sample_kls.append(token_kls.mean(keepdims=True))
            advantages.append(advantage)
            returns.append(advantage + values)

        peers = self.context.peers
        kl_moments = _global_moments(peers, sample_kls)
        advantage_moments = _global_moments(peers, advantages)
        return_moments = _global_moments(peers, returns)
        advantage_std = np.sqrt(advantage_moments.variance + 1e-8)
        for sample, advantage, sample_returns in zip(samples, advantages, returns, strict=True):
            sample.set_target_values("advantage", (advantage - advantage_moments.mean) / advantage_std)
            sample.set_target_values("return", sample_returns)

        explained_variance = 0.0
        if return_moments.variance:
            explained_variance = 1 - advantage_moments.variance / return_moments.variance
        self.step_metrics |= {
            "critic/explained_variance": explained_variance,
            "actor/reward_kl": kl_moments.mean,
            "actor/kl_coef": self._kl_coef,
        }
        if algo.kl_target:
            share_of_horizon = kl_moments.count / algo.kl_horizon
            self._kl_coef = adapt_kl_coef(self._kl_coef, kl_moments.mean, algo.kl_target, share_of_horizon)

    def _token_kls(self, sample: Sample) -> np.ndarray:
        if not self.context.config.algo.kl_coef:  # There is no reference model.
            return np.zeros(sample.loss_mask.sum())
        return sample.target_values("old_log_prob") - sample.target_values("reference_log_prob")


@dataclasses.dataclass(frozen=True)
class _Moments:
    count: int
    mean: float
    variance: float  # The unbiased estimate.


def _global_moments(peers: Peers, arrays: Sequence[np.ndarray]) -> _Moments:
    """Return the moments of all ranks' numbers together."""
    local = np.concatenate([[], *arrays])  # A rank may have no sample.
    totals = peers.all_reduce_dict({"count": len(local), "sum": float(local.sum())})
    count = int(totals["count"])
    mean = totals["sum"] / count
    squares = peers.sum(np.square(local - mean).sum())
    return _Moments(count, mean, squares / max(count - 1, 1))
