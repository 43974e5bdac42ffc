"""Tells whether a norm, an MLP or a rotation computes what Llama's does, by running both on the same inputs.

A module's own weights cannot tell: they may be placeholders, on the meta device, or so tame that a clamp never acts.
So its class's forward runs on a shallow copy, with random weights on the CPU. Each module is judged by itself, since
the layers of one model may differ in a setting such as a clamp's limit.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # Some norms differ only in where they round.
MAGNITUDES = (1e-4, 1.0, 10.0, 1e6)  # The smallest shows where an epsilon is added, and the largest any clamp.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MLP_WIDTH = 16
HEAD_WIDTH = 512  # It is wide enough to show a rotation that stops after a fixed number of dimensions.


def is_llama_norm(module: Any) -> bool:
    """Return whether the module is an RMS norm by its `weight` and `variance_epsilon`, rounded as Llama's is."""
    if type(module) is LlamaRMSNorm:
        return True
    return hasattr(module, "variance_epsilon") and _agrees_as_norm(module, type(module).forward, LlamaRMSNorm.forward)


def is_gemma_norm(module: Any) -> bool:
    """Return whether the module is an RMS norm in fp32 by its `eps`, which scales by one plus its `weight`."""
    return hasattr(module, "eps") and _agrees_as_norm(module, type(module).forward, _gemma_norm)


def is_gated_norm(module: Any) -> bool:
    """Return whether the module is Llama's norm times the SiLU of its second argument, as in Gated DeltaNet."""
    forward = type(module).forward
    if not hasattr(module, "variance_epsilon") or list(inspect.signature(forward).parameters)[2:] != ["gate"]:
        return False

    def gated(twin: Any, x: Tensor) -> Tensor:
        return forward(twin, x, _gate_for(x))

    def reference(twin: Any, x: Tensor) -> Tensor:
        return (LlamaRMSNorm.forward(twin, x) * F.silu(_gate_for(x).float())).to(x.dtype)

    return _agrees_as_norm(module, gated, reference)


def is_llama_mlp(module: Any) -> bool:
    """Return whether the module computes `down_proj(silu(gate_proj(x)) * up_proj(x))`, and nothing else."""
    if not hasattr(module, "gate_proj") or _stateful_members(module) != set(PROJECTIONS):
        return False
    for dtype in DTYPES:
        twin = copy.copy(module)
        twin._modules = dict(module._modules)
        for seed, name in enumerate(PROJECTIONS, start=1):
            weight = _random(MLP_WIDTH, MLP_WIDTH, seed=seed).to(dtype)
            bias = _random(MLP_WIDTH, seed=seed).to(dtype)
            twin._modules[name] = functools.partial(F.linear, weight=weight, bias=bias)
        if not _agree(type(module).forward, _llama_mlp, twin, MLP_WIDTH, dtype):
            return False
    return True


def is_llama_rotation(rotation: Any) -> bool:
    """Return whether the function rotates the two halves of whole heads. It is linear, so one random input tells."""
    query, key = _random(2, 1, 3, 5, HEAD_WIDTH, seed=0)  # each [1, heads, tokens, width]
    cos, sin = _random(2, 1, 5, HEAD_WIDTH, seed=1)  # each [1, tokens, width]
    expected = apply_rotary_pos_emb(query, key, cos, sin)
    try:
        pairs = zip(rotation(query, key, cos, sin), expected, strict=True)
        return all(torch.allclose(actual, due, atol=1e-5) for actual, due in pairs)
    except Exception:  # It takes other arguments.
        return False


def _agrees_as_norm(module: Any, forward: Callable[..., Any], reference: Callable[..., Any]) -> bool:
    if _stateful_members(module) != {"weight"} or not isinstance(module.weight, Tensor) or module.weight.ndim != 1:
        return False
    width = len(module.weight)
    for dtype in DTYPES:
        twin = copy.copy(module)
        twin._parameters = module._parameters | {"weight": _random(width, seed=1).to(dtype)}
        if not _agree(forward, reference, twin, width, dtype):
            return False
    return True


def _gemma_norm(module: Any, x: Tensor) -> Tensor:
    wide = x.float()
    normalized = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + module.eps)
    return (normalized * (1.0 + module.weight.float())).type_as(x)


def _gate_for(x: Tensor) -> Tensor:
    return (30 * _random(*x.shape, seed=2)).to(x.dtype)


def _llama_mlp(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(F.silu(module.gate_proj(x)) * module.up_proj(x))


def _stateful_members(module: torch.nn.Module) -> set[str]:
    """Return the names of the module's own parameters and buffers, and of the children that have any."""
    tensors = itertools.chain(module.named_parameters(remove_duplicate=False), module.named_buffers())
    return {name.partition(".")[0] for name, _ in tensors}


def _agree(
    forward: Callable[..., Any], reference: Callable[..., Any], module: Any, width: int, dtype: torch.dtype
) -> bool:
    """Return whether two forwards of `module` give the same output and gradient, to the bit."""
    if len(inspect.signature(forward).parameters) != 2:  # A further argument, such as a gate, would go untested.
        return False
    magnitudes = torch.tensor(MAGNITUDES, device="cpu")[:, None]
    inputs = (_random(2, len(MAGNITUDES), width, seed=0) * magnitudes).to(dtype)
    try:
        actual = _output_and_gradient(forward, module, inputs)
        expected = _output_and_gradient(reference, module, inputs)
        return all(map(_is_identical, actual, expected))
    except Exception:  # It needs more than Llama's does.
        return False


@torch.enable_grad()
def _output_and_gradient(forward: Callable[..., Any], module: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    inputs = inputs.detach().requires_grad_()
    output = forward(module, inputs.clone())
    (gradient,) = torch.autograd.grad(output.sum(), inputs)
    return output, gradient


def _is_identical(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    return torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True)  # The largest inputs overflow fp16.


def _random(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
