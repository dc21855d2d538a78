/* The causal convolution and the linear scan. Both go token by token, with the same operations in the
 * same order on every path. So where a sequence is cut into spans changes no output and no state. */
#include "mixing.h"
#include "threads.h"
#include "vector.h"

/* The convolution divides its channels among threads in parts of this size. */
#define CHANNELS 512
/* A slab of the state stays in the L1 cache for this many tokens. See `advance_slab`. */
#ifndef CHUNK
#define CHUNK 32
#endif
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 65536

typedef struct {
    const Conv *conv;
    const Step *step;
    const Pool *states;
    Rows x, out;
} ConvCall;

/* Returns a span's input at index `token`. A negative index is an earlier input, from its state. */
INLINE const float *input_at(const ConvCall *call, const Span *span, int64_t token) {
    if (token >= 0) return row_of(call->x, span->row + token);
    return state_in(call->states, span->slot) + (token + call->conv->width - 1) * call->conv->channels;
}

/* Writes one token's output in the channels [first, end). */
INLINE void convolve_token(const ConvCall *call, const Span *span, int64_t token, int64_t first, int64_t end) {
    const Conv c = *call->conv;
    const float *inputs[c.width];
    for (int64_t tap = 0; tap < c.width; tap++) inputs[tap] = input_at(call, span, token + tap + 1 - c.width);
    float *out = row_of(call->out, span->row + token);
    int64_t i = first;
    for (; i + LANES <= end; i += LANES) {
        Floats sum = c.bias ? *(const Floats *)(c.bias + i) : (Floats){0};
        for (int64_t tap = 0; tap < c.width; tap++)
            sum = fused_lanes(*(const Floats *)(inputs[tap] + i), *(const Floats *)(c.taps + tap * c.channels + i), sum);
        *(Floats *)(out + i) = sum;
    }
    for (; i < end; i++) {
        float sum = c.bias ? c.bias[i] : 0;
        for (int64_t tap = 0; tap < c.width; tap++) sum = fused(inputs[tap][i], c.taps[tap * c.channels + i], sum);
        out[i] = sum;
    }
}

static void convolve_part(const void *context, int64_t part, int thread) {
    const ConvCall *call = context;
    const Step *step = call->step;
    const int64_t channels = call->conv->channels, history = call->conv->width - 1;
    const int64_t first = part * CHANNELS, size = least(CHANNELS, channels - first);
    for (const Span *span = step->spans; span < step->spans + step->count; span++) {
        for (int64_t token = 0; token < span->tokens; token++) convolve_token(call, span, token, first, first + size);
        for (int64_t at = span->first_stop; at < span->end_stop; at++) {
            const Stop stop = step->stops[at];
            for (int64_t old = 0; old < history; old++)
                memcpy(state_in(call->states, stop.slot) + old * channels + first,
                       input_at(call, span, stop.tokens + old - history) + first, size * sizeof(float));
        }
    }
}

void wt_conv(const Conv *c, const Step *step, const Pool *states, Rows x, Rows out) {
    const ConvCall call = {c, step, states, x, out};
    const int shared = step->rows * c->channels * c->width > SHARED_WORK / 4;
    parallel_for(divide_up(c->channels, CHANNELS), shared, convolve_part, &call);
}

/* One head's state and activations. With S as the state, and sums over its rows i in order, a token does:
 *
 *     recalled = the sum of (k[i] * decay[i]) * S[i]
 *     update   = beta * (v - recalled), or v without the delta rule
 *     S[i]     = k[i] * update + S[i] * decay[i]
 *     out      = the sum of q[i] * S[i]
 */
typedef struct {
    float *state;
    Rows q, k, v, decay, beta, out;
} Head;

/* Computes `recalled` for the token in `row`. It reads the state in the order in which it is stored. */
static void recall(const Scan *s, const Head *h, int64_t row, float *restrict recalled) {
    const int64_t size = s->value_dim;
    const float *k = row_of(h->k, row), *decay = row_of(h->decay, row);
    memset(recalled, 0, size * sizeof *recalled);
    for (int64_t i = 0; i < s->key_dim; i++) {
        const float *state = h->state + i * size, weight = k[i] * decay[i * s->by_channel];
#pragma omp simd
        for (int64_t j = 0; j < size; j++) recalled[j] = fused(weight, state[j], recalled[j]);
    }
}

/* Advances one head's state by the token in `row`, and writes that token's output. */
static void one_token(const Scan *s, const Head *h, int64_t row) {
    const int64_t size = s->value_dim;
    const float *q = row_of(h->q, row), *k = row_of(h->k, row), *v = row_of(h->v, row);
    const float *decay = row_of(h->decay, row);
    float update[size], *restrict out = row_of(h->out, row);
    if (h->beta.data) {
        recall(s, h, row, update);
        for (int64_t j = 0; j < size; j++) update[j] = (v[j] - update[j]) * *row_of(h->beta, row);
    } else {
        memcpy(update, v, sizeof update);
    }
    memset(out, 0, size * sizeof *out);
    for (int64_t i = 0; i < s->key_dim; i++) {
        float *state = h->state + i * size;
        const float kept = decay[i * s->by_channel], key = k[i], query = q[i];
#pragma omp simd
        for (int64_t j = 0; j < size; j++) {
            state[j] = fused(key, update[j], state[j] * kept);
            out[j] = fused(query, state[j], out[j]);
        }
    }
}

