"""algo=ppo: advantages by GAE from a learned critic, and the KL penalty in the reward."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.losses import value_loss
from trainers.algorithms.rl.advantages import adapt_kl_coef, gae
from trainers.algorithms.rl.clipped import ClippedPolicy
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.engines.base import Engine, Role, Update

log = logging.getLogger(__name__)

CRITIC = "critic"


@dataclasses.dataclass(frozen=True)
class Moments:
    count: int
    mean: float
    variance: float  # unbiased


class PPO(ClippedPolicy):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        algo = context.config.algo
        self._kl_coef = algo.kl_coef
        if algo.critic_warmup >= (context.config.train.steps or math.inf):
            log.warning("algo.critic_warmup covers all of train.steps, so the policy will not change.")
        self._critic_files = context.model.open_critic(algo.critic_path, self.longest) if algo.critic_path else None

    def fetch(self) -> None:
        super().fetch()
        if self._critic_files:
            self._critic_files.fetch_weights()

    def roles(self) -> dict[str, Role]:
        config = self.context.config
        lr_scale = config.algo.critic_lr / config.optim.lr if config.algo.critic_lr else 10.0
        critic = Role(lambda: self.context.model.critic(self.longest, self._critic_files), True, lr_scale)
        return super().roles() | {CRITIC: critic}

    def plan(self) -> dict[str, str]:
        config = self.context.config
        rate = self.roles()[CRITIC].lr_scale * config.optim.lr
        alone = f", alone for {config.algo.critic_warmup} steps" if config.algo.critic_warmup else ""
        return super().plan() | {"critic": f"from {config.algo.critic_path or 'the policy'}, at {rate:g}{alone}"}

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        algo = self.context.config.algo
        groups = self.next_groups(engine, step)
        shares = self.mini_batches(self.samples(step, groups, reward=[self.rewards(group) for group in groups]))
        self.record_reference(engine, shares)
        # Without a KL penalty, the first update's own forward pass gives its old log-probs in time.
        self.record_old(engine, shares if algo.kl_coef else shares[1:])
        self.record(engine, CRITIC, shares, "old_value", "values")
        if not (shares := self.fitting(engine, shares)):
            return
        self._estimate([sample for part in shares for sample in part])
        for part in shares * algo.epochs_per_rollout:
            yield Update(part, self.critic_loss, CRITIC)
            if step > algo.critic_warmup:
                yield Update(part, self.loss)

    def critic_loss(self, values: Tensor, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        clip = self.context.config.algo.clip_value
        per_token, is_clipped = value_loss(values, pack.values("old_value"), pack.values("return"), clip)
        loss = (pack.values("weight") * per_token).sum()
        return loss, {"critic/vf_loss": loss, "critic/vf_clipfrac": (pack.values("mean_weight") * is_clipped).sum()}

    def state(self) -> dict[str, Any]:
        return super().state() | {"kl_coef": self._kl_coef, "first_kl_coef": self.context.config.algo.kl_coef}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state({key: value for key, value in state.items() if not key.endswith("kl_coef")})
        algo = self.context.config.algo
        if algo.kl_target and state["first_kl_coef"] == algo.kl_coef:  # else the user has set it anew
            self._kl_coef = state["kl_coef"]

    def _estimate(self, samples: Sequence[Sample]) -> None:
        """Give this rank's samples their returns, and their advantages whitened over the whole batch."""
        algo = self.context.config.algo
        kls, advantages, returns = [], [], []
        for sample in samples:
            values = sample.target_values("old_value")
            kl = (
                sample.target_values("old_log_prob") - sample.target_values("reference_log_prob")
                if algo.kl_coef
                else 0 * values
            )
            rewards = -self._kl_coef * kl
            rewards[-1] += sample.values["reward"][-1]
            kls.append(kl.mean(keepdims=True))
            advantages.append(gae(rewards, values, algo.gamma, algo.lam))
            returns.append(advantages[-1] + values)
        kl, advantage, target = (self._moments(arrays) for arrays in (kls, advantages, returns))
        for sample, own, wanted in zip(samples, advantages, returns, strict=True):
            sample.set_target_values("advantage", (own - advantage.mean) / np.sqrt(advantage.variance + 1e-8))
            sample.set_target_values("return", wanted)
        self.step_metrics |= {
            "critic/explained_variance": 1 - advantage.variance / target.variance if target.variance else 0.0,
            "actor/reward_kl": kl.mean,
            "actor/kl_coef": self._kl_coef,
        }
        if algo.kl_target:
            self._kl_coef = adapt_kl_coef(self._kl_coef, kl.mean, algo.kl_target, kl.count / algo.kl_horizon)

    def _moments(self, arrays: Sequence[np.ndarray]) -> Moments:
        """Over all ranks."""
        mine, peers = np.concatenate([[], *arrays]), self.context.peers
        totals = peers.all_reduce_dict({"count": len(mine), "sum": float(mine.sum())})
        count, mean = int(totals["count"]), totals["sum"] / totals["count"]
        squares = peers.all_reduce_dict({"squares": float(np.square(mine - mean).sum())})["squares"]
        return Moments(count, mean, squares / max(count - 1, 1))
