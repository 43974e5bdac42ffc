"""The pointwise parts of a transformer block: the MLP's gate, and the rotation of queries and keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.sizes import ceil_div, next_power_of_two
from trainers.kernels.triton.common import Launch, aligned

TILE = 1024  # numbers for each program: one vector of 16-bit numbers for each thread


def gate_forward(launch: Launch, gate: Tensor, up: Tensor) -> Tensor:
    output = torch.empty_like(gate)
    count = gate.numel()
    launch(gate_forward_kernel, (ceil_div(count, TILE),), output, aligned(gate), aligned(up), count, TILE=TILE)
    return output


def gate_backward(launch: Launch, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_grad = torch.empty_like(gate)
    up_grad = torch.empty_like(up)
    count = gate.numel()
    tensors = (gate_grad, up_grad, aligned(grad), aligned(gate), aligned(up))
    launch(gate_backward_kernel, (ceil_div(count, TILE),), *tensors, count, TILE=TILE)
    return gate_grad, up_grad


def rotation(launch: Launch, states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    tokens, heads, width = states.shape
    output = torch.empty_like(states)
    padded_half = next_power_of_two(width // 2)
    tile_heads = min(next_power_of_two(heads), ceil_div(TILE, padded_half))
    launch(
        rotation_kernel,
        (tokens, ceil_div(heads, tile_heads)),
        output,
        aligned(states),
        aligned(cos),
        aligned(sin),
        HEADS=heads,
        HALF=width // 2,
        TILE_HEADS=tile_heads,
        PADDED_HALF=padded_half,
        IS_BACKWARD=is_backward,
    )
    return output


@triton.jit(do_not_specialize=["count"])
def gate_forward_kernel(
    outputs: tl.tensor, gates: tl.tensor, ups: tl.tensor, count: tl.int64, TILE: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * TILE
    offsets = start + tl.arange(0, TILE)
    if start + TILE <= count:  # A mask that may end anywhere rules out vector loads, so only the last tile has one.
        _gate_forward(outputs, gates, ups, offsets, None)
    else:
        _gate_forward(outputs, gates, ups, offsets, offsets < count)


@triton.jit
def _gate_forward(outputs: tl.tensor, gates: tl.tensor, ups: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> None:
    gate = tl.load(gates + offsets, inside).to(tl.float32)
    up = tl.load(ups + offsets, inside).to(tl.float32)
    tl.store(outputs + offsets, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["count"])
def gate_backward_kernel(
    gate_grads: tl.tensor,
    up_grads: tl.tensor,
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    count: tl.int64,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * TILE
    offsets = start + tl.arange(0, TILE)
    if start + TILE <= count:
        _gate_backward(gate_grads, up_grads, grads, gates, ups, offsets, None)
    else:
        _gate_backward(gate_grads, up_grads, grads, gates, ups, offsets, offsets < count)


@triton.jit
def _gate_backward(
    gate_grads: tl.tensor,
    up_grads: tl.tensor,
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
) -> None:
    grad = tl.load(grads + offsets, inside).to(tl.float32)
    gate = tl.load(gates + offsets, inside).to(tl.float32)
    up = tl.load(ups + offsets, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(gate_grads + offsets, grad * up * (sigmoid + silu * (1 - sigmoid)), inside)
    tl.store(up_grads + offsets, grad * silu, inside)


@triton.jit
def rotation_kernel(
    outputs: tl.tensor,
    states: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    columns = tl.arange(0, PADDED_HALF)[None, :]
    in_half = columns < HALF
    angles = token * 2 * HALF + columns
    cos_low = tl.load(cos + angles, in_half).to(tl.float32)
    cos_high = tl.load(cos + angles + HALF, in_half).to(tl.float32)
    sin_low = tl.load(sin + angles, in_half).to(tl.float32)
    sin_high = tl.load(sin + angles + HALF, in_half).to(tl.float32)
    if IS_BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low

    offsets = (token * HEADS + heads) * 2 * HALF + columns
    inside = (heads < HEADS) & in_half
    low = tl.load(states + offsets, inside).to(tl.float32)
    high = tl.load(states + offsets + HALF, inside).to(tl.float32)
    tl.store(outputs + offsets, low * cos_low - high * sin_low, inside)
    tl.store(outputs + offsets + HALF, high * cos_high + low * sin_high, inside)
