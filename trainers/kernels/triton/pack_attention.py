"""Attention over a prefix tree, by the method of FlashAttention-2.

A program holds one head of one tile, and follows that tile's walk: first the blocks that need no mask, and then the
others. The backward pass has one kernel for the queries and one for the keys and values, so it needs no atomics and
gives the same bits each time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.arguments import AttentionSpec, TreeMask
from trainers.kernels.native import contiguous, fp32_sinks
from trainers.kernels.sizes import ceil_div
from trainers.kernels.triton import tiles, walks
from trainers.kernels.triton.common import (
    LOG2_E,
    LOWEST,
    Launch,
    aligned,
    head_constants,
    score_factors,
    softmax_step,
    squash,
)

TERMS_STEP = tl.constexpr(128)  # The backward pass pads its terms to this, so that it can load them with no mask.


def forward(
    launch: Launch, shared_memory: int, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask
) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    constants = head_constants(query, value, spec)
    tiling = tiles.for_pack(query, value, shared_memory).forward
    walk = walks.over_keys(mask, spec.window, tiling)
    output = query.new_empty(tokens, heads, value.shape[2])
    logsumexp = query.new_empty(tokens, heads, dtype=torch.float32)
    inner, outer = score_factors(spec)
    results = (output, logsumexp)
    inputs = (aligned(query), aligned(key), aligned(value), fp32_sinks(spec))
    layout = (mask.bounds(spec.window), walk.tiles, walk.runs, tokens)
    grid = (len(walk.tiles) * heads,)
    launch(forward_kernel, grid, *results, *inputs, *layout, inner, outer, **constants, **tiling.constants())
    return output, logsumexp


def backward(
    launch: Launch,
    shared_memory: int,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    spec: AttentionSpec,
    mask: TreeMask,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, _ = query.shape
    constants = head_constants(query, value, spec)
    tilings = tiles.for_pack(query, value, shared_memory)
    # The first kernel leaves two numbers for each query to the second: its log-sum-exp in base 2, and grad @ output.
    padded_tokens = ceil_div(tokens, TERMS_STEP.value) * TERMS_STEP.value
    terms = query.new_zeros(heads, 2, padded_tokens, dtype=torch.float32)
    inputs = (aligned(grad), aligned(query), aligned(key), aligned(value), terms, mask.bounds(spec.window))
    inner, outer = score_factors(spec)
    numbers = (tokens, inner, outer, float(spec.scale))

    def run(kernel: Any, own_tensors: tuple[Tensor, ...], walk: walks.Walk, tiling: tiles.Tiling) -> None:
        grid = (len(walk.tiles) * heads,)
        launch(kernel, grid, *own_tensors, *inputs, walk.tiles, walk.runs, *numbers, **constants, **tiling.constants())

    query_grad = torch.empty_like(query)
    walk = walks.over_keys(mask, spec.window, tilings.query_grad)
    run(query_grad_kernel, (query_grad, aligned(output), contiguous(logsumexp)), walk, tilings.query_grad)

    # Every query head gets programs of its own. All responses read a prompt, whose tile would otherwise end last.
    key_grads = torch.empty_like(query)
    value_grads = torch.empty_like(grad)
    walk = walks.over_queries(mask, spec.window, tilings.key_grad)
    run(key_grad_kernel, (key_grads, value_grads), walk, tilings.key_grad)
    kv_heads = key.shape[1]
    return query_grad, _sum_groups(key_grads, kv_heads), _sum_groups(value_grads, kv_heads)


def _sum_groups(grads: Tensor, kv_heads: int) -> Tensor:
    """Sum [tokens, heads, width] over the query heads that share each key head."""
    if grads.shape[1] == kv_heads:
        return grads
    return grads.unflatten(1, (kv_heads, -1)).sum(2)


@triton.jit(do_not_specialize=["sinks", "tokens"])
def forward_kernel(
    outputs: tl.tensor,
    totals: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    bounds: tl.tensor,
    tile_list: tl.tensor,
    runs: tl.tensor,
    tokens: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    HAS_CAP: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write a tile's outputs, and to `totals` the log-sum-exp of each of its queries."""
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    tile = tile_list + tl.program_id(0) // HEADS * 4
    start = tl.load(tile)
    rows = start + tl.arange(0, HELD)
    query = _load(queries, start, head, tokens, HEADS, WIDTH, HELD, PADDED_WIDTH, True)

    peak = tl.full([HELD], LOWEST, tl.float32)
    mass = tl.zeros([HELD], tl.float32)
    mixed = tl.zeros([HELD, PADDED_VALUE_WIDTH], tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head) * LOG2_E)
        mass += 1

    for IS_MASKED in tl.static_range(2):
        for run in range(tl.load(tile + 1 + IS_MASKED), tl.load(tile + 2 + IS_MASKED)):
            for index in range(tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1)):
                block = index * STEP
                key = _load(keys, block, kv_head, tokens, KV_HEADS, WIDTH, STEP, PADDED_WIDTH, IS_MASKED)
                value = _load(
                    values, block, kv_head, tokens, KV_HEADS, VALUE_WIDTH, STEP, PADDED_VALUE_WIDTH, IS_MASKED
                )
                scores = squash(tl.dot(query, tl.trans(key), input_precision="ieee"), inner, HAS_CAP)
                if IS_MASKED:
                    columns = block + tl.arange(0, STEP)
                    scores = tl.where(_reads(bounds, tokens, rows, columns, 0), scores, -float("inf"))
                peak, mass, mixed = softmax_step(scores, outer, value, peak, mass, mixed)

    _store(outputs, mixed / mass[:, None], start, head, tokens, HEADS, VALUE_WIDTH, HELD, PADDED_VALUE_WIDTH)
    tl.store(totals + rows * HEADS + head, (peak + tl.log2(mass)) / LOG2_E, rows < tokens)


