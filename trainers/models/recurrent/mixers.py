"""Lets the caller decide which tokens a hybrid's state passes through, as `attention.py` does for attention.

The families' layers leave all that carries state to three functions of the same names. Ours take their place, and hand
the work to the extra argument `recur=` of the model's call. The rest of each layer stays stock.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Protocol
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers import kernels
from trainers.kernels import Convolution, ScanInputs, ScanSpec
from trainers.models.patching import RemovableHandle, globals_of, replace_forward, with_globals

CONVOLUTION = "causal_conv1d_forward"
DELTA_RULE = "torch_chunk_gated_delta_rule"
STATE_SPACE = "mamba2_scan_forward"
L2_EPSILON = 1e-6
# The stock layers hand these to a package's kernels, where one is installed.
ACCELERATED = ("causal_conv1d_fn", DELTA_RULE, "mamba2_chunk_scan")


class Recur(Protocol):
    """Computes what a pass's layers carry from token to token. They call it in order."""

    def convolve(self, inputs: Tensor, convolution: Convolution) -> Tensor:
        """Take and return [tokens, channels]."""

    def scan(self, inputs: ScanInputs, spec: ScanSpec) -> Tensor:
        """Take inputs of [tokens, ...], and return [tokens, heads, value width]."""


def find_mixers(hf_model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the modules that carry a state, in a way that is known here."""
    mixers = []
    for module in hf_model.modules():
        called = globals_of(type(module).forward)
        has_unknown_scan = hasattr(module, "A_log") and not called.keys() & {DELTA_RULE, STATE_SPACE}
        if CONVOLUTION in called and not has_unknown_scan:
            mixers.append(module)
    return mixers


def redirect(hf_model: torch.nn.Module) -> list[RemovableHandle]:
    """Make each mixer call `recur`. Return the handles that undo this."""
    ours = {CONVOLUTION: _convolve, DELTA_RULE: _delta_rule, STATE_SPACE: _state_space}
    handles = []
    for module in find_mixers(hf_model):
        forward = with_globals(type(module).forward, ours)
        handles.append(replace_forward(module, functools.partial(forward, module)))
    return handles


@contextlib.contextmanager
def in_plain_torch(hf_model: torch.nn.Module) -> Iterator[None]:
    """Within it, the stock mixers use no package's kernels, since those round too much to be compared with."""
    with contextlib.ExitStack() as stack:
        for file in {inspect.getmodule(type(module)) for module in find_mixers(hf_model)}:
            for name in vars(file).keys() & ACCELERATED:
                stack.enter_context(mock.patch.object(file, name, _undecorated(getattr(file, name))))
        yield


def _undecorated(function: Any) -> Any:
    if isinstance(function, torch.nn.Module):  # The package `kernels` makes one around the function.
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _convolve(
    layer: Any, hidden: Tensor, cache: None, index: int, activation: str | None = None, *, recur: Recur, **_: Any
) -> Tensor:
    """Take and return [1, channels, tokens]."""
    if activation not in (None, "silu", "swish") or layer.dilation != (1,):
        raise NotImplementedError("its convolution is dilated, or has another activation than SiLU")
    convolution = Convolution(layer.weight.squeeze(1), layer.bias, has_silu=activation is not None)
    return recur.convolve(hidden.squeeze(0).T, convolution).T.unsqueeze(0)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, recur: Recur, **options: Any
) -> tuple[Tensor, None]:
    """Take and return [1, tokens, heads, width]. No last state is returned."""
    query, key, value, beta, g = (tensor.squeeze(0) for tensor in (query, key, value, beta, g))
    scale = query.shape[-1] ** -0.5
    if options.get("use_qk_l2norm_in_kernel"):
        query, key = _with_length(query, scale), _with_length(key, 1.0)
    else:
        query = query * scale
    inputs = ScanInputs(query, key, value, step=beta.float(), decay=g.float())
    return recur.scan(inputs, ScanSpec(is_delta=True)).unsqueeze(0), None


def _with_length(states: Tensor, length: float) -> Tensor:
    """Give each head's vector this length. That is an RMS norm with a constant weight."""
    width = states.shape[-1]
    weight = torch.full((width,), length * width**-0.5, device=states.device)
    return kernels.rms_norm(states.float(), weight, L2_EPSILON / width).to(states.dtype)


def _state_space(
    layer: Any, hidden: Tensor, key: Tensor, query: Tensor, step: Tensor, cache: None, *, recur: Recur, **_: Any
) -> Tensor:
    """Take and return [1, tokens, width]. Mamba-2 calls the key B, the query C, the step dt and the rates A."""
    query, key = (states.squeeze(0).unflatten(1, (layer.n_groups, -1)) for states in (query, key))
    value = hidden.squeeze(0).unflatten(1, (layer.num_heads, -1))
    step = F.softplus(step.squeeze(0).float() + layer.dt_bias).clamp(*layer.time_step_limit)
    rates = -layer.A_log.float().exp()
    output = recur.scan(ScanInputs(query, key, value, step, rates * step), ScanSpec(is_delta=False, rates=rates))
    return torch.addcmul(output, layer.D[:, None], value).flatten(1).unsqueeze(0)
