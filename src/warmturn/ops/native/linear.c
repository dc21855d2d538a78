/* Products of activations and packed weights. The same layout serves decode and prefill. */
#include "linear_tile.h"

/* Rows are taken in bands of about this size. A band stays in a core's cache while the weights
 * stream past it. */
#define BAND_BYTES (384 << 10)
#define PREFETCH_BYTES 4096
/* Below these sizes, another thread costs more than it saves. */
#define SHARED_INPUTS 8192
#define SHARED_PRODUCTS 32768

/* Consecutive rows that use one matrix, and go through the inner loop together. */
typedef struct {
    int64_t first, rows, expert;
} Group;

typedef struct {
    Matrix m;
    const char *x;
    char *out, *prepared;
    int dtype;
    int64_t blocks, panels, panel_bytes, row_bytes;
} Product;

int wt_linear_panel(void) { return PANEL; }

/* Rounds a block of activations to int8 with one scale. `zero` is the weights' zero point. */
INLINE void quantise(const float *values, Quantised *to, int zero) {
    int32_t top = 0, sum = 0;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < BLOCK; i++) {
        int32_t size = float_to_bits(values[i]) & 0x7fffffff;
        top = size > top ? size : top;
    }
    float largest = bits_to_float(top), inverse = largest > 1e-30f ? 127 / largest : 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < BLOCK; i++) {
        /* Adding 1.5 * 2^23 leaves the rounded integer in the float's low bits. */
        int32_t code = float_to_bits(values[i] * inverse + 0x1.8p23f) - 0x4b400000;
        to->values[i] = code;
        sum += (int8_t)code;
    }
    to->scale = largest / 127;
    to->correction = -zero * sum;
}

/* Converts one block of a row's inputs to the type that weights of this format are multiplied by. */
INLINE void prepare_block(const char *restrict from, char *restrict to, int dtype, int format) {
    const int narrow = format == FORMAT_BF16 && DOT_BF16;
    float values[BLOCK];
    if (dtype == DTYPE_BF16 && narrow) {
        memcpy(to, from, 2 * BLOCK);
        return;
    }
    if (dtype == DTYPE_F32) memcpy(values, from, sizeof values);
    else for (int i = 0; i < BLOCK; i++) values[i] = bf16_to_float(((const uint16_t *)from)[i]);

    if (is_quantised(format)) quantise(values, (Quantised *)to, zero_point(format));
    else if (narrow) for (int i = 0; i < BLOCK; i++) ((uint16_t *)to)[i] = float_to_bf16(values[i]);
    else memcpy(to, values, sizeof values);
}

/* Puts a group's inputs in the type and the order that the inner loop reads. */
static void prepare(const Product *p, Group group) {
    const int64_t width = p->dtype == DTYPE_F32 ? 4 : 2, size = input_block_bytes(p->m.format);
    for (int64_t r = 0; r < group.rows; r++) {
        const char *from = p->x + (group.first + r) * p->m.inputs * width;
        char *to = p->prepared + group.first * p->row_bytes + r * size;
        for (int64_t left = p->m.inputs; left > 0; left -= BLOCK) {
            _Alignas(float) char padded[4 * BLOCK];
            if (left < BLOCK) from = memcpy(memset(padded, 0, sizeof padded), from, left * width);
            prepare_block(from, to, p->dtype, p->m.format);
            from += BLOCK * width;
            to += group.rows * size;
        }
    }
}

/* Adds the bias to a group's sums, and writes `count` outputs of each row, starting at `first`. */
INLINE void store(const Product *p, Group group, int64_t first, float sums[][PANEL], int count) {
    for (int64_t r = 0; r < group.rows; r++) {
        const int64_t at = (group.first + r) * p->m.outputs + first;
        float *restrict row = sums[r];
        if (p->m.bias) {
            const float *bias = p->m.bias + group.expert * p->m.outputs + first;
            for (int i = 0; i < count; i++) row[i] += bias[i];
        }
        if (p->dtype == DTYPE_F32) {
            memcpy((float *)p->out + at, row, count * sizeof *row);
        } else {
            uint16_t *restrict to = (uint16_t *)p->out + at;
            for (int i = 0; i < count; i++) to[i] = float_to_bf16(row[i]);
        }
    }
}

/* Multiplies a band's `count` groups by one panel. Each group prefetches a part of the next panel, so
 * that reading memory overlaps with the arithmetic. */
static void multiply(const Product *p, const Group *band, int64_t count, int64_t panel) {
    _Alignas(64) float sums[FLOAT_ROWS][PANEL];
    const int64_t first = panel * PANEL, share = p->panel_bytes / count;
    Tile tile = {.blocks = p->blocks, .pace = divide_up(FULL_PACE, count), .sums = sums};
    tile.weights = p->m.weights + (band->expert * p->panels + panel) * p->panel_bytes;
    for (int64_t i = 0; i < count; i++) {
        tile.inputs = p->prepared + band[i].first * p->row_bytes;
        tile.ahead = tile.weights + (count == 1 ? PREFETCH_BYTES : p->panel_bytes + i * share);
        TILE_OF[p->m.format](&tile, band[i].rows);
        if (first + PANEL <= p->m.outputs) store(p, band[i], first, sums, PANEL);
        else store(p, band[i], first, sums, p->m.outputs - first);
    }
}

