"""A causal LM as one module from embedding to head: a pack goes in, and a log-prob for each target comes out.

`CausalLM` is the plain path, which serves any model. `PackedLM` is the fast path. `fast_path.py` chooses between them.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from trainers import kernels
from trainers.config.errors import ConfigError
from trainers.data.pack import Pack, make_packs
from trainers.data.sample import Sample, Unit, samples_of
from trainers.data.tree import Tree
from trainers.kernels import AttentionSpec
from trainers.models.attention import Attend
from trainers.models.base import Model
from trainers.models.head import Head
from trainers.models.lora import nf4
from trainers.models.patching import replace_forward

WeightReader = Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]


class PolicyOutput(NamedTuple):
    """All tensors are [targets] in fp32, at the model's temperature, and all have a gradient."""

    log_probs: Tensor
    entropy: Tensor  # of the distribution that each target is drawn from
    log_partition: Tensor  # the logsumexp of that distribution's logits


class AttentionCall(NamedTuple):
    """What one layer passes to attention. The tensors are [tokens, heads, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    spec: AttentionSpec


class CausalLM(Model):
    """Runs the stock forward on one sequence at a time, or on the two of a pair as a padded batch."""

    def __init__(self, hf_model: Any, temperature: float = 1.0) -> None:
        super().__init__()
        self.hf_model = hf_model
        self.temperature = temperature
        self.device = hf_model.device
        # While the parameters are placeholders, this reads their values, by their names in a model with no adapter.
        self.read_weights: WeightReader | None = None
        self.leaves_nf4_to_engine = False
        self.eval()  # Dropout would make the result depend on how samples are packed.

    def split(self, samples: Sequence[Unit], micro_tokens: int) -> Iterator[Pack]:
        for unit in samples:
            yield Pack([unit], Tree.of([sample.inputs for sample in samples_of(unit)]), self.device)

    def forward(self, pack: Pack) -> PolicyOutput:
        output = self.hf_model(input_ids=self._input_ids(pack), use_cache=False)
        logits = output.logits.flatten(0, 1)[self._places_in_batch(pack)[pack.sources]]  # [targets, vocabulary]
        logits = logits.float() / self.temperature
        all_log_probs = logits.log_softmax(-1)
        entropy = -(all_log_probs.exp() * all_log_probs.clamp(min=kernels.MIN_LOG_PROB)).sum(-1)
        log_probs = all_log_probs.gather(1, pack.targets[:, None])[:, 0]
        return PolicyOutput(log_probs, entropy, logits.logsumexp(-1))

    def hidden_states(self, pack: Pack) -> Tensor:
        """Return the last hidden state of each token of the pack's tree, as [tokens, width]."""
        output = self.body()(input_ids=self._input_ids(pack), use_cache=False)
        return output[0].flatten(0, 1)[self._places_in_batch(pack)]

    def body(self) -> Any:
        """Return the model without its head."""
        if self.hf_model.base_model is not self.hf_model:
            return self.hf_model.base_model
        # Some families have a wrong `base_model_prefix`.
        return next(child for child in self.hf_model.children() if isinstance(child, PreTrainedModel))

    def checkpoint_layers(self) -> None:
        """Recompute each layer in the backward pass. The stock switch works only with dropout on."""
        layers = self.layers()
        if not layers:
            raise ConfigError("This model marks no layers to recompute. Set model.gradient_checkpointing=false.")
        for layer in layers:
            replace_forward(layer, functools.partial(_checkpointed, layer.forward))

    def named_weights(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return self.hf_model.named_parameters()

    def initial_weights(self, wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the starting values of the `wanted` parameters, and fill in the buffers that the files hold."""
        parameters = dict(self.named_weights())
        pending = {name_without_adapter(name): name for name in parameters if name in wanted}
        if self.read_weights:
            buffers = dict(self.hf_model.named_buffers())
            for name, value in self.read_weights(set(pending)):
                if name in buffers:
                    buffers[name].copy_(value)
                elif name in pending:
                    yield pending.pop(name), value
        # The others, such as an adapter's, were built with their values.
        for name in pending.values():
            yield name, parameters[name].detach()

    def filler(self) -> Sample:
        prompt_ids = np.zeros(1, dtype=np.int32)
        response_ids = np.zeros(1, dtype=np.int32)
        return Sample(prompt_ids, response_ids, loss_mask=np.ones(1, dtype=bool))

    def layers(self) -> list[torch.nn.Module]:
        marked = [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]
        if marked:
            return marked
        class_names = self.hf_model._no_split_modules or ()
        return [module for module in self.modules() if type(module).__name__ in class_names]

    def branching(self) -> list[torch.nn.Module]:
        """Return the mixtures whose experts are modules. Fused experts are one parameter, which every token uses."""
        containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
        return [module for module in self.modules() if isinstance(getattr(module, "experts", None), containers)]

    def layers_to_quantize(self) -> dict[str, torch.nn.Module]:
        """Return the layers that transformers would quantize: all linear ones but the head and an adapter's."""
        if not self.leaves_nf4_to_engine:
            return {}
        head = self.hf_model.get_output_embeddings()
        kept_in_fp32 = self.hf_model._keep_in_fp32_modules or ()
        layers = {}
        for name, module in self.hf_model.named_modules():
            is_linear = type(module) in (torch.nn.Linear, Conv1D) and "weight" in module._parameters
            if is_linear and module is not head and not any(part in name for part in (".lora_", *kept_in_fp32)):
                layers[f"{name}.weight"] = module
        return layers

    def needs_fp32(self, name: str) -> bool:
        kept_in_fp32 = getattr(self.hf_model, "_keep_in_fp32_modules_strict", None) or ()
        return any(part in name for part in kept_in_fp32)

    def compute_in(self, dtype: torch.dtype) -> None:
        nf4.set_compute_dtype(self.hf_model, dtype)

    def _input_ids(self, pack: Pack) -> Tensor:
        """Return the sequences as [samples, longest]. The padding is on the right, where no token sees it."""
        sequences = [torch.from_numpy(pack.tree.tokens[path]) for path in pack.tree.paths]
        return pad_sequence(sequences, batch_first=True).to(self.device)

    def _places_in_batch(self, pack: Pack) -> Tensor:
        """Return for each token of the tree an index into the flattened `_input_ids`, as [tokens]."""
        tree = pack.tree
        longest = max(map(len, tree.paths))
        places = np.empty(len(tree.tokens), dtype=np.int64)
        for row, path in enumerate(tree.paths):
            places[path] = row * longest + np.arange(len(path))
        return torch.from_numpy(places).to(self.device)


class PackedLM(CausalLM):
    """Runs whole packs through our attention function, and scores their targets without making all logits."""

    def __init__(self, hf_model: Any, temperature: float = 1.0) -> None:
        super().__init__(hf_model, temperature)
        self._logit_transform = kernels.LogitTransform.from_config(hf_model.config.get_text_config())
        hf_model.get_output_embeddings().__class__ = Head
        self.kernel_requests: frozenset[kernels.KernelRequest] = frozenset()  # what a forward pass will call

    def split(self, samples: Sequence[Unit], micro_tokens: int) -> Iterator[Pack]:
        return make_packs(samples, micro_tokens, self.device)

    def forward(self, pack: Pack) -> PolicyOutput:
        transform = dataclasses.replace(self._logit_transform, temperature=self.temperature)
        targets = kernels.Targets(pack.host_sources, pack.host_targets, self.device)
        head = self.hf_model.get_output_embeddings()
        return PolicyOutput(*head(self.hidden_states(pack), (transform, targets)))

    def hidden_states(self, pack: Pack) -> Tensor:
        mask = kernels.TreeMask(pack.tree, self.device)
        attend = pack.over_whole_tree(functools.partial(kernels.pack_attention, mask=mask))
        return self.run_body(pack.tree.tokens[pack.computed_tokens], pack.tree.positions[pack.computed_tokens], attend)

    def run_body(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        """Return the last hidden state of each token, as [tokens, width]. Only `attend` decides what each one sees."""
        input_ids = torch.as_tensor(tokens, device=self.device)[None]
        position_ids = torch.as_tensor(positions, device=self.device)[None]
        # Without a mask, the model would have the host look for packed sequences in the positions.
        mask = torch.ones_like(input_ids)
        output = self.body()(
            input_ids=input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False, attend=attend
        )
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [tokens, vocabulary] in fp32, at temperature 1."""
        head = self.hf_model.get_output_embeddings()
        return self._logit_transform(head(hidden))

    @torch.no_grad()
    def trace_attention(self) -> list[AttentionCall]:
        """Run one token, and return what each layer passes to attention. Configs state that in too many ways."""
        calls = []

        def record(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
            calls.append(AttentionCall(query, key, value, spec))
            tokens, heads, _ = query.shape
            return value.new_zeros(tokens, heads, value.shape[2])

        self.run_body(tokens=[0], positions=[0], attend=record)
        return calls

    def compute_in(self, dtype: torch.dtype) -> None:
        super().compute_in(dtype)
        kernels.select_backends(self.kernel_requests, dtype, self.device)


def name_without_adapter(name: str) -> str:
    """Return the name that a parameter had before PEFT wrapped its layer."""
    return name.replace(".base_layer.", ".")


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # ZeRO-3 has emptied the weights again by the time that the determinism check would compare their shapes.
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, determinism_check="none")
