/* What every kernel shares: the types of activations, and conversions between them. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
/* A function of which there is one copy, which saves the compiler's time. */
#define OUTLINE static __attribute__((noinline, unused))

/* DTYPES in library.py has the same numbers. The last two are only for KV: see narrow.h. */
enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_INT8, DTYPE_FP8 };

/* The errors that a kernel may return. It returns 0 on success. */
enum { NO_MEMORY = 1, BAD_INDEX };

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

/* Allocates room for `count` floats, aligned to a cache line. Returns NULL if there is no memory. */
INLINE float *new_floats(int64_t count) { return aligned_alloc(64, 4 * round_up(count + 1, 16)); }

INLINE float bits_to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float bf16_to_float(uint16_t half) { return bits_to_float((uint32_t)half << 16); }

/* Rounds to the nearest value, with ties to even. A NaN stays a NaN. */
INLINE uint16_t float_to_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE uint16_t float_to_f16(float value) {
    const uint32_t bits = float_to_bits(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    /* From 2^16 up, the result is infinity, or NaN for a NaN. */
    if (size >= 0x47800000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
    /* Below 2^-14 it is subnormal. Adding 0.5 leaves the rounded multiple of 2^-24 in the low bits. */
    if (size < 0x38800000) return sign | (float_to_bits(bits_to_float(size) + 0.5f) & 0x7ff);
    return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}
