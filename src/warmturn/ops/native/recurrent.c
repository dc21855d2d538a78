/* The linear scan. With S as a head's state, and sums over its rows i in order, each token does:
 *
 *     recalled = the sum of (k[i] * decay[i]) * S[i]
 *     update   = (v - recalled) * beta, or v without the delta rule
 *     S[i]     = k[i] * update + S[i] * decay[i]
 *     out      = the sum of q[i] * S[i]
 *
 * `one_token` and `advance_slab` go through the state in different orders, but they round each of
 * these operations alike. So where a sequence is cut changes no bit of an output or of the state.
 * Nor does a buffer (core/scan_buffers.py), since `replay` also rounds the third line alike. */
#include "mixing.h"
#include "threads.h"
#include "vector.h"

/* Up to this many tokens go one at a time, in place. More repay the copying of slabs. */
#define FEW_TOKENS 4
/* One token takes this many rows of the state at a time, and prefetches this many floats ahead. */
#define STATE_ROWS 4
#define STATE_AHEAD 2048
/* A slab is this many vectors of each row of the state. It stays in the L1 cache for CHUNK tokens. */
#define VECTORS (LANES == 16 ? 2 : 4)
#define SLAB_COLUMNS (VECTORS * LANES)
#define CHUNK 32
/* A slab prefetches the values and the outputs this many tokens ahead. */
#define TOKENS_AHEAD 4
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 65536
/* A buffer is applied to this many rows of a slab at a time, which is eight vectors. */
#define REPLAY_ROWS (8 / VECTORS)
/* As in core/scan_buffers.py. */
#define PERIOD 16
#define ENTRIES (PERIOD - 1)
#define COLUMNS_PER_COUNT 16

/* One head's state and activations. */
typedef struct {
    float *state;
    Rows q, k, v, decay, beta, out;
} Head;

/* Returns the rows to prefetch while those from `first` are read. They are never another head's,
 * which another thread may be writing. */
INLINE const float *rows_ahead(const Scan *s, const Head *h, int64_t first, int rows) {
    return h->state + least(first * s->value_dim + STATE_AHEAD, (s->key_dim - rows) * s->value_dim);
}

/* Adds `rows` rows of the state, from row `first`, to what the token in `row` recalls. Like
 * `update_rows`, it leaves the last columns to its caller if they do not fill a vector. */
INLINE void recall_rows(const Scan *s, const Head *h, int64_t row, int64_t first, float *recalled,
                        const int rows) {
    const int64_t size = s->value_dim;
    const float *state = h->state + first * size, *ahead = rows_ahead(s, h, first, rows);
    float weights[STATE_ROWS];
    UNROLLED for (int i = 0; i < rows; i++)
        weights[i] = row_of(h->k, row)[first + i] * row_of(h->decay, row)[(first + i) * s->by_channel];
    for (int64_t j = 0; j + LANES <= size; j += LANES) {
        prefetch_floats(ahead + j * rows, rows * LANES);
        Floats sum = *(Floats *)(recalled + j);
        UNROLLED for (int i = 0; i < rows; i++)
            sum = fused_lanes(spread(weights[i]), *(const Floats *)(state + i * size + j), sum);
        *(Floats *)(recalled + j) = sum;
    }
}

/* Computes what the token in `row` recalls. */
OUTLINE void recall(const Scan *s, const Head *h, int64_t row, float *recalled) {
    memset(recalled, 0, s->value_dim * sizeof *recalled);
    int64_t i = 0;
    for (; i + STATE_ROWS <= s->key_dim; i += STATE_ROWS)
        recall_rows(s, h, row, i, recalled, STATE_ROWS);
    for (; i < s->key_dim; i++) recall_rows(s, h, row, i, recalled, 1);

    const float *k = row_of(h->k, row), *decay = row_of(h->decay, row);
    for (int64_t j = s->value_dim / LANES * LANES; j < s->value_dim; j++)
        for (i = 0; i < s->key_dim; i++) {
            const float weight = k[i] * decay[i * s->by_channel];
            recalled[j] = fused(weight, h->state[i * s->value_dim + j], recalled[j]);
        }
}

