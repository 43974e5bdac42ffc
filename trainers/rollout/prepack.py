"""Faster linear layers for decoding on a CPU.

With few rows, most of a product's time goes into rearranging the weight for the kernel. oneDNN can do
that once for a whole rollout, at the price of a second copy of the weights while it lasts.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainers.models.head import Head

TYPICAL_ROWS = 32


@contextlib.contextmanager
def prepacked(model: torch.nn.Module) -> Iterator[None]:
    """The model's weights must not change inside this block."""
    plain: list[Any] = [module for module in model.modules() if type(module) in (torch.nn.Linear, Head)]
    layers = [layer for layer in plain if _can_pack(layer.weight)]
    for layer in layers:
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), TYPICAL_ROWS)
        vars(layer)["forward"] = functools.partial(_linear, weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
