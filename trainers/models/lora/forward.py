"""What PEFT's LoRA layer computes, in fewer passes over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.models.patching import has_replaced_forward


def adapted_linear(layer: Any, adapter_name: str, x: Tensor) -> Tensor:
    """Return the base layer's output plus the adapter's. The scale is applied where a tensor is as wide as the rank."""
    base = layer.base_layer
    lora_a = layer.lora_A[adapter_name]
    lora_b = layer.lora_B[adapter_name]
    scale = layer.scaling[adapter_name]
    if all(_is_plain_product(part, x.dtype) for part in (base, lora_a, lora_b)):
        rows = x.reshape(-1, x.shape[-1])
        output = _AdaptedLinear.apply(rows, base.weight, base.bias, lora_a.weight, lora_b.weight, scale)
        return output.view(*x.shape[:-1], base.out_features)
    output = base(x)
    low_rank = lora_a(x.to(lora_a.weight.dtype)) * scale
    return output + lora_b(low_rank).to(output.dtype)


def _is_plain_product(module: Any, dtype: torch.dtype) -> bool:
    """Return whether the module need not be called. Dropout, ZeRO-3 and tensor parallelism all work through hooks."""
    if type(module) is not torch.nn.Linear or module._forward_pre_hooks or module._forward_hooks:
        return False
    return not has_replaced_forward(module) and module.weight.dtype == dtype


class _AdaptedLinear(torch.autograd.Function):
    """Adds the adapter's products into the base's own, both ways. The base is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        low_rank = F.linear(x, a).mul_(scale)  # [tokens, rank]
        ctx.scale = scale
        ctx.save_for_backward(x, weight, a, b, low_rank)
        return F.linear(x, weight, bias).addmm_(low_rank, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low_rank = ctx.saved_tensors
        low_rank_grad = (grad @ b).mul_(ctx.scale)
        x_grad = (grad @ weight).addmm_(low_rank_grad, a) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, low_rank_grad.T @ x, grad.T @ low_rank, None
