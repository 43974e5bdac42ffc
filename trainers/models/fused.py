"""Llama's norm, gate and rotation, in fewer passes over memory and with less kept for the backward pass.

Most families copy them. A module gets ours only if its own is the same, and its linear layers are still called as
modules, so adapters and engines see no difference.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

ROTATION = "apply_rotary_pos_emb"


def fuse(stock: torch.nn.Module) -> None:
    for module in stock.modules():
        if _is_like(module, LlamaRMSNorm) and module.weight.ndim == 1:
            forward: Callable[..., Any] | None = _norm
        elif _is_like(module, LlamaMLP) and type(module.act_fn) in (type(ACT2FN["silu"]), torch.nn.SiLU):
            forward = _gated
        else:
            forward = _rotating(type(module).forward)
        if forward and "forward" not in vars(module):
            module.forward = MethodType(forward, module)  # which a deep copy binds to the copy


def undo(stock: torch.nn.Module) -> None:
    for module in stock.modules():
        if getattr(vars(module).get("forward"), "__func__", 0) in (_norm, _gated, _rotating(type(module).forward)):
            del vars(module)["forward"]


def _is_like(module: Any, kind: Any) -> bool:
    own, other = getattr(type(module).forward, "__code__", None), kind.forward.__code__
    return all(getattr(own, part, None) == getattr(other, part) for part in ("co_code", "co_names", "co_consts"))


def _norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight, eps = module.weight, module.variance_epsilon
    if weight.dtype != hidden_states.dtype:
        return type(module).forward(module, hidden_states)
    if not hidden_states.is_cpu:
        return F.rms_norm(hidden_states, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _Norm.apply(hidden_states, weight, eps)
    return _normalize(hidden_states, weight, eps)[0]


def _normalize(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    exact = hidden.float()
    length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
    scale = torch.addcmul(_constant(eps), length, length, value=1 / len(weight)).rsqrt_()
    return (exact * scale).to(hidden.dtype).mul_(weight), scale


@functools.cache
def _constant(value: float) -> Tensor:
    return torch.tensor(value)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, scale = _normalize(hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """A CPU has a kernel only for layer norm's. At a mean of 0, that lacks just the term added here."""
        hidden, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        hidden_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, hidden, weight.shape, torch.zeros_like(scale), scale, weight.float(), None, wanted
        )
        term = (grad @ weight).unsqueeze(-1) * scale / len(weight)
        return hidden_grad.add_(term.to(grad.dtype)), weight_grad, None


def _gated(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(_Gate.apply(gate, up) if torch.is_grad_enabled() else F.silu(gate).mul_(up))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = grad * up
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        return gate_grad, F.silu(gate).mul_(grad)


@functools.cache
def _rotating(forward: Any) -> Callable[..., Any] | None:
    """An attention's own code, with our rotation among its globals."""
    plain = inspect.unwrap(forward)
    if not isinstance(plain, FunctionType) or ROTATION not in plain.__code__.co_names:
        return None
    if not _rotates_halves(own := plain.__globals__.get(ROTATION)):
        return None
    names = plain.__globals__ | {ROTATION: functools.partial(_rotate_both, own)}
    changed = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    changed.__kwdefaults__ = plain.__kwdefaults__
    return changed


def _rotates_halves(own: Any) -> bool:
    """It is linear in each argument, so random ones tell."""
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 1, 3, 5, 8, generator=generator)
    cos, sin = torch.randn(2, 1, 5, 8, generator=generator)
    try:
        pairs = zip(own(query, key, cos, sin), _rotate_both(own, query, key, cos, sin), strict=True)
        return all(torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments
        return False


def _rotate_both(own: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    if more or named or cos.shape[-1] != query.shape[-1] or cos.dtype != query.dtype or cos.requires_grad:
        return own(query, key, cos, sin, *more, **named)
    rotate = _Rotation.apply if torch.is_grad_enabled() else _rotate
    cos, (low_sin, high_sin) = cos.unsqueeze(1), sin.unsqueeze(1).chunk(2, -1)
    return rotate(query, cos, low_sin, high_sin), rotate(key, cos, low_sin, high_sin)


def _rotate(states: Tensor, cos: Tensor, low_sin: Tensor, high_sin: Tensor, sign: int = 1) -> Tensor:
    output = states * cos
    (low, high), (new_low, new_high) = states.chunk(2, -1), output.chunk(2, -1)
    new_low.addcmul_(high, low_sin, value=-sign)
    new_high.addcmul_(low, high_sin, value=sign)
    return output


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *angles: Tensor) -> Tensor:
        ctx.save_for_backward(*angles)
        return _rotate(states, angles[0], angles[1], angles[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, low_sin, high_sin = ctx.saved_tensors
        return _rotate(grad, cos, high_sin, low_sin, -1), None, None, None
