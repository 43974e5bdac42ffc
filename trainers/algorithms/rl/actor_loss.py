"""The actor's loss on one pack: the policy loss, corrected for the sampler, less the entropy bonus."""

import torch
from torch import Tensor

from trainers.algorithms.losses.aggregation import sequence_mean
from trainers.algorithms.rl.functions import PolicyLoss
from trainers.config.schema import Config
from trainers.data.pack import Pack
from trainers.models.causal_lm import PolicyOutput

DEFAULT_IMPORTANCE_CAP = 2.0


class ActorLoss:
    """It applies the token weights itself, so that no policy loss can make the result depend on the layout."""

    def __init__(self, config: Config) -> None:
        self.policy_loss = PolicyLoss.from_config(config.algo)
        self._ratio = config.algo.ratio
        self._entropy_coef = config.algo.entropy_coef
        rollout = config.rollout
        self.correction = config.algo.correction or (
            "token" if rollout.step_tokens or rollout.importance_cap else "none"
        )
        self.importance_cap = rollout.importance_cap or DEFAULT_IMPORTANCE_CAP

    @property
    def needs_advantage(self) -> bool:
        """Whether the loss is known to be zero wherever the advantage is."""
        return self.policy_loss.is_builtin and not self._entropy_coef

    def __call__(
        self, output: PolicyOutput, pack: Pack, advantages: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the pack's part of the mini-batch's loss, and of each metric. By default its advantages are read."""
        # All of these have shape [tokens].
        old_log_probs = self.old_log_probs(output, pack)
        sampled_log_probs = pack.values("sampled_log_prob")
        loss_weights = pack.values("weight")
        metric_weights = pack.values("mean_weight")

        token_losses, token_metrics = self.policy_loss(
            self._per_ratio(output.log_probs, pack),
            self._per_ratio(old_log_probs, pack),
            pack.values("advantage") if advantages is None else advantages,
        )
        sampler_gap = old_log_probs - sampled_log_probs
        if self.correction != "none":
            token_losses = token_losses * self._importance_weights(sampler_gap, pack)
        policy_loss = (loss_weights * token_losses).sum()

        loss = policy_loss
        if self._entropy_coef:
            loss = loss - self._entropy_coef * (loss_weights * output.entropy).sum()

        per_token = {f"actor/{name}": values for name, values in token_metrics.items()}
        per_token["actor/ppo_kl"] = old_log_probs - output.log_probs
        per_token["actor/entropy"] = output.entropy
        per_token["rollout/logprob_gap"] = sampler_gap.abs()
        means = {name: (metric_weights * values).sum() for name, values in per_token.items()}
        return loss, {"actor/pg_loss": policy_loss, **means}

    def old_log_probs(self, output: PolicyOutput, pack: Pack) -> Tensor:
        """Return the log-probs under the policy at the start of the step."""
        if not pack.has_values("old_log_prob"):  # No update has changed the weights since they sampled.
            pack.set_values("old_log_prob", output.log_probs)
        return pack.values("old_log_prob")

    def _importance_weights(self, gap: Tensor, pack: Pack) -> Tensor:
        """Return the probability under the policy at the start of the step, over that under the one that drew it.

        That one had older weights under partial rollouts, and has other arithmetic under vLLM. The clip stays around
        the policy at the start, as in AReaL's decoupled loss.
        """
        if self.correction == "sequence":
            gap = torch.cat([tokens.sum().expand_as(tokens) for tokens in gap.split(pack.target_counts)])
        return gap.exp().clamp(max=self.importance_cap)

    def _per_ratio(self, log_probs: Tensor, pack: Pack) -> Tensor:
        """Under GSPO each token stands for its sequence, whose ratio is that of the mean log-probs."""
        if self._ratio == "sequence":
            return sequence_mean(log_probs, pack.target_counts)
        return log_probs
