/* One attention task, which one thread runs: some queries of a span against some of its keys.
 *
 * A query's output is the same, bit for bit, in any batch and on any number of threads, because there
 * is one order of summation. The keys are cut into blocks at the multiples of BLOCK_KEYS. Each block
 * gives a softmax of its own, and these are folded together in the order of their positions. A hidden
 * key has a weight of exactly zero, so it changes nothing whether it is computed or skipped. */
#pragma once

#include "attention_products.h"
#include "mixing.h"

#define BLOCK_KEYS 256
/* A row is one head of one query. With up to this many for each KV head, as in a decode, values are
 * read once, in the order in which they lie in memory. With more, they are packed for reuse. */
#define FEW_ROWS 32
/* With few rows, values go in slices of this many, and this many entries ahead are prefetched. */
#define FEW_KEYS 32
/* The greatest score when no key is seen. It is finite, so that subtracting it gives no NaN. */
#define HIDDEN -1e30f
/* Scores are multiplied by this, so that their weights are powers of two. */
#define LOG2_E 1.4426950408889634
/* This is the padding that keeps rows from falling in the same sets of the CPU's cache. */
#define PADDING 16
#define SCORE_PITCH (BLOCK_KEYS + PADDING)

typedef struct {
    Attention a;
    int64_t dtype; /* of the KV */
    const Step *step;
    const Pool *pools;
    Rows q, out;
    /* For sparse attention, or else NULL: `most_chosen` positions for each row of the step. Each
     * span is then one query, whose keys are numbered by their place among its positions. */
    const int32_t *chosen;
    int64_t most_chosen;
    Rows lse; /* for the logsumexp of each head's scores, if `data` is not NULL */
} Layer;

typedef struct {
    const Span *span;
    int64_t first, tokens;     /* the queries: the index of the first in the span, and how many */
    int64_t kv_head, kv_heads; /* the first KV head, and how many */
    int64_t low, end;          /* the keys' positions are [low, end) */
} Task;

/* A partial result holds one row's softmax over some keys. It starts with the weighted sum of their
 * values, which is `width_of` floats long. The greatest score and the sum of the weights follow.
 * If the weights were rounded to integers, so does what a 1 among them stands for. */
enum { TOP, WEIGHT, UNIT };
INLINE int64_t width_of(const Attention *a) { return round_up(a->dim, PAIR); }
INLINE int64_t pitch_of(const Attention *a) { return width_of(a) + PADDING; }

/* A task's rows are in the order [KV head][token][head of the group]. */
INLINE int64_t group_of(const Attention *a) { return a->heads / a->kv_heads; }
INLINE int64_t head_rows(const Attention *a, const Task *t) { return t->tokens * group_of(a); }
INLINE int64_t rows_of(const Attention *a, const Task *t) { return t->kv_heads * head_rows(a, t); }

INLINE int64_t head_bytes(const Layer *l) { return l->a.dim * element_bytes(l->dtype); }

/* Whether values go in slices of FEW_KEYS. Narrow ones do not, since the scales of a whole block are
 * read before any of its codes. */
INLINE int is_streamed(const Layer *l, const Task *t) {
    return head_rows(&l->a, t) <= FEW_ROWS && !is_narrow(l->dtype);
}

/* One thread's memory. All but the panel have an entry for each row. */
typedef struct {
    float *queries, *partials, *totals, *scores;
    Words *panel;
} Scratch;

/* A panel of keys has whole squares, and those of narrow keys are the longest. */
INLINE int64_t panel_words(const Attention *a) {
    return greatest(round_up(a->dim, square_elements(DTYPE_INT8)), BLOCK_KEYS) * PAIR;
}

INLINE int64_t scratch_floats(const Attention *a, int64_t rows) {
    return round_up(panel_words(a) + rows * (3 * pitch_of(a) + SCORE_PITCH), 16);
}

INLINE Scratch scratch_at(const Attention *a, int64_t rows, float *memory) {
    const int64_t size = rows * pitch_of(a);
    float *own = memory + panel_words(a);
    return (Scratch){own, own + size, own + 2 * size, own + 3 * size, (Words *)memory};
}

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

/* Lists the addresses of `count` keys or values from position `first`. A position outside the task
 * may be unwritten, so the nearest one inside stands in for it. */
