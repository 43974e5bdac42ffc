"""What hands tensors to the kernels of recurrence.c."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainers.kernels.arguments import Convolution, ScanInputs, ScanSpec, StateCache, StateSlots
from trainers.kernels.native import contiguous

Launch = Callable[..., None]  # `CBackend.launch`


class Convolve(torch.autograd.Function):
    """Joins the convolution's two kernels."""

    @staticmethod
    def forward(
        ctx: Any, launch: Launch, inputs: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> Tensor:
        channels, taps = weight.shape
        output = inputs.new_empty(len(inputs) - taps + 1, channels)
        tensors = (contiguous(inputs), *_in_fp32(weight, bias))
        ctx.launch = launch
        ctx.numbers = (len(output), taps, channels, has_silu)
        ctx.save_for_backward(*tensors)
        launch("convolve_forward", (output, *tensors), *ctx.numbers)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, taps, bias = ctx.saved_tensors
        inputs_grad = taps.new_zeros(inputs.shape)
        taps_grad = taps.new_zeros(len(taps) + 1, taps.shape[1])
        ctx.launch("convolve_backward", (inputs_grad, taps_grad, contiguous(grad), inputs, taps, bias), *ctx.numbers)
        return None, inputs_grad, taps_grad[:-1].T, None if bias is None else taps_grad[-1], None


def convolve_step(
    launch: Launch, inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots
) -> Tensor:
    weight, bias, has_silu = convolution
    channels, taps = weight.shape
    output = inputs.new_empty(inputs.shape)
    tensors = (output, contiguous(inputs), *_in_fp32(weight, bias), cache.address, *map(contiguous, slots))
    launch("convolve_step", tensors, len(inputs), taps, channels, has_silu)
    return output


def scan_step(launch: Launch, inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
    rows, heads, value_width = inputs.value.shape
    output = inputs.value.new_empty(rows, heads, value_width)
    tensors = (output, *map(contiguous, inputs), cache.address, *map(contiguous, slots))
    launch("scan_step", tensors, rows, heads, *inputs.key.shape[1:], value_width, spec.is_delta)
    return output


def _in_fp32(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the taps as rows, and the bias."""
    return contiguous(weight.T).float(), None if bias is None else contiguous(bias).float()
