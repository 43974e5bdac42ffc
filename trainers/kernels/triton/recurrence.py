"""One token of a convolution or of a linear recurrence, on the state where it lies in its cache."""

import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.arguments import Convolution, ScanInputs, ScanSpec, StateCache, StateSlots
from trainers.kernels.native import contiguous
from trainers.kernels.sizes import ceil_div, next_power_of_two
from trainers.kernels.triton.common import Launch, aligned, pointer_at

CHANNEL_TILE = 1024
VALUE_TILE = 32


def convolve_step(
    launch: Launch, inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots
) -> Tensor:
    weight, bias, has_silu = convolution
    channels, taps = weight.shape
    output = inputs.new_empty(inputs.shape)
    launch(
        convolve_step_kernel,
        (len(inputs), ceil_div(channels, CHANNEL_TILE)),
        output,
        aligned(inputs),
        aligned(weight),
        None if bias is None else aligned(bias),
        cache.address,
        *map(contiguous, slots),
        CHANNELS=channels,
        TAPS=taps,
        HAS_SILU=has_silu,
        TILE=CHANNEL_TILE,
    )
    return output


def scan_step(launch: Launch, inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
    rows, heads, value_width = inputs.value.shape
    _, key_heads, key_width = inputs.key.shape
    output = inputs.value.new_empty(rows, heads, value_width)
    launch(
        scan_step_kernel,
        (rows * heads, ceil_div(value_width, VALUE_TILE)),
        output,
        *map(aligned, inputs),
        cache.address,
        *map(contiguous, slots),
        HEADS=heads,
        KEY_HEADS=key_heads,
        KEY_WIDTH=key_width,
        PADDED_KEY_WIDTH=next_power_of_two(key_width),
        WIDTH=value_width,
        IS_DELTA=spec.is_delta,
        TILE=VALUE_TILE,
    )
    return output


@triton.jit(do_not_specialize=["address", "read", "write"])
def convolve_step_kernel(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    address: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HAS_SILU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = channels < CHANNELS
    states = pointer_at(address, inputs) + channels
    before = states + tl.load(read + row) * ((TAPS - 1) * CHANNELS)
    after = states + tl.load(write + row) * ((TAPS - 1) * CHANNELS)

    total = tl.zeros([TILE], tl.float32)
    for tap in tl.static_range(TAPS):
        if tap < TAPS - 1:
            token = tl.load(before + tap * CHANNELS, inside)
        else:
            token = tl.load(inputs + row * CHANNELS + channels, inside)
        total += token.to(tl.float32) * tl.load(weight + channels * TAPS + tap, inside).to(tl.float32)
        if tap > 0:
            tl.debug_barrier()  # Another thread may have yet to read what this overwrites.
            tl.store(after + (tap - 1) * CHANNELS, token, inside)
    if bias is not None:
        total += tl.load(bias + channels, inside).to(tl.float32)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(output + row * CHANNELS + channels, total, inside)


@triton.jit(do_not_specialize=["address", "read", "write"])
def scan_step_kernel(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    decays: tl.tensor,
    address: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    PADDED_KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DELTA: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program has some columns of one head's state, which depend on no others."""
    index = tl.program_id(0)
    row = index // HEADS
    head = index % HEADS
    lines = tl.arange(0, PADDED_KEY_WIDTH)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    in_key = lines < KEY_WIDTH
    in_value = columns < WIDTH
    inside = in_key[:, None] & in_value[None, :]

    of_key = index // (HEADS // KEY_HEADS) * KEY_WIDTH + lines
    query = tl.load(queries + of_key, in_key, 0.0).to(tl.float32)[:, None]
    key = tl.load(keys + of_key, in_key, 0.0).to(tl.float32)[:, None]
    value = tl.load(values + index * WIDTH + columns, in_value, 0.0).to(tl.float32)

    states = pointer_at(address, steps) + (head * KEY_WIDTH + lines[:, None]) * WIDTH + columns[None, :]
    state = tl.load(states + tl.load(read + row) * (HEADS * KEY_WIDTH * WIDTH), inside, 0.0)
    state *= tl.exp(tl.load(decays + index))
    if IS_DELTA:
        value -= tl.sum(key * state, 0)
    state += key * (value * tl.load(steps + index))[None, :]
    tl.store(states + tl.load(write + row) * (HEADS * KEY_WIDTH * WIDTH), state, inside)
    tl.store(output + index * WIDTH + columns, tl.sum(query * state, 0), in_value)
