"""algo=dpo: a language model learns from pairs, with its own log-probs as the reward. IPO and SimPO are variants."""

import logging

import torch
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.losses import preference
from trainers.algorithms.preferences import Objective, OwnRows, Preferences, pair_objective
from trainers.data.pack import Pack
from trainers.data.sample import Pair
from trainers.engines.base import Engine
from trainers.models.causal_lm import PolicyOutput

log = logging.getLogger(__name__)


class DPO(Preferences):
    """A response's reward is beta times its log-ratio to the reference.

    IPO takes that for each token. So does SimPO, which has no reference.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        algo = context.config.algo
        self._algo = algo
        if algo.preference_loss == "simpo" and algo.beta < algo.simpo_gamma:
            log.warning(f"SimPO can hardly reach its margin at algo.beta={algo.beta:g}. Its authors use 2 or more.")

    def objective(self, engine: Engine, rows: OwnRows) -> Objective:
        pairs = [Pair(*(side.sample() for side in example.sides)) for example in rows.examples]
        if self._algo.preference_loss != "simpo":
            self.store_reference_log_probs(engine, pairs)
        return pair_objective(pairs, rows.total, self.score_pairs)

    def score_pairs(self, output: PolicyOutput, pack: Pack) -> tuple[Tensor, Tensor]:
        """Return the pack's losses [pairs] and rewards [pairs, 2]."""
        algo = self._algo
        log_ratios = output.log_probs  # [targets]
        if algo.preference_loss != "simpo":
            log_ratios = log_ratios - pack.values("reference_log_prob")
        rewards = algo.beta * pack.sample_sums(log_ratios)  # [samples]
        if algo.preference_loss != "sigmoid":
            rewards = rewards / torch.tensor(pack.target_counts, device=pack.device)
        rewards = rewards.view(-1, 2)

        margins = rewards[:, 0] - rewards[:, 1]
        if algo.preference_loss == "ipo":
            losses = preference.ipo(margins, algo.beta)
        else:
            losses = preference.bradley_terry(margins, algo.simpo_gamma if algo.preference_loss == "simpo" else 0.0)
        return losses, rewards

    def describe_loss(self) -> str:
        gamma = f", gamma {self._algo.simpo_gamma:g}" if self._algo.preference_loss == "simpo" else ""
        return f"{self._algo.preference_loss}, beta {self._algo.beta:g}{gamma}"
