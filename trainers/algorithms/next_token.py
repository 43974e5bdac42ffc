"""What SFT and pretraining share: cross-entropy on given tokens."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from trainers.algorithms.base import Algorithm
from trainers.algorithms.inference import infer_batch
from trainers.algorithms.losses.aggregation import assign_token_weights
from trainers.data.pack import Pack
from trainers.data.sample import Sample, split_for_rank
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.causal_lm import CausalLM, PolicyOutput


class NextToken(Algorithm):
    """A subclass makes each step's samples, and may hand them to `update_on`."""

    def roles(self) -> dict[str, Role]:
        def build() -> CausalLM:
            return self.context.model.policy(1.0, self.longest)

        return {ACTOR: Role(build, trainable=True)}

    def update_on(self, samples: Sequence[Sample], max_length: int) -> Iterator[Update]:
        """Yield this rank's update from the samples of the whole batch, unless there are none."""
        if not samples:
            return
        peers = self.context.peers
        assign_token_weights(samples, self.context.config.algo.loss_aggregation, max_length)
        yield Update(split_for_rank(samples, peers.rank, peers.size), self.loss)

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
