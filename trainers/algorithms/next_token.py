"""What SFT and pretraining share: cross-entropy on given tokens."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from trainers.algorithms.base import Algorithm
from trainers.algorithms.held_out import Term
from trainers.data.pack import Pack
from trainers.engines.base import ACTOR, Role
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


def cross_entropy_terms(outputs: Iterable[tuple[Pack, PolicyOutput]]) -> Iterator[Term]:
    """Yield each sample's summed cross-entropy, as a term of the `row` that it has been filled with."""
    for pack, output in outputs:
        losses = pack.sample_sums(-output.log_probs).tolist()
        for sample, loss, targets in zip(pack.samples, losses, pack.target_counts, strict=True):
            yield Term(int(sample.values["row"][0]), "loss", loss, targets)
