/* The few vector operations that the kernels need, for each instruction set. */
#pragma once

#include "common.h"
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

/* LANES is the number of floats in a vector. */
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__) && defined(__F16C__)
#define LANES 8
#else
#define LANES 4
#endif

/* DOT_BF16 says whether the CPU can multiply bfloat16 directly. */
#if LANES == 16 && defined(__AVX512BF16__)
#define DOT_BF16 1
#else
#define DOT_BF16 0
#endif

/* The most rows whose sums fit in registers. Each integer sum needs a float sum beside it, so fewer
 * of those fit. */
#define FLOAT_ROWS (LANES == 16 ? 12 : 6)
#define INTEGER_ROWS (LANES == 16 ? 6 : LANES == 8 ? 5 : 4)

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE Words load_words(const char *at) { return *(const Words *)at; }

/* Broadcasts the 32 bits at an address to every lane. */
INLINE Words spread_word(const char *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return (Words){0} + word;
}

/* These convert the first and the second of the two bfloat16 in each 32-bit word to float32. */
INLINE Floats first_bf16(Words pairs) { return (Floats)(pairs << 16); }
INLINE Floats second_bf16(Words pairs) { return (Floats)(pairs & 0xffff0000u); }

INLINE Floats load_bf16(const char *at) {
#if LANES == 16
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)at)) << 16);
#elif LANES == 8
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)) << 16);
#else
    return (Floats)(__builtin_convertvector(*(const Halves *)at, Words) << 16);
#endif
}

INLINE Floats load_f16(const char *at) {
#if LANES == 16
    return (Floats)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at));
#elif LANES == 8
    return (Floats)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
#elif defined(__aarch64__)
    return (Floats)vcvt_f32_f16((float16x4_t) * (const Halves *)at);
#else
    Words half = __builtin_convertvector(*(const Halves *)at, Words);
    Floats size = (Floats)((half & 0x7fff) << 13) * 0x1p112f;
    Words not_finite = (Words)((half & 0x7c00) == 0x7c00) & 0x7f800000;
    return (Floats)((Words)size | not_finite | (half & 0x8000) << 16);
#endif
}

/* Returns sums + a * b. It is in assembly because GCC otherwise reorders these operations until the
 * sums no longer fit in AVX2's sixteen registers. */
INLINE Floats add_product(Floats sums, Floats a, Floats b) {
#if LANES == 8 && defined(__FMA__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#else
    return sums + a * b;
#endif
}

/* These convert a vector's worth of bytes to float32. */
#if LANES == 16
INLINE Floats load_int8(const char *at) {
    return (Floats)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)at)));
}
INLINE Floats load_uint8(const char *at) {
    return (Floats)_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)at)));
}
#elif LANES == 8
INLINE Floats load_int8(const char *at) {
    return (Floats)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)at)));
}
INLINE Floats load_uint8(const char *at) {
    return (Floats)_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)at)));
}
#else
/* Returns four bytes, each as the highest byte of a lane. */
INLINE Words load_high_bytes(const char *at) { return spread_word(at) << (Words){24, 16, 8, 0}; }
INLINE Floats load_int8(const char *at) {
    return __builtin_convertvector((Ints)load_high_bytes(at) >> 24, Floats);
}
INLINE Floats load_uint8(const char *at) {
    return __builtin_convertvector((Ints)(load_high_bytes(at) >> 24), Floats);
}
#endif

/* Returns float8 (E4M3) values divided by FLOAT8_FACTOR. Their bits are moved into a float16, whose
 * exponent has one more bit and so a bias that is greater by 8. */
#define FLOAT8_FACTOR 256.f
INLINE Floats load_float8(const char *at) {
#if LANES == 16
    const Halves extended = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)at));
#elif LANES == 8
    const Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)at));
#else
    const Halves extended = __builtin_convertvector((Ints)load_high_bytes(at) >> 24, Halves);
#endif
    const Halves halves = extended << 7 & 0xbfff;
    return load_f16((const char *)&halves);
}

/* Returns 16 bytes in the form that `look_up` takes. */
INLINE Words load_table(const int8_t *table) {
#if LANES == 16
    return (Words)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
#elif LANES == 8
    return (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
#else
    return load_words((const char *)table);
#endif
}

/* Replaces each byte, which is below 16, with that entry of the table. */
INLINE Words look_up(Words table, Words indices) {
#if LANES == 16
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif LANES == 8
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    uint8_t *bytes = (uint8_t *)&indices;
    for (int i = 0; i < 16; i++) bytes[i] = ((const uint8_t *)&table)[bytes[i]];
    return indices;
#endif
}

/* A dot product of bytes is `start_dot`, then `dot_bytes` up to eight times, then `finish_dot`.
 *
 * Weights that need all eight bits are "wide". They are unsigned if DOT_TAKES_UNSIGNED, and otherwise
 * signed. Other weights are from 0 to 63, and so are both.
 *
 * AVX2 multiplies bytes in pairs, into 16 bits. Unless the weights are wide, it also sums there, which
 * saves a third of the instructions. Such a sum may wrap around, but its start cancels the weights'
 * zero point, and the result fits: 16 products of at most 16 * 127, or 8 of at most 32 * 127. */
#if LANES == 16 || (LANES == 8 && defined(__AVXVNNI__))
#define DOT_TAKES_UNSIGNED 1
#else
#define DOT_TAKES_UNSIGNED 0
#endif
#define DOT_HAS_WIDE_FORM (LANES == 8 && !DOT_TAKES_UNSIGNED)

/* Returns a lane's start, from those for the first two and for the last two bytes of each word. */
INLINE int32_t start_dot(int first, int second, int wide) {
    if (DOT_HAS_WIDE_FORM && !wide) return (uint16_t)first | (uint32_t)second << 16;
    return first + second;
}

/* Adds to each lane the products of its word's four weights and four signed inputs. The x86 forms are
 * in assembly because GCC otherwise copies the sums about, or reorders them out of the registers. */
INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs, const int wide) {
#if LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#elif DOT_TAKES_UNSIGNED
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#elif LANES == 8
    const __m256i w = (__m256i)weights, x = (__m256i)inputs;
    if (wide) {
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
        const __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(fours));
    } else {
        __asm__ volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(w, x)));
    }
#elif defined(__ARM_FEATURE_DOTPROD)
    sums = (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(__aarch64__)
    const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
    const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x)), high = vmull_high_s8(w, x);
    sums = (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
#else
    for (int bit = 0; bit < 32; bit += 8)
        sums += ((Ints)(weights << bit) >> 24) * ((Ints)(inputs << bit) >> 24);
#endif
    return sums;
}

INLINE Ints finish_dot(Ints sums, const int wide) {
#if DOT_HAS_WIDE_FORM
    if (!wide) return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#endif
    return sums;
}

#if DOT_BF16
INLINE Floats dot_bf16(Floats sums, Words weights, Words inputs) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
#endif
