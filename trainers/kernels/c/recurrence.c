// Causal convolutions, and one token of a linear recurrence.

// A convolution's weight is [count, channels] here, in fp32.
typedef struct {
    const float *taps, *bias;
    long count, channels, has_silu;
} Filter;

// Run `work` on each vector of the channels from `start` up to `stop`, at `i` and with `left` numbers to go.
// The usual count of taps gets a copy in which it is a constant, so that the loops over them unroll.
#define FOR_CHANNELS(filter, start, stop, work)                                                              \
    do {                                                                                                     \
        long i = (start);                                                                                    \
        for (const long count = 4, left = LANES; filter.count == 4 && i + LANES <= (stop); i += LANES) work; \
        for (const long count = filter.count; i < (stop); i += LANES) {                                      \
            const long left = (stop) - i;                                                                    \
            work;                                                                                            \
        }                                                                                                    \
    } while (0)

// The sum before the activation. `window` has the input of each tap.
INLINE floats window_sum(const element *const *window, Filter filter, long count, long i, long left) {
    floats sum = filter.bias ? load_floats(filter.bias + i, left) : splat(0);
#pragma GCC unroll 4
    for (long tap = 0; tap < count; tap++) {
        sum += load(window[tap] + i, left) * load_floats(filter.taps + tap * filter.channels + i, left);
    }
    return sum;
}

INLINE floats activated(floats sum, Filter filter) { return filter.has_silu ? sum * sigmoid(sum) : sum; }

static void convolve_token(element *output, const element *const *window, Filter filter) {
    FOR_CHANNELS(filter, 0, filter.channels,
                 store(output + i, left, activated(window_sum(window, filter, count, i, left), filter)));
}

// Token t's taps have the inputs that `sources` names from `places[t]` on.
KERNEL convolve_forward(long threads, element *output, const element *inputs, const float *taps, const float *bias,
                        const int64_t *sources, const int64_t *places, long tokens, long count, long channels,
                        long has_silu) {
    const Filter filter = {taps, bias, count, channels, has_silu};
#pragma omp parallel for num_threads(threads_for(threads, tokens * channels))
    for (long t = 0; t < tokens; t++) {
        const element *window[count];
        for (long tap = 0; tap < count; tap++) window[tap] = inputs + sources[places[t] + tap] * channels;
        convolve_token(output + t * channels, window, filter);
    }
}

INLINE void add_floats(float *to, long count, floats v) { store_floats(to, count, load_floats(to, count) + v); }

INLINE void add_gradients(float *const *window_grads, float *taps_grad, const element *grad,
                          const element *const *window, Filter filter, long count, long i, long left) {
    floats passed = load(grad + i, left);
    if (filter.has_silu) {
        const floats x = window_sum(window, filter, count, i, left), open = sigmoid(x);
        passed *= open * (1.0f + x * (1.0f - open));
    }
#pragma GCC unroll 4
    for (long tap = 0; tap < count; tap++) {
        const long at = tap * filter.channels + i;
        add_floats(window_grads[tap] + i, left, passed * load_floats(filter.taps + at, left));
        add_floats(taps_grad + at, left, passed * load(window[tap] + i, left));
    }
    if (filter.bias) add_floats(taps_grad + count * filter.channels + i, left, passed);
}

// The gradients start at zero. That of the bias is one more row after those of the taps.
KERNEL convolve_backward(long threads, float *inputs_grad, float *taps_grad, const element *grad, const element *inputs,
                         const float *taps, const float *bias, const int64_t *sources, const int64_t *places,
                         long tokens, long count, long channels, long has_silu) {
    const Filter filter = {taps, bias, count, channels, has_silu};
    const long share = ROUND_UP(CEIL_DIV(channels, threads), 64);  // A thread owns the gradients of its channels.
#pragma omp parallel for num_threads(threads_for(threads, tokens * channels))
    for (long first = 0; first < channels; first += share) {
        for (long t = 0; t < tokens; t++) {
            const element *window[count];
            float *window_grads[count];
            for (long tap = 0; tap < count; tap++) {
                window[tap] = inputs + sources[places[t] + tap] * channels;
                window_grads[tap] = inputs_grad + (window[tap] - inputs);
            }
            FOR_CHANNELS(filter, first, MIN(first + share, channels),
                         add_gradients(window_grads, taps_grad, grad + t * channels, window, filter, count, i, left));
        }
    }
}

