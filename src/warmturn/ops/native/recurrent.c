/* The causal convolution and the linear scan. */
#include "mixing.h"
#include "vector.h"

/* The convolution divides its channels among threads in parts of this size. */
#define CHANNELS 512
/* A slab of the state stays in the L1 cache for this many tokens. See `one_slab`. */
#define CHUNK 32
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 16384

/* Returns a span's input at index `token`. A negative index is an earlier input, from its state. */
INLINE const float *input_at(const Conv *c, const Span *span, const Pool *states, Rows x,
                             int64_t token) {
    if (token >= 0) return row_of(x, span->row + token);
    return state_in(states, span->slot) + (token + c->width - 1) * c->channels;
}

void wt_conv(const Conv *c, const Step *step, const Pool *states, Rows x, Rows out) {
    const int64_t history = c->width - 1, parts = divide_up(c->channels, CHANNELS);
#pragma omp parallel for if (step->rows * c->channels * c->width > SHARED_WORK)
    for (int64_t part = 0; part < parts; part++) {
        const int64_t first = part * CHANNELS, size = least(CHANNELS, c->channels - first);
        for (const Span *span = step->spans; span < step->spans + step->count; span++) {
            for (int64_t token = 0; token < span->tokens; token++) {
                float *restrict sums = row_of(out, span->row + token) + first;
                for (int64_t i = 0; i < size; i++) sums[i] = c->bias ? c->bias[first + i] : 0;
                for (int64_t tap = 0; tap < c->width; tap++) {
                    const float *in = input_at(c, span, states, x, token + tap - history) + first;
                    const float *weights = c->taps + tap * c->channels + first;
                    for (int64_t i = 0; i < size; i++) sums[i] += in[i] * weights[i];
                }
            }
            for (int64_t at = span->first_stop; at < span->end_stop; at++) {
                const Stop stop = step->stops[at];
                for (int64_t old = 0; old < history; old++)
                    memcpy(state_in(states, stop.slot) + old * c->channels + first,
                           input_at(c, span, states, x, stop.tokens + old - history) + first,
                           size * sizeof(float));
            }
        }
    }
}

/* One head's state and activations. */
typedef struct {
    float *state;
    Rows q, k, v, decay, beta, out;
} Head;

/* Advances one head's state by the token in `row`, and writes that token's output. */
static void one_token(const Scan *s, const Head *h, int64_t row) {
    const int64_t size = s->value_dim, by_channel = s->by_channel;
    const float *q = row_of(h->q, row), *k = row_of(h->k, row), *v = row_of(h->v, row);
    const float *decay = row_of(h->decay, row);
    float update[size], *restrict out = row_of(h->out, row);
    for (int64_t j = 0; j < size; j++) update[j] = v[j], out[j] = 0;
    if (h->beta.data) {
        for (int64_t i = 0; i < s->key_dim; i++) {
            const float *old = h->state + i * size, weight = k[i] * decay[i * by_channel];
#pragma omp simd
            for (int64_t j = 0; j < size; j++) update[j] -= weight * old[j];
        }
        for (int64_t j = 0; j < size; j++) update[j] *= *row_of(h->beta, row);
    }
    for (int64_t i = 0; i < s->key_dim; i++) {
        float *state = h->state + i * size;
        const float kept = decay[i * by_channel], key = k[i], query = q[i];
#pragma omp simd
        for (int64_t j = 0; j < size; j++) {
            state[j] = state[j] * kept + key * update[j];
            out[j] += query * state[j];
        }
    }
}

/* Advances a slab of one head's state (PAIR columns) through the rows [first, end). Columns do not
 * depend on one another, so each slab can go alone. The pass that writes one token's update also
 * computes k @ S for the next token, in `recalled`. */
static void one_slab(const Scan *s, const Head *h, int64_t column, int64_t first, int64_t end) {
    const int64_t size = s->key_dim;
    Floats slab[size][2] __attribute__((aligned(64))), recalled[2] = {{0}};
    for (int64_t i = 0; i < size; i++) {
        memcpy(slab[i], h->state + i * s->value_dim + column, sizeof *slab);
        for (int n = 0; n < 2; n++) recalled[n] += row_of(h->k, first)[i] * slab[i][n];
    }
    for (int64_t row = first; row < end; row++) {
        const float *q = row_of(h->q, row), *k = row_of(h->k, row), decay = *row_of(h->decay, row);
        const float *next = row_of(h->k, least(row + 1, end - 1));
        Floats update[2], out[2] = {{0}};
        for (int n = 0; n < 2; n++) {
            update[n] = ((const Floats *)(row_of(h->v, row) + column))[n];
            if (h->beta.data) update[n] = (update[n] - recalled[n] * decay) * *row_of(h->beta, row);
            recalled[n] = (Floats){0};
        }
#pragma GCC unroll 2
        for (int64_t i = 0; i < size; i++)
            for (int n = 0; n < 2; n++) {
                const Floats state = slab[i][n] * decay + k[i] * update[n];
                out[n] += q[i] * state;
                recalled[n] += next[i] * state;
                slab[i][n] = state;
            }
        memcpy(row_of(h->out, row) + column, out, sizeof out);
    }
    for (int64_t i = 0; i < size; i++)
        memcpy(h->state + i * s->value_dim + column, slab[i], sizeof *slab);
}

/* Advances one head's state through the rows [row, end). */
static void advance(const Scan *s, const Head *h, int64_t row, int64_t end) {
    if (end - row == 1 || s->by_channel || s->value_dim % PAIR) {
        for (; row < end; row++) one_token(s, h, row);
        return;
    }
    for (; row < end; row += CHUNK)
        for (int64_t column = 0; column < s->value_dim; column += PAIR)
            one_slab(s, h, column, row, least(row + CHUNK, end));
}

void wt_scan(const Scan *s, const Step *step, const Pool *states, Rows q, Rows k, Rows v,
             Rows decay, Rows beta, Rows out) {
    const int64_t size = s->key_dim * s->value_dim, group = s->heads / s->key_heads;
#pragma omp parallel if (step->rows * s->heads * size > SHARED_WORK)
    {
        const unsigned mode = flush_denormals();
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < step->count * s->heads; task++) {
            const Span *span = step->spans + task / s->heads;
            const int64_t head = task % s->heads, keys = head / group * s->key_dim;
            const Head h = {
                state_in(states, span->slot) + head * size,
                from_column(q, keys),
                from_column(k, keys),
                from_column(v, head * s->value_dim),
                from_column(decay, head * (s->by_channel ? s->key_dim : 1)),
                beta.data ? from_column(beta, head) : beta,
                from_column(out, head * s->value_dim),
            };
            for (int64_t at = span->first_stop, done = 0; at < span->end_stop; at++) {
                const Stop stop = step->stops[at];
                advance(s, &h, span->row + done, span->row + stop.tokens);
                if (stop.slot != span->slot)
                    memcpy(state_in(states, stop.slot) + head * size, h.state, size * sizeof(float));
                done = stop.tokens;
            }
        }
        restore_denormals(mode);
    }
}
