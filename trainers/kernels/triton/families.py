"""The kernels that the families of hybrids have published for whole sequences. Each serves where it is installed."""

import functools
import importlib
from typing import Any

from torch import Tensor

from trainers.kernels.arguments import Convolution, ScanInputs, ScanSpec
from trainers.kernels.native import Unsupported

MAMBA_CHUNK = 256  # the size that Mamba-2's authors use


def convolve(inputs: Tensor, convolution: Convolution) -> Tensor:
    function = _installed("causal-conv1d", "causal_conv1d", "causal_conv1d_fn")
    weight, bias, has_silu = convolution
    output = function(inputs.contiguous().T[None], weight, bias, activation="silu" if has_silu else None)
    return output[0].T[weight.shape[1] - 1 :]


def scan(inputs: ScanInputs, spec: ScanSpec, state: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, step, decay = inputs
    if spec.is_delta:
        function = _installed("flash-linear-attention", "fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
        query, key = (states.repeat_interleave(value.shape[2] // key.shape[2], 2) for states in (query, key))
        return function(query, key, value, g=decay, beta=step, scale=1.0, initial_state=state, output_final_state=True)

    function = _installed("mamba-ssm", "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    transposed = state.mT.contiguous()  # Its states are [value width, key width].
    output, transposed = function(
        value, step, spec.rates, key, query, MAMBA_CHUNK, initial_states=transposed, return_final_states=True
    )
    return output, transposed.mT.float()


@functools.cache
def _installed(package: str, module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        raise Unsupported(f"the package {package} is not installed") from None
