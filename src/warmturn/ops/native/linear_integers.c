/* The inner loops for integer weights, which usually multiply activations rounded to int8.
 *
 * One or two rows, as in decode, unpack the codes and scales in registers. With more, each chunk is
 * unpacked once into a buffer that all the tiles read. Both go through `add_block`, so both do the
 * same arithmetic in the same order. */
#include "linear_widened.h"

#define FEW_ROWS 2
#define CHUNK_BLOCKS (CHUNK / BLOCK)
#define CHUNK_VECTORS (CHUNK_BLOCKS * STEPS * 2)

/* `part` is 1 for the second half of a block whose groups are that short, and otherwise 0. */
INLINE void start_dots(Ints dots[][2], const Quantised *x, int part, const int rows) {
    EACH_ROW EACH_HALF dots[r][half] = (Ints)spread_word((const char *)&x[r].corrections[part]);
}

/* Scales the dot products of a group, and adds them and its offsets to the sums. */
INLINE void add_dots(Format f, Floats sums[][2], Ints dots[][2], const GroupScales *g,
                     const Quantised *x, int part, const int wide, const int rows) {
    EACH_ROW {
        const Floats factor = (Floats)spread_word((const char *)&x[r].scale);
        EACH_HALF {
            const Floats dot = __builtin_convertvector(finish_dot(dots[r][half], wide), Floats);
            sums[r][half] = add_product(sums[r][half], dot * g->scale[half], factor);
        }
        if (!f.offsets) continue;
        const Floats sum = (Floats)spread_word((const char *)&x[r].sums[part]);
        EACH_HALF sums[r][half] = add_product(sums[r][half], g->offset[half], sum);
    }
}

/* Adds the products of one block to `sums`. `groups` has the scales of its one or two groups. */
INLINE void add_block(Format f, Floats sums[][2], const char *codes, Words levels,
                      const GroupScales *groups, const Quantised *x, const int wide, const int rows) {
    const int has_two_groups = f.group < BLOCK;
    Ints dots[INTEGER_ROWS][2];
    start_dots(dots, x, 0, rows);
#pragma GCC unroll 8
    for (int step = 0; step < STEPS; step++) {
        if (step == STEPS / 2 && has_two_groups) {
            add_dots(f, sums, dots, groups, x, 0, wide, rows);
            start_dots(dots, x, 1, rows);
        }
        Words weights[2];
        EACH_HALF weights[half] = unpack(codes, step, half, levels, f.encoding);
        EACH_ROW {
            const Words four = spread_word((const char *)x[r].values + 4 * step);
            EACH_HALF dots[r][half] = dot_bytes(dots[r][half], weights[half], four, wide);
        }
    }
    add_dots(f, sums, dots, groups + has_two_groups, x, has_two_groups, wide, rows);
}

INLINE void multiply_rows(const Panel *p, Format f, const int rows) {
    const int bytes = block_bytes(bits_of(f.encoding));
    const Words levels = load_table(p->part->levels);
    const Quantised *x = (const Quantised *)p->tiles->inputs;
    const char *at = p->weights;
    Floats sums[FEW_ROWS][2];
    EACH_ROW EACH_HALF sums[r][half] = (Floats){0};
    for (int64_t left = p->blocks; left > 0; left -= CHUNK_BLOCKS) {
        const int64_t blocks = least(CHUNK_BLOCKS, left);
        const ChunkStart chunk = open_chunk(f, at, blocks);
        for (; at < chunk.codes; at += CACHE_LINE) __builtin_prefetch(at + PREFETCH_BYTES, 0, 2);
        at = chunk.codes;
#pragma GCC unroll 1
        for (int64_t block = 0; block < blocks; block++, at += bytes, x += rows) {
#pragma GCC unroll 16
            for (int line = 0; line < bytes; line += CACHE_LINE)
                __builtin_prefetch(at + line + PREFETCH_BYTES, 0, 2);
            const int64_t group = group_of(f, block * BLOCK);
            GroupScales groups[2] = {read_group(f, &chunk, group)};
            if (f.group < BLOCK) groups[1] = read_group(f, &chunk, group + 1);
            add_block(f, sums, at, levels, groups, x, is_wide(f.encoding), rows);
        }
    }
    EACH_ROW EACH_HALF((Floats *)p->sums[r])[half] = sums[r][half];
}

INLINE void multiply_encoded(const Panel *p, Format f, const int encoding) {
    f.encoding = encoding;
    FOR_ROWS(p->tiles->rows, FEW_ROWS, multiply_rows, p, f)
}

/* Runs a loop that is built for one row of just this format, if the panel has it. */
INLINE int multiply_if(const Panel *p, Format f) {
    const Format own = format_of(p->part);
    if (p->tiles->rows > 1 || memcmp(&own, &f, sizeof f)) return 0;
    multiply_rows(p, f, 1);
    return 1;
}

