"""An adapter added into its base's weights: for the length of a rollout, or on their way to a file."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.models.head import Head
from trainers.models.lora import embeddings, nf4
from trainers.models.lora.layers import NAME, adapted_layers

log = logging.getLogger(__name__)

MERGED_SHARE = 0.5  # of free memory; the KV cache needs the rest


@contextlib.contextmanager
def merged(hf_model: Any, free_bytes: int) -> Iterator[None]:
    """Plain layers stand in for the adapted ones. They are copies, since unmerging would round the base."""
    layers = adapted_layers(hf_model)
    needed = sum(m.in_features * m.out_features * m.lora_A[NAME].weight.element_size() for m in layers.values())
    head = hf_model.get_output_embeddings()
    has_rows = hasattr(head, embeddings.ROWS)
    if has_rows:
        needed += head.weight.nbytes
    if needed > MERGED_SHARE * free_bytes:
        log.warning(f"There is no room for {needed / 2**30:.1f} GiB of merged weights, so sampling is slower.")
        layers = {}
    if not layers:
        yield
        return
    dither = _dither(max(layer.in_features * layer.out_features for layer in layers.values()), hf_model.device)
    if has_rows:
        layers[embeddings.names_of(hf_model)[1]] = head
    try:
        for name, layer in layers.items():
            hf_model.set_submodule(name, _merge_rows(head) if layer is head else _merge(layer, dither))
        yield
    finally:
        for name, layer in layers.items():
            hf_model.set_submodule(name, layer)


def merge_into(
    base: Iterable[tuple[str, Tensor]], hf_model: Any, adapter: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The base's weights, with the adapter's products added, and its tables and rows in their places."""
    layers = adapted_layers(hf_model)
    # `adapter` has a tied parameter under its first name only.
    first_names = {parameter: name for name, parameter in hf_model.named_parameters()}
    own = {name: first_names[parameter] for name, parameter in embeddings.parameters_of(hf_model).items()}
    for name, weight in base:
        prefix = name.removesuffix(".weight")
        rows_name = own.get(f"{prefix}.{embeddings.ROWS}")
        if rows_name:
            weight = embeddings.with_rows(hf_model.get_submodule(prefix), weight, adapter[rows_name])
        elif name in own:
            weight = adapter.get(own[name], weight)
        elif prefix in layers:
            layer = layers[prefix]
            down, up = (adapter[f"{prefix}.lora_{side}.{NAME}.weight"].float() for side in "AB")
            change = (up @ down).T if isinstance(layer.get_base_layer(), Conv1D) else up @ down
            total = weight.float() + layer.scaling[NAME] * change
            weight = _rounded(total, weight.dtype, _dither(weight.numel(), weight.device))
        yield name, weight


@torch.no_grad()
def _merge(layer: Any, dither: Tensor) -> torch.nn.Linear:
    base, down, up = layer.get_base_layer(), layer.lora_A[NAME].weight, layer.lora_B[NAME].weight
    weight = nf4.dequantize(base) if nf4.is_quantized(base) else base.weight
    weight = weight.T if isinstance(base, Conv1D) else weight
    total = torch.addmm(weight.to(down.dtype).float(), up.float(), down.float(), alpha=layer.scaling[NAME])
    plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
    plain.weight, plain.bias = torch.nn.Parameter(_rounded(total, down.dtype, dither), requires_grad=False), base.bias
    return plain


@torch.no_grad()
def _merge_rows(head: Any) -> Head:
    plain = Head(head.in_features, head.out_features, device="meta")
    plain.weight = torch.nn.Parameter(embeddings.with_rows(head, head.weight, head.token_rows), requires_grad=False)
    plain.bias = head.bias
    return plain


def _dither(count: int, device: torch.device) -> Tensor:
    return torch.randint(
        2**16, [count], generator=torch.Generator(device).manual_seed(0), dtype=torch.int32, device=device
    )


def _rounded(total: Tensor, dtype: torch.dtype, dither: Tensor) -> Tensor:
    if dtype == torch.bfloat16:
        # The base lies on bf16's grid, so rounding to the nearest would erase every change below half a step.
        # Random bits under the 16 that are cut off make the rounding right on average.
        total.view(torch.int32).add_(dither[: total.numel()].view(total.shape)).bitwise_and_(-(2**16))
    return total.to(dtype)
