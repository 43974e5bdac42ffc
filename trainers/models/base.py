"""What an engine trains."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Model(torch.nn.Module):
    """Its forward takes one of the micro-batches that `split` gives."""

    def split(self, samples: Sequence[Any], micro_tokens: int) -> Iterator[Any]:
        """The forward passes that cover `samples`."""
        raise NotImplementedError

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Parameters by the names that they have in checkpoints. Frozen ones may be another model's too."""
        return self.named_parameters()

    def named_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """What training changes without a gradient, such as running statistics."""
        return iter(())

    def needs_fp32(self, name: str) -> bool:
        return False

    def compute_in(self, dtype: torch.dtype) -> None:
        """Told the precision once the engine has cast the weights, for what a cast does not reach."""