static void multiply_few(const Panel *p) {
    if (multiply_if(p, (Format){INT4, TWO_LEVEL, MINIMUMS, 32})) return;   /* Q4_K */
    if (multiply_if(p, (Format){INT5, TWO_LEVEL, MINIMUMS, 32})) return;   /* Q5_K */
    if (multiply_if(p, (Format){INT6, TWO_LEVEL, NO_OFFSETS, 16})) return; /* Q6_K */
    if (multiply_if(p, (Format){INT4, F16, NO_OFFSETS, 32})) return;       /* Q4_0 */
    if (multiply_if(p, (Format){INT8, F16, NO_OFFSETS, 32})) return;       /* Q8_0 */
    if (multiply_if(p, (Format){INT4, BF16, NO_OFFSETS, 32})) return;      /* --quantization int4 */
    if (multiply_if(p, (Format){INT8, BF16, NO_OFFSETS, 32})) return;      /* --quantization int8 */
    if (multiply_if(p, (Format){TABLE, BF16, NO_OFFSETS, 32})) return;     /* MXFP4 */
    FOR_ENCODING(p->part->encoding, multiply_encoded, p, format_of(p->part))
}

/* One chunk of a panel, with its codes as bytes. */
typedef struct {
    int64_t blocks;
    const char *codes; /* `bytes`, or the weights themselves if they have eight bits */
    const char *next;  /* the next chunk's weights */
    _Alignas(CACHE_LINE) Words bytes[CHUNK_VECTORS];
    GroupScales groups[MOST_GROUPS];
    WidenedWeights widened[DOT_HAS_WIDE_FORM ? CHUNK_BLOCKS : 1];
} Unpacked;

INLINE void unpack_codes(Unpacked *u, Words levels, const int encoding) {
    const char *restrict codes = u->codes;
    Words *restrict to = u->bytes;
    for (int64_t left = u->blocks; left; left--, codes += block_bytes(bits_of(encoding))) {
#pragma GCC unroll 8
        for (int step = 0; step < STEPS; step++)
            EACH_HALF *to++ = unpack(codes, step, half, levels, encoding);
    }
}

/* Unpacks the chunk at `u->next`, whose first block is number `block` of the panel. */
static void unpack_chunk(const Panel *p, int64_t block, Unpacked *u) {
    u->blocks = least(CHUNK_BLOCKS, p->blocks - block);
    u->codes = read_scales(p->part, u->next, u->blocks, u->groups);
    u->next = u->codes + u->blocks * block_bytes(bits_of(p->part->encoding));
    if (p->part->encoding == INT8) return;
    FOR_ENCODING(p->part->encoding, unpack_codes, u, load_table(p->part->levels))
    u->codes = (const char *)u->bytes;
}

INLINE int64_t rows_of(const Panel *p) {
    const Tile *last = p->tiles + p->tile_count - 1;
    return last->first + last->rows - p->tiles->first;
}

/* One tile's activations and sums for a chunk. */
typedef struct {
    const Quantised *inputs;
    const WidenedInputs *widened;
    float (*sums)[PANEL];
    /* The next weights to prefetch, and how many bytes of them to take with each block. */
    const char *ahead;
    int64_t pace;
} TileChunk;

/* How dot products are computed: by `dot_bytes`, without or with `wide`, or by `dot_widened`. */
enum { NARROW, WIDE, WIDENED };

/* `constants` stands for the `real` format wherever that chooses among instructions. */
INLINE void multiply_tile(Format constants, Format real, const Unpacked *u, TileChunk t,
                          const int method, const int rows) {
    const char *codes = u->codes;
    Floats sums[INTEGER_ROWS][2];
    EACH_ROW EACH_HALF sums[r][half] = ((Floats *)t.sums[r])[half];
    for (int64_t block = 0; block < u->blocks; block++, codes += block_bytes(8), t.inputs += rows) {
        const char *end = t.ahead + t.pace;
        do __builtin_prefetch(t.ahead, 0, 2);
        while ((t.ahead += CACHE_LINE) < end);
        const GroupScales *groups = u->groups + group_of(real, block * BLOCK);
        if (method == WIDENED) {
            Ints dots[INTEGER_ROWS][2];
            dot_widened(dots, u->widened + block, t.widened, rows);
            add_dots(constants, sums, dots, groups, t.inputs, 0, 1, rows);
            t.widened += rows;
        } else {
            add_block(constants, sums, codes, (Words){0}, groups, t.inputs, method == WIDE, rows);
        }
    }
    EACH_ROW EACH_HALF((Floats *)t.sums[r])[half] = sums[r][half];
}

INLINE void multiply_tiles(const Panel *p, Format constants, const int method) {
    const Format f = format_of(p->part);
    const Tile *first = p->tiles, *end = first + p->tile_count;
    memset(p->sums, 0, rows_of(p) * sizeof *p->sums);
    /* The tiles share the prefetching, so that reading memory overlaps with all their arithmetic. */
    const int64_t lines = divide_up(p->part->panel_bytes, p->blocks * p->tile_count * CACHE_LINE);
    TileChunk t = {.pace = lines * CACHE_LINE};
    Unpacked u;
    u.next = p->weights;
    for (int64_t block = 0; block < p->blocks; block += CHUNK_BLOCKS) {
        t.ahead = u.next + 4 * PREFETCH_BYTES;
        unpack_chunk(p, block, &u);
        for (int64_t i = 0; method == WIDENED && i < u.blocks; i++)
            widen_weights(u.codes + i * block_bytes(8), u.widened + i);
        for (const Tile *tile = first; tile < end; tile++, t.ahead += u.blocks * t.pace) {
            t.inputs = (const Quantised *)tile->inputs + block * tile->rows;
            if (method == WIDENED) t.widened = widened_inputs(tile, p->blocks) + block * tile->rows;
            t.sums = p->sums + (tile->first - first->first);
            FOR_ROWS(tile->rows, INTEGER_ROWS, multiply_tile, constants, f, &u, t, method)
        }
    }
}

