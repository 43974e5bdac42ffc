// Causal convolutions, and one token of a linear recurrence.
// `taps` is a convolution's weight as [count, channels], in fp32.

INLINE floats silu(floats x) { return x * sigmoid(x); }

// The sum before the activation, for the token that ends the window which starts at `inputs`.
INLINE floats window_sum(const element *inputs, const float *taps, const float *bias, long count, long channels,
                         long i) {
    const long left = channels - i;
    floats sum = bias ? load_floats(bias + i, left) : splat(0);
    for (long at = i; at < count * channels; at += channels) {
        sum += load(inputs + at, left) * load_floats(taps + at, left);
    }
    return sum;
}

KERNEL convolve_forward(long threads, element *output, const element *inputs, const float *taps, const float *bias,
                        long tokens, long count, long channels, long has_silu) {
#pragma omp parallel for num_threads(threads_for(threads, tokens * channels))
    for (long at = 0; at < tokens * channels; at += channels) {
        for (long i = 0; i < channels; i += LANES) {
            floats sum = window_sum(inputs + at, taps, bias, count, channels, i);
            store(output + at + i, channels - i, has_silu ? silu(sum) : sum);
        }
    }
}

#define STRIP 256  // channels for each task, which owns their gradients

INLINE void add_floats(float *to, long count, floats v) { store_floats(to, count, load_floats(to, count) + v); }

// The gradients start at zero. That of the bias is one more row after those of the taps.
KERNEL convolve_backward(long threads, float *inputs_grad, float *taps_grad, const element *grad, const element *inputs,
                         const float *taps, const float *bias, long tokens, long count, long channels, long has_silu) {
#pragma omp parallel for num_threads(threads_for(threads, tokens * channels))
    for (long strip = 0; strip < channels; strip += STRIP) {
        for (long at = 0; at < tokens * channels; at += channels) {
            for (long i = strip; i < MIN(strip + STRIP, channels); i += LANES) {
                const long left = channels - i;
                floats passed = load(grad + at + i, left);
                if (has_silu) {
                    floats x = window_sum(inputs + at, taps, bias, count, channels, i), open = sigmoid(x);
                    passed *= open * (1.0f + x * (1.0f - open));
                }
                for (long tap = i; tap < count * channels; tap += channels) {
                    add_floats(inputs_grad + at + tap, left, passed * load_floats(taps + tap, left));
                    add_floats(taps_grad + tap, left, passed * load(inputs + at + tap, left));
                }
                add_floats(taps_grad + count * channels + i, left, passed);
            }
        }
    }
}

KERNEL convolve_step(long threads, element *output, const element *inputs, const float *taps, const float *bias,
                     const int64_t *address, const int64_t *read, const int64_t *write, long rows, long count,
                     long channels, long has_silu) {
    const long kept = (count - 1) * channels;
#pragma omp parallel for num_threads(threads_for(threads, rows * channels))
    for (long row = 0; row < rows; row++) {
        const element *before = (element *)*address + read[row] * kept, *newest = inputs + row * channels;
        element *after = (element *)*address + write[row] * kept;
        for (long i = 0; i < channels; i += LANES) {
            const long left = channels - i;
            floats sum = window_sum(before, taps, bias, count - 1, channels, i);
            sum += load(newest + i, left) * load_floats(taps + kept + i, left);
            store(output + row * channels + i, left, has_silu ? silu(sum) : sum);
        }
        if (!kept) continue;
        memmove(after, before + channels, (kept - channels) * sizeof(element));
        memcpy(after + kept - channels, newest, channels * sizeof(element));
    }
}

// A head's state comes from memory once: the pass that recalls from it leaves it in the core's cache.
KERNEL scan_step(long threads, element *output, const element *queries, const element *keys, const element *values,
                 const float *steps, const float *decays, const int64_t *address, const int64_t *read,
                 const int64_t *write, long rows, long heads, long key_heads, long key_width, long width,
                 long is_delta) {
    const long size = key_width * width, vectors = CEIL_DIV(width, LANES);
#pragma omp parallel for num_threads(threads_for(threads, rows * heads * size))
    for (long at = 0; at < rows * heads; at++) {
        const long row = at / heads, head = at % heads;
        const element *query = queries + at / (heads / key_heads) * key_width, *key = keys + (query - queries);
        const float *before = (float *)*address + (read[row] * heads + head) * size;
        float *after = (float *)*address + (write[row] * heads + head) * size;
        const float fade = exponential(splat(decays[at]))[0];

        floats written[vectors], sums[vectors];
        for (long v = 0; v < vectors; v++) sums[v] = splat(0);
        for (long k = 0; is_delta && k < key_width; k++) {
            const float weight = widen_one(key[k]);
            for (long v = 0; v < vectors; v++)
                sums[v] += load_floats(before + k * width + v * LANES, width - v * LANES) * weight;
        }
        for (long v = 0; v < vectors; v++) {
            written[v] = (load(values + at * width + v * LANES, width - v * LANES) - sums[v] * fade) * steps[at];
            sums[v] = splat(0);
        }
        for (long k = 0; k < key_width; k++) {
            const float weight = widen_one(key[k]), wanted = widen_one(query[k]);
            for (long v = 0; v < vectors; v++) {
                const long place = k * width + v * LANES, left = width - v * LANES;
                const floats state = load_floats(before + place, left) * fade + written[v] * weight;
                store_floats(after + place, left, state);
                sums[v] += state * wanted;
            }
        }
        for (long v = 0; v < vectors; v++) store(output + at * width + v * LANES, width - v * LANES, sums[v]);
    }
}