OUTLINE void list_entries(const Layer *l, const Task *t, const Pool *pool, int64_t first, int64_t count,
                          const char **entries) {
    const int64_t page = l->step->page_tokens, stride = pool->stride;
    const int64_t low = greatest(t->low, first), end = least(t->end, first + count);
    if (l->chosen) {
        const int32_t *chosen = l->chosen + t->span->row * l->most_chosen;
        for (int64_t i = low; i < end; i++) entries[i - first] = entry_at(l, t->span, pool, chosen[i]);
    } else {
        for (int64_t position = low; position < end;) {
            const char *entry = entry_at(l, t->span, pool, position);
            const int64_t stop = least(end, position + page - (uint32_t)position % (uint32_t)page);
            for (; position < stop; position++, entry += stride) entries[position - first] = entry;
        }
    }
    for (int64_t i = 0; i < low - first; i++) entries[i] = entries[low - first];
    for (int64_t i = end - first; i < count; i++) entries[i] = entries[end - first - 1];
}

/* Writes a query as the left side of a product with narrow keys. If that is of integers, what a 1
 * stands for follows at `width_of`. */
static void prepare_for_codes(const Layer *l, const float *from, float *to) {
    const int64_t dim = l->a.dim, width = width_of(&l->a);
    for (int64_t i = 0; i < dim; i++) to[i] = from[i] * left_factor(l->dtype);
    memset(to + dim, 0, (width - dim) * sizeof *to);
    if (!is_integer(l->dtype)) return;
    for (int64_t i = 0; i < width; i += 4) { /* the order of `even_codes` and `odd_codes` */
        const float second = to[i + 1];
        to[i + 1] = to[i + 2];
        to[i + 2] = second;
    }
    to[width] = round_to_int16(to, width);
}

/* Copies the task's queries to `to`, as the left side of a product. */
OUTLINE void gather_queries(const Layer *l, const Task *t, float *to) {
    const Attention *a = &l->a;
    const int64_t group = group_of(a), paired = is_paired(l->dtype);
    for (int64_t kv_head = t->kv_head; kv_head < t->kv_head + t->kv_heads; kv_head++)
        for (int64_t token = t->first; token < t->first + t->tokens; token++)
            for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
                const float *from = row_of(l->q, t->span->row + token) + head * a->dim;
                memset(to + (a->dim >> paired), 0, 2 * sizeof *to); /* up to an even number of steps */
                if (is_narrow(l->dtype)) prepare_for_codes(l, from, to);
                else narrow(from, (char *)to, a->dim, paired ? DTYPE_BF16 : DTYPE_F32);
                to += pitch_of(a);
            }
}

/* Turns one row's `count` scores into weights, in place, as the left side of a product. Only the keys
 * [low, end) are seen. It writes the greatest score and the sum of the weights to `summary`. */
static void weigh(float *scores, int64_t count, int64_t low, int64_t end, float scale, int paired,
                  float *summary) {
    Floats *vectors = (Floats *)scores, tops[2] = {spread(HIDDEN), spread(HIDDEN)}, sums[2] = {{0}};
    Ints keys;
    for (int i = 0; i < LANES; i++) keys[i] = i;
    for (int64_t i = 0; i < count; i += PAIR)
        UNROLLED for (int n = 0; n < 2; n++) {
            Floats scaled = vectors[i / LANES + n] * scale;
            if (i < low || i + PAIR > end) {
                const Ints key = keys + (int)(i + n * LANES);
                const Ints seen = (key >= (int)low) & (key < (int)end);
                scaled = (Floats)(((Ints)scaled & seen) | ((Ints)spread(-INFINITY) & ~seen));
            }
            vectors[i / LANES + n] = scaled;
            tops[n] = greater_lanes(scaled, tops[n]);
        }
    const float top = greatest_lane(greater_lanes(tops[0], tops[1]));
    for (int64_t i = 0; i < count / PAIR; i++) {
        Floats weights[2];
        UNROLLED for (int n = 0; n < 2; n++) weights[n] = power_of_two(vectors[2 * i + n] - top);
#if DOT_BF16
        if (paired) { /* the sum is of the rounded weights, so that they still add up to one */
            const Words pairs = (Words)_mm512_cvtne2ps_pbh((__m512)weights[1], (__m512)weights[0]);
            vectors[i] = (Floats)pairs;
            sums[0] += first_bf16(pairs), sums[1] += second_bf16(pairs);
            continue;
        }
#endif
        vectors[2 * i] = weights[0], vectors[2 * i + 1] = weights[1];
        sums[0] += weights[0], sums[1] += weights[1];
    }
    summary[TOP] = top, summary[WEIGHT] = total(sums[0] + sums[1]);
}

/* Multiplies each of `count` floats by its own factor. */
INLINE void scale_each(float *x, const float *factors, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) *(Floats *)(x + i) *= *(const Floats *)(factors + i);
}