/* Updates `rows` rows of the state, from row `first`, and adds them to the token's output. */
INLINE void update_rows(const Scan *s, const Head *h, int64_t row, int64_t first, const float *update,
                        const int rows) {
    const int64_t size = s->value_dim;
    float *state = h->state + first * size, *out = row_of(h->out, row);
    const float *ahead = rows_ahead(s, h, first, rows);
    float keys[STATE_ROWS], queries[STATE_ROWS], decays[STATE_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) {
        keys[i] = row_of(h->k, row)[first + i];
        queries[i] = row_of(h->q, row)[first + i];
        decays[i] = row_of(h->decay, row)[(first + i) * s->by_channel];
    }
    for (int64_t j = 0; j + LANES <= size; j += LANES) {
        prefetch_floats(ahead + j * rows, rows * LANES);
        const Floats change = *(const Floats *)(update + j);
        Floats sum = *(Floats *)(out + j);
        UNROLLED for (int i = 0; i < rows; i++) {
            Floats *at = (Floats *)(state + i * size + j);
            *at = fused_lanes(spread(keys[i]), change, *at * decays[i]);
            sum = fused_lanes(spread(queries[i]), *at, sum);
        }
        *(Floats *)(out + j) = sum;
    }
}

/* Advances one head's state by the token in `row`, in the order in which the state is stored.
 * It leaves the token's update in `update`. */
static void one_token(const Scan *s, const Head *h, int64_t row, float *restrict update) {
    const int64_t size = s->value_dim;
    const float *v = row_of(h->v, row);
    if (h->beta.data) {
        recall(s, h, row, update);
        const float beta = *row_of(h->beta, row);
        for (int64_t j = 0; j < size; j++) update[j] = (v[j] - update[j]) * beta;
    } else {
        memcpy(update, v, size * sizeof *update);
    }
    memset(row_of(h->out, row), 0, size * sizeof *update);
    int64_t i = 0;
    for (; i + STATE_ROWS <= s->key_dim; i += STATE_ROWS) update_rows(s, h, row, i, update, STATE_ROWS);
    for (; i < s->key_dim; i++) update_rows(s, h, row, i, update, 1);

    const float *q = row_of(h->q, row), *k = row_of(h->k, row), *decay = row_of(h->decay, row);
    float *out = row_of(h->out, row);
    for (int64_t j = size / LANES * LANES; j < size; j++)
        for (i = 0; i < s->key_dim; i++) {
            float *at = h->state + i * size + j;
            *at = fused(k[i], update[j], *at * decay[i * s->by_channel]);
            out[j] = fused(q[i], *at, out[j]);
        }
}

/* A token's factors for the rows of the state, each `key_dim` floats long. NEXT holds the weights by
 * which the next token recalls. DECAY is filled only if the decay is by channel. */
enum { KEY, QUERY, NEXT, DECAY, FACTORS };

/* The tokens in the rows [first, end), of a run of tokens that ends at the row `last`. */
typedef struct {
    int64_t first, end, last;
    float *factors;  /* [token][FACTORS][key_dim] */
    float *recalled; /* by the first token. The slabs replace it with what the one at `end` recalls */
} Chunk;

/* Copies a chunk's factors together. Far apart, they would fall in the same sets of the CPU's cache. */
static void gather_factors(const Scan *s, const Head *h, const Chunk *c) {
    const int64_t size = s->key_dim;
    float *to = c->factors;
    for (int64_t row = c->first; row < c->end; row++, to += FACTORS * size) {
        const int64_t next = least(row + 1, c->last);
        const float *k = row_of(h->k, next), *decay = row_of(h->decay, next);
        memcpy(to + KEY * size, row_of(h->k, row), size * sizeof *to);
        memcpy(to + QUERY * size, row_of(h->q, row), size * sizeof *to);
        if (s->by_channel) {
            memcpy(to + DECAY * size, row_of(h->decay, row), size * sizeof *to);
#pragma omp simd
            for (int64_t i = 0; i < size; i++) to[NEXT * size + i] = k[i] * decay[i];
        } else {
#pragma omp simd
            for (int64_t i = 0; i < size; i++) to[NEXT * size + i] = k[i] * *decay;
        }
    }
}

INLINE void copy_slab(float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int64_t rows) {
    for (int64_t i = 0; i < rows; i++, to += to_pitch, from += from_pitch)
        UNROLLED for (int n = 0; n < VECTORS; n++) ((Floats *)to)[n] = ((const Floats *)from)[n];
}

