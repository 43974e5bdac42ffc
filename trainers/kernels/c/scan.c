// A linear recurrence over whole sequences, in fp32. arguments.ScanInputs has the formulas.
//
// A state's columns do not depend on each other. So a strip of them stays in the first-level cache while a chunk's
// tokens pass by one at a time. Only the states between chunks are kept. The gradients of queries and keys are sums
// along a state's rows, so those passes run on its transpose.

typedef struct {
    floats low, high;
} Line;  // one row of a strip, which is a PANEL wide

#define ZEROS (Line){{0}, {0}}

INLINE Line load_line(const float *from, long count) {
    return (Line){load_floats(from, count), load_floats(from + LANES, MAX(count - LANES, 0))};
}

INLINE void store_line(float *to, long count, Line line) {
    store_floats(to, count, line.low);
    store_floats(to + LANES, MAX(count - LANES, 0), line.high);
}

INLINE Line times(Line line, float factor) { return (Line){line.low * factor, line.high * factor}; }

INLINE Line plus(Line line, Line other, float factor) {
    return (Line){line.low + other.low * factor, line.high + other.high * factor};
}

// Copy the first PANEL of a matrix's remaining `columns`.
static void load_strip(Line *strip, Strided from, long rows, long columns) {
    if (from.step == 1) {
        for (long row = 0; row < rows; row++) strip[row] = load_line(from.data + row * from.row, columns);
        return;
    }
    memset(strip, 0, rows * sizeof *strip);
    for (long column = 0; column < MIN(columns, PANEL); column++) {
        const float *numbers = from.data + column * from.step;
        for (long row = 0; row < rows; row++) ((float *)&strip[row])[column] = numbers[row * from.row];
    }
}

// What has faded to almost nothing becomes 0, since subnormal numbers are slow.
static void store_strip(float *to, long width, const Line *strip, long rows, long columns) {
    for (long row = 0; row < rows; row++) {
        const floats low = strip[row].low, high = strip[row].high;
        const Line kept = {where((low < 1e-30f) & (low > -1e-30f), splat(0), low),
                           where((high < 1e-30f) & (high > -1e-30f), splat(0), high)};
        store_line(to + row * width, columns, kept);
    }
}

// strip = fade * strip + a^T x. It leaves first @ strip and second @ strip in `reads`.
INLINE void write_and_read_twice(Line reads[2], Line *strip, long rows, float fade, const float *a, Line x,
                                 const float *first, const float *second) {
    Line one = ZEROS, other = ZEROS;
#pragma GCC unroll 2
    for (long row = 0; row < rows; row++) {
        const Line line = strip[row] = plus(times(x, a[row]), strip[row], fade);
        one = plus(one, line, first[row]);
        other = plus(other, line, second[row]);
    }
    reads[0] = one;
    reads[1] = other;
}

// strip = fade * strip + a^T x + b^T y. It returns reader @ strip.
INLINE Line write_twice_and_read(Line *strip, long rows, float fade, const float *a, Line x, const float *b, Line y,
                                 const float *reader) {
    Line sum = ZEROS;
#pragma GCC unroll 2
    for (long row = 0; row < rows; row++) {
        strip[row] = plus(plus(times(x, a[row]), y, b[row]), strip[row], fade);
        sum = plus(sum, strip[row], reader[row]);
    }
    return sum;
}

static float dot(const float *a, const float *b, long count) {
    floats sum = {0};
    for (long i = 0; i < count; i += LANES) sum += load_floats(a + i, count - i) * load_floats(b + i, count - i);
    return sum_lanes(sum);
}

// Some tokens of one head. Token t has the place `first + t * heads` in whatever has an entry for each token and head.
typedef struct {
    const float *queries, *keys, *steps, *fades;
    long first, count, heads, key_heads, key_width, width, is_delta;
} Chunk;

INLINE long place(const Chunk *chunk, long t) { return chunk->first + t * chunk->heads; }

// Return token t's row of the queries or the keys, which a run of heads shares.
INLINE const float *shared_row(const float *rows, const Chunk *chunk, long t) {
    return rows + (chunk->first / (chunk->heads / chunk->key_heads) + t * chunk->key_heads) * chunk->key_width;
}