/* What a token multiplies the state's rows by. Each is `key_dim` floats long. NEXT is the weight by
 * which the next token recalls. */
enum { KEY, QUERY, NEXT, DECAY, FACTORS };

INLINE void advance_slab(const Scan *s, const Head *h, int64_t column, int64_t first, int64_t end,
                         const float *factors, float *carried, const int delta, const int by_channel) {
    const int64_t size = s->key_dim;
    Floats slab[size][2] __attribute__((aligned(64)));
    Floats recalled[2] = {((Floats *)carried)[0], ((Floats *)carried)[1]};
    for (int64_t i = 0; i < size; i++)
        for (int n = 0; n < 2; n++) slab[i][n] = ((Floats *)(h->state + i * s->value_dim + column))[n];
    for (int64_t row = first; row < end; row++, factors += FACTORS * size) {
        const float *k = factors + KEY * size, *q = factors + QUERY * size, *next = factors + NEXT * size;
        Floats update[2], out[2] = {{0}}, decay = spread(*row_of(h->decay, row));
        for (int n = 0; n < 2; n++) {
            update[n] = ((const Floats *)(row_of(h->v, row) + column))[n];
            if (delta) update[n] = (update[n] - recalled[n]) * *row_of(h->beta, row);
            recalled[n] = (Floats){0};
        }
#pragma GCC unroll 2
        for (int64_t i = 0; i < size; i++) {
            if (by_channel) decay = spread(factors[DECAY * size + i]);
            const Floats key = spread(k[i]), query = spread(q[i]), weight = spread(next[i]);
            for (int n = 0; n < 2; n++) {
                const Floats state = fused_lanes(key, update[n], slab[i][n] * decay);
                out[n] = fused_lanes(query, state, out[n]);
                if (delta) recalled[n] = fused_lanes(weight, state, recalled[n]);
                slab[i][n] = state;
            }
        }
        for (int n = 0; n < 2; n++) ((Floats *)(row_of(h->out, row) + column))[n] = out[n];
    }
    for (int n = 0; n < 2; n++) ((Floats *)carried)[n] = recalled[n];
    for (int64_t i = 0; i < size; i++)
        for (int n = 0; n < 2; n++) ((Floats *)(h->state + i * s->value_dim + column))[n] = slab[i][n];
}

/* Advances one head's state through the rows [row, end). */
static void advance(const Scan *s, const Head *h, int64_t row, int64_t end) {
    if (end - row <= 1 || s->value_dim % PAIR) {
        for (; row < end; row++) one_token(s, h, row);
        return;
    }
    const int64_t size = s->key_dim;
    float recalled[s->value_dim], factors[CHUNK][FACTORS][size];
    recall(s, h, row, recalled);
    for (; row < end; row += CHUNK) {
        const int64_t stop = least(row + CHUNK, end);
        for (int64_t at = row; at < stop; at++) {
            float(*to)[size] = factors[at - row];
            const float *k = row_of(h->k, least(at + 1, end - 1)), *decay = row_of(h->decay, least(at + 1, end - 1));
            memcpy(to[KEY], row_of(h->k, at), sizeof *to);
            memcpy(to[QUERY], row_of(h->q, at), sizeof *to);
            if (s->by_channel) {
                memcpy(to[DECAY], row_of(h->decay, at), sizeof *to);
                for (int64_t i = 0; i < size; i++) to[NEXT][i] = k[i] * decay[i];
            } else {
                for (int64_t i = 0; i < size; i++) to[NEXT][i] = k[i] * *decay;
            }
        }
        for (int64_t column = 0; column < s->value_dim; column += PAIR) {
            if (s->by_channel) advance_slab(s, h, column, row, stop, **factors, recalled + column, h->beta.data != NULL, 1);
            else if (h->beta.data) advance_slab(s, h, column, row, stop, **factors, recalled + column, 1, 0);
            else advance_slab(s, h, column, row, stop, **factors, recalled + column, 0, 0);
        }
    }
}

typedef struct {
    const Scan *scan;
    const Step *step;
    const Pool *states;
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
        state_in(c->states, span->slot) + head * size,
        from_column(c->q, keys),
        from_column(c->k, keys),
        from_column(c->v, head * s->value_dim),
        from_column(c->decay, head * (s->by_channel ? s->key_dim : 1)),
        c->beta.data ? from_column(c->beta, head) : c->beta,
        from_column(c->out, head * s->value_dim),
    };
    const unsigned mode = flush_denormals();
    for (int64_t at = span->first_stop, done = 0; at < span->end_stop; at++) {
        const Stop stop = c->step->stops[at];
        advance(s, &h, span->row + done, span->row + stop.tokens);
        if (stop.slot != span->slot)
            memcpy(state_in(c->states, stop.slot) + head * size, h.state, size * sizeof(float));
        done = stop.tokens;
    }
    restore_denormals(mode);
}

void wt_scan(const Scan *s, const Step *step, const Pool *states, Rows q, Rows k, Rows v,
             Rows decay, Rows beta, Rows out) {
    const ScanCall call = {s, step, states, q, k, v, decay, beta, out};
    const int shared = step->rows * s->heads * s->key_dim * s->value_dim > SHARED_WORK;
    parallel_for(step->count * s->heads, shared, scan_head, &call);
}
