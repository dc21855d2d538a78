/* What linear.c shares with the inner loops, which multiply one panel of weights by some rows. */
#pragma once

#include "linear.h"
#include "simd.h"

/* PANEL is the number of outputs in a panel, and VECTOR the number of bytes in a vector. */
#define PANEL (2 * LANES)
#define VECTOR (4 * LANES)
#define CACHE_LINE 64
/* When each weight is used only once, this is how far ahead they are prefetched. */
#define PREFETCH_BYTES 4096

#define EACH_ROW _Pragma("GCC unroll 12") for (int r = 0; r < rows; r++)
#define EACH_HALF _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++)

/* One block of one row's activations, rounded to int8. If the weights have a scale for every 16
 * inputs, the arrays have an entry for each half of the block. Otherwise the first is for all of it. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    int32_t corrections[2]; /* what a dot product starts from, to cancel `Part.zero` */
    float sums[2];          /* of the rounded activations, which the weights' offsets multiply */
} Quantised;

/* Consecutive rows that go through an inner loop together, with their sums in registers. */
typedef struct {
    int64_t first, rows, expert;
    char *inputs; /* [block][row] */
} Tile;

/* One panel, and the consecutive tiles to multiply by it. */
typedef struct {
    const Part *part;
    const char *weights;
    int64_t blocks;
    const Tile *tiles;
    int64_t tile_count;
    float (*sums)[PANEL]; /* the result: a row for each row of the tiles */
} Panel;

INLINE int is_integer(int64_t encoding) { return encoding >= INT2; }
/* Returns the encoding that decides the type of the activations, and how many rows make a tile. */
INLINE int64_t input_encoding(const Part *part) {
    return is_integer(part->encoding) && part->keeps_inputs ? F32 : part->encoding;
}
INLINE int tile_rows(int64_t encoding) { return is_integer(encoding) ? INTEGER_ROWS : FLOAT_ROWS; }

/* The bytes of one block of one row's activations, in the type that such weights are multiplied by. */
INLINE int64_t input_block_bytes(int64_t encoding) {
    if (is_integer(encoding)) return sizeof(Quantised);
    return BLOCK * (encoding == BF16 && DOT_BF16 ? 2 : 4);
}

void multiply_floats(const Panel *panel);
void multiply_float8(const Panel *panel);
void multiply_integers(const Panel *panel);

/* These write the weights of one of a panel's outputs as float32, padded to whole blocks. */
void float_row(const Panel *panel, int output, float *to);
void float8_row(const Panel *panel, int output, float *to);
void integer_row(const Panel *panel, int output, float *to);

/* Has the compiler build a separate copy of an inner loop for each number of rows. */
#define CASE_ROWS(rows, most, loop, ...) \
    case rows: if (rows <= most) loop(__VA_ARGS__, rows); break;
#define FOR_ROWS(count, ...) \
    switch (count) { \
        CASE_ROWS(1, __VA_ARGS__) CASE_ROWS(2, __VA_ARGS__) CASE_ROWS(3, __VA_ARGS__) \
        CASE_ROWS(4, __VA_ARGS__) CASE_ROWS(5, __VA_ARGS__) CASE_ROWS(6, __VA_ARGS__) \
        CASE_ROWS(7, __VA_ARGS__) CASE_ROWS(8, __VA_ARGS__) CASE_ROWS(9, __VA_ARGS__) \
        CASE_ROWS(10, __VA_ARGS__) CASE_ROWS(11, __VA_ARGS__) CASE_ROWS(12, __VA_ARGS__) \
    }
