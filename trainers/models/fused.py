"""Puts our kernels in place of Llama's norm, gated MLP and rotation, which most families copy, and of two other norms.

`llama_like.py` says which modules qualify. Their linear layers are still called as modules, so adapters and engines see
no difference.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers import kernels
from trainers.models.llama_like import is_gated_norm, is_gemma_norm, is_llama_mlp, is_llama_norm, is_llama_rotation
from trainers.models.patching import RemovableHandle, globals_of, has_replaced_forward, replace_forward, with_globals

ROTATION = "apply_rotary_pos_emb"  # the function in a family's file that its attention calls


def fuse(hf_model: torch.nn.Module) -> list[RemovableHandle]:
    """Give each module that qualifies a forward that uses our kernels. Return the handles that undo this."""
    handles = []
    for module in hf_model.modules():
        if has_replaced_forward(module):
            continue
        forward = _fused_forward(module)
        if forward:
            handles.append(replace_forward(module, functools.partial(forward, module)))
    return handles


def _fused_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
    if is_llama_norm(module):
        return _rms_norm
    if is_gemma_norm(module):
        return _gemma_norm
    if is_gated_norm(module):
        return _gated_norm
    if is_llama_mlp(module):
        return _gated_mlp
    return _with_fused_rotation(type(module).forward)


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    if weight.dtype != hidden_states.dtype or len(weight) != hidden_states.shape[-1]:
        return type(module).forward(module, hidden_states)
    return kernels.rms_norm(hidden_states, weight, module.variance_epsilon)


def _gemma_norm(module: Any, x: Tensor) -> Tensor:
    return kernels.rms_norm(x.float(), 1.0 + module.weight.float(), module.eps).to(x.dtype)


def _gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    if not module.weight.dtype == hidden_states.dtype == gate.dtype or gate.shape != hidden_states.shape:
        return type(module).forward(module, hidden_states, gate)
    return kernels.gated_silu(gate, kernels.rms_norm(hidden_states, module.weight, module.variance_epsilon))


def _gated_mlp(module: Any, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    up = module.up_proj(x)
    if gate.dtype != up.dtype or gate.shape != up.shape:
        return module.down_proj(F.silu(gate) * up)
    return module.down_proj(kernels.gated_silu(gate, up))


@functools.cache
def _with_fused_rotation(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return an attention's own forward with our rotation in it, or None if it does not call one like Llama's."""
    stock_rotation = globals_of(forward).get(ROTATION)
    if stock_rotation is None or not is_llama_rotation(stock_rotation):
        return None
    return with_globals(forward, {ROTATION: functools.partial(_rotate_query_and_key, stock_rotation)})


def _rotate_query_and_key(
    stock_rotation: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Rotate states of [1, heads, tokens, width] by angles of [1, tokens, width].

    Any other call, such as one that rotates only a part of each head, goes to `stock_rotation`.
    """
    is_one_sequence = len(query) == len(key) == 1
    covers_whole_heads = cos.shape == sin.shape == (1, *query.shape[2:]) == (1, *key.shape[2:])
    has_one_dtype = cos.dtype == sin.dtype == query.dtype == key.dtype
    if args or kwargs or cos.requires_grad or not (is_one_sequence and covers_whole_heads and has_one_dtype):
        return stock_rotation(query, key, cos, sin, *args, **kwargs)
    cos = cos.squeeze(0)
    sin = sin.squeeze(0)
    return _rotate(query, cos, sin), _rotate(key, cos, sin)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens_first = states.squeeze(0).transpose(0, 1)
    return kernels.rotate(tokens_first, cos, sin).transpose(0, 1).unsqueeze(0)
