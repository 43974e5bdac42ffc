// Attention of each row's newest token, straight from the blocks that its table names.

#define SPAN 8  // blocks in one step of the online softmax

typedef struct {
    element *keys, *values;  // of one key head, in the first block
    long kv_heads, width, value_width;
} Cache;

static element *key_block(const Cache *cache, long block) {
    return cache->keys + block * cache->kv_heads * cache->width * BLOCK;
}

static element *value_block(const Cache *cache, long block) {
    return cache->values + block * cache->kv_heads * BLOCK * cache->value_width;
}

// Return `rows` as fp32 rows of whole panels: themselves if they are so already, else a copy in `spare`.
static const float *as_panels(float *spare, const element *rows, long count, long width) {
    const long padded = ROUND_UP(width, PANEL);
    if (sizeof(element) == sizeof(float) && padded == width) return (const float *)rows;
    for (long i = 0; i < count; i++) widen_row(spare + i * padded, rows + i * width, width, padded, 1);
    return spare;
}

// A product with one block reads a panel in each step, so at that pace it fetches all of the next block.
static Ahead whole_block(const element *block) { return (Ahead){(const char *)block, PANEL * sizeof(element)}; }

// Attend with the `group` query heads that share one key head, over the positions from `start` up to `stop`.
static void attend_row(element *output, const element *query, const float *sinks, const Cache *cache,
                       const int64_t *table, long start, long stop, long group, float scale, float softcap) {
    const long width = cache->width, padded = ROUND_UP(width, PANEL);
    const long value_width = cache->value_width, value_padded = ROUND_UP(value_width, PANEL);
    float queries[group * padded] ALIGNED, outputs[group * value_padded] ALIGNED, scores[group][SPAN * BLOCK] ALIGNED;
    float spare[BLOCK * MAX(width, value_padded)] ALIGNED, tops[group], masses[group];

    memset(outputs, 0, sizeof outputs);
    for (long head = 0; head < group; head++) {
        widen_row(queries + head * padded, query + head * width, width, padded, scale);
        tops[head] = sinks ? sinks[head] : -1e30f;
        masses[head] = sinks ? 1 : 0;
    }
    for (long base = start - start % BLOCK; base < stop; base += SPAN * BLOCK) {
        const long count = MIN(SPAN * BLOCK, stop - base), skipped = MAX(0, start - base);
        const int64_t *blocks = table + base / BLOCK;
        for (long at = 0; at < count; at += BLOCK) {
            const int64_t *block = blocks + at / BLOCK;
            const float *keys = as_panels(spare, key_block(cache, *block), width, BLOCK);
            const element *next = at + BLOCK < count ? key_block(cache, block[1]) : value_block(cache, blocks[0]);
            const long columns = ROUND_UP(MIN(BLOCK, count - at), PANEL);
            multiply(group, columns, width, (Strided){queries, padded, 1}, keys, BLOCK, scores[0] + at, SPAN * BLOCK,
                     false, whole_block(next));
        }
        for (long head = 0; head < group; head++) {
            floats top = splat(tops[head]), mass = {0};
            for (long at = 0; at < count; at += LANES) {
                const ints is_inside = first_lanes(count - at) & ~first_lanes(skipped - at);
                AT(scores[head], at) = where(is_inside, capped(AT(scores[head], at), softcap), splat(-INFINITY));
                top = maximum(top, AT(scores[head], at));
            }
            const float highest = max_lanes(top), shrink = expf(tops[head] - highest);
            for (long at = 0; at < count; at += LANES) {
                mass += AT(scores[head], at) = exponential(AT(scores[head], at) - highest);
            }
            tops[head] = highest;
            masses[head] = masses[head] * shrink + sum_lanes(mass);
            for (long d = 0; d < value_padded; d += LANES) AT(outputs, head * value_padded + d) *= shrink;
        }
        for (long at = 0; at < count; at += BLOCK) {
            const long filled = MIN(BLOCK, count - at);
            const int64_t *block = blocks + at / BLOCK;
            const float *values = as_panels(spare, value_block(cache, *block), filled, value_width);
            const Strided weights = {scores[0] + at, SPAN * BLOCK, 1};
            multiply(group, value_padded, filled, weights, values, value_padded, outputs, value_padded, true,
                     at + BLOCK < count ? whole_block(value_block(cache, block[1])) : NOTHING_AHEAD);
        }
    }
    for (long head = 0; head < group; head++) {
        narrow_row(output + head * value_width, outputs + head * value_padded, value_width, 1 / masses[head]);
    }
}

// `addresses` holds those of the layer's keys and values. A `window` or `chunk` of 0 is none.
KERNEL decode_attention(long threads, element *output, const element *query, const element *key, const element *value,
                        const float *sinks, const int64_t *addresses, const int64_t *tables, const int64_t *positions,
                        long table_width, long window, long chunk, long rows, long heads, long kv_heads, long width,
                        long value_width, float scale, float softcap) {
    const long group = heads / kv_heads;
    // A group's rows are neighbours, so its prompt's blocks are still in the core's cache when the next row reads them.
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
    for (long item = 0; item < kv_heads * rows; item++) {
        const long kv_head = item / rows, row = item % rows, own = row * kv_heads + kv_head;
        const Cache cache = {(element *)addresses[0] + kv_head * width * BLOCK,
                             (element *)addresses[1] + kv_head * BLOCK * value_width, kv_heads, width, value_width};
        const int64_t *table = tables + row * table_width;
        const long position = positions[row], block = table[position / BLOCK], offset = position % BLOCK;

        element *column = key_block(&cache, block) + offset;
        for (long d = 0; d < width; d++) column[d * BLOCK] = key[own * width + d];
        element *slot = value_block(&cache, block) + offset * value_width;
        memcpy(slot, value + own * value_width, value_width * sizeof *value);

        const long start = window ? MAX(0, position - window + 1) : chunk ? position - position % chunk : 0;
        const float *own_sinks = sinks ? sinks + kv_head * group : NULL;
        attend_row(output + own * group * value_width, query + own * group * width, own_sinks, &cache, table, start,
                   position + 1, group, scale, softcap);
    }
}
