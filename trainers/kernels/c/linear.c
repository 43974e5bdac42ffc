// A linear layer on few rows, as in decoding.
//
// A library's product spends much of such a call rearranging the weight. Here each output is a dot product along the
// vectors, so nothing is rearranged: the weight is read once, in place, while its next rows are being prefetched.

#ifndef FP16  // No CPU that is served multiplies it natively, and torch's product is called.

#define SLAB 4  // rows of the weight that meet all inputs before the next ones are read
#define TASK 16  // outputs that are stored together, since they fill a cache line
#define MOST_INPUTS (TILE_ROWS > 6 ? 5 : 3)  // in a tile, whose sums fill the registers
#define LONGEST_STRETCH 768  // lanes of a slab's rows that stay in the first-level cache while the inputs pass by

typedef float quad __attribute__((vector_size(16)));

// A lane holds one fp32 number or two bf16 ones, so either kind is loaded as floats.
#if defined(BF16) && defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>
INLINE floats add_products(floats sum, floats a, floats b) {
    return (floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}
#elif defined(BF16)
INLINE floats add_products(floats sum, floats a, floats b) {
    sum += (floats)((words)a << 16) * (floats)((words)b << 16);
    return sum + (floats)((words)a & 0xffff0000) * (floats)((words)b & 0xffff0000);
}
#else
INLINE floats add_products(floats sum, floats a, floats b) { return sum + a * b; }
#endif

#if LANES == 16
#define EACH_QUAD(lanes) lanes(0), lanes(4), lanes(8), lanes(12)
#elif LANES == 8
#define EACH_QUAD(lanes) lanes(0), lanes(4)
#else
#define EACH_QUAD(lanes) lanes(0)
#endif
#define EVEN(i) i, i + 2, LANES + i, LANES + i + 2
#define ODD(i) i + 1, i + 3, LANES + i + 1, LANES + i + 3
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, EACH_QUAD(lanes))
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (ints){EACH_QUAD(lanes)})
#endif

// In each four lanes of the result, the first two are sums of neighbours in `a`, and the others in `b`.
INLINE floats add_neighbours(floats a, floats b) { return SHUFFLE(a, b, EVEN) + SHUFFLE(a, b, ODD); }

// Return the sum of each of four vectors' lanes.
INLINE quad sum_each(const floats *sums) {
    const union {
        floats whole;
        quad quads[LANES / 4];
    } mixed = {add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]))};
    quad total = mixed.quads[0];
#pragma GCC unroll 4
    for (int i = 1; i < LANES / 4; i++) total += mixed.quads[i];
    return total;
}

// On x86, GCC would rather load a vector again for each product than give it the last free register.
INLINE floats in_register(floats v) {
#if (defined(__AVX__) && LANES == 8) || (defined(__AVX512F__) && LANES == 16)
    __asm__("" : "+v"(v));
#endif
    return v;
}

// Add the products of the `count` lanes at `at`.
INLINE void dot_step(floats sums[][SLAB], int rows, const float *inputs, const float *const *slab, long depth, long at,
                     long count) {
    floats own[MOST_INPUTS];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) own[i] = in_register(load_floats(inputs + i * depth + at, count));
#pragma GCC unroll 4
    for (int j = 0; j < SLAB; j++) {
        const floats weights = in_register(load_floats(slab[j] + at, count));
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) sums[i][j] = add_products(sums[i][j], own[i], weights);
    }
}

// Add the products of `rows` inputs, a constant, with the slab, over the lanes from `start` up to `stop`.
INLINE void dot_tile(quad *results, int rows, const float *inputs, const float *const *slab, long depth, long start,
                     long stop, Ahead *ahead) {
    floats sums[MOST_INPUTS][SLAB];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = splat(0);
    long at = start;
    for (; at + LANES <= stop; at += LANES, ahead->data += ahead->step) {
        __builtin_prefetch(ahead->data, 0, 2);
        dot_step(sums, rows, inputs, slab, depth, at, LANES);
    }
    if (__builtin_expect(at < stop, 0)) dot_step(sums, rows, inputs, slab, depth, at, stop - at);
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) results[i * TASK / SLAB] += sum_each(sums[i]);
}

// Add the products of all inputs with the slab. `depth` counts lanes, and a row of `results` has TASK numbers.
static void multiply_slab(quad *results, const float *inputs, long rows, const float *const *slab, long depth) {
    const long tiles = CEIL_DIV(rows, MOST_INPUTS);
    const long stretch = ROUND_UP(CEIL_DIV(depth, CEIL_DIV(depth, LONGEST_STRETCH)), LANES);
    // At this pace, all tiles together prefetch one slab.
    Ahead ahead = {(const char *)(slab[0] + 2 * SLAB * depth), CEIL_DIV(SLAB * sizeof(floats), tiles)};
    for (long start = 0; start < depth; start += stretch) {
        const long stop = MIN(start + stretch, depth);
        for (long left = tiles, row = 0; left > 0; left--) {
            const long taken = CEIL_DIV(rows - row, left);  // Even tiles, since one of a single row would be slow.
#define DOT_TILE_OF(count) \
    dot_tile(results + row * TASK / SLAB, count, inputs + row * depth, slab, depth, start, stop, &ahead)
            switch (taken) {
                case 1: DOT_TILE_OF(1); break;
                case 2: DOT_TILE_OF(2); break;
#if MOST_INPUTS > 3
                case 3: DOT_TILE_OF(3); break;
                case 4: DOT_TILE_OF(4); break;
#endif
                default: DOT_TILE_OF(MOST_INPUTS);
            }
            row += taken;
        }
    }
}

// output[rows, outputs] = inputs[rows, width] * weight[outputs, width]^T + bias. In bf16, `width` must be even.
KERNEL linear(long threads, element *output, const element *inputs, const element *weight, const element *bias,
              long rows, long width, long outputs) {
    const long depth = width * sizeof(element) / sizeof(float);
#pragma omp parallel for schedule(static) num_threads(threads_for(threads, width * outputs))
    for (long first = 0; first < outputs; first += TASK) {
        const long count = MIN(TASK, outputs - first);
        float results[rows][TASK] ALIGNED;
        for (long i = 0; i < TASK; i += LANES) {
            const floats offsets = bias ? load(bias + first + i, MAX(count - i, 0)) : splat(0);
            for (long row = 0; row < rows; row++) AT(results[row], i) = offsets;
        }
        for (long i = 0; i < count; i += SLAB) {
            const float *slab[SLAB];
            for (long j = 0; j < SLAB; j++) slab[j] = (const float *)weight + (first + MIN(i + j, count - 1)) * depth;
            multiply_slab((quad *)&results[0][i], (const float *)inputs, rows, slab, depth);
        }
        for (long row = 0; row < rows; row++) narrow_row(output + row * outputs + first, results[row], count, 1);
    }
}

#endif
