/* One attention task, which one thread runs: some queries of a span against a range of its keys. It
 * takes a block of keys at a time, and keeps a running (online) softmax. */
#pragma once

#include "mixing.h"
#include "vector.h"

/* In this file a row is one head of one query. With up to FEW_ROWS for each KV head, as in decode,
 * `attend_few` vectorises along the head's dimension. With more, as in prefill, `attend_many`
 * vectorises across rows. FEW_KEYS and MANY_KEYS are the sizes of their blocks of keys. */
#define FEW_ROWS 12
#define MANY_ROWS 128
#define FEW_KEYS 16
#define MANY_KEYS 72
/* The running maximum before any key is seen. It is finite, so that subtracting it gives no NaN. */
#define HIDDEN -1e30f

typedef struct {
    Attention a;
    const Step *step;
    const Pool *pools;
    Rows q;
} Layer;

typedef struct {
    const Span *span;
    int64_t first, tokens; /* the queries: the index of the first in the span, and how many */
    int64_t kv_head;       /* -1 with few rows, which take all heads in one pass over memory */
    int64_t low, end;      /* the keys' positions are [low, end) */
    /* For each [token][head], dim + 2 floats: the weighted sum of values, the greatest score, and
     * the sum of the weights. */
    float *results;
} Task;

/* Returns the address of the key or value at a position, by way of the span's block table. */
INLINE char *entry_at(const Layer *l, const Span *span, const Pool *pool, int64_t position) {
    const Step *step = l->step;
    const uint32_t size = step->page_tokens, block = (uint32_t)position / size;
    const int64_t *pages = step->full + (span->full_row + block) * step->full_columns;
    if (l->a.window)
        pages = step->window +
                (span->window_row + block - (uint32_t)span->window_start / size) * step->window_columns;
    return pool->data + (pages[pool->column] * size + (uint32_t)position % size) * pool->stride;
}

INLINE int64_t head_bytes(const Attention *a) { return a->dim * (a->dtype == DTYPE_F32 ? 4 : 2); }
/* The floats between keys that have been converted to float32. The padding keeps their rows from
 * falling in the same sets of the CPU's cache. */
INLINE int64_t pitch_of(const Attention *a) { return round_up(a->dim, PAIR) + 16; }

INLINE int64_t scratch_floats(const Attention *a) {
    const int64_t rows = greatest(round_up(greatest(MANY_ROWS, a->heads / a->kv_heads), PAIR),
                                  FEW_ROWS * a->kv_heads);
    return round_up(2 * (rows + MANY_KEYS) * pitch_of(a) + 3 * rows, 16);
}

/* Whether the causal mask or the sliding window hides a key from a query. Both are positions. */
INLINE int is_hidden(int64_t query, int64_t key, int64_t window) {
    return key > query || (window && key <= query - window);
}

/* A small matrix product: c[i] = c[i] * kept + the sum over t of a[i * across + t * along] * b[t].
 * Each b[t] and c[i] is a pair of vectors. If `kept` is NULL, c is overwritten. */
typedef struct {
    const float *a, *b, *kept;
    float *c;
    int64_t across, along, b_stride, c_stride, steps;
} Sum;

INLINE void add_rows(Sum s, const int rows) {
    Floats sums[6][2];
    _Pragma("GCC unroll 6") for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (Floats){0};
    for (int64_t t = 0; t < s.steps; t++, s.a += s.along, s.b += s.b_stride) {
        const Floats left = *(const Floats *)s.b, right = *(const Floats *)(s.b + LANES);
        _Pragma("GCC unroll 6") for (int i = 0; i < rows; i++) {
            const Floats factor = (Floats)spread_word((const char *)(s.a + i * s.across));
            sums[i][0] = add_product(sums[i][0], left, factor);
            sums[i][1] = add_product(sums[i][1], right, factor);
        }
    }
    _Pragma("GCC unroll 6") for (int i = 0; i < rows; i++) {
        Floats *c = (Floats *)(s.c + i * s.c_stride);
        for (int n = 0; n < 2; n++)
            if (s.kept) c[n] = c[n] * ((const Floats *)s.kept)[n] + sums[i][n];
            else c[n] = sums[i][n];
    }
}

/* Computes `rows` rows of a Sum, six at a time so that their sums stay in registers. */
static void product(Sum s, int64_t rows) {
    for (; rows >= 6; rows -= 6, s.a += 6 * s.across, s.c += 6 * s.c_stride) add_rows(s, 6);
    switch (rows) {
        case 5: add_rows(s, 5); break;
        case 4: add_rows(s, 4); break;
        case 3: add_rows(s, 3); break;
        case 2: add_rows(s, 2); break;
        case 1: add_rows(s, 1); break;
    }
}

