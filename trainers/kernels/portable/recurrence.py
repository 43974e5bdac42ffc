"""Causal convolutions and linear recurrences: over whole sequences, and for one token of each."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.kernels.arguments import Convolution, ScanInputs, ScanSpec, StateCache, StateSlots
from trainers.kernels.sizes import ceil_div

CHUNK = 64  # the most tokens that a scan takes at once
LOWEST_DECAY = -40.0  # Below it a factor counts as 0, since products of subnormal numbers are slow.


def convolve(inputs: Tensor, convolution: Convolution) -> Tensor:
    weight, bias, has_silu = convolution
    taps = weight.float().T.contiguous()  # [taps, channels]
    length = inputs.shape[-2] - len(taps) + 1
    output = inputs[..., :length, :] * taps[0]
    for offset in range(1, len(taps)):
        output = torch.addcmul(output, inputs[..., offset : offset + length, :], taps[offset])
    if bias is not None:
        output = output + bias
    return (F.silu(output) if has_silu else output).to(inputs.dtype)


def convolve_step(inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots) -> Tensor:
    window = torch.cat([cache.states[slots.read], inputs[:, None]], 1)  # [rows, taps, channels]
    cache.states[slots.write] = window[:, 1:]
    return convolve(window, convolution)[:, 0]


def scan(inputs: ScanInputs, spec: ScanSpec, state: Tensor) -> tuple[Tensor, Tensor]:
    """Within a chunk, all tokens are computed at once, as in attention. Only the chunks follow each other."""
    _, length, heads, _ = inputs.value.shape
    chunks = ceil_div(length, CHUNK)
    size = ceil_div(length, chunks)

    def in_chunks(tensor: Tensor) -> Tensor:
        """Turn [batch, tokens, heads, width] into [chunks, batch, heads, size, width]."""
        tensor = _for_each_head(tensor, heads)
        if chunks * size > length:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, chunks * size - length))
        return tensor.unflatten(1, (chunks, size)).permute(1, 0, 3, 2, 4).float().contiguous()

    query, key, value = map(in_chunks, inputs[:3])
    step = in_chunks(inputs.step[..., None])
    decay = in_chunks(inputs.decay[..., None]).cumsum(-2)  # since the chunk's start
    is_later = torch.ones(size, size, dtype=torch.bool, device=value.device).triu(1)
    between = decay_factor((decay - decay.mT).masked_fill(is_later, -torch.inf))  # from each token to each later one
    since_start = decay_factor(decay)
    until_end = between[..., -1:, :].mT

    # A token writes `mixing @ (value - recalled)`. Under the delta rule that depends on what the earlier ones wrote.
    mixing = torch.diag_embed(step[..., 0])
    if spec.is_delta:
        overlaps = (key @ key.mT) * between * step
        mixing = torch.linalg.solve_triangular(overlaps, mixing, upper=False, unitriangular=True)
    scores = (query @ key.mT) * between

    outputs = []
    for chunk in zip(query, key, value, mixing, scores, since_start, until_end, strict=True):
        own_query, own_key, written, own_mixing, own_scores, from_start, to_end = chunk
        if spec.is_delta:
            written = torch.addcmul(written, from_start, own_key @ state, value=-1)
        written = own_mixing @ written
        outputs.append(torch.addcmul(own_scores @ written, from_start, own_query @ state))
        state = torch.addcmul(own_key.mT @ (written * to_end), state, from_start[..., -1:, :])
    output = torch.stack([chunk.transpose(1, 2) for chunk in outputs], 1).flatten(1, 2)
    if chunks * size > length:
        output = output[:, :length]
    return output.to(inputs.value.dtype), state


def scan_step(inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
    heads = inputs.value.shape[1]
    # Each is [rows, heads, 1, width].
    query, key, value = (_for_each_head(tensor, heads).float()[:, :, None] for tensor in inputs[:3])
    state = cache.states[slots.read] * inputs.decay.exp()[..., None, None]
    if spec.is_delta:
        value = value - key @ state
    state.addcmul_(key.mT, value * inputs.step[..., None, None])
    cache.states[slots.write] = state
    return (query @ state)[:, :, 0].to(inputs.value.dtype)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    repeats = heads // tensor.shape[-2]
    return tensor.repeat_interleave(repeats, -2) if repeats > 1 else tensor


def decay_factor(decay: Tensor) -> Tensor:
    """Return exp(decay), or 0 where that is tiny."""
    return decay.masked_fill(decay < LOWEST_DECAY, -torch.inf).exp()
