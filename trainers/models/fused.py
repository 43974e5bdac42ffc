"""Puts our kernels in place of Llama's norm, gate and rotation.

Most families copy them. A module gets ours only if its own is the same, and its linear layers are still called as
modules, so adapters and engines see no difference.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from trainers import kernels

ROTATION = "apply_rotary_pos_emb"


def fuse(hf_model: torch.nn.Module) -> None:
    for module in hf_model.modules():
        if _is_like(module, LlamaRMSNorm) and module.weight.ndim == 1:
            forward: Callable[..., Any] | None = _norm
        elif _is_like(module, LlamaMLP) and type(module.act_fn) in (type(ACT2FN["silu"]), torch.nn.SiLU):
            forward = _gated
        else:
            forward = _rotating(type(module).forward)
        if forward and "forward" not in vars(module):
            module.forward = MethodType(forward, module)  # which a deep copy binds to the copy


def undo(hf_model: torch.nn.Module) -> None:
    for module in hf_model.modules():
        if getattr(vars(module).get("forward"), "__func__", 0) in (_norm, _gated, _rotating(type(module).forward)):
            del vars(module)["forward"]


def _is_like(module: Any, kind: Any) -> bool:
    own, other = getattr(type(module).forward, "__code__", None), kind.forward.__code__
    return all(getattr(own, part, None) == getattr(other, part) for part in ("co_code", "co_names", "co_consts"))


def _norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight, eps = module.weight, module.variance_epsilon
    if weight.dtype != hidden_states.dtype or len(weight) != hidden_states.shape[-1]:
        return type(module).forward(module, hidden_states)
    return kernels.rms_norm(hidden_states, weight, eps)


def _gated(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    if gate.dtype != up.dtype or gate.shape != up.shape:
        return module.down_proj(module.act_fn(gate) * up)
    return module.down_proj(kernels.gated_silu(gate, up))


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
        with kernels.recording_requests():  # No run needs a kernel for these shapes.
            pairs = zip(own(query, key, cos, sin), _rotate_both(own, query, key, cos, sin), strict=True)
        return all(torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments
        return False


def _rotate_both(own: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    """The states are [1, heads, tokens, width], and the angles [1, tokens, width]. Anything else is left to `own`."""
    is_whole = cos.shape == sin.shape == (1, *query.shape[2:]) == (1, *key.shape[2:]) and len(query) == len(key) == 1
    is_alike = cos.dtype == sin.dtype == query.dtype == key.dtype
    if more or named or cos.requires_grad or not (is_whole and is_alike):
        return own(query, key, cos, sin, *more, **named)
    cos, sin = cos.squeeze(0), sin.squeeze(0)
    return _rotate(query, cos, sin), _rotate(key, cos, sin)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return kernels.rotate(states.squeeze(0).transpose(0, 1), cos, sin).transpose(0, 1).unsqueeze(0)
