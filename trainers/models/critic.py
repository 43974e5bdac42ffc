"""A language model's body under a value head: a pack goes in, and the value before each target comes out."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainers.data.pack import Pack
from trainers.data.sample import Sample, Unit
from trainers.models.base import Model
from trainers.models.causal_lm import CausalLM

VALUE_HEAD = "value_head"  # its name in checkpoints


class Critic(Model):
    """Takes over `body`, whose own head it removes.

    Without `head_weight`, all values start at 0, so that the first advantages are not noise. A reward model is a critic
    without a bias, since the stock classifiers have none.
    """

    def __init__(self, body: CausalLM, head_weight: Tensor | None = None, has_bias: bool = True) -> None:
        super().__init__()
        self.body = body
        self.router_loss = body.router_loss
        _, width = body.hf_model.get_output_embeddings().weight.shape
        body.hf_model.set_output_embeddings(torch.nn.Identity())
        self.head = _ValueHead(width, 1, bias=has_bias, device=body.device)
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)
        if head_weight is not None:
            self.head.weight.detach().copy_(head_weight)

    @property
    def hf_model(self) -> Any:
        return self.body.hf_model

    def split(self, samples: Sequence[Unit], micro_tokens: int) -> Iterator[Pack]:
        return self.body.split(samples, micro_tokens)

    def forward(self, pack: Pack) -> Tensor:
        hidden = self.body.hidden_states(pack).index_select(0, pack.sources)  # [targets, width]
        return self.head(hidden)[:, 0]

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        yield from self.body.named_weights()
        yield from self.head.named_parameters(VALUE_HEAD)

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        yield from self.body.initial_weights(wanted)
        for name, parameter in self.head.named_parameters(VALUE_HEAD):
            if name in wanted:
                yield name, parameter.detach()

    def filler(self) -> Sample:
        return self.body.filler()

    def layers(self) -> list[torch.nn.Module]:
        return self.body.layers()

    def branching(self) -> list[torch.nn.Module]:
        return self.body.branching()

    def token_counts(self, pack: Pack) -> np.ndarray:
        return self.body.token_counts(pack)

    def keep_in_lockstep(self) -> None:
        self.body.keep_in_lockstep()

    def layers_to_quantize(self) -> dict[str, torch.nn.Module]:
        return self.body.layers_to_quantize()

    def needs_fp32(self, name: str) -> bool:
        return name.startswith(VALUE_HEAD) or self.body.needs_fp32(name)

    def compute_in(self, dtype: torch.dtype) -> None:
        self.body.compute_in(dtype)


class _ValueHead(torch.nn.Linear):
    """A linear layer that computes in fp32, whatever an engine has cast its weights to."""

    def forward(self, hidden: Tensor) -> Tensor:
        values = hidden.float() @ self.weight.float().T
        return values if self.bias is None else values + self.bias.float()
