"""What SFT and pretraining share: cross-entropy on given tokens."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from trainers.algorithms.base import Algorithm
from trainers.algorithms.losses import weigh
from trainers.data.pack import Pack
from trainers.data.sample import Sample, split_for_rank
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.causal_lm import PolicyOutput


class NextToken(Algorithm):
    def roles(self) -> dict[str, Role]:
        return {ACTOR: Role(lambda: self.context.model.policy(1.0, self.longest), trainable=True)}

    def update_on(self, samples: Sequence[Sample], limit: int) -> Iterator[Update]:
        """Of a whole batch, whose samples have at most `limit` tokens."""
        if samples:
            peers = self.context.peers
            weigh(samples, self.context.config.algo.loss_aggregation, limit)
            yield Update(split_for_rank(samples, peers.rank, peers.size), self.loss)

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        return -(pack.values("weight") * scores.log_probs).sum(), {}

    def is_learned(self, loss: float, earlier_loss: float) -> bool:
        return loss < 1e-3  # Cross-entropy has a gradient until it is zero.

    def mean_loss(self, engine: Engine, samples: Sequence[Sample]) -> float:
        peers, loss = self.context.peers, 0.0
        size = max(self.context.config.train.batch_size, 16 * peers.size)
        for start in range(0, len(samples), size):
            peers.stop_if_asked()
            mine = split_for_rank(samples[start : start + size], peers.rank, peers.size)
            loss -= sum(scores.log_probs.sum().item() for _, scores in engine.infer(ACTOR, mine))
        peers.barrier()
        return sum(peers.all_gather_object(loss)) / int(sum(sample.loss_mask.sum() for sample in samples))
