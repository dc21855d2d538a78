/* The inner loops for weights that are floats, of 32, 16 or 8 bits. */
#include "linear_scales.h"

#define FULL_PACE 256

/* A place in a panel's weights. */
typedef struct {
    const char *weights;
    /* The next weights to prefetch. It moves `pace / FULL_PACE` bytes for each byte that is used. */
    const char *ahead;
    int64_t pace;
} Cursor;

/* Returns the cursor of one of a panel's tiles. Each tile prefetches a part of the next panel, so that
 * reading memory overlaps with the arithmetic. */
static Cursor cursor_of(const Panel *p, int64_t tile) {
    const int64_t size = p->part->panel_bytes, count = p->tile_count;
    const int64_t distance = count == 1 ? PREFETCH_BYTES : size + tile * (size / count);
    return (Cursor){p->weights, p->weights + distance, divide_up(FULL_PACE, count)};
}

/* Returns the next `bytes` of weights, and prefetches the ones ahead. */
INLINE const char *take(Cursor *c, const int bytes) {
    __builtin_prefetch(c->ahead, 0, 2);
    if (bytes > CACHE_LINE) __builtin_prefetch(c->ahead + CACHE_LINE, 0, 2);
    c->ahead += (bytes * c->pace + FULL_PACE - 1) / FULL_PACE;
    c->weights += bytes;
    return c->weights - bytes;
}

INLINE void add_products(Floats sums[][2], Floats left, Floats right, const char *x,
                         const int rows) {
    EACH_ROW {
        Floats input = (Floats)spread_word(x + r * BLOCK * 4);
        sums[r][0] = add_product(sums[r][0], left, input);
        sums[r][1] = add_product(sums[r][1], right, input);
    }
}

/* Adds the products of one block to `sums`. */
INLINE void add_block(Cursor *c, const char *x, Floats sums[][2], const int type, const int rows) {
    const int steps = type == BF16 ? BLOCK / 2 : BLOCK;
#pragma GCC unroll 2
    for (int step = 0; step < steps; step++) {
        const char *w = take(c, type == F16 ? VECTOR : 2 * VECTOR);
        if (type == F16) {
            add_products(sums, load_f16(w), load_f16(w + VECTOR / 2), x + 4 * step, rows);
            continue;
        }
        Words left = load_words(w), right = load_words(w + VECTOR);
        if (type == F32) {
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

INLINE void multiply_tile(const Panel *p, int64_t tile, const int type, const int rows) {
    Cursor cursor = cursor_of(p, tile);
    const char *x = p->tiles[tile].inputs;
    Floats sums[FLOAT_ROWS][2];
    EACH_ROW EACH_HALF sums[r][half] = (Floats){0};
    for (int64_t left = p->blocks; left; left--, x += rows * input_block_bytes(type))
        add_block(&cursor, x, sums, type, rows);
    float (*out)[PANEL] = p->sums + (p->tiles[tile].first - p->tiles->first);
    EACH_ROW EACH_HALF((Floats *)out[r])[half] = sums[r][half];
}

void multiply_floats(const Panel *p) {
    for (int64_t tile = 0; tile < p->tile_count; tile++) {
        const int rows = p->tiles[tile].rows;
        if (p->part->encoding == F32) {
            FOR_ROWS(rows, FLOAT_ROWS, multiply_tile, p, tile, F32)
        } else if (p->part->encoding == BF16) {
            FOR_ROWS(rows, FLOAT_ROWS, multiply_tile, p, tile, BF16)
        } else {
            FOR_ROWS(rows, FLOAT_ROWS, multiply_tile, p, tile, F16)
        }
    }
}

/* Sums the products of each group of float8 weights, and only then applies the group's scale. */
INLINE void multiply_float8_tile(const Panel *p, int64_t tile, const int rows) {
    GroupScales groups[MOST_GROUPS];
    Cursor cursor = cursor_of(p, tile);
    const float *inputs = (const float *)p->tiles[tile].inputs;
    float (*out)[PANEL] = p->sums + (p->tiles[tile].first - p->tiles->first);
    memset(out, 0, rows * sizeof *out);
    for (uint64_t chunk = 0; chunk < p->blocks * BLOCK; chunk += CHUNK) {
        const uint64_t end = least(chunk + CHUNK, p->blocks * BLOCK);
        cursor.weights = read_scales(p->part, cursor.weights, (end - chunk) / BLOCK, groups);
        for (uint64_t input = chunk, group = 0; input < end; group++) {
            Floats sums[FLOAT_ROWS][2];
            EACH_ROW EACH_HALF sums[r][half] = (Floats){0};
            for (const uint64_t stop = least(end, input + p->part->group); input < stop; input++) {
                const float *x = inputs + input / BLOCK * BLOCK * rows + input % BLOCK;
                const char *w = take(&cursor, PANEL);
                add_products(sums, load_float8(w), load_float8(w + LANES), (const char *)x, rows);
            }
            EACH_ROW EACH_HALF {
                Floats *total = (Floats *)out[r] + half;
                const Floats scale = groups[group].scale[half] * FLOAT8_FACTOR;
                *total = add_product(*total, sums[r][half], scale);
            }
        }
    }
}

void multiply_float8(const Panel *p) {
    for (int64_t tile = 0; tile < p->tile_count; tile++) {
        FOR_ROWS(p->tiles[tile].rows, FLOAT_ROWS, multiply_float8_tile, p, tile)
    }
}

void float_row(const Panel *p, int output, float *to) {
    const int half = output / LANES, lane = output % LANES;
    for (int64_t input = 0; input < p->blocks * BLOCK; input++) {
        if (p->part->encoding == F32) {
            to[input] = ((const float *)p->weights)[input * PANEL + output];
        } else if (p->part->encoding == BF16) {
            const uint16_t *pair = (const uint16_t *)p->weights + (input / 2 * PANEL + output) * 2;
            to[input] = bf16_to_float(pair[input % 2]);
        } else {
            to[input] = load_f16(p->weights + 2 * (input * PANEL + half * LANES))[lane];
        }
    }
}

void float8_row(const Panel *p, int output, float *to) {
    GroupScales groups[MOST_GROUPS];
    const int half = output / LANES, lane = output % LANES;
    const char *next = p->weights;
    for (int64_t chunk = 0; chunk < p->blocks * BLOCK; chunk += CHUNK) {
        const int64_t size = least(CHUNK, p->blocks * BLOCK - chunk);
        next = read_scales(p->part, next, size / BLOCK, groups);
        for (int64_t input = 0; input < size; input++, next += PANEL) {
            const float level = load_float8(next + half * LANES)[lane] * FLOAT8_FACTOR;
            *to++ = level * groups[input / p->part->group].scale[half][lane];
        }
    }
}