/* The common formats have loops without branches, each in a function of its own. With branches, or
 * with all the loops in one function, the compiler moves the sums out of the registers. */
OUTLINE void multiply_plain(const Panel *p) {
    multiply_tiles(p, (Format){INT8, F32, NO_OFFSETS, BLOCK}, NARROW);
}
OUTLINE void multiply_with_offsets(const Panel *p) {
    multiply_tiles(p, (Format){INT8, F32, MINIMUMS, BLOCK}, NARROW);
}
OUTLINE void multiply_short_groups(const Panel *p) {
    multiply_tiles(p, (Format){INT8, F32, NO_OFFSETS, BLOCK / 2}, NARROW);
}
OUTLINE void multiply_short_groups_with_offsets(const Panel *p) {
    multiply_tiles(p, (Format){INT8, F32, MINIMUMS, BLOCK / 2}, NARROW);
}
OUTLINE void multiply_widened(const Panel *p) {
    multiply_tiles(p, (Format){INT8, F32, NO_OFFSETS, BLOCK}, WIDENED);
}
OUTLINE void multiply_wide(const Panel *p) {
    multiply_tiles(p, (Format){INT8, F32, p->part->offsets, p->part->group}, WIDE);
}

static void multiply_many(const Panel *p) {
    const Format f = format_of(p->part);
    if (widens_weights(p->part, rows_of(p))) multiply_widened(p);
    else if (DOT_HAS_WIDE_FORM && is_wide(f.encoding)) multiply_wide(p);
    else if (f.group >= BLOCK && f.offsets) multiply_with_offsets(p);
    else if (f.group >= BLOCK) multiply_plain(p);
    else if (f.offsets) multiply_short_groups_with_offsets(p);
    else multiply_short_groups(p);
}

/* Returns the weights of one of a chunk's inputs, for one half of the panel. */
INLINE Floats dequantise(const Part *part, const Unpacked *u, int64_t input, int half) {
    const Words bytes = load_words(u->codes + (input / 4 * 2 + half) * VECTOR);
    const Words highest = (bytes << (24 - 8 * (uint32_t)(input % 4))) - ((uint32_t)part->zero << 24);
    const GroupScales *g = u->groups + group_of(format_of(part), input);
    const Floats levels = __builtin_convertvector((Ints)highest >> 24, Floats);
    return add_product(g->offset[half], levels, g->scale[half]);
}

/* Adds the products of a block's float32 weights and one row's float32 activations to its sums. */
INLINE void add_float_block(Floats sums[2], Floats weights[][2], const float *x) {
    Floats own[2] = {{0}};
    for (int input = 0; input < BLOCK; input++) {
        const Floats factor = (Floats)spread_word((const char *)(x + input));
        EACH_HALF own[half] = add_product(own[half], weights[input][half], factor);
    }
    EACH_HALF sums[half] += own[half];
}

static void multiply_unrounded(const Panel *p) {
    const Tile *first = p->tiles, *end = first + p->tile_count;
    memset(p->sums, 0, rows_of(p) * sizeof *p->sums);
    Floats weights[BLOCK][2];
    Unpacked u;
    u.next = p->weights;
    for (int64_t block = 0; block < p->blocks; block++) {
        if (block % CHUNK_BLOCKS == 0) unpack_chunk(p, block, &u);
        const int64_t start = block % CHUNK_BLOCKS * BLOCK;
        for (int input = 0; input < BLOCK; input++)
            EACH_HALF weights[input][half] = dequantise(p->part, &u, start + input, half);
        for (const Tile *tile = first; tile < end; tile++) {
            const float *x = (const float *)tile->inputs + block * tile->rows * BLOCK;
            for (int64_t r = 0; r < tile->rows; r++, x += BLOCK)
                add_float_block((Floats *)p->sums[tile->first - first->first + r], weights, x);
        }
    }
}

void multiply_integers(const Panel *p) {
    if (p->part->keeps_inputs) multiply_unrounded(p);
    else if (p->tile_count == 1 && p->tiles->rows <= FEW_ROWS) multiply_few(p);
    else multiply_many(p);
}

void integer_row(const Panel *p, int output, float *to) {
    Unpacked u;
    u.next = p->weights;
    for (int64_t block = 0; block < p->blocks; block += CHUNK_BLOCKS) {
        unpack_chunk(p, block, &u);
        for (int64_t input = 0; input < u.blocks * BLOCK; input++)
            *to++ = dequantise(p->part, &u, input, output / LANES)[output % LANES];
    }
}
