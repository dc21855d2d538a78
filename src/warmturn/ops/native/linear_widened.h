/* Dot products of wide weights and many rows, for AVX2.
 *
 * There `dot_bytes` takes three instructions that compete for the multipliers. Widened to 16 bits, the
 * same integers come from only one, by Winograd's identity for inner products:
 *
 *     w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1
 *
 * The last two terms are summed in advance: once for the weights, and once for each row. */
#pragma once

#include "linear_codes.h"

/* Fewer rows than this do not repay the widening of the weights. */
#define LEAST_WIDENED_ROWS 16

typedef int16_t Shorts __attribute__((vector_size(VECTOR)));

/* The values of a `Quantised`. Each four of them are in the order 0, 2, 1, 3. */
typedef struct {
    int16_t values[BLOCK];
    int32_t start; /* minus the sum of x0 * x1 */
} WidenedInputs;

/* One block of a panel, as [step][half]. `even` has bytes 0 and 2 of each word, and `odd` 1 and 3. */
typedef struct {
    Shorts even[STEPS][2], odd[STEPS][2];
    Ints starts[2]; /* minus the sum of w0 * w1 */
} WidenedWeights;

INLINE int widens_weights(const Part *part, int64_t rows) {
    const int is_plain = part->group >= BLOCK && !part->offsets;
    return DOT_HAS_WIDE_FORM && is_wide(input_encoding(part)) && is_plain && rows >= LEAST_WIDENED_ROWS;
}

/* Returns a tile's widened inputs, as [block][row]. They follow all of its `Quantised`. */
INLINE WidenedInputs *widened_inputs(const Tile *tile, int64_t blocks) {
    return (WidenedInputs *)((Quantised *)tile->inputs + blocks * tile->rows);
}

#if DOT_HAS_WIDE_FORM
/* Adds to each lane the products of its two 16-bit numbers in `a` and its two in `b`. */
INLINE Ints dot_shorts(Ints sums, Shorts a, Shorts b) {
    const __m256i products = _mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
}

/* Keeps the compiler from loading a vector again at each use. */
INLINE Shorts in_register(Shorts vector) {
    __asm__ volatile("" : "+x"(vector));
    return vector;
}
#else
/* Other instruction sets never widen. These only let the rest compile. */
INLINE Ints dot_shorts(Ints sums, Shorts a, Shorts b) { __builtin_trap(); }
INLINE Shorts in_register(Shorts vector) { __builtin_trap(); }
#endif

INLINE void widen_inputs(const Quantised *from, WidenedInputs *restrict to) {
    int32_t sum = 0;
    for (int i = 0; i < BLOCK; i += 4) {
        const int8_t *x = from->values + i;
        const int16_t reordered[] = {x[0], x[2], x[1], x[3]};
        memcpy(to->values + i, reordered, sizeof reordered);
        sum += x[0] * x[1] + x[2] * x[3];
    }
    to->start = -sum;
}

INLINE void widen_weights(const char *bytes, WidenedWeights *to) {
    EACH_HALF {
        Ints sum = {0};
#pragma GCC unroll 8
        for (int step = 0; step < STEPS; step++) {
            const Words words = load_words(bytes + (2 * step + half) * VECTOR);
            to->even[step][half] = (Shorts)(words << 8) >> 8;
            to->odd[step][half] = (Shorts)words >> 8;
            sum = dot_shorts(sum, to->even[step][half], to->odd[step][half]);
        }
        to->starts[half] = -sum;
    }
}

/* Sets `dots` to the products of one block. */
INLINE void dot_widened(Ints dots[][2], const WidenedWeights *w, const WidenedInputs *x, const int rows) {
    EACH_ROW EACH_HALF dots[r][half] = w->starts[half] + x[r].start;
#pragma GCC unroll 8
    for (int step = 0; step < STEPS; step++) {
        Shorts even[2], odd[2];
        EACH_HALF {
            even[half] = in_register(w->even[step][half]);
            odd[half] = in_register(w->odd[step][half]);
        }
        EACH_ROW {
            const Shorts x_even = (Shorts)spread_word((const char *)(x[r].values + 4 * step));
            const Shorts x_odd = (Shorts)spread_word((const char *)(x[r].values + 4 * step + 2));
            EACH_HALF dots[r][half] = dot_shorts(dots[r][half], even[half] + x_odd, odd[half] + x_even);
        }
    }
}