// The state after the chunk is stored right behind `state`.
static void forward_chunk(float *output, float *errors, float *state, const float *values, const Chunk *chunk) {
    const long rows = chunk->key_width, width = chunk->width;
    Line strip[rows], reads[2];
    for (long column = 0; column < width; column += PANEL) {
        const long left = width - column;
        const float *key = shared_row(chunk->keys, chunk, 0);
        load_strip(strip, (Strided){state + column, width, 1}, rows, left);
        write_and_read_twice(reads, strip, rows, 1, key, ZEROS, key, key);
        for (long t = 0; t < chunk->count; t++) {
            const long at = place(chunk, t);
            const float *query = shared_row(chunk->queries, chunk, t);
            const float *next_key = shared_row(chunk->keys, chunk, MIN(t + 1, chunk->count - 1));
            const float fade = chunk->fades[at];
            Line error = load_line(values + at * width + column, left);
            if (chunk->is_delta) error = plus(error, reads[1], -fade);
            store_line(errors + at * width + column, left, error);
            write_and_read_twice(reads, strip, rows, fade, key, times(error, chunk->steps[at]), query, next_key);
            store_line(output + at * width + column, left, reads[0]);
            key = next_key;
        }
        store_strip(state + rows * width + column, width, strip, rows, left);
    }
}

// `errors` gets each value less what its key has recalled. `states` is [sequences, heads, chunks + 1, key_width,
// width], and comes with the first state of each head.
KERNEL scan_forward(long threads, float *output, float *errors, float *states, const float *values,
                    const float *queries, const float *keys, const float *steps, const float *fades, long sequences,
                    long tokens, long heads, long key_heads, long key_width, long width, long size, long is_delta) {
    const long chunks = CEIL_DIV(tokens, size);
#pragma omp parallel for num_threads(threads)
    for (long item = 0; item < sequences * heads; item++) {
        for (long index = 0; index < chunks; index++) {
            const long first = (item / heads * tokens + index * size) * heads + item % heads;
            const long count = MIN(size, tokens - index * size);
            const Chunk chunk = {queries, keys, steps, fades, first, count,
                                 heads, key_heads, key_width, width, is_delta};
            forward_chunk(output, errors, states + (item * (chunks + 1) + index) * key_width * width, values, &chunk);
        }
    }
}

// Take the state's gradient from the chunk's end back to its start, as `earlier`. On the way, `written_grads` gets the
// gradient of what each token writes, and `recall_grads` that of key @ (the state before it). Both are [count, width].
static void backward_state(float *earlier, float *written_grads, float *recall_grads, const float *later,
                           const float *grad, const Chunk *chunk) {
    const long rows = chunk->key_width, width = chunk->width;
    Line strip[rows];
    for (long column = 0; column < width; column += PANEL) {
        const long left = width - column;
        // These three belong to the token after t.
        const float *next_key = shared_row(chunk->keys, chunk, 0);
        float fade = 1;
        Line recall_grad = ZEROS;
        load_strip(strip, (Strided){later + column, width, 1}, rows, left);
        for (long t = chunk->count - 1; t >= 0; t--) {
            const long at = place(chunk, t);
            const float *query = shared_row(chunk->queries, chunk, t), *key = shared_row(chunk->keys, chunk, t);
            const Line own = load_line(grad + at * width + column, left);
            const Line written_grad = write_twice_and_read(strip, rows, fade, next_key, recall_grad, query, own, key);
            next_key = key;
            fade = chunk->fades[at];
            if (chunk->is_delta) recall_grad = times(written_grad, -chunk->steps[at] * fade);
            store_line(written_grads + t * width + column, left, written_grad);
            store_line(recall_grads + t * width + column, left, recall_grad);
        }
        write_twice_and_read(strip, rows, fade, next_key, recall_grad, next_key, ZEROS, next_key);
        store_strip(earlier + column, width, strip, rows, left);
    }
}

// Repeat that pass on the transpose, for the gradient that each key gets by writing, [count, key_width].
static void backward_writes(float *key_grads, const float *later, const float *written, const float *recall_grads,
                            const float *grad, const Chunk *chunk) {
    const long rows = chunk->width, width = chunk->key_width;
    Line strip[rows];
    for (long column = 0; column < width; column += PANEL) {
        const long left = width - column;
        const float *recall_grad = recall_grads;
        float fade = 1;
        Line next_key = ZEROS;
        load_strip(strip, (Strided){later + column * rows, 1, rows}, rows, left);
        for (long t = chunk->count - 1; t >= 0; t--) {
            const float *own = grad + place(chunk, t) * rows, *reader = written + t * rows;
            const Line query = load_line(shared_row(chunk->queries, chunk, t) + column, left);
            const Line key_grad = write_twice_and_read(strip, rows, fade, recall_grad, next_key, own, query, reader);
            store_line(key_grads + t * width + column, left, key_grad);
            recall_grad = recall_grads + t * rows;
            fade = chunk->fades[place(chunk, t)];
            next_key = load_line(shared_row(chunk->keys, chunk, t) + column, left);
        }
    }
}