KERNEL convolve_step(long threads, element *output, const element *inputs, const float *taps, const float *bias,
                     const int64_t *address, const int64_t *read, const int64_t *write, long rows, long count,
                     long channels, long has_silu) {
    const Filter filter = {taps, bias, count, channels, has_silu};
    const long kept = count - 1;
    element *states = (element *)*address;
#pragma omp parallel for num_threads(threads_for(threads, rows * channels))
    for (long row = 0; row < rows; row++) {
        const element *window[count];
        for (long tap = 0; tap < kept; tap++) window[tap] = states + (read[row] * kept + tap) * channels;
        window[kept] = inputs + row * channels;
        convolve_token(output + row * channels, window, filter);
        for (long tap = 0; tap < kept; tap++) {
            memcpy(states + (write[row] * kept + tap) * channels, window[tap + 1], channels * sizeof(element));
        }
    }
}

#define STEP_VECTORS 4  // side by side in a strip of a state, so that their sums do not wait for each other
#define FOR_STEP_VECTORS _Pragma("GCC unroll 4") for (long v = 0, i = 0; v < STEP_VECTORS; v++, i += LANES)

// One token of one head.
typedef struct {
    const float *query, *key;
    float fade, step;
    long key_width, width, is_delta;
} Token;

// Ask for `count` numbers to be fetched from memory. A cache line has 16.
INLINE void fetch(const float *from, long count) {
    for (long i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// Move `count` columns of a state on. As many numbers are fetched from `ahead`, half of them in each pass.
INLINE void step_strip(element *output, float *after, const float *before, const element *values, long count,
                       Token token, const float *ahead) {
    const long fetched = token.is_delta ? count / 2 : count;  // for each row
    floats written[STEP_VECTORS], sums[STEP_VECTORS] = {0};
    for (long k = 0; token.is_delta && k < token.key_width; k++, ahead += fetched) {
        FOR_STEP_VECTORS sums[v] += load_floats(before + k * token.width + i, MAX(count - i, 0)) * token.key[k];
        fetch(ahead, fetched);
    }
    FOR_STEP_VECTORS {
        written[v] = (load(values + i, MAX(count - i, 0)) - sums[v] * token.fade) * token.step;
        sums[v] = splat(0);
    }
    for (long k = 0; k < token.key_width; k++, ahead += fetched) {
        const float key = token.key[k], query = token.query[k];
        FOR_STEP_VECTORS {
            const long at = k * token.width + i, left = MAX(count - i, 0);
            const floats state = load_floats(before + at, left) * token.fade + written[v] * key;
            store_floats(after + at, left, state);
            sums[v] += state * query;
        }
        fetch(ahead, fetched);
    }
    FOR_STEP_VECTORS store(output + i, MAX(count - i, 0), sums[v]);
}

// The memory's bandwidth bounds this. So each head's state is fetched while the one before it is worked on.
KERNEL scan_step(long threads, element *output, const element *queries, const element *keys, const element *values,
                 const float *steps, const float *decays, const int64_t *address, const int64_t *read,
                 const int64_t *write, long rows, long heads, long key_heads, long key_width, long width,
                 long is_delta) {
    const long size = key_width * width, whole = STEP_VECTORS * LANES, padded = ROUND_UP(key_width, LANES);
    float *states = (float *)*address;
#pragma omp parallel for num_threads(threads_for(threads, rows * heads * size))
    for (long at = 0; at < rows * heads; at++) {
        const long next = MIN(at + 1, rows * heads - 1), shared = at / (heads / key_heads) * key_width;
        const float *before = states + (read[at / heads] * heads + at % heads) * size;
        const float *ahead = states + (read[next / heads] * heads + next % heads) * size;
        float *after = states + (write[at / heads] * heads + at % heads) * size;
        float query[padded], key[padded];
        widen_row(query, queries + shared, key_width, padded, 1);
        widen_row(key, keys + shared, key_width, padded, 1);
        const Token token = {query, key, exponential(splat(decays[at]))[0], steps[at], key_width, width, is_delta};
        for (long i = 0, own = at * width; i < width; i += whole, own += whole, ahead += whole * key_width) {
            if (width - i >= whole) {  // With a constant count, no vector is checked for being the last.
                step_strip(output + own, after + i, before + i, values + own, whole, token, ahead);
            } else {
                step_strip(output + own, after + i, before + i, values + own, width - i, token, ahead);
            }
        }
    }
}
