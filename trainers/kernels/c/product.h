// The matrix product under both attentions: C = A * B, in tiles that stay in registers.
//
// A is read a number at a time, so it may have any strides and needs no packing. The rows of B and C are whole vectors.

#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8  // These have 32 vector registers.
#else
#define TILE_ROWS 6
#endif
#define PANEL (2 * LANES)  // the columns of a full tile

typedef struct {
    const float *data;
    long row;   // from one row to the next
    long step;  // from one column to the next
} Strided;

// Memory that is to be fetched into the cache while a product runs: `step` bytes further with each step of the depth.
typedef struct {
    const char *data;
    long step;
} Ahead;

#define NOTHING_AHEAD (Ahead){NULL, 0}

// One tile, a PANEL wide. `rows` must be a constant, so that the loops over it unroll.
INLINE void tile(int rows, long depth, Strided a, const float *b, long b_row, float *c, long c_row, bool adds,
                 Ahead ahead) {
    floats sums[TILE_ROWS][2];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
        sums[i][0] = adds ? load_floats(c + i * c_row, LANES) : splat(0);
        sums[i][1] = adds ? load_floats(c + i * c_row + LANES, LANES) : splat(0);
    }
    for (long k = 0; k < depth; k++) {
        if (ahead.step) __builtin_prefetch(ahead.data + k * ahead.step);
        const floats low = load_floats(b + k * b_row, LANES), high = load_floats(b + k * b_row + LANES, LANES);
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
            const float left = a.data[i * a.row + k * a.step];
            sums[i][0] += left * low;
            sums[i][1] += left * high;
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
        store_floats(c + i * c_row, LANES, sums[i][0]);
        store_floats(c + i * c_row + LANES, LANES, sums[i][1]);
    }
}

// C[rows, columns] = A[rows, depth] * B[depth, columns], or C += that if it `adds`. `columns` is a multiple of PANEL.
__attribute__((noinline)) static void multiply(long rows, long columns, long depth, Strided a, const float *b,
                                               long b_row, float *c, long c_row, bool adds, Ahead ahead) {
    while (rows > 0) {
        int taken = rows >= TILE_ROWS ? TILE_ROWS : MIN(rows, 4);
        for (long j = 0; j < columns; j += PANEL) {
#define TILE_OF(count) tile(count, depth, a, b + j, b_row, c + j, c_row, adds, ahead)
            switch (taken) {
                case 1: TILE_OF(1); break;
                case 2: TILE_OF(2); break;
                case 3: TILE_OF(3); break;
                case 4: TILE_OF(4); break;
                default: TILE_OF(TILE_ROWS);
            }
            ahead.data += depth * ahead.step;
        }
        ahead = NOTHING_AHEAD;
        a.data += taken * a.row;
        c += taken * c_row;
        rows -= taken;
    }
}
