/* The inner loops: one panel of weights times one tile of rows, with the sums in registers. */
#pragma once

#include "linear.h"
#include "simd.h"

/* PANEL is the number of outputs in a panel, and VECTOR the number of bytes in a vector. */
#define PANEL (2 * LANES)
#define VECTOR (4 * LANES)
#define FULL_PACE 256
#define EACH_ROW _Pragma("GCC unroll 12") for (int r = 0; r < rows; r++)

/* One block of one row's activations, quantised. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    int32_t correction; /* added to the dot product, to cancel the weights' zero point */
} Quantised;

typedef struct {
    const char *weights;
    const char *inputs; /* [block][row] */
    int64_t blocks;
    /* The next weights to prefetch. It moves `pace / FULL_PACE` bytes for each byte that is used. */
    const char *ahead;
    int64_t pace;
    float (*sums)[PANEL];
} Tile;

INLINE int is_quantised(int format) { return format >= FORMAT_INT8; }
INLINE int zero_point(int format) { return format == FORMAT_INT8 ? 128 : 8; }
INLINE int most_rows(int format) { return is_quantised(format) ? INTEGER_ROWS : FLOAT_ROWS; }

INLINE int64_t weight_block_bytes(int format) {
    static const int bits[] = {32, 16, 16, 8, 4};
    return PANEL * BLOCK * bits[format] / 8 + (is_quantised(format) ? VECTOR : 0);
}

INLINE int64_t input_block_bytes(int format) {
    if (is_quantised(format)) return sizeof(Quantised);
    return BLOCK * (format == FORMAT_BF16 && DOT_BF16 ? 2 : 4);
}

/* Moves past `bytes` of weights, and prefetches the ones ahead. */
INLINE void advance(Tile *t, const int bytes) {
    __builtin_prefetch(t->ahead, 0, 2);
    if (bytes > 64) __builtin_prefetch(t->ahead + 64, 0, 2);
    t->ahead += (bytes * t->pace + FULL_PACE - 1) / FULL_PACE;
    t->weights += bytes;
}

INLINE void add_products(Floats sums[][2], Floats left, Floats right, const char *x,
                         const int rows) {
    EACH_ROW {
        Floats input = (Floats)spread_word(x + r * BLOCK * 4);
        sums[r][0] = add_product(sums[r][0], left, input);
        sums[r][1] = add_product(sums[r][1], right, input);
    }
}

/* Adds the products of one block of float weights to `sums`. */
INLINE void float_block(Tile *t, Floats sums[][2], const int format, const int rows) {
    const char *x = t->inputs;
    const int steps = format == FORMAT_BF16 ? BLOCK / 2 : BLOCK;
#pragma GCC unroll 2
    for (int step = 0; step < steps; step++) {
        const char *w = t->weights;
        advance(t, format == FORMAT_F16 ? VECTOR : 2 * VECTOR);
        if (format == FORMAT_F16) {
            add_products(sums, load_f16(w), load_f16(w + VECTOR / 2), x + 4 * step, rows);
            continue;
        }
        Words left = load_words(w), right = load_words(w + VECTOR);
        if (format == FORMAT_F32) {
            add_products(sums, (Floats)left, (Floats)right, x + 4 * step, rows);
            continue;
        }
#if DOT_BF16
        EACH_ROW {
            Words pair = spread_word(x + r * BLOCK * 2 + 4 * step);
            sums[r][0] = dot_bf16(sums[r][0], left, pair);
            sums[r][1] = dot_bf16(sums[r][1], right, pair);
        }
#else
        add_products(sums, first_bf16(left), first_bf16(right), x + 8 * step, rows);
        __asm__ volatile("" : "+r"(w)); /* forces a reload of the weights, which frees two registers */
        left = load_words(w), right = load_words(w + VECTOR);
        add_products(sums, second_bf16(left), second_bf16(right), x + 8 * step + 4, rows);
#endif
    }
}

INLINE void add_dots(Ints dots[][2], Words left, Words right, const Quantised *x, int first,
                     const int zero, const int rows) {
    EACH_ROW {
        Words four = spread_word((const char *)x[r].values + first);
        dots[r][0] = dot_bytes(dots[r][0], left, four, zero);
        dots[r][1] = dot_bytes(dots[r][1], right, four, zero);
    }
}

/* Adds the products of one block of quantised weights to `sums`. */
INLINE void integer_block(Tile *t, Floats sums[][2], const int format, const int rows) {
    const Quantised *x = (const Quantised *)t->inputs;
    const int zero = zero_point(format);
    const uint32_t low = 0x0f0f0f0f;
    Ints dots[INTEGER_ROWS][2];
    EACH_ROW dots[r][0] = dots[r][1] = (Ints){0} + (DOT_CENTRES(zero) ? 0 : x[r].correction);
#pragma GCC unroll 1
    for (int first = 0; first < BLOCK; first += format == FORMAT_INT8 ? 4 : 8) {
        Words left = load_words(t->weights), right = load_words(t->weights + VECTOR);
        advance(t, 2 * VECTOR);
        if (format == FORMAT_INT8) {
            add_dots(dots, left, right, x, first, zero, rows);
        } else {
            add_dots(dots, left & low, right & low, x, first, zero, rows);
            add_dots(dots, left >> 4 & low, right >> 4 & low, x, first + 4, zero, rows);
        }
    }
    Words scales = load_words(t->weights);
    advance(t, VECTOR);
    EACH_ROW {
        sums[r][0] += __builtin_convertvector(dots[r][0], Floats) * x[r].scale * first_bf16(scales);
        sums[r][1] += __builtin_convertvector(dots[r][1], Floats) * x[r].scale * second_bf16(scales);
    }
}

INLINE void fixed_tile(Tile t, const int format, const int rows) {
    Floats sums[FLOAT_ROWS][2];
    EACH_ROW sums[r][0] = sums[r][1] = (Floats){0};
    for (int64_t block = 0; block < t.blocks; block++) {
        if (is_quantised(format)) integer_block(&t, sums, format, rows);
        else float_block(&t, sums, format, rows);
        t.inputs += rows * input_block_bytes(format);
    }
    EACH_ROW {
        *(Floats *)t.sums[r] = sums[r][0];
        *(Floats *)(t.sums[r] + LANES) = sums[r][1];
    }
}

/* These macros have the compiler build a separate inner loop for each format and number of rows. */
#define ROWS(format, rows) \
    case rows: if (rows <= most_rows(format)) fixed_tile(*t, format, rows); break;
#define TILES(name, f) \
    static void name(const Tile *t, int rows) { \
        switch (rows) { \
            ROWS(f, 1) ROWS(f, 2) ROWS(f, 3) ROWS(f, 4) ROWS(f, 5) ROWS(f, 6) \
            ROWS(f, 7) ROWS(f, 8) ROWS(f, 9) ROWS(f, 10) ROWS(f, 11) ROWS(f, 12) \
        } \
    }
TILES(tile_f32, FORMAT_F32)
TILES(tile_bf16, FORMAT_BF16)
TILES(tile_f16, FORMAT_F16)
TILES(tile_int8, FORMAT_INT8)
TILES(tile_int4, FORMAT_INT4)

static void (*const TILE_OF[])(const Tile *, int) = {
    tile_f32, tile_bf16, tile_f16, tile_int8, tile_int4,
};
