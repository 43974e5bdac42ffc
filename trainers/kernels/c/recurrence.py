"""What hands tensors to the kernels of recurrence.c and scan.c."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainers.kernels.arguments import Convolution, ConvolutionWindows, ScanInputs, ScanSpec, StateCache, StateSlots
from trainers.kernels.native import contiguous
from trainers.kernels.portable.recurrence import CHUNK, decay_factor
from trainers.kernels.sizes import ceil_div

Launch = Callable[..., None]  # `CBackend.launch`


class Convolve(torch.autograd.Function):
    """Joins the convolution's two kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        launch: Launch,
        windows: ConvolutionWindows,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        has_silu: bool,
    ) -> Tensor:
        channels, taps = weight.shape
        output = inputs.new_empty(len(windows.places), channels)
        tensors = (contiguous(inputs), *_in_fp32(weight, bias), *map(contiguous, windows))
        ctx.launch = launch
        ctx.numbers = (len(output), taps, channels, has_silu)
        ctx.save_for_backward(*tensors)
        launch("convolve_forward", (output, *tensors), *ctx.numbers)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, taps, bias, *_ = saved
        inputs_grad = taps.new_zeros(inputs.shape)
        taps_grad = taps.new_zeros(len(taps) + 1, taps.shape[1])
        ctx.launch("convolve_backward", (inputs_grad, taps_grad, contiguous(grad), *saved), *ctx.numbers)
        return None, None, inputs_grad, taps_grad[:-1].T, None if bias is None else taps_grad[-1], None


class Scan(torch.autograd.Function):
    """Joins the scan's two kernels. It takes the first states, and then the tensors of a `ScanInputs`."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, is_delta: bool, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, step, decay = (contiguous(tensor.float()) for tensor in inputs)
        sequences, tokens, heads, width = value.shape
        key_heads, key_width = key.shape[2:]
        states = value.new_empty(sequences, heads, ceil_div(tokens, CHUNK) + 1, key_width, width)
        states[:, :, 0] = state
        output = torch.empty_like(value)
        errors = torch.empty_like(value)
        tensors = (query, key, step, decay_factor(decay))
        ctx.launch = launch
        ctx.numbers = (sequences, tokens, heads, key_heads, key_width, width, CHUNK, is_delta)
        ctx.save_for_backward(errors, states, *tensors)
        launch("scan_forward", (output, errors, states, value, *tensors), *ctx.numbers)
        return output, states[:, :, -1].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, last_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        errors, _, query, _, step, _ = saved
        key_heads, key_width = query.shape[2:]
        query_grad, key_grad = step.new_empty(2, *step.shape, key_width)
        other_grads = (torch.empty_like(errors), torch.empty_like(step), torch.empty_like(step))
        state_grad = last_grad.clone(memory_format=torch.contiguous_format)
        results = (query_grad, key_grad, *other_grads, state_grad)
        ctx.launch("scan_backward", (*results, contiguous(grad), *saved), *ctx.numbers)
        if query_grad.shape != query.shape:
            query_grad, key_grad = (one.unflatten(2, (key_heads, -1)).sum(3) for one in (query_grad, key_grad))
        return None, None, state_grad, query_grad, key_grad, *other_grads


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
