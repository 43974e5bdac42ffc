"""A causal LM as one module from embedding to head: a pack in, a log-prob for each target out."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trainers import kernels
from trainers.config.errors import ConfigError
from trainers.data.pack import Pack, make_packs
from trainers.data.sample import Sample
from trainers.data.tree import Tree
from trainers.kernels import AttentionSpec
from trainers.models.attention import Attend
from trainers.models.base import Model
from trainers.models.head import Head
from trainers.models.lora import nf4
from trainers.models.patching import replace_forward


class PolicyOutput(NamedTuple):
    log_probs: Tensor
    entropy: Tensor


class CausalLM(Model):
    """The plain path: the stock forward, on one sequence at a time. It serves any model."""

    def __init__(self, hf_model: Any, temperature: float = 1.0) -> None:
        super().__init__()
        self.hf_model = hf_model
        self.temperature, self.device = temperature, hf_model.device
        # If the stock's weights are stand-ins: the real ones, by their names in a model with no adapter.
        self.read: Callable[[Collection[str]], Iterator[tuple[str, Tensor]]] | None = None
        self.eval()  # dropout would make the result depend on how samples are packed

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return self.hf_model.named_parameters()

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        own, buffers = dict(self.named_weights()), dict(self.hf_model.named_buffers())
        pending = {name.replace(".base_layer.", "."): name for name in own if name in wanted}
        for name, value in self.read(set(pending)) if self.read else ():
            if name in buffers:
                buffers[name].copy_(value)
            elif name in pending:
                yield pending.pop(name), value
        yield from ((name, own[name].detach()) for name in pending.values())  # an adapter's

    def filler(self) -> Sample:
        return Sample(np.zeros(1, dtype=np.int32), np.zeros(1, dtype=np.int32), np.ones(1, dtype=bool))

    def layers(self) -> list[torch.nn.Module]:
        names = self.hf_model._no_split_modules or ()
        marked = [m for m in self.modules() if isinstance(m, GradientCheckpointingLayer)]
        return marked or [m for m in self.modules() if type(m).__name__ in names]

    def branching(self) -> list[torch.nn.Module]:
        """Mixtures whose experts are modules. Fused ones are one parameter, which every token uses."""
        return [
            m
            for m in self.modules()
            if isinstance(getattr(m, "experts", None), torch.nn.ModuleList | torch.nn.ModuleDict)
        ]

    def needs_fp32(self, name: str) -> bool:
        return any(part in name for part in getattr(self.hf_model, "_keep_in_fp32_modules_strict", None) or ())

    def compute_in(self, dtype: torch.dtype) -> None:
        nf4.compute_in(self.hf_model, dtype)

    def split(self, samples: Sequence[Sample], micro_tokens: int) -> Iterator[Pack]:
        return (Pack([sample], Tree.of([sample.inputs]), self.device) for sample in samples)

    def forward(self, pack: Pack) -> PolicyOutput:
        tokens = torch.from_numpy(pack.tree.tokens).to(self.device)
        logits = self.hf_model(input_ids=tokens[None], use_cache=False).logits[0, pack.sources]
        everything = (logits.float() / self.temperature).log_softmax(-1)
        entropy = -(everything.exp() * everything.clamp(min=kernels.LEAST_LOG_PROB)).sum(-1)
        return PolicyOutput(everything.gather(1, pack.targets[:, None])[:, 0], entropy)

    def states(self, pack: Pack) -> Tensor:
        """The last hidden state of each token of the pack's tree."""
        tokens = torch.from_numpy(pack.tree.tokens).to(self.device)
        return self.body()(input_ids=tokens[None], use_cache=False)[0].squeeze(0)

    def body(self) -> Any:
        """All but the head. Some families name it wrongly, and `base_model` is then the whole model."""
        if self.hf_model.base_model is not self.hf_model:
            return self.hf_model.base_model
        return next(child for child in self.hf_model.children() if isinstance(child, PreTrainedModel))

    def checkpoint_layers(self) -> None:
        """Recompute each layer in the backward pass. The stock switch works only with dropout on."""
        if not (layers := self.layers()):
            raise ConfigError("This model marks no layers to recompute. Set model.gradient_checkpointing=false.")
        for layer in layers:
            replace_forward(layer, functools.partial(_recomputed, layer.forward))


class PackedLM(CausalLM):
    """The fast path: whole packs, through our attention function."""

    def __init__(self, hf_model: Any, temperature: float = 1.0) -> None:
        super().__init__(hf_model, temperature)
        self._rule = kernels.LogitRule.of(hf_model.config.get_text_config())
        hf_model.get_output_embeddings().__class__ = Head
        self.demands: frozenset[kernels.KernelRequest] = frozenset()  # of a pass, on the kernels

    def compute_in(self, dtype: torch.dtype) -> None:
        super().compute_in(dtype)
        kernels.check(self.demands, dtype, self.device)

    def split(self, samples: Sequence[Sample], micro_tokens: int) -> Iterator[Pack]:
        return make_packs(samples, micro_tokens, self.device)

    def forward(self, pack: Pack) -> PolicyOutput:
        rule = dataclasses.replace(self._rule, temperature=self.temperature)
        targets = kernels.Targets(pack.host_sources, pack.host_targets, self.device)
        return PolicyOutput(*self.hf_model.get_output_embeddings()(self.states(pack), (rule, targets)))

    def states(self, pack: Pack) -> Tensor:
        attend = functools.partial(kernels.pack_attention, mask=kernels.TreeMask(pack.tree, self.device))
        return self.run_body(pack.tree.tokens, pack.tree.positions, attend)

    def run_body(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        """The last hidden state of each token. `attend` alone decides which tokens see each other."""
        tokens, positions = (torch.as_tensor(ids, device=self.device)[None] for ids in (tokens, positions))
        mask = torch.ones_like(tokens)  # with none, the model would have the host look for packed sequences
        output = self.body()(
            input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=False, attend=attend
        )
        return output.last_hidden_state.squeeze(0)

    @torch.no_grad()
    def trace_attention(self) -> list[tuple[Tensor, Tensor, Tensor, AttentionSpec]]:
        """What each layer passes to attention. Configs say it in too many ways, so this runs one token to see."""
        calls = []

        def record(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
            calls.append((query, key, value, layer))
            return value.new_zeros(*query.shape[:2], value.shape[2])

        self.run_body([0], [0], record)
        return calls

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, at temperature 1."""
        return self._rule(self.hf_model.get_output_embeddings()(hidden))


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Unchecked, since ZeRO-3 has emptied the weights again by the time their shapes would be compared.
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")
