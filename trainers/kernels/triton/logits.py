"""The passes over a slice of the head's output: its softmax's statistics, and its gradient.

A slice's width changes from pack to pack, so the compiler is not told whether rows are aligned. Each kernel tests
that itself. Its aligned branch rounds the width down to a multiple of VECTOR, which changes nothing but proves to the
compiler that it may load vectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.arguments import MIN_LOG_PROB, LogitTransform
from trainers.kernels.native import contiguous
from trainers.kernels.sizes import ceil_div
from trainers.kernels.triton.common import LOWEST, Launch, aligned, tanh

TILE = 2048
VECTOR = tl.constexpr(8)  # 16-bit numbers in the widest load
FLOOR = tl.constexpr(MIN_LOG_PROB)  # A kernel can read only such globals.


def statistics(launch: Launch, raw: Tensor, transform: LogitTransform) -> Tensor:
    rows, width = raw.shape
    results = raw.new_empty(2, rows, dtype=torch.float32)
    arguments = (results, aligned(raw), width, *_factors(transform))
    launch(statistics_kernel, (rows,), *arguments, HAS_CAP=bool(transform.softcap), TILE=TILE)
    return results


def gradient_(launch: Launch, raw: Tensor, transform: LogitTransform, terms: Tensor) -> Tensor:
    rows, width = raw.shape
    grad = aligned(raw)
    arguments = (grad, contiguous(terms), width, *_factors(transform))
    launch(gradient_kernel, (rows, ceil_div(width, TILE)), *arguments, HAS_CAP=bool(transform.softcap), TILE=TILE)
    return raw if grad is raw else raw.copy_(grad)


def _factors(transform: LogitTransform) -> tuple[float, float]:
    """Return `inner` and `outer`. A logit is `raw * inner * outer`, or with a soft cap `tanh(raw * inner) * outer`."""
    cap = transform.softcap or 1.0
    return transform.scale / cap, cap / transform.temperature


@triton.jit(do_not_specialize=["width"])
def statistics_kernel(
    results: tl.tensor,
    raw: tl.tensor,
    width: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    HAS_CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if width % VECTOR == 0:
        _statistics(results, raw, width // VECTOR * VECTOR, inner, outer, HAS_CAP, TILE)
    else:
        _statistics(results, raw, width, inner, outer, HAS_CAP, TILE)


@triton.jit
def _statistics(
    results: tl.tensor,
    raw: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    HAS_CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    raw += row.to(tl.int64) * width
    peak = tl.full([], LOWEST, tl.float32)
    masses = tl.zeros([TILE], tl.float32)  # sums of exp(logit - peak)
    moments = tl.zeros([TILE], tl.float32)  # sums of exp(logit - peak) * (logit - peak)
    for tile in range(tl.cdiv(width, TILE)):
        columns = tile * TILE + tl.arange(0, TILE)
        inside = columns < width
        scaled = tl.load(raw + columns, inside).to(tl.float32) * inner
        if HAS_CAP:
            scaled = tanh(scaled)
        logits = tl.where(inside, scaled * outer, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        shifted = _floored(logits - new_peak)
        weights = tl.exp(shifted)
        drop = peak - new_peak
        fade = tl.exp(drop)
        moments = (moments + masses * drop) * fade + weights * shifted
        masses = masses * fade + weights
        peak = new_peak

    mass = tl.sum(masses, 0)
    tl.store(results + row, peak + tl.log(mass))
    tl.store(results + tl.num_programs(0) + row, tl.log(mass) - tl.sum(moments, 0) / mass)


@triton.jit(do_not_specialize=["terms", "width"])
def gradient_kernel(
    raw: tl.tensor,
    terms: tl.tensor,
    width: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    HAS_CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if width % VECTOR == 0:
        _gradient(raw, terms, width // VECTOR * VECTOR, inner, outer, HAS_CAP, TILE)
    else:
        _gradient(raw, terms, width, inner, outer, HAS_CAP, TILE)


@triton.jit
def _gradient(
    raw: tl.tensor,
    terms: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    HAS_CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    total = tl.load(terms + row)
    constant = tl.load(terms + rows + row)
    slope = tl.load(terms + 2 * rows + row)

    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    places = raw + row.to(tl.int64) * width + columns
    scaled = tl.load(places, inside).to(tl.float32) * inner
    if HAS_CAP:
        scaled = tanh(scaled)
    log_probs = _floored(scaled * outer - total)
    grad = tl.exp(log_probs) * (constant + slope * log_probs) * (inner * outer)
    if HAS_CAP:
        grad *= 1 - scaled * scaled
    tl.store(places, grad, inside)


@triton.jit
def _floored(log_probs: tl.tensor) -> tl.tensor:
    """Unlike `tl.maximum` on a GPU, this keeps a NaN."""
    return tl.where(log_probs < FLOOR, FLOOR, log_probs)
