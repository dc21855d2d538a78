/* The inner loops for integer weights, which multiply activations that are rounded to int8.
 *
 * One or two rows, as in decode, unpack the codes in registers. With more, each chunk is unpacked
 * once into a buffer that all the tiles read. Both ways do the same arithmetic in the same order. */
#include "linear_codes.h"
#include "linear_scales.h"

#define FEW_ROWS 2
#define CHUNK_BLOCKS (CHUNK / BLOCK)

/* One chunk of a panel, and one tile's activations and sums for it. */
typedef struct {
    const Part *part;
    const char *codes;
    const Scales *scales;
    int64_t blocks;
    const Quantised *inputs;
    float (*sums)[PANEL];
    /* The next weights to prefetch, and how many cache lines of them to take with each block. */
    const char *ahead;
    int64_t lines;
} Chunk;

/* Scales the dot products of a group, and adds them to the sums. */
INLINE void add_dots(Floats sums[][2], Ints dots[][2], const Floats scales[2], const Quantised *x,
                     const int wide, const int rows) {
    EACH_ROW {
        const Floats factor = (Floats)spread_word((const char *)&x[r].scale);
        EACH_HALF {
            const Floats dot = __builtin_convertvector(finish_dot(dots[r][half], wide), Floats);
            sums[r][half] = add_product(sums[r][half], dot * scales[half], factor);
        }
    }
}

INLINE void start_dots(Ints dots[][2], const Quantised *x, int index, const int rows) {
    EACH_ROW EACH_HALF dots[r][half] = (Ints)spread_word((const char *)&x[r].corrections[index]);
}

/* Adds each group's offset times the sum of its activations. */
INLINE void add_offsets(const Chunk *c, Floats sums[][2], const int rows) {
    const int shift = __builtin_ctzll(c->part->group), size = least(c->part->group, BLOCK);
    for (uint32_t input = 0; input < c->blocks * BLOCK; input += size) {
        const Quantised *x = c->inputs + input / BLOCK * rows;
        const Floats *offsets = c->scales->offsets[input >> shift];
        EACH_ROW {
            const Floats sum = (Floats)spread_word((const char *)&x[r].sums[input % BLOCK / 16]);
            EACH_HALF sums[r][half] = add_product(sums[r][half], offsets[half], sum);
        }
    }
}

INLINE void multiply_chunk(Chunk c, const int encoding, const int wide, const int rows) {
    const Words levels = load_table(c.part->levels);
    const int shift = __builtin_ctzll(c.part->group), has_short_groups = c.part->group < BLOCK;
    const Quantised *x = c.inputs;
    Floats sums[INTEGER_ROWS][2];
    EACH_ROW EACH_HALF sums[r][half] = ((Floats *)c.sums[r])[half];
    for (int64_t block = 0; block < c.blocks; block++, x += rows) {
        for (int64_t line = 0; line < c.lines; line++, c.ahead += CACHE_LINE)
            __builtin_prefetch(c.ahead, 0, 2);
        int64_t group = block * BLOCK >> shift;
        Ints dots[INTEGER_ROWS][2];
        start_dots(dots, x, 0, rows);
#pragma GCC unroll 8
        for (int step = 0; step < STEPS; step++) {
            if (step == STEPS / 2 && has_short_groups) {
                add_dots(sums, dots, c.scales->scales[group++], x, wide, rows);
                start_dots(dots, x, 1, rows);
            }
            Words weights[2];
            EACH_HALF weights[half] = unpack(c.codes, step, half, levels, encoding);
            EACH_ROW {
                const Words four = spread_word((const char *)x[r].values + 4 * step);
                EACH_HALF dots[r][half] = dot_bytes(dots[r][half], weights[half], four, wide);
            }
        }
        add_dots(sums, dots, c.scales->scales[group], x, wide, rows);
        c.codes += block_bytes(bits_of(encoding));
    }
    if (c.part->offsets) add_offsets(&c, sums, rows);
    EACH_ROW EACH_HALF((Floats *)c.sums[r])[half] = sums[r][half];
}

INLINE void multiply_encoded(const Chunk *c, int rows, const int encoding) {
    FOR_ROWS(rows, FEW_ROWS, multiply_chunk, *c, encoding, is_wide(encoding))
}

