// Attention over a prefix tree, as FlashAttention computes it: the scores never exist whole, and the backward pass
// makes them again from each query's log-sum-exp.
//
// A line is one query head of one token. A tile is LINES neighbouring lines that share a key head. Lines lie along the
// vectors, so that the softmax needs no sum across lanes, and a tile gathers just the keys that some line reads.

#define LINES 64
#define KEYS 48  // in one step of the online softmax
#define EACH_VECTOR(line) for (long line = 0; line < LINES; line += LANES)

typedef struct {
    const element *key, *value;
    const int32_t *ends, *positions, *first;
    long tokens, heads, kv_heads, width, value_width;
    float softcap;  // 0 is none
} Pack;

typedef struct {
    int32_t tokens[LINES] ALIGNED;  // A line past the pack's end has -1, and reads nothing.
    int32_t first[LINES] ALIGNED;
    long places[LINES];  // token * heads + head
    long lines, kv_head, earliest, next_key;
} Tile;

static long tile_count(const Pack *pack) { return CEIL_DIV(pack->tokens * (pack->heads / pack->kv_heads), LINES); }

static void open_tile(Tile *tile, const Pack *pack, long kv_head, long index) {
    const long group = pack->heads / pack->kv_heads;
    memset(tile, 0, sizeof *tile);
    memset(tile->tokens, -1, sizeof tile->tokens);
    tile->lines = MIN(LINES, pack->tokens * group - index * LINES);
    tile->kv_head = kv_head;
    tile->earliest = INT32_MAX;
    for (long line = 0; line < tile->lines; line++) {
        const long token = (index * LINES + line) / group, head = kv_head * group + (index * LINES + line) % group;
        tile->tokens[line] = token;
        tile->first[line] = pack->first[token];
        tile->places[line] = token * pack->heads + head;
        tile->earliest = MIN(tile->earliest, pack->first[token]);
    }
}

// Copy the tile's lines of a [tokens, heads, width] tensor, as `rows` [LINES, padded] and as `columns` [width, LINES].
static void gather_lines(float *rows, float *columns, const Tile *tile, const element *from, long width, float factor) {
    const long padded = ROUND_UP(width, PANEL);
    for (long line = 0; line < LINES; line++) {
        const long count = line < tile->lines ? width : 0;
        widen_row(rows + line * padded, from + tile->places[line] * width, count, padded, factor);
        for (long d = 0; d < width; d++) columns[d * LINES + line] = rows[line * padded + d];
    }
}

static void scatter_line(element *to, const float *columns, long line, long width, float factor) {
    float row[width];
    for (long d = 0; d < width; d++) row[d] = columns[d * LINES + line];
    narrow_row(to, row, width, factor);
}

// Copy the next keys and values that the tile reads, and list their tokens. Returns how many there are.
static long gather_keys(int32_t *listed, float *keys, float *values, Tile *tile, const Pack *pack) {
    const long padded = ROUND_UP(pack->width, PANEL), value_padded = ROUND_UP(pack->value_width, PANEL);
    long count = 0;
    while (count < KEYS && tile->next_key <= tile->tokens[tile->lines - 1]) {
        const long token = tile->next_key++, place = token * pack->kv_heads + tile->kv_head;
        if (pack->ends[token] <= tile->tokens[0]) {
            tile->next_key = pack->ends[token];  // Its whole branch has ended too.
        } else if (pack->positions[token] >= tile->earliest) {
            widen_row(keys + count * padded, pack->key + place * pack->width, pack->width, 0, 1);
            widen_row(values + count * value_padded, pack->value + place * pack->value_width, pack->value_width, 0, 1);
            listed[count++] = token;
        }
    }
    return count;
}

INLINE ints is_read(const Pack *pack, const Tile *tile, long line, int32_t key) {
    const ints tokens = INTS_AT(tile->tokens, line);
    return (tokens >= key) & (tokens < pack->ends[key]) & (INTS_AT(tile->first, line) <= pack->positions[key]);
}

