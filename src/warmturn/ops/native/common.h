/* What every kernel shares: the types of activations, and conversions between them. */
#pragma once

#include <omp.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

/* As in DTYPES of library.py. */
enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16 };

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

/* Rounds to the nearest, and ties to even. */
INLINE uint16_t float_to_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