/* Multiplies every band by this thread's share of the panels. The shares are seldom equal, so the
 * threads rotate through them from one band to the next. */
static void multiply_share(const Product *p, const Group *groups, int64_t count) {
    const int64_t threads = omp_get_num_threads();
    const int64_t most = 1 + BAND_BYTES / (p->row_bytes * most_rows(p->m.format));
    const int64_t even = divide_up(count, divide_up(count, most));
    for (int64_t at = 0, turn = omp_get_thread_num(); at < count; turn = (turn + 1) % threads) {
        int64_t band = 1;
        while (band < least(even, count - at) && groups[at + band].expert == groups[at].expert)
            band++;
        const int64_t end = p->panels * (turn + 1) / threads;
        for (int64_t panel = p->panels * turn / threads; panel < end; panel++)
            multiply(p, groups + at, band, panel);
        at += band;
    }
}

/* Splits each expert's rows into even groups of at most `most` rows. Returns the number of groups. */
static int64_t split(Group *groups, int64_t rows, const int64_t *experts, int64_t most) {
    int64_t count = 0;
    for (int64_t first = 0; first < rows;) {
        int64_t expert = experts ? experts[first] : 0, end = experts ? first : rows;
        while (end < rows && experts[end] == expert) end++;
        for (int64_t left = divide_up(end - first, most); left; left--) {
            groups[count] = (Group){first, divide_up(end - first, left), expert};
            first += groups[count++].rows;
        }
    }
    return count;
}

int wt_linear(const Matrix *m, const void *x, void *out, int64_t rows, int dtype,
              const int64_t *experts) {
    if (!rows) return 0;
    for (int64_t r = 0; experts && r < rows; r++)
        if (experts[r] < 0 || experts[r] >= m->experts) return BAD_INDEX;
    Product p = {.m = *m, .x = x, .out = out, .dtype = dtype};
    p.blocks = divide_up(m->inputs, BLOCK);
    p.panels = divide_up(m->outputs, PANEL);
    p.panel_bytes = p.blocks * weight_block_bytes(m->format);
    p.row_bytes = p.blocks * input_block_bytes(m->format);
    Group *groups = malloc(rows * (sizeof(Group) + p.row_bytes) + 64);
    if (!groups) return NO_MEMORY;
    p.prepared = (char *)(((uintptr_t)(groups + rows) + 63) & -(uintptr_t)64);

    const int64_t count = split(groups, rows, experts, most_rows(m->format));
    const int shared = count > 1 && rows * m->inputs > SHARED_INPUTS;
    for (int64_t i = 0; !shared && i < count; i++) prepare(&p, groups[i]);
#pragma omp parallel if (rows * m->inputs * m->outputs > SHARED_PRODUCTS)
    {
        if (shared) {
#pragma omp for schedule(static)
            for (int64_t i = 0; i < count; i++) prepare(&p, groups[i]);
        }
        multiply_share(&p, groups, count);
    }
    free(groups);
    return 0;
}

/* Returns one weight of a packed block, as float32. */
INLINE float weight_at(const char *block, int format, int output, int input) {
    if (format == FORMAT_F32) return ((const float *)block)[input * PANEL + output];
    if (format == FORMAT_F16)
        return load_f16(block + 2 * (input * PANEL + output / LANES * LANES))[output % LANES];
    const uint16_t *halves = (const uint16_t *)block;
    if (format == FORMAT_BF16)
        return bf16_to_float(halves[(input / 2 * PANEL + output) * 2 + input % 2]);
    const int step = input / (format == FORMAT_INT8 ? 4 : 8);
    int code = (uint8_t)block[(step * PANEL + output) * 4 + input % 4];
    if (format == FORMAT_INT4) code = code >> (input & 4) & 15;
    const uint16_t *scales = halves + (weight_block_bytes(format) - VECTOR) / 2;
    return (code - zero_point(format)) * bf16_to_float(scales[output % LANES * 2 + output / LANES]);
}

/* Unpacks rows of the weights, for a tied embedding. Returns 0 or BAD_INDEX. */
int wt_linear_rows(const Matrix *m, const int64_t *indices, float *out, int64_t count) {
    const int64_t size = weight_block_bytes(m->format), blocks = divide_up(m->inputs, BLOCK);
    for (int64_t i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= m->outputs) return BAD_INDEX;
#pragma omp parallel for if (count * m->inputs > SHARED_INPUTS)
    for (int64_t i = 0; i < count; i++) {
        const char *panel = m->weights + indices[i] / PANEL * blocks * size;
        for (int64_t k = 0; k < m->inputs; k++)
            out[i * m->inputs + k] =
                weight_at(panel + k / BLOCK * size, m->format, indices[i] % PANEL, k % BLOCK);
    }
    return 0;
}
