"""A causal LM as one module from embedding to head: a pack goes in, and a log-prob for each target comes out.

`CausalLM` is the plain path, which serves any model. `PackedLM` is the fast path. `fast_path.py` chooses between them.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections import defaultdict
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
from trainers.models.attention import Attend
from trainers.models.base import Model
from trainers.models.head import Head
from trainers.models.lora import dropout, nf4
from trainers.models.patching import replace_forward
from trainers.models.recurrent.mixers import Recur, find_mixers
from trainers.models.recurrent.over_runs import RunRecurrence
from trainers.models.recurrent.runs import cut_into_runs
from trainers.models.vision.encoder import ImageEncoder, PlacedImage, both_ways, grid_positions, place_images
from trainers.models.vision.families import FAMILIES
from trainers.models.vision.towers import language_model_of, media_token_ids

WeightReader = Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]


class PolicyOutput(NamedTuple):
    """All tensors are [targets] in fp32, at the model's temperature, and all have a gradient."""

    log_probs: Tensor
    entropy: Tensor  # of the distribution that each target is drawn from
    log_partition: Tensor  # the logsumexp of that distribution's logits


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
        self.has_dropout = False  # in its adapter
        self.media_token_ids = media_token_ids(hf_model.config)
        self.eval()  # The stock dropout would make the result depend on how samples are packed.

    def split(self, samples: Sequence[Unit], micro_tokens: int) -> Iterator[Pack]:
        for unit in samples:
            yield Pack([unit], Tree.of([sample.inputs for sample in samples_of(unit)]), self.device)

    def forward(self, pack: Pack) -> PolicyOutput:
        with self._with_dropout(pack):
            output = self.hf_model(input_ids=self._input_ids(pack), use_cache=False)
        logits = output.logits.flatten(0, 1)[self._places_in_batch(pack)[pack.sources]]  # [targets, vocabulary]
        logits = logits.float() / self.temperature
        all_log_probs = logits.log_softmax(-1)
        entropy = -(all_log_probs.exp() * all_log_probs.clamp(min=kernels.MIN_LOG_PROB)).sum(-1)
        log_probs = all_log_probs.gather(1, pack.targets[:, None])[:, 0]
        return PolicyOutput(log_probs, entropy, logits.logsumexp(-1))

    def hidden_states(self, pack: Pack) -> Tensor:
        """Return the last hidden state of each token of the pack's tree, as [tokens, width]."""
        with self._with_dropout(pack):
            output = self.body()(input_ids=self._input_ids(pack), use_cache=False)
        return output[0].flatten(0, 1)[self._places_in_batch(pack)]

    def body(self) -> Any:
        """Return the model without its head, and without the towers of a family whose images are known here."""
        if self.hf_model.config.model_type in FAMILIES:
            return language_model_of(self.hf_model)
        if self.hf_model.base_model is not self.hf_model:
            return self.hf_model.base_model
        # Some families have a wrong `base_model_prefix`.
        return next(child for child in self.hf_model.children() if isinstance(child, PreTrainedModel))

    def checkpoint_layers(self) -> None:
        """Recompute each layer in the backward pass. The stock switch works only with dropout on."""
        layers = self._marked_layers(self.hf_model)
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
        return Sample(prompt_ids, response_ids, loss_mask=np.ones(1, dtype=bool), is_filler=True)

    def layers(self) -> list[torch.nn.Module]:
        return self._marked_layers(self.body())

    def token_counts(self, pack: Pack) -> np.ndarray:
        """Return for each row of a layer's hidden states how many samples have that token."""
        is_real = [not sample.is_filler for sample in pack.samples]
        is_token = self._to_rows(pack, np.ones(len(pack.tree.tokens), np.float32))
        return is_token * np.repeat(is_real, len(is_token) // len(is_real))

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

    def _with_dropout(self, pack: Pack) -> contextlib.AbstractContextManager[None]:
        return dropout.over(pack, self._to_rows) if self.has_dropout else contextlib.nullcontext()

    def _to_rows(self, pack: Pack, per_token: np.ndarray) -> np.ndarray:
        """Lay a number for each token of the tree out as the rows of a layer's hidden states are."""
        rows = np.zeros((len(pack.samples), max(map(len, pack.tree.paths))), per_token.dtype)
        for row, path in enumerate(pack.tree.paths):
            rows[row, : len(path)] = per_token[path]
        return rows.ravel()

    def _marked_layers(self, root: torch.nn.Module) -> list[torch.nn.Module]:
        marked = [module for module in root.modules() if isinstance(module, GradientCheckpointingLayer)]
        class_names = self.hf_model._no_split_modules or ()
        return [*marked] or [module for module in root.modules() if type(module).__name__ in class_names]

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
        self.is_hybrid = bool(find_mixers(hf_model))
        self.image_encoder: ImageEncoder | None = None  # It has one if the run's rows have images.
        self._is_in_lockstep = False
        self._body = [self.body()]  # In a list it is no child module. Decoding cannot afford to search for it.

    def split(self, samples: Sequence[Unit], micro_tokens: int) -> Iterator[Pack]:
        return make_packs(samples, micro_tokens, self.device)

    def forward(self, pack: Pack) -> PolicyOutput:
        transform = dataclasses.replace(self._logit_transform, temperature=self.temperature)
        targets = kernels.Targets(pack.host_sources, pack.host_targets, self.device)
        head = self.hf_model.get_output_embeddings()
        return PolicyOutput(*head(self.hidden_states(pack), (transform, targets)))

    def hidden_states(self, pack: Pack) -> Tensor:
        recur = RunRecurrence(cut_into_runs(pack.tree), self.device) if self.is_hybrid else None
        attend = functools.partial(kernels.pack_attention, mask=kernels.TreeMask(pack.tree, self.device))
        placed = place_images(pack.tree, [sample.images for sample in pack.samples])
        attend, recur = pack.over_whole_tree(self.attention_with(placed, attend), recur)
        with self._with_dropout(pack):
            return self.run_tree(pack.tree, placed, attend, recur, pack.computed_tokens, self._is_in_lockstep)

    def token_counts(self, pack: Pack) -> np.ndarray:
        return pack.token_counts[pack.computed_tokens]

    def _to_rows(self, pack: Pack, per_token: np.ndarray) -> np.ndarray:
        return per_token[pack.computed_tokens]

    def keep_in_lockstep(self) -> None:
        self._is_in_lockstep = True

    def attention_with(self, placed: Sequence[PlacedImage], attend: Attend) -> Attend:
        """Return the attention over a tree that has these images, given the causal one."""
        if placed and self.image_encoder and self.image_encoder.family.attends_both_ways:
            return both_ways(attend, placed, self.device)
        return attend

    def run_tree(
        self,
        tree: Tree,
        placed: Sequence[PlacedImage],
        attend: Attend,
        recur: Recur | None,
        own: slice,
        in_lockstep: bool = False,
    ) -> Tensor:
        """Return the last hidden state of the tokens `own` of a tree with these images, as [tokens, width]."""
        if not self.image_encoder:
            return self.run_body(tree.tokens[own], tree.positions[own], attend, recur)
        embeddings = self._body[0].get_input_embeddings()(torch.from_numpy(tree.tokens[None, own]).to(self.device))
        inputs = self.image_encoder.inputs(self.hf_model.base_model, embeddings, placed, own, in_lockstep)
        positions = tree.positions[None]
        if self.image_encoder.family.has_grid_positions:
            positions = grid_positions(tree, placed)[:, None]
        return self._call_body(inputs, torch.from_numpy(positions[..., own]).to(self.device), attend, recur)

    def run_body(self, tokens: Any, positions: Any, attend: Attend, recur: Recur | None) -> Tensor:
        """Return the last hidden state of each token of text, as [tokens, width].

        Only `attend`, and in a hybrid `recur`, decide what each one sees.
        """
        inputs = {"input_ids": torch.as_tensor(tokens, device=self.device)[None]}
        return self._call_body(inputs, torch.as_tensor(positions, device=self.device)[None], attend, recur)

    def _call_body(self, inputs: dict[str, Any], positions: Tensor, attend: Attend, recur: Recur | None) -> Tensor:
        # Without a mask, the model would have the host look for packed sequences in the positions.
        mask: Any = positions.new_ones(positions.shape[-2:])
        if self.is_hybrid:  # With one, it would have the host look for padding. So each type of layer gets none.
            mask = defaultdict(type(None))
            inputs = inputs | {"recur": recur}
        output = self._body[0](**inputs, position_ids=positions, attention_mask=mask, use_cache=False, attend=attend)
        return output.last_hidden_state.squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return [tokens, vocabulary] in fp32, at temperature 1."""
        head = self.hf_model.get_output_embeddings()
        return self._logit_transform(head(hidden))

    def compute_in(self, dtype: torch.dtype) -> None:
        super().compute_in(dtype)
        kernels.select_backends(self.kernel_requests, dtype, self.device)


def name_without_adapter(name: str) -> str:
    """Return the name that a parameter had before PEFT wrapped its layer."""
    return name.replace(".base_layer.", ".")


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    run = functools.partial(contextvars.copy_context().run, forward, **kwargs)  # It has the pack's dropout.
    # ZeRO-3 has emptied the weights again by the time that the determinism check would compare their shapes.
    return checkpoint(run, *args, use_reentrant=False, determinism_check="none")
