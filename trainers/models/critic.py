"""A language model's body under a value head: a pack in, the value before each target out."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.models.base import Model
from trainers.models.causal_lm import CausalLM

VALUE_HEAD = "value_head"


class Critic(Model):
    def __init__(self, body: CausalLM, head_weight: Tensor | None = None) -> None:
        """Without `head_weight` all values start at 0, so the first advantages are not noise."""
        super().__init__()
        self.body = body
        self.head = _ValueHead(body.hf_model.get_output_embeddings().weight.shape[1], 1, device=body.device)
        body.hf_model.set_output_embeddings(torch.nn.Identity())
        self.head.bias.detach().zero_()
        self.head.weight.detach().copy_(torch.zeros(()) if head_weight is None else head_weight)

    def split(self, samples: Sequence[Sample], micro_tokens: int) -> Iterator[Pack]:
        return self.body.split(samples, micro_tokens)

    def forward(self, pack: Pack) -> Tensor:
        return self.head(self.body.states(pack).index_select(0, pack.sources))[:, 0]

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        yield from self.body.named_weights()
        yield from self.head.named_parameters(VALUE_HEAD)

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        yield from self.body.initial_weights(wanted)
        yield from ((name, value.detach()) for name, value in self.head.named_parameters(VALUE_HEAD) if name in wanted)

    def filler(self) -> Sample:
        return self.body.filler()

    def layers(self) -> list[torch.nn.Module]:
        return self.body.layers()

    def branching(self) -> list[torch.nn.Module]:
        return self.body.branching()

    def needs_fp32(self, name: str) -> bool:
        return name.startswith(VALUE_HEAD) or self.body.needs_fp32(name)

    def compute_in(self, dtype: torch.dtype) -> None:
        self.body.compute_in(dtype)


class _ValueHead(torch.nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        """In fp32, whatever an engine has cast the weights to."""
        return hidden.float() @ self.weight.float().T + self.bias.float()