/* Computes the scores of every row against `count` keys, which start at position `first`. */
static void score_keys(const Layer *l, const Task *t, const Scratch *s, const char *const *entries,
                       int64_t first, int64_t count, Prefetch *ahead) {
    const Attention *a = &l->a;
    const int64_t group = group_of(a), rows = t->tokens * group;
    Product p = {.left_pitch = pitch_of(a), .sums_pitch = SCORE_PITCH, .panel = s->panel};
    p.steps = round_up(is_paired(l->dtype) ? divide_up(a->dim, 2) : a->dim, 2);
    for (int64_t key = 0; key < count; key += PAIR) {
        /* Queries before these keys see none of them. */
        const int64_t skipped = greatest(0, first + key - t->span->start - t->first) * group;
        p.rows = rows - skipped;
        for (int64_t head = 0; head < t->kv_heads; head++) {
            p.stored = (Stored){entries + key, (t->kv_head + head) * head_bytes(l), l->dtype};
            p.left = s->queries + (head * rows + skipped) * p.left_pitch;
            p.sums = s->scores + (head * rows + skipped) * p.sums_pitch + key;
            pack_keys(p.stored, a->dim, s->panel);
            multiply(&p, ahead);
        }
    }
}

/* Writes every row's weighted sum of `count` values to `partials`. */
static void sum_values(const Layer *l, const Task *t, const Scratch *s, const char *const *entries,
                       int64_t count, float *partials, Prefetch *ahead) {
    const Attention *a = &l->a;
    const int paired = is_paired(l->dtype), few = head_rows(a, t) <= FEW_ROWS;
    const int64_t slice = is_streamed(l, t) ? FEW_KEYS : BLOCK_KEYS;
    Product p = {.left_pitch = SCORE_PITCH, .sums_pitch = pitch_of(a), .rows = head_rows(a, t)};
    for (int64_t key = 0; key < count; key += slice) {
        const int64_t keys = least(slice, count - key);
        p.steps = keys >> paired;
        p.continues = key > 0;
        for (int64_t head = 0; head < t->kv_heads; head++)
            for (int64_t column = 0; column < a->dim; column += PAIR) {
                const int64_t columns = least(PAIR, a->dim - column);
                const int64_t offset = (t->kv_head + head) * a->dim + column;
                p.stored = (Stored){entries + key, offset * element_bytes(l->dtype), l->dtype};
                p.left = s->scores + head * p.rows * p.left_pitch + (key >> paired);
                p.sums = partials + head * p.rows * p.sums_pitch + column;
                p.panel = few && reads_directly(l->dtype) && columns == PAIR ? NULL : s->panel;
                if (p.panel) pack_values(p.stored, keys, columns, s->panel);
                multiply(&p, ahead);
            }
    }
}

/* Turns every row's scores into weights, and writes their summaries to `partials`. `entries` lists
 * `count` keys from position `first`, and then their values.
 *
 * The products of narrow KV use the bare codes. So a key's scale goes into its scores here, and a
 * value's scale into its weights. */
static void weigh_rows(const Layer *l, const Task *t, const Scratch *s, const char *const *entries,
                       int64_t first, int64_t count, float *partials) {
    const Attention *a = &l->a;
    const int64_t group = group_of(a), has_scales = is_narrow(l->dtype);
    float key_scales[BLOCK_KEYS], value_scales[BLOCK_KEYS];
    for (int64_t head = 0, row = 0; head < t->kv_heads; head++) {
        if (has_scales) {
            const int64_t offset = scale_offset(a->kv_heads, a->dim, t->kv_head + head);
            list_scales(entries, offset, count, result_factor(l->dtype), key_scales);
            list_scales(entries + count, offset, count, left_factor(l->dtype), value_scales);
        }
        for (int64_t token = 0; token < t->tokens; token++) {
            const int64_t end = t->span->start + t->first + token + 1;
            const int64_t low = a->window ? greatest(t->low, end - a->window) : 0;
            for (int64_t i = 0; i < group; i++, row++) {
                float *scores = s->scores + row * SCORE_PITCH;
                float *summary = partials + row * pitch_of(a) + width_of(a);
                if (is_integer(l->dtype))
                    widen_sums(scores, count, s->queries[row * pitch_of(a) + width_of(a)]);
                if (has_scales) scale_each(scores, key_scales, count);
                weigh(scores, count, low - first, end - first, a->scale * LOG2_E,
                      is_paired_bf16(l->dtype), summary);
                if (has_scales) scale_each(scores, value_scales, count);
                if (is_integer(l->dtype)) summary[UNIT] = round_to_int16(scores, count);
            }
        }
    }
}

