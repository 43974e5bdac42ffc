"""Drawing tokens by the method of `portable/draw.py`.

The first kernel sums up each bucket of the vocabulary, with many programs for a row. The second has a program for each
sample, which picks a bucket from those sums and then reads only that bucket's logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.arguments import BUCKET
from trainers.kernels.native import contiguous
from trainers.kernels.sizes import ceil_div, next_power_of_two
from trainers.kernels.triton.common import Launch, aligned

TILE_BUCKETS = 8  # With a vocabulary of 152k, 8 rows make 600 programs.


def draw(
    launch: Launch, logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, vocabulary = logits.shape
    buckets = ceil_div(vocabulary, BUCKET)
    # For each bucket: its highest logit, its mass relative to that, and the part of the mass that may be drawn.
    sums = logits.new_empty(count, 3, buckets, dtype=torch.float32)
    inverse_temperature = 1 / (temperature or 1.0)
    if floors is not None:
        floors = contiguous(floors)
    inputs = (sums, aligned(logits), floors, inverse_temperature)
    sizes = {"VOCABULARY": vocabulary, "BUCKET": BUCKET, "BUCKETS": buckets}
    launch(bucket_kernel, (count, ceil_div(buckets, TILE_BUCKETS)), *inputs, **sizes, TILE_BUCKETS=TILE_BUCKETS)

    samples = len(rows)
    tokens = rows.new_empty(samples)
    log_probs = logits.new_empty(samples)
    launch(
        pick_kernel,
        (samples,),
        tokens,
        log_probs,
        contiguous(rows),
        contiguous(uniforms),
        *inputs,
        **sizes,
        PADDED_BUCKETS=next_power_of_two(buckets),
        IS_GREEDY=temperature == 0,
    )
    return tokens, log_probs


@triton.jit(do_not_specialize=["floors"])
def bucket_kernel(
    sums: tl.tensor,
    logits: tl.tensor,
    floors: tl.tensor,
    inverse_temperature: tl.float32,
    VOCABULARY: tl.constexpr,
    BUCKET: tl.constexpr,
    BUCKETS: tl.constexpr,
    TILE_BUCKETS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    buckets = tl.program_id(1) * TILE_BUCKETS + tl.arange(0, TILE_BUCKETS)
    tokens = buckets[:, None] * BUCKET + tl.arange(0, BUCKET)[None, :]
    own = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, -float("inf")).to(tl.float32)
    peaks = tl.max(own, 1)
    shifts = tl.where(peaks == -float("inf"), 0.0, peaks)  # A bucket of impossible tokens has no mass.
    weights = tl.exp((own - shifts[:, None]) * inverse_temperature)
    masses = tl.sum(weights, 1)
    drawable = masses
    if floors is not None:
        drawable = tl.sum(tl.where(own >= tl.load(floors + row), weights, 0.0), 1)

    places = sums + row * 3 * BUCKETS + buckets
    inside = buckets < BUCKETS
    tl.store(places, peaks, inside)
    tl.store(places + BUCKETS, masses, inside)
    tl.store(places + 2 * BUCKETS, drawable, inside)


@triton.jit(do_not_specialize=["rows", "uniforms", "floors"])
def pick_kernel(
    drawn: tl.tensor,
    log_probs: tl.tensor,
    rows: tl.tensor,
    uniforms: tl.tensor,
    sums: tl.tensor,
    logits: tl.tensor,
    floors: tl.tensor,
    inverse_temperature: tl.float32,
    VOCABULARY: tl.constexpr,
    BUCKET: tl.constexpr,
    BUCKETS: tl.constexpr,
    PADDED_BUCKETS: tl.constexpr,
    IS_GREEDY: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    row = tl.load(rows + sample).to(tl.int64)
    logits += row * VOCABULARY

    buckets = tl.arange(0, PADDED_BUCKETS)
    places = sums + row * 3 * BUCKETS + buckets
    inside = buckets < BUCKETS
    peaks = tl.load(places, inside, -float("inf"))
    peak = tl.max(peaks, 0)
    fades = tl.exp((peaks - peak) * inverse_temperature)
    mass = tl.sum(tl.load(places + BUCKETS, inside, 0.0) * fades, 0)  # It is NaN if a logit is NaN or inf.
    if IS_GREEDY:
        bucket = _first(inside & (peaks == peak), 0, PADDED_BUCKETS)
    else:
        drawable = tl.load(places + 2 * BUCKETS, inside, 0.0) * fades
        bucket = _invert(drawable, tl.load(uniforms + 2 * sample), PADDED_BUCKETS)

    tokens = bucket * BUCKET + tl.arange(0, BUCKET)
    own = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf")).to(tl.float32)
    if IS_GREEDY:
        offset = _first((tokens < VOCABULARY) & (own == peak), 0, BUCKET)
    else:
        weights = tl.exp((own - peak) * inverse_temperature)
        if floors is not None:
            weights = tl.where(own >= tl.load(floors + row), weights, 0.0)
        offset = _invert(weights, tl.load(uniforms + 2 * sample + 1), BUCKET)

    token = bucket * BUCKET + offset
    tl.store(drawn + sample, token)
    tl.store(log_probs + sample, (tl.load(logits + token).to(tl.float32) - peak) * inverse_temperature - tl.log(mass))


@triton.jit
def _invert(weights: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the first index with weight at which the CDF exceeds `uniform`, or 0 if none has weight.

    A parallel scan rounds each prefix in its own way, so the CDF may rise where there is no weight, or end too low.
    """
    has_weight = weights > 0
    is_past = tl.cumsum(weights, 0) > uniform * tl.sum(weights, 0)
    last = tl.max(tl.where(has_weight, tl.arange(0, SIZE), 0), 0)
    return _first(has_weight & is_past, last, SIZE)


@triton.jit
def _first(is_chosen: tl.tensor, otherwise: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    index = tl.min(tl.where(is_chosen, tl.arange(0, SIZE), SIZE), 0)
    return tl.where(index < SIZE, index, otherwise)