@triton.jit(do_not_specialize=["totals", "tokens"])
def query_grad_kernel(
    query_grads: tl.tensor,
    outputs: tl.tensor,
    totals: tl.tensor,
    grads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    terms: tl.tensor,
    bounds: tl.tensor,
    tile_list: tl.tensor,
    runs: tl.tensor,
    tokens: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    HAS_CAP: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    tile = tile_list + tl.program_id(0) // HEADS * 4
    start = tl.load(tile)
    rows = start + tl.arange(0, HELD)
    query = _load(queries, start, head, tokens, HEADS, WIDTH, HELD, PADDED_WIDTH, True)
    grad = _load(grads, start, head, tokens, HEADS, VALUE_WIDTH, HELD, PADDED_VALUE_WIDTH, True)
    output = _load(outputs, start, head, tokens, HEADS, VALUE_WIDTH, HELD, PADDED_VALUE_WIDTH, True)
    total = tl.load(totals + rows * HEADS + head, rows < tokens, 0.0) * LOG2_E
    delta = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
    own_totals, own_deltas = _terms_of(terms, head, tokens)
    tl.store(own_totals + rows, total, rows < tokens)
    tl.store(own_deltas + rows, delta, rows < tokens)

    query_grad = tl.zeros([HELD, PADDED_WIDTH], tl.float32)
    for IS_MASKED in tl.static_range(2):
        for run in range(tl.load(tile + 1 + IS_MASKED), tl.load(tile + 2 + IS_MASKED)):
            for index in range(tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1)):
                block = index * STEP
                key = _load(keys, block, kv_head, tokens, KV_HEADS, WIDTH, STEP, PADDED_WIDTH, IS_MASKED)
                value = _load(
                    values, block, kv_head, tokens, KV_HEADS, VALUE_WIDTH, STEP, PADDED_VALUE_WIDTH, IS_MASKED
                )
                scores = squash(tl.dot(query, tl.trans(key), input_precision="ieee"), inner, HAS_CAP)
                weights = tl.exp2(scores * outer - total[:, None])
                if IS_MASKED:
                    columns = block + tl.arange(0, STEP)
                    weights = tl.where(_reads(bounds, tokens, rows, columns, 0), weights, 0.0)
                score_grads = weights * (tl.dot(grad, tl.trans(value), input_precision="ieee") - delta[:, None])
                if HAS_CAP:
                    score_grads *= 1 - scores * scores
                query_grad = tl.dot(score_grads.to(key.dtype), key, query_grad, input_precision="ieee")

    _store(query_grads, query_grad * scale, start, head, tokens, HEADS, WIDTH, HELD, PADDED_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def key_grad_kernel(
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    grads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    terms: tl.tensor,
    bounds: tl.tensor,
    tile_list: tl.tensor,
    runs: tl.tensor,
    tokens: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    scale: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    HAS_CAP: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Its scores are [keys, queries], so that no result of a product has to be transposed for the next."""
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    tile = tile_list + tl.program_id(0) // HEADS * 4
    start = tl.load(tile)
    rows = start + tl.arange(0, HELD)
    key = _load(keys, start, kv_head, tokens, KV_HEADS, WIDTH, HELD, PADDED_WIDTH, True)
    value = _load(values, start, kv_head, tokens, KV_HEADS, VALUE_WIDTH, HELD, PADDED_VALUE_WIDTH, True)
    own_totals, own_deltas = _terms_of(terms, head, tokens)

    # The factors hide that these are zeros. If NVIDIA's assembler sees that, it has an H100 wait after every product.
    key_grad = tl.zeros([HELD, PADDED_WIDTH], tl.float32) * scale
    value_grad = tl.zeros([HELD, PADDED_VALUE_WIDTH], tl.float32) * outer
    for IS_MASKED in tl.static_range(2):
        for run in range(tl.load(tile + 1 + IS_MASKED), tl.load(tile + 2 + IS_MASKED)):
            for index in range(tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1)):
                block = index * STEP
                columns = block + tl.arange(0, STEP)
                query = _load(queries, block, head, tokens, HEADS, WIDTH, STEP, PADDED_WIDTH, IS_MASKED)
                grad = _load(grads, block, head, tokens, HEADS, VALUE_WIDTH, STEP, PADDED_VALUE_WIDTH, IS_MASKED)
                total = tl.load(own_totals + columns)
                delta = tl.load(own_deltas + columns)
                scores = squash(tl.dot(key, tl.trans(query), input_precision="ieee"), inner, HAS_CAP)
                weights = tl.exp2(scores * outer - total[None, :])
                if IS_MASKED:
                    weights = tl.where(_reads(bounds, tokens, columns, rows, 1), weights, 0.0)
                score_grads = weights * (tl.dot(value, tl.trans(grad), input_precision="ieee") - delta[None, :])
                if HAS_CAP:
                    score_grads *= 1 - scores * scores
                value_grad = tl.dot(weights.to(grad.dtype), grad, value_grad, input_precision="ieee")
                key_grad = tl.dot(score_grads.to(query.dtype), query, key_grad, input_precision="ieee")

    _store(key_grads, key_grad * scale, start, head, tokens, HEADS, WIDTH, HELD, PADDED_WIDTH)
    _store(value_grads, value_grad, start, head, tokens, HEADS, VALUE_WIDTH, HELD, PADDED_VALUE_WIDTH)


@triton.jit
def _terms_of(terms: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    padded = tl.cdiv(tokens, TERMS_STEP) * TERMS_STEP
    return terms + 2 * head * padded, terms + (2 * head + 1) * padded


@triton.jit
def _reads(
    bounds: tl.tensor, tokens: tl.tensor, queries: tl.tensor, keys: tl.tensor, QUERY_AXIS: tl.constexpr
) -> tl.tensor:
    """Apply the rule of `TreeMask` to two vectors of indices. Tokens past the pack's end neither read nor are read."""
    ends = tl.expand_dims(tl.load(bounds + keys, keys < tokens, 0), QUERY_AXIS)
    positions = tl.expand_dims(tl.load(bounds + tokens + keys, keys < tokens, 0), QUERY_AXIS)
    first = tl.expand_dims(tl.load(bounds + 2 * tokens + queries, queries < tokens, 0), 1 - QUERY_AXIS)
    key = tl.expand_dims(keys, QUERY_AXIS)
    query = tl.expand_dims(queries, 1 - QUERY_AXIS)
    return (key <= query) & (query < ends) & (positions >= first)


@triton.jit
def _load(
    states: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAY_PASS_END: tl.constexpr,
) -> tl.tensor:
    """Return [ROWS, COLUMNS] of one head of [tokens, HEADS, WIDTH], padded with zeros."""
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places = states + (tl.cast(start, tl.int64) * HEADS + head) * WIDTH + (rows * (HEADS * WIDTH) + columns)
    if MAY_PASS_END:
        tile = tl.load(places, (rows < tokens - start) & (columns < WIDTH), 0.0)
    elif WIDTH < COLUMNS:
        tile = tl.load(places, columns < WIDTH, 0.0)
    else:
        tile = tl.load(places)
    return tile


@triton.jit
def _store(
    states: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places = states + (tl.cast(start, tl.int64) * HEADS + head) * WIDTH + (rows * (HEADS * WIDTH) + columns)
    tl.store(places, tile, (rows < tokens - start) & (columns < WIDTH))