/* Writes each row's partial result for one block of keys. The queries must be in the scratch. */
OUTLINE void attend_block(const Layer *l, const Task *t, const Scratch *s, int64_t block,
                          float *partials) {
    const Attention *a = &l->a;
    /* Starting at a multiple of PAIR keeps each key in the same lane. */
    const int64_t first = greatest(block * BLOCK_KEYS, t->low / PAIR * PAIR);
    const int64_t count = round_up(least((block + 1) * BLOCK_KEYS, t->end) - first, PAIR);

    /* The keys, the values and the next block's keys make one list, for the prefetch to follow. */
    const char *entries[3 * BLOCK_KEYS];
    const int64_t lead = is_streamed(l, t) ? least(FEW_KEYS, count) : count;
    const int64_t next = greatest(0, least(lead, t->end - first - count));
    list_entries(l, t, l->pools, first, count, entries);
    list_entries(l, t, l->pools + 1, first, count, entries + count);
    if (next) list_entries(l, t, l->pools, first + count, next, entries + 2 * count);
    Prefetch ahead = {entries + lead, entries + 2 * count + next, t->kv_head * head_bytes(l),
                      t->kv_heads * head_bytes(l)};
    if (is_narrow(l->dtype) && t->kv_heads == a->kv_heads)
        ahead.bytes = entry_bytes(a->kv_heads, a->dim); /* so that it runs on over the scales */

    score_keys(l, t, s, entries, first, count, &ahead);
    weigh_rows(l, t, s, entries, first, count, partials);
    sum_values(l, t, s, entries + count, count, partials, &ahead);
    if (!is_integer(l->dtype)) return;
    for (int64_t row = 0; row < rows_of(a, t); row++, partials += pitch_of(a))
        widen_sums(partials, width_of(a), partials[width_of(a) + UNIT]);
}

/* Starts the result of one head's row with no keys, and with the head's sink if there is one. */
static void start_total(const Attention *a, int64_t head, float *total) {
    const int64_t width = width_of(a);
    const float sink = a->sinks ? a->sinks[head] * LOG2_E : HIDDEN;
    memset(total, 0, width * sizeof *total);
    total[width + TOP] = sink < HIDDEN ? HIDDEN : sink;
    total[width + WEIGHT] = 1; /* at a score of HIDDEN, the first key that is seen makes this zero */
}

/* Adds the partial result of a row's next block to its total. */
OUTLINE void fold(float *restrict total, const float *restrict partial, int64_t width) {
    const float before = total[width + TOP], own = partial[width + TOP];
    const float top = own > before ? own : before;
    const Floats factors = power_of_two((Floats){before - top, own - top});
    const float kept = factors[0], added = factors[1];
    for (int64_t i = 0; i < width; i += LANES) {
        Floats *sums = (Floats *)(total + i);
        *sums = fused_lanes(*(const Floats *)(partial + i), spread(added), *sums * kept);
    }
    total[width + TOP] = top;
    total[width + WEIGHT] = fused(partial[width + WEIGHT], added, total[width + WEIGHT] * kept);
}

INLINE int64_t head_of(const Attention *a, const Task *t, int64_t row) {
    const uint32_t group = group_of(a);
    return (t->kv_head + (uint32_t)row / (uint32_t)(t->tokens * group)) * group + (uint32_t)row % group;
}

/* Writes a row's output from its total. */
OUTLINE void finish(const Layer *l, const Task *t, int64_t row, float *restrict total) {
    const Attention *a = &l->a;
    const int64_t token = t->first + row / group_of(a) % t->tokens;
    float *restrict to = row_of(l->out, t->span->row + token) + head_of(a, t, row) * a->dim;
    const float scale = result_factor(l->dtype) / total[width_of(a) + WEIGHT];
    for (int64_t i = 0; i < a->dim; i += PAIR) restore_order(total + i, l->dtype);
    for (int64_t i = 0; i < a->dim; i++) to[i] = total[i] * scale;
    if (!l->lse.data) return;
    const float *summary = total + width_of(a);
    const float in_base_2 = summary[TOP] + log2f(summary[WEIGHT]);
    row_of(l->lse, t->span->row + token)[head_of(a, t, row)] = in_base_2 / LOG2_E;
}

/* Writes the outputs of a task that has all the keys that its queries see. */
static void attend_whole(const Layer *l, const Task *t, const Scratch *s) {
    const Attention *a = &l->a;
    const int64_t rows = rows_of(a, t), pitch = pitch_of(a);
    gather_queries(l, t, s->queries);
    for (int64_t row = 0; row < rows; row++)
        start_total(a, head_of(a, t, row), s->totals + row * pitch);
    for (int64_t block = t->low / BLOCK_KEYS; block * BLOCK_KEYS < t->end; block++) {
        attend_block(l, t, s, block, s->partials);
        for (int64_t row = 0; row < rows; row++)
            fold(s->totals + row * pitch, s->partials + row * pitch, width_of(a));
    }
    for (int64_t row = 0; row < rows; row++) finish(l, t, row, s->totals + row * pitch);
}
