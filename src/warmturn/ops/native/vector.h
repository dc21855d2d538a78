/* Arithmetic on float32 rows that several kernels need. */
#pragma once

#include <math.h>

#include "simd.h"

/* The floats in two vectors. */
#define PAIR (2 * LANES)

/* Put before a short loop over vectors, so that they can stay in registers. */
#define UNROLLED _Pragma("GCC unroll 16")

INLINE Floats spread(float x) { return x - (Floats){0}; }

/* Prefetches the cache lines of `count` floats. */
INLINE void prefetch_floats(const float *at, const int count) {
    UNROLLED for (int i = 0; i < count; i += 16) __builtin_prefetch(at + i);
}

/* These return a * b + c, with one rounding if the CPU has the instruction. Code paths that must
 * agree bit for bit use them, because a compiler may fuse `a * b + c` in one place and not another. */
INLINE float fused(float a, float b, float c) {
#if defined(__FMA__) || defined(__FP_FAST_FMAF) || defined(__aarch64__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Floats fused_lanes(Floats a, Floats b, Floats c) {
#if LANES == 16
    return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif LANES == 8 && defined(__FMA__)
    return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(__aarch64__)
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    for (int i = 0; i < LANES; i++) c[i] = fused(a[i], b[i], c[i]);
    return c;
#endif
}

/* Returns the greater of each two lanes, or the lane of `b` if one is NaN. */
INLINE Floats greater_lanes(Floats a, Floats b) {
#if LANES == 16
    return (Floats)_mm512_max_ps((__m512)a, (__m512)b);
#elif LANES == 8
    return (Floats)_mm256_max_ps((__m256)a, (__m256)b);
#else
    const Words first = (Words)(a > b);
    return (Floats)(((Words)a & first) | ((Words)b & ~first));
#endif
}

/* Returns 2^x for x <= 0, to within 3e-7 of itself. It is exactly 1 at 0, and 0 below 2^-126. */
INLINE Floats power_of_two(Floats x) {
    /* This sum rounds x to a whole number, and leaves the exponent of its power in the low bits. */
    const float shift = 0x1.8p23f + 127;
    const Floats bounded = greater_lanes(spread(-127), x), shifted = bounded + shift;
    const Floats r = bounded - (shifted - shift);
    Floats sum = fused_lanes(r, spread(0.00132647355f), spread(0.00967151765f));
    sum = fused_lanes(r, sum, spread(0.0555073395f));
    sum = fused_lanes(r, sum, spread(0.240222424f));
    sum = fused_lanes(r, sum, spread(0.693147004f));
    return fused_lanes(r, sum, spread(1)) * (Floats)((Words)shifted << 23);
}

/* exp(x), accurate to two units in the last place, and zero below exp(-80). Unlike with expf, loops
 * that call it can be vectorised. */
INLINE float exponential(float x) {
    const float bounded = x < -80 ? -80 : x > 80 ? 80 : x;
    const float shifted = bounded * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    const float r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
    float sum = 1.f / 720 + r * (1.f / 5040);
    sum = 1.f / 24 + r * (1.f / 120 + r * sum);
    sum = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * sum)));
    const float power = bits_to_float((float_to_bits(shifted) + 127) << 23);
    return x < -80 ? 0 : sum * power;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
INLINE float silu(float x) { return x / (1 + exponential(-x)); }

/* Returns the sum of a vector's lanes. */
INLINE float total(Floats v) {
#if LANES == 16
    return _mm512_reduce_add_ps((__m512)v);
#elif LANES == 8
    __m128 half = _mm256_castps256_ps128((__m256)v) + _mm256_extractf128_ps((__m256)v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
#else
    return v[0] + v[2] + (v[1] + v[3]);
#endif
}

/* Returns the greatest of a vector's lanes. */
INLINE float greatest_lane(Floats v) {
#if LANES == 16
    return _mm512_reduce_max_ps((__m512)v);
#elif LANES == 8
    __m128 half = _mm_max_ps(_mm256_castps256_ps128((__m256)v), _mm256_extractf128_ps((__m256)v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
#else
    const float even = v[0] > v[2] ? v[0] : v[2], odd = v[1] > v[3] ? v[1] : v[3];
    return even > odd ? even : odd;
#endif
}

INLINE float sum_of_squares(const float *x, int64_t size) {
    Floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) sums += *(const Floats *)(x + i) * *(const Floats *)(x + i);
    float sum = total(sums);
    for (; i < size; i++) sum += x[i] * x[i];
    return sum;
}

INLINE void rms_norm(const float *x, float *out, const float *weight, int64_t size, float epsilon) {
    const float scale = 1 / sqrtf(sum_of_squares(x, size) / size + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

/* Converts `size` elements from `dtype` to float32. */
INLINE void widen(const char *restrict from, float *restrict to, int64_t size, int64_t dtype) {
    int64_t i = 0;
    if (dtype == DTYPE_F32) {
        memcpy(to, from, size * sizeof *to);
        return;
    }
    for (; i + LANES <= size; i += LANES)
        *(Floats *)(to + i) = dtype == DTYPE_BF16 ? load_bf16(from + 2 * i) : load_f16(from + 2 * i);
    if (i == size) return;
    char rest[2 * LANES] = {0};
    memcpy(rest, from + 2 * i, 2 * (size - i));
    const Floats last = dtype == DTYPE_BF16 ? load_bf16(rest) : load_f16(rest);
    memcpy(to + i, &last, (size - i) * sizeof *to);
}

/* Converts `size` elements from float32 to `dtype`. */
INLINE void narrow(const float *restrict from, char *restrict to, int64_t size, int64_t dtype) {
    uint16_t *halves = (uint16_t *)to;
    if (dtype == DTYPE_F32) memcpy(to, from, size * sizeof *from);
    else if (dtype == DTYPE_BF16) for (int64_t i = 0; i < size; i++) halves[i] = float_to_bf16(from[i]);
    else for (int64_t i = 0; i < size; i++) halves[i] = float_to_f16(from[i]);
}

/* Makes this thread treat denormal numbers as zero, and returns the previous mode. x86 multiplies
 * them slowly, and decayed state is full of them. */
INLINE unsigned flush_denormals(void) {
#if defined(__AVX2__)
    const unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
#else
    return 0;
#endif
}

INLINE void restore_denormals(unsigned before) {
#if defined(__AVX2__)
    _mm_setcsr(before);
#endif
}
