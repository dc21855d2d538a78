/* The few vector operations that the kernels need, for each instruction set. */
#pragma once

#include "common.h"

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
#define INTEGER_ROWS (LANES == 16 ? 6 : 4)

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

/* Whether dot_bytes subtracts the zero point from the weights. If not, its caller corrects the sum. */
#define DOT_CENTRES(zero) (LANES == 8 && (zero) == 128)

/* Adds to each sum the products of its word's four unsigned weights and four signed inputs. */
INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs, const int zero) {
#if LANES == 16
    /* With the intrinsic, GCC 12 copies each sum to another register and back. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
#elif LANES == 8
    __m256i w = (__m256i)weights, x = (__m256i)inputs;
    if (DOT_CENTRES(zero)) { /* with unsigned weights, a pair of products could overflow 16 bits */
        w = (__m256i)(weights ^ 0x80808080u);
        x = _mm256_sign_epi8(x, w);
        w = _mm256_abs_epi8(w);
    }
    return sums + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1));
#else
    for (int bit = 0; bit < 32; bit += 8)
        sums += (Ints)(weights >> bit & 255) * ((Ints)(inputs << (24 - bit)) >> 24);
    return sums;
#endif
}

#if DOT_BF16
INLINE Floats dot_bf16(Floats sums, Words weights, Words inputs) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
#endif
