// Vectors as wide as the machine's, in the compiler's own generic types, and the loads and stores of each dtype.
//
// A library is built for one dtype, `element`: fp32, or BF16 or FP16 if that macro is defined. Arithmetic is in fp32.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define KERNEL __attribute__((visibility("default"))) void  // Python finds its entry points by this word.
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#if defined(BF16)
typedef uint16_t element;
#elif defined(FP16)
typedef _Float16 element;
#else
typedef float element;
#endif
typedef element elements __attribute__((vector_size(sizeof(element) * LANES)));
typedef floats unaligned_floats __attribute__((aligned(4)));
typedef elements unaligned_elements __attribute__((aligned(sizeof(element))));

// The vector at an index of an ALIGNED array.
#define AT(array, index) (*(floats *)&(array)[index])
#define INTS_AT(array, index) (*(const ints *)&(array)[index])

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats where(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

// A NaN in `b` is passed over. The exponential that follows a maximum brings it back.
INLINE floats maximum(floats a, floats b) { return where(b > a, b, a); }

// Which lanes hold one of `count` remaining numbers.
INLINE ints first_lanes(long count) {
    ints lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    return lanes < (int32_t)MIN(count, LANES);
}

INLINE float sum_lanes(floats v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float max_lanes(floats v) {
    float top = v[0];
    for (int i = 1; i < LANES; i++) top = MAX(v[i], top);
    return top;
}

#if defined(BF16)
INLINE floats widen(elements v) { return (floats)(__builtin_convertvector(v, words) << 16); }

// It rounds to the nearest, and ties to even, as torch does.
INLINE elements narrow(floats v) {
    words bits = (words)v;
    floats rounded = (floats)(bits + 0x7fff + ((bits >> 16) & 1));
    return __builtin_convertvector((words)where(v == v, rounded, splat(NAN)) >> 16, elements);
}

INLINE float widen_one(element value) {
    union { uint32_t bits; float number; } wide = {(uint32_t)value << 16};
    return wide.number;
}
#else
INLINE floats widen(elements v) { return __builtin_convertvector(v, floats); }
INLINE elements narrow(floats v) { return __builtin_convertvector(v, elements); }
INLINE float widen_one(element value) { return value; }
#endif

// These move one vector, or only the `count` numbers that remain if those are fewer. Missing lanes are read as zeros.

INLINE floats load_floats(const float *from, long count) {
    if (__builtin_expect(count >= LANES, 1)) return *(const unaligned_floats *)from;
    floats part = {0};
    memcpy(&part, from, count * sizeof(float));
    return part;
}

INLINE void store_floats(float *to, long count, floats v) {
    if (__builtin_expect(count >= LANES, 1)) {
        *(unaligned_floats *)to = v;
    } else {
        floats part = v;
        memcpy(to, &part, count * sizeof(float));
    }
}

INLINE floats load(const element *from, long count) {
    if (__builtin_expect(count >= LANES, 1)) return widen(*(const unaligned_elements *)from);
    elements part = {0};
    memcpy(&part, from, count * sizeof(element));
    return widen(part);
}

INLINE void store(element *to, long count, floats v) {
    elements whole = narrow(v);
    if (__builtin_expect(count >= LANES, 1)) {
        *(unaligned_elements *)to = whole;
    } else {
        elements part = whole;
        memcpy(to, &part, count * sizeof(element));
    }
}

// Write `count` numbers times `factor` as fp32, and zeros after them up to `padded`, a multiple of LANES.
static void widen_row(float *to, const element *from, long count, long padded, float factor) {
    long i = 0;
    for (; i < count; i += LANES) store_floats(to + i, LANES, load(from + i, count - i) * factor);
    for (; i < padded; i += LANES) store_floats(to + i, LANES, splat(0));
}

static void narrow_row(element *to, const float *from, long count, float factor) {
    for (long i = 0; i < count; i += LANES) store(to + i, count - i, load_floats(from + i, count - i) * factor);
}

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, and Taylor's series for exp(r). It is right to about one rounding.
// Below -60 it gives 0, since products of smaller numbers would be subnormal, and those are slow.
INLINE floats exponential(floats x) {
    const float rounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
    x = where(x > 88.0f, splat(88.0f), x);
    floats shifted = x * 1.44269504f + rounder;
    floats n = shifted - rounder;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) is in two parts, and n times the first is exact.
    floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    floats power = (floats)(((words)shifted + 127) << 23);
    return (floats)(~(x < -60.0f) & (ints)(series * power));
}

INLINE floats hyperbolic_tangent(floats x) {
    floats square = x * x;
    floats series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
    return where(square < 0.03f, series, 1.0f - 2.0f / (exponential(x + x) + 1.0f));  // Near 0 that form cancels.
}

// A soft cap of 0 is none.
INLINE floats capped(floats scores, float cap) { return cap ? hyperbolic_tangent(scores * (1 / cap)) * cap : scores; }

// Waking the other threads takes longer than a small pass does. A team is one thread or all of them, since libgomp
// ends the threads that a smaller team leaves out, and starts them again for the next.
INLINE int threads_for(long threads, long numbers) { return numbers < 16384 ? 1 : threads; }