/* Advances one slab through a chunk. Columns do not depend on one another, so each slab can go alone.
 * The pass that writes one token's update also computes what the next token recalls. */
INLINE void advance_slab(const Scan *s, const Head *h, const Chunk *c, int64_t column, const int delta,
                         const int by_channel) {
    const int64_t size = s->key_dim;
    Floats slab[size][VECTORS] __attribute__((aligned(64))), recalled[VECTORS];
    Floats *carried = (Floats *)(c->recalled + column);
    UNROLLED for (int n = 0; n < VECTORS; n++) recalled[n] = delta ? carried[n] : (Floats){0};
    copy_slab((float *)slab, SLAB_COLUMNS, h->state + column, s->value_dim, size);
    const float *factors = c->factors;
    for (int64_t row = c->first; row < c->end; row++, factors += FACTORS * size) {
        const int64_t soon = least(row + TOKENS_AHEAD, c->last), later = least(row + CHUNK, c->last);
        prefetch_floats(row_of(h->v, soon) + column, SLAB_COLUMNS);
        prefetch_floats(row_of(h->out, soon) + column, SLAB_COLUMNS);
        prefetch_floats(row_of(h->k, later) + column, SLAB_COLUMNS);
        prefetch_floats(row_of(h->q, later) + column, SLAB_COLUMNS);
        Floats update[VECTORS], out[VECTORS], decay = spread(*row_of(h->decay, row));
        UNROLLED for (int n = 0; n < VECTORS; n++) {
            update[n] = ((const Floats *)(row_of(h->v, row) + column))[n];
            if (delta) update[n] = (update[n] - recalled[n]) * *row_of(h->beta, row);
            out[n] = recalled[n] = (Floats){0};
        }
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < size; i++) {
            if (by_channel) decay = spread(factors[DECAY * size + i]);
            const Floats key = spread(factors[KEY * size + i]);
            const Floats query = spread(factors[QUERY * size + i]);
            const Floats weight = spread(factors[NEXT * size + i]);
            UNROLLED for (int n = 0; n < VECTORS; n++) {
                const Floats state = fused_lanes(key, update[n], slab[i][n] * decay);
                out[n] = fused_lanes(query, state, out[n]);
                if (delta) recalled[n] = fused_lanes(weight, state, recalled[n]);
                slab[i][n] = state;
            }
        }
        Floats *to = (Floats *)(row_of(h->out, row) + column);
        UNROLLED for (int n = 0; n < VECTORS; n++) to[n] = out[n];
    }
    UNROLLED for (int n = 0; n < VECTORS; n++) carried[n] = recalled[n];
    copy_slab(h->state + column, s->value_dim, (float *)slab, SLAB_COLUMNS, size);
}

/* Advances one head's state through the rows [row, end). */
static void advance(const Scan *s, const Head *h, int64_t row, int64_t end) {
    const int delta = h->beta.data != NULL;
    if (end - row <= FEW_TOKENS || s->value_dim % SLAB_COLUMNS || (s->by_channel && !delta)) {
        float update[s->value_dim] __attribute__((aligned(64)));
        for (; row < end; row++) one_token(s, h, row, update);
        return;
    }
    float recalled[s->value_dim], factors[CHUNK * FACTORS * s->key_dim] __attribute__((aligned(64)));
    if (delta) recall(s, h, row, recalled);
    for (; row < end; row += CHUNK) {
        const Chunk chunk = {row, least(row + CHUNK, end), end - 1, factors, recalled};
        gather_factors(s, h, &chunk);
        for (int64_t column = 0; column < s->value_dim; column += SLAB_COLUMNS) {
            if (s->by_channel) advance_slab(s, h, &chunk, column, 1, 1);
            else if (delta) advance_slab(s, h, &chunk, column, 1, 0);
            else advance_slab(s, h, &chunk, column, 0, 0);
        }
    }
}

/* One head's buffer in one slot. */
typedef struct {
    float *keys, *updates, *decays;
    int32_t *counts;
    int64_t count;
} Buffer;

INLINE int64_t decay_dim(const Scan *s) { return s->by_channel ? s->key_dim : 1; }
INLINE int64_t counts_per_head(const Scan *s) {
    return (s->value_dim + COLUMNS_PER_COUNT - 1) / COLUMNS_PER_COUNT;
}

