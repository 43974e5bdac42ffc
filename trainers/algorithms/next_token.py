"""What SFT and pretraining share: cross-entropy on given tokens."""

from collections.abc import Sequence

from torch import Tensor

from trainers.algorithms.base import Algorithm
from trainers.algorithms.inference import infer_batch
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.engines.base import ACTOR, Engine, Role
from trainers.models.causal_lm import CausalLM, PolicyOutput


class NextToken(Algorithm):
    """A subclass makes each step's samples, and gives their tokens a `weight`."""

    def roles(self) -> dict[str, Role]:
        def build() -> CausalLM:
            return self.context.model.policy(1.0, self.longest)

        return {ACTOR: Role(build, trainable=True)}

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the pack's part of the batch's cross-entropy."""
        return -(pack.values("weight") * scores.log_probs).sum(), {}

    def is_learned(self, loss: float, earlier_loss: float) -> bool:
        return loss < 1e-3  # Cross-entropy has a gradient until it is zero.

    def mean_loss(self, engine: Engine, samples: Sequence[Sample]) -> float:
        """Return the mean cross-entropy over the samples' trained tokens. All ranks share the work."""
        outputs = infer_batch(self.context, engine, ACTOR, samples)
        local_sum = -sum(output.log_probs.sum().item() for _, output in outputs)
        token_count = int(sum(sample.loss_mask.sum() for sample in samples))
        return self.context.peers.sum(local_sum) / token_count
