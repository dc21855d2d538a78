/* Narrow KV: a code of one byte for each value, and a bfloat16 scale for each head. ops/narrow.py
 * defines the format, and rounds to the same bytes. */
#pragma once

#include "vector.h"

#define LEAST_SCALE 0x1p-100f
#define LEAST_FP8_CODE 0x1p-6f

INLINE int is_narrow(int64_t dtype) { return dtype == DTYPE_INT8 || dtype == DTYPE_FP8; }

/* Returns the bytes from the start of a token's entry to a head's scale. */
INLINE int64_t scale_offset(int64_t heads, int64_t dim, int64_t head) {
    return round_up(heads * dim, 2) + 2 * head;
}

/* Returns the size of a token's entry, as `Part.nbytes` does. */
INLINE int64_t entry_bytes(int64_t heads, int64_t dim) {
    return round_up(scale_offset(heads, dim, heads), 8);
}

/* These two round to the nearest code, with ties to even. `x` must be within the codes' range. */
INLINE uint8_t int8_code(float x) { return float_to_bits(x + 0x1.8p23f); }

INLINE uint8_t fp8_code(float x) {
    const uint32_t bits = float_to_bits(x), size = bits & 0x7fffffff;
    const uint32_t code = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
    return size < float_to_bits(LEAST_FP8_CODE) ? 0 : code | (bits >> 24 & 0x80);
}

/* Writes a token's entry. A NaN or an infinity shows in its head's scale, and so is not lost. */
OUTLINE void round_heads(const float *restrict from, char *restrict entry, int64_t heads, int64_t dim,
                         int64_t dtype) {
    for (int64_t head = 0; head < heads; head++, from += dim) {
        uint32_t largest = 0; /* compared as integers, so that a NaN is the largest of all */
        for (int64_t i = 0; i < dim; i++) {
            const uint32_t size = float_to_bits(from[i]) & 0x7fffffff;
            largest = size > largest ? size : largest;
        }
        const float wanted = bits_to_float(largest) / (dtype == DTYPE_INT8 ? 127 : 448);
        const uint16_t stored = float_to_bf16(wanted < LEAST_SCALE ? LEAST_SCALE : wanted);
        memcpy(entry + scale_offset(heads, dim, head), &stored, sizeof stored);
        const float scale = bf16_to_float(stored);
        uint8_t *codes = (uint8_t *)entry + head * dim;
        if (dtype == DTYPE_INT8) for (int64_t i = 0; i < dim; i++) codes[i] = int8_code(from[i] / scale);
        else for (int64_t i = 0; i < dim; i++) codes[i] = fp8_code(from[i] / scale);
    }
}

/* An fp8 code is read by moving its bits into a float32, which leaves it 2^120 times too small. That
 * is made up for outside the products, in two parts so that neither overflows: one factor goes into
 * a product's left side, and the other into its result. */
INLINE float left_factor(int64_t dtype) { return dtype == DTYPE_FP8 ? 0x1p90f : 1; }
INLINE float result_factor(int64_t dtype) { return dtype == DTYPE_FP8 ? 0x1p30f : 1; }

/* Lists `factor` times the scale at `offset` in each of `count` entries. */
INLINE void list_scales(const char *const *entries, int64_t offset, int64_t count, float factor,
                        float *scales) {
    for (int64_t i = 0; i < count; i++) {
        uint16_t stored;
        memcpy(&stored, entries[i] + offset, sizeof stored);
        scales[i] = bf16_to_float(stored) * factor;
    }
}

/* Returns the code in one of the four bytes of each word. */
INLINE Floats code_in(Words words, const int byte, const int64_t dtype) {
    const Ints highest = (Ints)(words << (24 - 8 * byte));
    if (dtype == DTYPE_INT8) return __builtin_convertvector(highest >> 24, Floats);
    return (Floats)((Words)(highest >> 4) & 0x87f00000u);
}