static Buffer buffer_in(const Scan *s, const Pool *pools, int64_t slot, int64_t head) {
    int32_t *counts = (int32_t *)state_in(pools + SCAN_COUNTS, slot) + head * counts_per_head(s);
    const int64_t key_head = head / (s->heads / s->key_heads);
    return (Buffer){
        state_in(pools + SCAN_KEYS, slot) + key_head * ENTRIES * s->key_dim,
        state_in(pools + SCAN_UPDATES, slot) + head * ENTRIES * s->value_dim,
        state_in(pools + SCAN_DECAYS, slot) + head * ENTRIES * decay_dim(s),
        counts,
        *counts < 0 ? 0 : least(*counts, ENTRIES), /* a slot that was never filled holds anything */
    };
}

static void set_count(const Scan *s, const Buffer *b, int64_t count) {
    for (int64_t i = 0; i < counts_per_head(s); i++) b->counts[i] = count;
}

/* Does `replay` for REPLAY_ROWS rows from row `first`, of a whole slab. They stay in registers. */
INLINE void replay_rows(const Scan *s, const Buffer *b, const float *state, int64_t column, int64_t first,
                        float *to, int64_t pitch) {
    Floats rows[REPLAY_ROWS][VECTORS];
    const float *from = state + first * s->value_dim + column;
    copy_slab((float *)rows, SLAB_COLUMNS, from, s->value_dim, REPLAY_ROWS);
    for (int64_t entry = 0; entry < b->count; entry++) {
        const Floats *update = (const Floats *)(b->updates + entry * s->value_dim + column);
        UNROLLED for (int i = 0; i < REPLAY_ROWS; i++) {
            const Floats key = spread(b->keys[entry * s->key_dim + first + i]);
            const float decay = b->decays[entry * decay_dim(s) + (first + i) * s->by_channel];
            UNROLLED for (int n = 0; n < VECTORS; n++) rows[i][n] = fused_lanes(key, update[n], rows[i][n] * decay);
        }
    }
    copy_slab(to + first * pitch, pitch, (float *)rows, SLAB_COLUMNS, REPLAY_ROWS);
}

/* Applies the buffer's entries to `width` columns of the state, from `column`, which are at most a
 * slab. The result's rows go to `to`, `pitch` floats apart. That may be where they came from. */
static void replay(const Scan *s, const Buffer *b, const float *state, int64_t column, int64_t width,
                   float *to, int64_t pitch) {
    int64_t i = 0;
    for (; width == SLAB_COLUMNS && i + REPLAY_ROWS <= s->key_dim; i += REPLAY_ROWS)
        replay_rows(s, b, state, column, i, to, pitch);
    for (; i < s->key_dim; i++) {
        float *row = memmove(to + i * pitch, state + i * s->value_dim + column, width * sizeof *to);
        for (int64_t entry = 0; entry < b->count; entry++) {
            const float *update = b->updates + entry * s->value_dim + column;
            const float key = b->keys[entry * s->key_dim + i];
            const float decay = b->decays[entry * decay_dim(s) + i * s->by_channel];
            for (int64_t j = 0; j < width; j++) row[j] = fused(key, update[j], row[j] * decay);
        }
    }
}

static void flush(const Scan *s, const Buffer *b, float *state) {
    for (int64_t column = 0; b->count && column < s->value_dim; column += SLAB_COLUMNS)
        replay(s, b, state, column, least(SLAB_COLUMNS, s->value_dim - column), state + column, s->value_dim);
    set_count(s, b, 0);
}

/* Adds the token in `row` to the buffer. The true state exists only a slab at a time, in the cache. */
static void buffer_token(const Scan *s, const Head *h, const Buffer *b, int64_t row, int owns_keys) {
    float slab[s->key_dim * SLAB_COLUMNS] __attribute__((aligned(64)));
    for (int64_t column = 0; column < s->value_dim; column += SLAB_COLUMNS) {
        Scan narrow = *s;
        const int64_t width = narrow.value_dim = least(SLAB_COLUMNS, s->value_dim - column);
        replay(s, b, h->state, column, width, slab, width);
        const Head part = {
            slab, h->q, h->k, from_column(h->v, column), h->decay, h->beta, from_column(h->out, column),
        };
        one_token(&narrow, &part, row, b->updates + b->count * s->value_dim + column);
    }
    if (owns_keys) memcpy(b->keys + b->count * s->key_dim, row_of(h->k, row), s->key_dim * sizeof(float));
    memcpy(b->decays + b->count * decay_dim(s), row_of(h->decay, row), decay_dim(s) * sizeof(float));
    set_count(s, b, b->count + 1);
}

