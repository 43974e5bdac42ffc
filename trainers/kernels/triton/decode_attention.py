"""Attention of each row's newest token, straight from the block table, by the method of flash-decoding.

The first kernel reads the tokens that are already cached, with a row's blocks split among several programs. The second
merges their results with the newest token's, which it takes from its arguments, and then caches that token. So no
launch reads what it writes. The grids depend on shapes alone, and the programs divide the work by the positions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.arguments import BLOCK, AttentionSpec, BlockTables, LayerCache
from trainers.kernels.native import contiguous, fp32_sinks
from trainers.kernels.sizes import ceil_div
from trainers.kernels.triton import tiles
from trainers.kernels.triton.common import (
    LOG2_E,
    LOWEST,
    SMALLEST_PRODUCT,
    Launch,
    aligned,
    head_constants,
    pointer_at,
    score_factors,
    softmax_step,
    squash,
)

PROGRAMS = 2048  # About three times what an H100 runs at once, so that rows of unequal lengths even out.
MOST_SPLITS = 32
FEWEST_BLOCKS = 4  # in a split; with fewer, its start and its result would cost more than its reads


def attend(
    launch: Launch,
    shared_memory: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spec: AttentionSpec,
    cache: LayerCache,
    tables: BlockTables,
) -> Tensor:
    rows, heads, _ = query.shape
    _, kv_heads, value_width = value.shape
    table_width = tables.blocks.shape[1]
    constants = head_constants(query, value, spec)
    # The heads that share keys are the rows of a product, so that each block is read once for all of them.
    head_tiles = kv_heads * ceil_div(heads // kv_heads, SMALLEST_PRODUCT)
    splits = min(ceil_div(PROGRAMS, rows * head_tiles), ceil_div(table_width, FEWEST_BLOCKS), MOST_SPLITS)

    parts = query.new_empty(rows, heads, splits, value_width, dtype=torch.float32)  # each split's weighted values
    sums = query.new_empty(rows, heads, splits, 2, dtype=torch.float32)  # each split's top score and sum of weights
    inner, outer = score_factors(spec)
    shared_arguments = (
        parts,
        sums,
        aligned(query),
        cache.addresses,
        contiguous(tables.blocks),
        contiguous(tables.positions),
        table_width,
        splits,
        inner,
        outer,
    )
    launch(
        split_kernel,
        (head_tiles, rows, splits),
        *shared_arguments,
        spec.window.sliding or 0,
        spec.window.chunk or 0,
        **constants,
        BLOCK=BLOCK,
        TILE_HEADS=SMALLEST_PRODUCT,
        FEWEST_BLOCKS=FEWEST_BLOCKS,
        num_warps=4,
        num_stages=tiles.decode_stages(query, value, shared_memory),
    )

    output = query.new_empty(rows, heads, value_width)
    launch(
        merge_kernel,
        (heads, rows),
        output,
        aligned(key),
        aligned(value),
        fp32_sinks(spec),
        *shared_arguments,
        **constants,
        BLOCK=BLOCK,
        MOST_SPLITS=MOST_SPLITS,
        num_warps=2,
    )
    return output


@triton.jit(do_not_specialize=["addresses", "tables", "positions", "table_width", "splits", "window", "chunk"])
def split_kernel(
    parts: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    addresses: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    table_width: tl.int32,
    splits: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    window: tl.int32,
    chunk: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    HAS_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    FEWEST_BLOCKS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    row = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    members = tl.program_id(0) // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_member = members < HEADS // KV_HEADS
    heads = row * HEADS + kv_head * (HEADS // KV_HEADS) + members  # counted over all rows

    position = tl.load(positions + row).to(tl.int32)
    first = _first_position(position, window, chunk)
    first_entry = first // BLOCK
    end_entry = tl.cdiv(position, BLOCK)
    share = tl.maximum(tl.cdiv(end_entry - first_entry, splits), FEWEST_BLOCKS)
    start = first_entry + split * share
    stop = tl.minimum(start + share, end_entry)

    slots = tl.arange(0, BLOCK)
    columns = tl.arange(0, PADDED_WIDTH)
    value_columns = tl.arange(0, PADDED_VALUE_WIDTH)
    in_key = columns < WIDTH
    in_value = value_columns < VALUE_WIDTH
    query = tl.load(queries + heads[:, None] * WIDTH + columns[None, :], is_member[:, None] & in_key[None, :], 0.0)
    cached_keys = pointer_at(addresses, queries)
    cached_values = pointer_at(addresses + 1, queries)
    key_offsets = columns[:, None] * BLOCK + slots[None, :]
    value_offsets = slots[:, None] * VALUE_WIDTH + value_columns[None, :]

    peak = tl.full([TILE_HEADS], LOWEST, tl.float32)
    mass = tl.zeros([TILE_HEADS], tl.float32)
    mixed = tl.zeros([TILE_HEADS, PADDED_VALUE_WIDTH], tl.float32)
    for entry in range(start, stop):
        page = tl.load(tables + row * table_width + entry) * KV_HEADS + kv_head
        seen = entry * BLOCK + slots
        is_read = (seen >= first) & (seen < position)
        key = tl.load(cached_keys + page * (WIDTH * BLOCK) + key_offsets, in_key[:, None], 0.0)
        # What an earlier sequence has left in a slot may be infinite, which a weight of zero would not hide.
        is_loaded = is_read[:, None] & in_value[None, :]
        value = tl.load(cached_values + page * (BLOCK * VALUE_WIDTH) + value_offsets, is_loaded, 0.0)
        scores = squash(tl.dot(query, key, input_precision="ieee"), inner, HAS_CAP)
        scores = tl.where(is_read[None, :], scores, -float("inf"))
        peak, mass, mixed = softmax_step(scores, outer, value, peak, mass, mixed)

    results = heads * splits + split
    tl.store(sums + 2 * results, peak, is_member)
    tl.store(sums + 2 * results + 1, mass, is_member)
    is_stored = is_member[:, None] & in_value[None, :]
    tl.store(parts + results[:, None] * VALUE_WIDTH + value_columns[None, :], mixed, is_stored)


@triton.jit(do_not_specialize=["sinks", "addresses", "tables", "positions", "table_width", "splits"])
def merge_kernel(
    outputs: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    addresses: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    table_width: tl.int32,
    splits: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    HAS_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    kv_head = head // (HEADS // KV_HEADS)
    columns = tl.arange(0, PADDED_WIDTH)
    value_columns = tl.arange(0, PADDED_VALUE_WIDTH)
    in_key = columns < WIDTH
    in_value = value_columns < VALUE_WIDTH
    query = tl.load(queries + (row * HEADS + head) * WIDTH + columns, in_key, 0.0)
    key = tl.load(keys + (row * KV_HEADS + kv_head) * WIDTH + columns, in_key, 0.0)
    value = tl.load(values + (row * KV_HEADS + kv_head) * VALUE_WIDTH + value_columns, in_value, 0.0)

    is_split = tl.arange(0, MOST_SPLITS) < splits
    results = (row * HEADS + head) * splits + tl.arange(0, MOST_SPLITS)
    peaks = tl.load(sums + 2 * results, is_split, LOWEST)
    masses = tl.load(sums + 2 * results + 1, is_split, 0.0)
    is_loaded = is_split[:, None] & in_value[None, :]
    part = tl.load(parts + results[:, None] * VALUE_WIDTH + value_columns[None, :], is_loaded, 0.0)

    score = squash(tl.sum(query.to(tl.float32) * key.to(tl.float32), 0), inner, HAS_CAP) * outer
    sink = LOWEST
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
    peak = tl.maximum(tl.max(peaks, 0), tl.maximum(score, sink))
    fades = tl.exp2(peaks - peak)
    weight = tl.exp2(score - peak)
    mass = tl.sum(masses * fades, 0) + weight + tl.exp2(sink - peak)
    mixed = tl.sum(part * fades[:, None], 0) + weight * value.to(tl.float32)
    tl.store(outputs + (row * HEADS + head) * VALUE_WIDTH + value_columns, mixed / mass, in_value)

    if head % (HEADS // KV_HEADS) == 0:
        position = tl.load(positions + row)
        page = tl.load(tables + row * table_width + position // BLOCK) * KV_HEADS + kv_head
        slot = position % BLOCK
        tl.store(pointer_at(addresses, queries) + (page * WIDTH + columns) * BLOCK + slot, key, in_key)
        tl.store(
            pointer_at(addresses + 1, queries) + (page * BLOCK + slot) * VALUE_WIDTH + value_columns, value, in_value
        )


@triton.jit
def _first_position(position: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """This is `AttentionWindow.first_position`, with 0 for no window and for no chunk."""
    in_chunk = tl.where(chunk > 0, position - position % tl.maximum(chunk, 1), 0)
    return tl.where(window > 0, tl.maximum(position - window + 1, 0), in_chunk)