static void forward_tile(element *output, float *totals, const element *query, const float *sinks, float scale,
                         const Pack *pack, Tile *tile) {
    const long width = pack->width, padded = ROUND_UP(width, PANEL);
    const long value_width = pack->value_width, value_padded = ROUND_UP(value_width, PANEL);
    float query_rows[LINES * padded] ALIGNED, queries[width * LINES] ALIGNED, outputs[value_width * LINES] ALIGNED;
    float keys[KEYS * padded] ALIGNED, values[KEYS * value_padded] ALIGNED;
    float scores[KEYS][LINES] ALIGNED, tops[LINES] ALIGNED, masses[LINES] ALIGNED;
    int32_t listed[KEYS];

    gather_lines(query_rows, queries, tile, query, width, scale);
    memset(outputs, 0, sizeof outputs);
    for (long line = 0; line < LINES; line++) {
        tops[line] = sinks ? sinks[tile->places[line] % pack->heads] : -1e30f;
        masses[line] = sinks ? 1 : 0;
    }
    for (long count; (count = gather_keys(listed, keys, values, tile, pack));) {
        multiply(count, LINES, width, (Strided){keys, padded, 1}, queries, LINES, scores[0], LINES, false,
                 NOTHING_AHEAD);
        EACH_VECTOR(line) {
            floats top = AT(tops, line), mass = {0};
            for (long k = 0; k < count; k++) {
                floats score = capped(AT(scores[k], line), pack->softcap);
                AT(scores[k], line) = score = where(is_read(pack, tile, line, listed[k]), score, splat(-INFINITY));
                top = maximum(top, score);
            }
            for (long k = 0; k < count; k++) mass += AT(scores[k], line) = exponential(AT(scores[k], line) - top);
            const floats shrink = exponential(AT(tops, line) - top);
            AT(tops, line) = top;
            AT(masses, line) = AT(masses, line) * shrink + mass;
            for (long d = 0; d < value_width; d++) AT(outputs, d * LINES + line) *= shrink;
        }
        multiply(value_width, LINES, count, (Strided){values, 1, value_padded}, scores[0], LINES, outputs, LINES, true,
                 NOTHING_AHEAD);
    }
    for (long line = 0; line < tile->lines; line++) {
        scatter_line(output + tile->places[line] * value_width, outputs, line, value_width, 1 / masses[line]);
        totals[tile->places[line]] = tops[line] + logf(masses[line]);
    }
}

// `bounds` is [3, tokens]: the mask's ends, positions and first positions.
KERNEL attention_forward(long threads, element *output, float *totals, const element *query, const element *key,
                         const element *value, const float *sinks, const int32_t *bounds, long tokens, long heads,
                         long kv_heads, long width, long value_width, float scale, float softcap) {
    const Pack pack = {key, value, bounds, bounds + tokens, bounds + 2 * tokens,
                       tokens, heads, kv_heads, width, value_width, softcap};
    const long tiles = tile_count(&pack);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long item = 0; item < kv_heads * tiles; item++) {
        Tile tile;
        open_tile(&tile, &pack, item / tiles, item % tiles);
        forward_tile(output, totals, query, sinks, scale, &pack, &tile);
    }
}

// Add weights[count, LINES] * lines[LINES, width] to the listed tokens' rows of `sums`, [tokens, kv_heads, width].
static void add_to_keys(float *sums, const float *weights, const float *lines, long width, const int32_t *listed,
                        long count, const Pack *pack, const Tile *tile) {
    const long padded = ROUND_UP(width, PANEL);
    float parts[KEYS * padded] ALIGNED;
    multiply(count, padded, tile->lines, (Strided){weights, LINES, 1}, lines, padded, parts, padded, false,
             NOTHING_AHEAD);
    for (long k = 0; k < count; k++) {
        float *row = sums + (listed[k] * pack->kv_heads + tile->kv_head) * width;
        for (long d = 0; d < width; d += LANES) {
            store_floats(row + d, width - d, load_floats(row + d, width - d) + AT(parts, k * padded + d));
        }
    }
}