// Repeat the forward pass on the transpose, for the gradients that queries and keys get by reading.
static void backward_reads(float *query_grad, float *key_grad, const float *state, const float *written,
                           const float *recall_grads, const float *grad, const Chunk *chunk) {
    const long rows = chunk->width, width = chunk->key_width;
    Line strip[rows], reads[2];
    for (long column = 0; column < width; column += PANEL) {
        const long left = width - column;
        load_strip(strip, (Strided){state + column * rows, 1, rows}, rows, left);
        write_and_read_twice(reads, strip, rows, 1, written, ZEROS, recall_grads, recall_grads);
        for (long t = 0; t < chunk->count; t++) {
            const long at = place(chunk, t);
            const float *own = grad + at * rows, *next = recall_grads + MIN(t + 1, chunk->count - 1) * rows;
            const Line key = load_line(shared_row(chunk->keys, chunk, t) + column, left);
            store_line(key_grad + at * width + column, left, reads[1]);
            write_and_read_twice(reads, strip, rows, chunk->fades[at], written + t * rows, key, own, next);
            store_line(query_grad + at * width + column, left, reads[0]);
        }
    }
}

typedef struct {
    float *query, *key, *value, *step, *decay;  // Queries and keys have a gradient for each head that shares them.
} ScanGrads;

// `state_grad` comes as the gradient of the state after the chunk, and leaves as that of `state`.
static void backward_chunk(ScanGrads grads, float *state_grad, const float *state, const float *errors,
                           const float *grad, const Chunk *chunk) {
    const long count = chunk->count, key_width = chunk->key_width, width = chunk->width, size = key_width * width;
    float written[count * width], written_grads[count * width], recall_grads[count * width];
    float write_grads[count * key_width], earlier[size];
    for (long t = 0; t < count; t++) {
        const long at = place(chunk, t);
        for (long i = 0; i < width; i++) written[t * width + i] = errors[at * width + i] * chunk->steps[at];
    }
    backward_state(earlier, written_grads, recall_grads, state_grad, grad, chunk);
    backward_writes(write_grads, state_grad, written, recall_grads, grad, chunk);
    backward_reads(grads.query, grads.key, state, written, recall_grads, grad, chunk);

    // A decay scales every later read of what was written before it. So its gradient is the sum over all later reads,
    // less that over all later writes.
    double decay_grad = dot(state_grad, state + size, size);
    for (long t = count - 1; t >= 0; t--) {
        const long at = place(chunk, t);
        const float *query = shared_row(chunk->queries, chunk, t), *key = shared_row(chunk->keys, chunk, t);
        const float *write_grad = write_grads + t * key_width, *written_grad = written_grads + t * width;
        float *key_grad = grads.key + at * key_width;
        decay_grad += dot(query, grads.query + at * key_width, key_width);
        decay_grad += dot(key, key_grad, key_width);
        decay_grad -= dot(key, write_grad, key_width);
        grads.decay[at] = decay_grad;
        grads.step[at] = dot(written_grad, errors + at * width, width);
        for (long i = 0; i < key_width; i++) key_grad[i] += write_grad[i];
        for (long i = 0; i < width; i++) grads.value[at * width + i] = written_grad[i] * chunk->steps[at];
    }
    memcpy(state_grad, earlier, sizeof earlier);
}

// `state_grads` comes as the gradient of the last states, and leaves as that of the first.
KERNEL scan_backward(long threads, float *query_grad, float *key_grad, float *value_grad, float *step_grad,
                     float *decay_grad, float *state_grads, const float *grad, const float *errors, const float *states,
                     const float *queries, const float *keys, const float *steps, const float *fades, long sequences,
                     long tokens, long heads, long key_heads, long key_width, long width, long size, long is_delta) {
    const ScanGrads grads = {query_grad, key_grad, value_grad, step_grad, decay_grad};
    const long chunks = CEIL_DIV(tokens, size);
#pragma omp parallel for num_threads(threads)
    for (long item = 0; item < sequences * heads; item++) {
        for (long index = chunks - 1; index >= 0; index--) {
            const long first = (item / heads * tokens + index * size) * heads + item % heads;
            const long count = MIN(size, tokens - index * size);
            const Chunk chunk = {queries, keys, steps, fades, first, count,
                                 heads, key_heads, key_width, width, is_delta};
            const float *state = states + (item * (chunks + 1) + index) * key_width * width;
            backward_chunk(grads, state_grads + item * key_width * width, state, errors, grad, &chunk);
        }
    }
}