/* Computes the scores of `rows` queries against two keys. */
INLINE void dots(const float *q, const float *k, int64_t pitch, float *scores, const int rows) {
    Floats sums[4][2] = {{{0}}};
    for (int64_t i = 0; i < pitch - 16; i += LANES)
        for (int r = 0; r < rows; r++)
            for (int n = 0; n < 2; n++)
                sums[r][n] += *(const Floats *)(q + r * pitch + i) * *(const Floats *)(k + n * pitch + i);
    for (int r = 0; r < rows; r++)
        for (int n = 0; n < 2; n++) scores[r * FEW_KEYS + n] = total(sums[r][n]);
}

static void score_few(const float *q, const float *keys, int64_t pitch, float *scores, int64_t rows) {
    for (; rows > 0; rows -= 4, q += 4 * pitch, scores += 4 * FEW_KEYS)
        for (int key = 0; key < FEW_KEYS; key += 2) {
            const float *k = keys + key * pitch;
            if (rows >= 4) dots(q, k, pitch, scores + key, 4);
            else if (rows == 3) dots(q, k, pitch, scores + key, 3);
            else if (rows == 2) dots(q, k, pitch, scores + key, 2);
            else dots(q, k, pitch, scores + key, 1);
        }
}

/* Copies one head of some keys or values out of their pages as float32, and prefetches the same head
 * of the next ones. */
static void gather(const Layer *l, const Task *t, const Pool *pool, int64_t head, int64_t first,
                   int64_t count, float *to) {
    const int64_t size = head_bytes(&l->a), pitch = pitch_of(&l->a);
    for (int64_t key = first; key < first + count; key++, to += pitch) {
        const char *ahead = entry_at(l, t->span, pool, least(key + FEW_KEYS, t->end - 1));
        for (int64_t at = 0; at < size; at += 64) __builtin_prefetch(ahead + head * size + at, 0, 2);
        widen(entry_at(l, t->span, pool, key) + head * size, to, l->a.dim, l->a.dtype);
    }
}

/* Does one step of the running softmax for one row: turns its scores into weights, and rescales its
 * sums if the maximum has grown. `result` is laid out like an entry of `Task.results`. */
INLINE void weigh_few(float *restrict scores, float *restrict result, int64_t width) {
    float top = result[width], sum = 0;
    for (int key = 0; key < FEW_KEYS; key++) top = scores[key] > top ? scores[key] : top;
#pragma omp simd reduction(+ : sum)
    for (int key = 0; key < FEW_KEYS; key++) sum += scores[key] = exponential(scores[key] - top);
    if (top > result[width]) {
        const float kept = exponential(result[width] - top);
        for (int64_t i = 0; i < width; i++) result[i] *= kept;
        result[width] = top, result[width + 1] *= kept;
    }
    result[width + 1] += sum;
}

static void attend_few(const Layer *l, const Task *t, float *scratch) {
    const Attention *a = &l->a;
    const int64_t group = a->heads / a->kv_heads, rows = t->tokens * group, all = rows * a->kv_heads;
    const int64_t pitch = pitch_of(a), width = pitch - 16, start = t->span->start + t->first;
    float *q = scratch, *sums = q + all * pitch, *block = sums + all * pitch;
    float scores[FEW_ROWS * FEW_KEYS], ones[PAIR];
    memset(scratch, 0, (2 * all + FEW_KEYS) * pitch * sizeof *scratch);
    for (int i = 0; i < PAIR; i++) ones[i] = 1;
    for (int64_t r = 0; r < all; r++) {
        const int64_t token = r % rows / group, head = r / rows * group + r % group;
        const float *from = row_of(l->q, t->span->row + t->first + token) + head * a->dim;
        for (int64_t i = 0; i < a->dim; i++) q[r * pitch + i] = from[i] * (float)a->scale;
        sums[r * pitch + width] = HIDDEN;
    }
    for (int64_t first = t->low; first < t->end; first += FEW_KEYS) {
        const int64_t count = least(FEW_KEYS, t->end - first);
        const int ragged = count < FEW_KEYS || is_hidden(start, first + count - 1, a->window) ||
                           is_hidden(start + t->tokens - 1, first, a->window);
        for (int64_t head = 0; head < a->kv_heads; head++) {
            float *own = sums + head * rows * pitch;
            gather(l, t, l->pools, head, first, count, block);
            score_few(q + head * rows * pitch, block, pitch, scores, rows);
            for (int64_t r = 0; r < rows; r++) {
                for (int key = 0; ragged && key < FEW_KEYS; key++)
                    if (key >= count || is_hidden(start + r / group, first + key, a->window))
                        scores[r * FEW_KEYS + key] = -INFINITY;
                weigh_few(scores + r * FEW_KEYS, own + r * pitch, width);
            }
            gather(l, t, l->pools + 1, head, first, count, block);
            for (int64_t i = 0; i < width; i += PAIR)
                product((Sum){scores, block + i, ones, own + i, FEW_KEYS, 1, pitch, pitch, count}, rows);
        }
    }
    for (int64_t r = 0; r < all; r++) {
        const int64_t token = r % rows / group, head = r / rows * group + r % group;
        float *to = t->results + (token * a->heads + head) * (a->dim + 2);
        memcpy(to, sums + r * pitch, a->dim * sizeof *to);
        memcpy(to + a->dim, sums + r * pitch + width, 2 * sizeof *to);
    }
}