typedef int8_t PairOfBytes __attribute__((vector_size(PAIR), aligned(1), may_alias));
typedef int16_t Shorts __attribute__((vector_size(2 * PAIR), aligned(2), may_alias));

/* Reads PAIR bytes, and extends their signs to 16 bits. */
INLINE Words load_shorts(const char *from) {
#if LANES == 16
    return (Words)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8
    return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#else
    return (Words) __builtin_convertvector(*(const PairOfBytes *)from, Shorts);
#endif
}

/* Reads PAIR codes. Those of fp8 come as the even ones and then the odd ones. */
INLINE void read_codes(const char *from, Floats to[2], const int64_t dtype) {
    if (dtype == DTYPE_INT8) {
        to[0] = load_int8(from);
        to[1] = load_int8(from + LANES);
        return;
    }
    const Words extended = load_shorts(from);
    to[0] = (Floats)(extended << 20 & 0x87f00000u);
    to[1] = (Floats)(extended << 4 & 0x87f00000u);
}

/* x86 multiplies pairs of int16 twice as fast as floats. So there, the products of int8 KV are exact
 * sums of integers, and their left sides, the queries and the weights, are rounded to int16. */
#define DOT_INT16 (LANES >= 8)
INLINE int is_integer(int64_t dtype) { return DOT_INT16 && dtype == DTYPE_INT8; }

/* Rounds `count` floats, a multiple of LANES, to int16 in place. Returns what a 1 then stands for. */
OUTLINE float round_to_int16(float *x, int64_t count) {
    uint32_t largest = float_to_bits(LEAST_SCALE); /* as in `round_heads` */
    for (int64_t i = 0; i < count; i++) {
        const uint32_t size = float_to_bits(x[i]) & 0x7fffffff;
        largest = size > largest ? size : largest;
    }
    /* Their products with codes must add up to less than 2^31. */
    const float most = count <= 512 ? INT16_MAX : INT32_MAX / 128 / count;
    const Floats factor = spread(most / bits_to_float(largest));
    for (int64_t i = 0; i < count / LANES; i++) {
        const Words whole = (Words)fused_lanes(((Floats *)x)[i], factor, spread(0x1.8p23f));
        ((Halves *)x)[i] = __builtin_convertvector(whole, Halves);
    }
    return bits_to_float(largest) / most;
}

/* Turns `count` integer sums, a multiple of LANES, into floats in place. */
INLINE void widen_sums(float *x, int64_t count, float unit) {
    for (int64_t i = 0; i < count / LANES; i++)
        ((Floats *)x)[i] = __builtin_convertvector(((Ints *)x)[i], Floats) * unit;
}

/* These return the first and the third of each word's int8 codes, and the second and the fourth. */
INLINE Words even_codes(Words words) { return (Words)((Shorts)(words << 8) >> 8); }
INLINE Words odd_codes(Words words) { return (Words)((Shorts)words >> 8); }

#if DOT_INT16
/* Reads PAIR int8 codes of two values, with one of each in a word. Of every eight columns, the first
 * four go to `to[0]`, and the others to `to[1]`. */
INLINE void read_code_pairs(const char *first, const char *second, Words to[2]) {
#if LANES == 16
    const __m512i a = (__m512i)load_shorts(first), b = (__m512i)load_shorts(second);
    to[0] = (Words)_mm512_unpacklo_epi16(a, b);
    to[1] = (Words)_mm512_unpackhi_epi16(a, b);
#else
    const __m256i a = (__m256i)load_shorts(first), b = (__m256i)load_shorts(second);
    to[0] = (Words)_mm256_unpacklo_epi16(a, b);
    to[1] = (Words)_mm256_unpackhi_epi16(a, b);
#endif
}

/* Adds to each lane the products of its two pairs of int16. See `add_product` for the assembly. */
INLINE Ints dot_int16(Ints sums, Words a, Words b) {
#if LANES == 16
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sums;
#endif
}
#endif
