"""An adapter added into its base's weights: for the length of a rollout, or on their way to a file."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.models.head import Head
from trainers.models.hf.weight_source import first_parameter_names
from trainers.models.lora import embeddings, nf4
from trainers.models.lora.layers import ADAPTER_NAME, adapted_layers

log = logging.getLogger(__name__)

MAX_MEMORY_SHARE = 0.5  # of what is free; the KV cache needs the rest


@contextlib.contextmanager
def merged(hf_model: Any, free_bytes: int) -> Iterator[None]:
    """Put plain layers in place of the adapted ones. They are copies, since unmerging would round the base."""
    layers = adapted_layers(hf_model)
    head = hf_model.get_output_embeddings()
    has_token_rows = hasattr(head, embeddings.TOKEN_ROWS)
    needed_bytes = sum(_size(layer) * layer.lora_A[ADAPTER_NAME].weight.element_size() for layer in layers.values())
    if has_token_rows:
        needed_bytes += head.weight.nbytes
    has_room = needed_bytes <= MAX_MEMORY_SHARE * free_bytes
    if not has_room:
        log.warning(f"There is no room for {needed_bytes / 2**30:.1f} GiB of merged weights, so sampling is slower.")
    if not has_room or not layers:
        yield
        return

    dither = _dither(max(map(_size, layers.values())), hf_model.device)
    with contextlib.ExitStack() as restore:
        for name, layer in layers.items():
            restore.callback(hf_model.set_submodule, name, layer)
            hf_model.set_submodule(name, _merged_layer(layer, dither))
        if has_token_rows:
            _, head_name = embeddings.module_names(hf_model)
            restore.callback(hf_model.set_submodule, head_name, head)
            hf_model.set_submodule(head_name, _merged_head(head))
        yield


def merge_into(
    base_weights: Iterable[tuple[str, Tensor]], hf_model: Any, adapter_weights: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yield the base's weights with the adapter's products added, and its embeddings or rows in their places.

    `hf_model` is the adapted model, which gives only the structure. No tensor that is passed in changes.
    """
    layers = adapted_layers(hf_model)
    embedding_parameters = embeddings.named_parameters(hf_model)
    first_names = first_parameter_names(hf_model)  # `adapter_weights` has a tied parameter under its first name only.
    for name, weight in base_weights:
        module_name = name.removesuffix(".weight")
        rows_name = f"{module_name}.{embeddings.TOKEN_ROWS}"
        if rows_name in embedding_parameters:
            rows = adapter_weights[first_names[rows_name]]
            weight = embeddings.with_rows(hf_model.get_submodule(module_name), weight, rows)
        elif name in embedding_parameters:
            weight = adapter_weights.get(first_names[name], weight)
        elif module_name in layers:
            lora_a = adapter_weights[f"{module_name}.lora_A.{ADAPTER_NAME}.weight"]
            lora_b = adapter_weights[f"{module_name}.lora_B.{ADAPTER_NAME}.weight"]
            weight = _merged_weight(layers[module_name], weight, lora_a, lora_b)
        yield name, weight


def _size(layer: Any) -> int:
    return layer.in_features * layer.out_features


def _merged_weight(layer: Any, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    delta = lora_b.float() @ lora_a.float()
    if isinstance(layer.get_base_layer(), Conv1D):  # Its weight is [inputs, outputs].
        delta = delta.T
    total = weight.float() + layer.scaling[ADAPTER_NAME] * delta
    return _round_to(weight.dtype, total, _dither(weight.numel(), weight.device))


@torch.no_grad()
def _merged_layer(layer: Any, dither: Tensor) -> torch.nn.Linear:
    """Return a plain layer in the dtype of the adapter, also for a quantized base."""
    base = layer.get_base_layer()
    lora_a = layer.lora_A[ADAPTER_NAME].weight
    lora_b = layer.lora_B[ADAPTER_NAME].weight
    weight = nf4.dequantize(base) if nf4.is_quantized(base) else base.weight
    if isinstance(base, Conv1D):
        weight = weight.T
    dtype = lora_a.dtype
    total = torch.addmm(weight.to(dtype).float(), lora_b.float(), lora_a.float(), alpha=layer.scaling[ADAPTER_NAME])
    linear = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
    linear.weight = torch.nn.Parameter(_round_to(dtype, total, dither), requires_grad=False)
    linear.bias = base.bias
    return linear


@torch.no_grad()
def _merged_head(head: Any) -> Head:
    plain = Head(head.in_features, head.out_features, device="meta")
    plain.weight = torch.nn.Parameter(embeddings.with_rows(head, head.weight, head.token_rows), requires_grad=False)
    plain.bias = head.bias
    return plain


def _dither(count: int, device: torch.device) -> Tensor:
    """Return random numbers of 16 bits, the same each time."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randint(2**16, [count], generator=generator, dtype=torch.int32, device=device)


def _round_to(dtype: torch.dtype, total: Tensor, dither: Tensor) -> Tensor:
    """Cast the fp32 `total`, which may be overwritten. To bf16 it is rounded stochastically.

    The base lies on bf16's grid, so rounding to the nearest would erase every change below half a step. Adding random
    bits under the 16 that are cut off makes the rounding right on average.
    """
    if dtype == torch.bfloat16:
        bits = total.view(torch.int32)
        bits.add_(dither[: total.numel()].view(total.shape))
        bits.bitwise_and_(-(2**16))
    return total.to(dtype)