/* Does what `weigh_few` does, for a panel of rows. It leaves in `kept` the factor by which the caller
 * must rescale their weighted sums of values. */
INLINE void weigh_many(float scores[][PAIR], int64_t count, float *restrict tops,
                       float *restrict sums, float *restrict kept) {
    for (int r = 0; r < PAIR; r++) kept[r] = tops[r];
    for (int64_t key = 0; key < count; key++)
#pragma omp simd
        for (int r = 0; r < PAIR; r++) tops[r] = scores[key][r] > tops[r] ? scores[key][r] : tops[r];
#pragma omp simd
    for (int r = 0; r < PAIR; r++) sums[r] *= kept[r] = exponential(kept[r] - tops[r]);
    for (int64_t key = 0; key < count; key++)
#pragma omp simd
        for (int r = 0; r < PAIR; r++) sums[r] += scores[key][r] = exponential(scores[key][r] - tops[r]);
}

/* Queries and sums are stored in panels of PAIR rows, as [panel][dim][row], so that the keys need no
 * transposing. */
static void attend_many(const Layer *l, const Task *t, float *scratch) {
    const Attention *a = &l->a;
    const int64_t group = a->heads / a->kv_heads, rows = t->tokens * group, dim = a->dim;
    const int64_t padded = round_up(rows, PAIR), pitch = pitch_of(a), start = t->span->start + t->first;
    float *q = scratch, *values = q + padded * dim, *sums = values + padded * dim, *tops = sums + padded;
    float *k = tops + padded, *v = k + MANY_KEYS * pitch;
    _Alignas(64) float scores[MANY_KEYS][PAIR], kept[PAIR];
    memset(scratch, 0, (tops - scratch) * sizeof *scratch);
    for (int64_t r = 0; r < padded; r++) tops[r] = HIDDEN;
    for (int64_t r = 0; r < rows; r++) {
        const float *from = row_of(l->q, t->span->row + t->first + r / group);
        from += (t->kv_head * group + r % group) * dim;
        float *to = q + r / PAIR * dim * PAIR + r % PAIR;
        for (int64_t i = 0; i < dim; i++) to[i * PAIR] = from[i] * (float)a->scale;
    }
    for (int64_t first = t->low; first < t->end; first += MANY_KEYS) {
        const int64_t gathered = least(MANY_KEYS, t->end - first);
        gather(l, t, l->pools, t->kv_head, first, gathered, k);
        gather(l, t, l->pools + 1, t->kv_head, first, gathered, v);
        for (int64_t r = 0; r < rows; r += PAIR) {
            const int64_t early = start + r / group, late = start + (least(r + PAIR, rows) - 1) / group;
            const int64_t count = least(gathered, late + 1 - first);
            if (count <= 0 || (a->window && first + count - 1 <= early - a->window)) continue;
            product((Sum){k, q + r * dim, NULL, *scores, pitch, 1, PAIR, PAIR, dim}, count);
            for (int64_t key = first; key < first + count; key++)
                if (is_hidden(early, key, a->window) || is_hidden(late, key, a->window))
                    for (int i = 0; i < PAIR; i++)
                        if (is_hidden(start + (r + i) / group, key, a->window))
                            scores[key - first][i] = -INFINITY;
            weigh_many(scores, count, tops + r, sums + r, kept);
            product((Sum){v, *scores, kept, values + r * dim, 1, pitch, PAIR, PAIR, count}, dim);
        }
    }
    for (int64_t r = 0; r < rows; r++) {
        float *to = t->results + (r / group * a->heads + t->kv_head * group + r % group) * (dim + 2);
        const float *from = values + r / PAIR * dim * PAIR + r % PAIR;
        for (int64_t i = 0; i < dim; i++) to[i] = from[i * PAIR];
        to[dim] = tops[r], to[dim + 1] = sums[r];
    }
}