static void backward_tile(element *query_grad, float *key_grad, float *value_grad, const element *grad,
                          const element *query, const element *output, const float *all_totals, float scale,
                          const Pack *pack, Tile *tile) {
    const long width = pack->width, padded = ROUND_UP(width, PANEL);
    const long value_width = pack->value_width, value_padded = ROUND_UP(value_width, PANEL);
    float query_rows[LINES * padded] ALIGNED, queries[width * LINES] ALIGNED, query_grads[width * LINES] ALIGNED;
    float grad_rows[LINES * value_padded] ALIGNED, grads[value_width * LINES] ALIGNED;
    float keys[KEYS * padded] ALIGNED, values[KEYS * value_padded] ALIGNED;
    float weights[KEYS][LINES] ALIGNED, score_grads[KEYS][LINES] ALIGNED;
    float totals[LINES] ALIGNED, means[LINES] ALIGNED;  // A mean is that of the weights' gradients, under the weights.
    int32_t listed[KEYS];

    gather_lines(query_rows, queries, tile, query, width, scale);
    gather_lines(grad_rows, grads, tile, grad, value_width, 1);
    memset(query_grads, 0, sizeof query_grads);
    for (long line = 0; line < LINES; line++) {
        const element *own = output + tile->places[line] * value_width;
        floats mean = {0};
        for (long d = 0; d < value_width; d += LANES) {
            mean += load(own + d, value_width - d) * AT(grad_rows, line * value_padded + d);
        }
        means[line] = sum_lanes(mean);
        totals[line] = all_totals[tile->places[line]];
    }
    for (long count; (count = gather_keys(listed, keys, values, tile, pack));) {
        multiply(count, LINES, width, (Strided){keys, padded, 1}, queries, LINES, weights[0], LINES, false,
                 NOTHING_AHEAD);
        multiply(count, LINES, value_width, (Strided){values, value_padded, 1}, grads, LINES, score_grads[0], LINES,
                 false, NOTHING_AHEAD);
        for (long k = 0; k < count; k++) {
            EACH_VECTOR(line) {
                const floats score = capped(AT(weights[k], line), pack->softcap);
                const floats weight = exponential(score - AT(totals, line));
                AT(weights[k], line) = where(is_read(pack, tile, line, listed[k]), weight, splat(0));
                floats score_grad = AT(weights[k], line) * (AT(score_grads[k], line) - AT(means, line));
                if (pack->softcap) score_grad *= 1.0f - score * score / (pack->softcap * pack->softcap);
                AT(score_grads[k], line) = score_grad;
            }
        }
        add_to_keys(value_grad, weights[0], grad_rows, value_width, listed, count, pack, tile);
        add_to_keys(key_grad, score_grads[0], query_rows, width, listed, count, pack, tile);
        multiply(width, LINES, count, (Strided){keys, 1, padded}, score_grads[0], LINES, query_grads, LINES, true,
                 NOTHING_AHEAD);
    }
    for (long line = 0; line < tile->lines; line++) {
        scatter_line(query_grad + tile->places[line] * width, query_grads, line, width, scale);
    }
}

// A key collects from many tiles. So that threads need no lock and the order of the sums is fixed, each head's tiles
// are dealt into `parts`, and each part adds to its own zeroed slice of `key_grads` and `value_grads`.
KERNEL attention_backward(long threads, element *query_grad, float *key_grads, float *value_grads, const element *grad,
                          const element *query, const element *key, const element *value, const element *output,
                          const float *totals, const int32_t *bounds, long parts, long tokens, long heads,
                          long kv_heads, long width, long value_width, float scale, float softcap) {
    const Pack pack = {key, value, bounds, bounds + tokens, bounds + 2 * tokens,
                       tokens, heads, kv_heads, width, value_width, softcap};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long item = 0; item < kv_heads * parts; item++) {
        const long part = item % parts, slice = part * tokens * kv_heads;
        for (long index = part; index < tile_count(&pack); index += parts) {
            Tile tile;
            open_tile(&tile, &pack, item / parts, index);
            backward_tile(query_grad, key_grads + slice * width, value_grads + slice * value_width, grad, query, output,
                          totals, scale, &pack, &tile);
        }
    }
}