static void multiply_packed(const Chunk *c, int rows) {
    FOR_ENCODING(c->part->encoding, multiply_encoded, c, rows)
}

static void multiply_unpacked(const Chunk *c, int rows) {
    if (DOT_HAS_WIDE_FORM && is_wide(c->part->encoding)) {
        FOR_ROWS(rows, INTEGER_ROWS, multiply_chunk, *c, INT8, 1)
    } else {
        FOR_ROWS(rows, INTEGER_ROWS, multiply_chunk, *c, INT8, 0)
    }
}

INLINE void unpack_encoded(const Chunk *c, Words *restrict to, const int encoding) {
    const Words levels = load_table(c->part->levels);
    const char *restrict codes = c->codes;
    for (int64_t left = c->blocks; left; left--, codes += block_bytes(bits_of(encoding))) {
#pragma GCC unroll 8
        for (int step = 0; step < STEPS; step++)
            EACH_HALF *to++ = unpack(codes, step, half, levels, encoding);
    }
}

/* Writes a chunk's codes as bytes, in the layout of 8-bit codes. */
static void unpack_chunk(const Chunk *c, Words *to) {
    FOR_ENCODING(c->part->encoding, unpack_encoded, c, to)
}

void multiply_integers(const Panel *p) {
    _Alignas(CACHE_LINE) Words bytes[CHUNK_BLOCKS * STEPS * 2];
    _Alignas(CACHE_LINE) Scales scales;
    const Tile *first = p->tiles, *end = first + p->tile_count;
    const int64_t rows = end[-1].first + end[-1].rows - first->first;
    memset(p->sums, 0, rows * sizeof *p->sums);
    Chunk c = {.part = p->part, .scales = &scales};
    /* The tiles share the prefetching, so that reading memory overlaps with all their arithmetic. */
    c.lines = divide_up(p->part->panel_bytes, p->blocks * p->tile_count * CACHE_LINE);
    const char *next = p->weights;
    for (int64_t block = 0; block < p->blocks; block += CHUNK_BLOCKS) {
        c.blocks = least(CHUNK_BLOCKS, p->blocks - block);
        c.ahead = next + (rows <= FEW_ROWS ? 1 : 4) * PREFETCH_BYTES;
        c.codes = read_scales(p->part, next, c.blocks, &scales);
        next = c.codes + c.blocks * block_bytes(p->part->bits);
        if (rows > FEW_ROWS && p->part->encoding != INT8) {
            unpack_chunk(&c, bytes);
            c.codes = (const char *)bytes;
        }
        for (const Tile *tile = first; tile < end; tile++) {
            c.inputs = (const Quantised *)tile->inputs + block * tile->rows;
            c.sums = p->sums + (tile->first - first->first);
            if (rows <= FEW_ROWS) multiply_packed(&c, tile->rows);
            else multiply_unpacked(&c, tile->rows);
            c.ahead += c.blocks * c.lines * CACHE_LINE;
        }
    }
}

void integer_row(const Panel *p, int output, float *to) {
    _Alignas(CACHE_LINE) Words bytes[CHUNK_BLOCKS * STEPS * 2];
    _Alignas(CACHE_LINE) Scales scales;
    const Part *part = p->part;
    const int half = output / LANES, lane = output % LANES, shift = __builtin_ctzll(part->group);
    Chunk c = {.part = part};
    const char *next = p->weights;
    for (int64_t block = 0; block < p->blocks; block += CHUNK_BLOCKS) {
        c.blocks = least(CHUNK_BLOCKS, p->blocks - block);
        c.codes = read_scales(part, next, c.blocks, &scales);
        next = c.codes + c.blocks * block_bytes(part->bits);
        unpack_chunk(&c, bytes);
        for (uint32_t input = 0; input < c.blocks * BLOCK; input++) {
            const uint8_t byte = bytes[input / 4 * 2 + half][lane] >> 8 * (input % 4);
            const int8_t level = byte - part->zero;
            const float offset = part->offsets ? scales.offsets[input >> shift][half][lane] : 0;
            *to++ = level * scales.scales[input >> shift][half][lane] + offset;
        }
    }
}
