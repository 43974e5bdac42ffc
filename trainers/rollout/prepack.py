"""Faster linear layers for decoding on a CPU.

With few rows, most of a product's time goes into rearranging the weight for the kernel. That is done once for a
whole rollout, at the price of a second copy of the weights while it lasts. Layers with one input become one product.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainers.devices import heap
from trainers.models.head import Head

TYPICAL_ROWS = 32
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextlib.contextmanager
def prepacked(model: torch.nn.Module) -> Iterator[None]:
    """The model's weights must not change inside this block."""
    layers = [module for module in model.modules() if _can_pack(module)]
    try:
        for module in model.modules():
            for names in SIBLINGS:
                siblings: list[Any] = [module._modules.get(name) for name in names]
                if all(map(_can_pack, siblings)) and len({(s.in_features, s.bias is None) for s in siblings}) == 1:
                    joint = _Joint(siblings)
                    for index, layer in enumerate(siblings):
                        vars(layer)["forward"] = functools.partial(joint.part, index)
        for layer in (layer for layer in layers if "forward" not in vars(layer)):
            vars(layer)["forward"] = _product([layer])
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


class _Joint:
    def __init__(self, layers: Sequence[Any]) -> None:
        self._product, self._widths = _product(layers), [layer.out_features for layer in layers]
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._parts:
            parts = torch.ops.aten.split_with_sizes_copy.default(self._product(inputs), self._widths, -1)
            self._parts = dict(enumerate(parts))
        part = self._parts.pop(index)
        self._inputs = inputs if self._parts else None
        return part


def _can_pack(layer: Any) -> bool:
    if type(layer) not in (torch.nn.Linear, Head) or not (layer.weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if layer.weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return layer.weight.dtype == torch.float32


@torch.no_grad()
@heap.not_growing()  # MKL asks for several times what it fills
def _product(layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if weight.dtype == torch.float32 and _prefers_mkl():
        packed, mkl = torch.ops.mkl._mkl_reorder_linear_weight(weight, TYPICAL_ROWS), torch.ops.mkl._mkl_linear.default
        shape = torch.empty(()).expand(weight.shape)  # all that it reads of the plain weight
        return lambda inputs: mkl(inputs, packed, shape, bias, inputs.numel() // inputs.shape[-1])
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


@functools.cache
def _prefers_mkl() -> bool:
    """It is the faster on Intel's cores, and oneDNN on others. A packed weight serves any number of rows."""
    if not (torch.backends.mkl.is_available() and "GenuineIntel" in Path("/proc/cpuinfo").read_text()):
        return False
    weight = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, TYPICAL_ROWS)
    trials = (weight.repeat(5, 1)[:rows] for rows in (1, 7, 1000))
    return all(
        torch.allclose(torch.ops.mkl._mkl_linear(rows, packed, weight, None, len(rows)), rows @ weight.T, atol=1e-2)
        for rows in trials
    )
