// A linear layer on few rows, as in decoding.
//
// A library's product spends most of such a call rearranging the weight. Here the inputs are transposed instead, so
// that they lie along the vectors, and the weight is read once, in place, while its next rows are being prefetched.

#ifndef FP16  // No CPU that is served multiplies it natively, and torch's product is called.

#define SLAB (2 * TILE_ROWS)  // rows of the weight that are multiplied with all inputs before the next are read
#define IN_PAIRS (sizeof(element) == 2)

// Gather up to PANEL rows of `depth` 32-bit units into a panel [depth, PANEL], for the units from `start` to `stop`.
static void transpose_inputs(float *panel, const float *inputs, long rows, long depth, long start, long stop) {
    for (long first = 0; first < rows; first += LANES) {
        const float *from[LANES];
        for (int lane = 0; lane < LANES; lane++) from[lane] = inputs + MIN(first + lane, rows - 1) * depth;
        for (long k = start; k < stop; k++) {
            floats column;
#pragma GCC unroll 16
            for (int lane = 0; lane < LANES; lane++) column[lane] = from[lane][k];
            store_floats(panel + k * PANEL + first, LANES, column);
        }
    }
}

// sums[count, PANEL] = weight[count, depth] * panel, of which `rows` columns are wanted.
__attribute__((noinline)) static void multiply_slab(float *sums, const float *weight, long count, long depth,
                                                    const float *panel, long rows, const char *ahead, long bytes) {
    if (count < SLAB) {
        for (long i = 0; i < count; i++) {
            Strided one = {weight + i * depth, depth, 1};
            tile(1, 2, IN_PAIRS, depth, one, panel, PANEL, sums + i * PANEL, PANEL, false, NOTHING_AHEAD);
        }
    } else if (rows <= LANES) {
        Strided all = {weight, depth, 1};
        tile(SLAB, 1, IN_PAIRS, depth, all, panel, PANEL, sums, PANEL, false, (Ahead){ahead, bytes / depth | 1});
    } else {
        for (long i = 0; i < SLAB; i += TILE_ROWS, ahead += bytes / 2) {
            Strided half = {weight + i * depth, depth, 1};
            tile(TILE_ROWS, 2, IN_PAIRS, depth, half, panel, PANEL, sums + i * PANEL, PANEL, false,
                 (Ahead){ahead, bytes / 2 / depth | 1});
        }
    }
}

// output[rows, outputs] = inputs[rows, width] * weight[outputs, width]^T + bias. In bf16, `width` must be even.
// `panels` has room for the inputs, with their rows rounded up to a multiple of 32.
KERNEL linear(long threads, element *output, const element *inputs, const element *weight, const element *bias,
              float *panels, long rows, long width, long outputs) {
    const long depth = IN_PAIRS ? width / 2 : width;
    const long panel_count = CEIL_DIV(rows, PANEL), stretch = 32;
    const long share = SLAB * depth * sizeof(float) / panel_count;  // of the next slab, to prefetch with each panel
#pragma omp parallel num_threads(threads_for(threads, width * outputs))
    {
#pragma omp for schedule(static)
        for (long start = 0; start < depth; start += stretch) {
            for (long p = 0; p < panel_count; p++) {
                transpose_inputs(panels + p * depth * PANEL, (const float *)inputs + p * PANEL * depth,
                                 MIN(PANEL, rows - p * PANEL), depth, start, MIN(start + stretch, depth));
            }
        }
#pragma omp for schedule(static) nowait
        for (long first = 0; first < outputs; first += SLAB) {
            const long count = MIN(SLAB, outputs - first);
            const float *slab = (const float *)weight + first * depth;
            for (long p = 0; p < panel_count; p++) {
                const long taken = MIN(PANEL, rows - p * PANEL);
                float sums[SLAB][PANEL] ALIGNED;
                element results[SLAB][PANEL] ALIGNED;
                const char *ahead = (const char *)(slab + count * depth) + p * share;
                multiply_slab(sums[0], slab, count, depth, panels + p * depth * PANEL, taken, ahead, share);
                for (long i = 0; i < count; i++) {
                    const float offset = bias ? widen_one(bias[first + i]) : 0;
                    for (long j = 0; j < taken; j += LANES) {
                        store(results[i] + j, LANES, load_floats(sums[i] + j, LANES) + offset);
                    }
                }
                for (long j = 0; j < taken; j++) {
                    element *to = output + (p * PANEL + j) * outputs + first;
                    for (long i = 0; i < count; i++) to[i] = results[i][j];
                }
            }
        }
    }
}

#endif