/* Returns whether the span's token went into the buffer. If not, it has flushed the buffer, and
 * emptied those of the slots that the span's state is about to be copied to. */
static int buffer_or_flush(const Scan *s, const Step *step, const Span *span, const Pool *pools,
                           const Head *h, int64_t head) {
    const Buffer b = buffer_in(s, pools, span->slot, head);
    const int is_decode = span->tokens == 1 && span->end_stop - span->first_stop == 1;
    if (is_decode && (span->start + 1) % PERIOD && b.count < ENTRIES) {
        buffer_token(s, h, &b, span->row, head % (s->heads / s->key_heads) == 0);
        return 1;
    }
    flush(s, &b, h->state);
    for (int64_t at = span->first_stop; at < span->end_stop; at++) {
        const Buffer target = buffer_in(s, pools, step->stops[at].slot, head);
        set_count(s, &target, 0);
    }
    return 0;
}

typedef struct {
    const Scan *scan;
    const Step *step;
    const Pool *pools;
    Rows q, k, v, decay, beta, out;
} ScanCall;

/* Takes one head through one span. */
static void scan_head(const void *context, int64_t index, int thread) {
    const ScanCall *c = context;
    const Scan *s = c->scan;
    const Span *span = c->step->spans + index / s->heads;
    const int64_t head = index % s->heads, keys = head / (s->heads / s->key_heads) * s->key_dim;
    const int64_t size = s->key_dim * s->value_dim;
    const Head h = {
        state_in(c->pools, span->slot) + head * size,
        from_column(c->q, keys),
        from_column(c->k, keys),
        from_column(c->v, head * s->value_dim),
        from_column(c->decay, head * (s->by_channel ? s->key_dim : 1)),
        c->beta.data ? from_column(c->beta, head) : c->beta,
        from_column(c->out, head * s->value_dim),
    };
    const unsigned mode = flush_denormals();
    const int is_buffered = c->pools[SCAN_KEYS].data && buffer_or_flush(s, c->step, span, c->pools, &h, head);
    for (int64_t at = span->first_stop, done = 0; !is_buffered && at < span->end_stop; at++) {
        const Stop stop = c->step->stops[at];
        advance(s, &h, span->row + done, span->row + stop.tokens);
        if (stop.slot != span->slot)
            memcpy(state_in(c->pools, stop.slot) + head * size, h.state, size * sizeof(float));
        done = stop.tokens;
    }
    restore_denormals(mode);
}

void wt_scan(const Scan *s, const Step *step, const Pool *pools, Rows q, Rows k, Rows v,
             Rows decay, Rows beta, Rows out) {
    const ScanCall call = {s, step, pools, q, k, v, decay, beta, out};
    const int shared = step->rows * s->heads * s->key_dim * s->value_dim > SHARED_WORK;
    parallel_in_shares(step->count * s->heads, shared, scan_head, &call);
}

typedef struct {
    const Scan *scan;
    const Pool *pools;
    const int64_t *slots;
} FlushCall;

static void flush_head(const void *context, int64_t index, int thread) {
    const FlushCall *c = context;
    const Scan *s = c->scan;
    const int64_t slot = c->slots[index / s->heads], head = index % s->heads;
    const Buffer b = buffer_in(s, c->pools, slot, head);
    const unsigned mode = flush_denormals();
    flush(s, &b, state_in(c->pools, slot) + head * s->key_dim * s->value_dim);
    restore_denormals(mode);
}

void wt_flush_scan(const Scan *s, const Pool *pools, const int64_t *slots, int64_t count) {
    const FlushCall call = {s, pools, slots};
    const int shared = count * s->heads * s->key_dim * s->value_dim > SHARED_WORK;
    parallel_in_shares(count * s->heads, shared, flush_head, &call);
}
