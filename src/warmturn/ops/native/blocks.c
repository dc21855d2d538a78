/* Runs whole residual blocks, so that a step needs no Python between them. ops/blocks.py says what
 * they compute. */
#include "linear.h"
#include "mixing.h"
#include "vector.h"

int wt_linear(const Matrix *, const void *, void *, int64_t, int, const int64_t *);

/* Below this many elements, another thread costs more than it saves. */
#define SHARED_WORK 8192
#define PRAGMA(text) _Pragma(#text)
#define EACH_ROW(width) \
    PRAGMA(omp parallel for if (rows > 1 && rows * (width) > SHARED_WORK)) \
    for (int64_t row = 0; row < rows; row++)

/* The kinds of block: an MLP (feed-forward), attention, and a gated delta net. */
enum { FEED, ATTEND, DELTA };

/* `_Block` in blocks.py has the same fields in the same order. It calls `rate` and `step_bias`
 * `decay_rate` and `dt_bias`. The fields that a kind of block does not use are zero. */
typedef struct {
    int64_t kind;
    double epsilon;
    const float *norm;
    const Matrix *in, *out;

    Attention attention;
    const float *q_norm, *k_norm;
    int64_t gated;

    const Matrix *gates;
    Conv conv;
    Scan scan;
    const float *rate, *step_bias, *out_norm;
} Block;

/* The buffers for a step's activations, which every block reuses. */
typedef struct {
    const Step *step;
    Rows normed, projected, mixed, inner, gates;
    Rows turns; /* each token's rotary cosines, then its sines */
} Work;

/* The middle of an MLP block: SwiGLU. */
static void feed(const Block *b, const Work *w) {
    const int64_t rows = w->step->rows, size = b->out->inputs;
    EACH_ROW(size) {
        const float *gate = row_of(w->projected, row);
        float *out = row_of(w->mixed, row);
#pragma omp simd
        for (int64_t i = 0; i < size; i++) out[i] = silu(gate[i]) * gate[size + i];
    }
}

/* The middle of an attention block: the norms and rotary embedding of q and k, attention, and the
 * output gate if there is one. */
static int attend(const Block *b, const Work *w, const Pool *pools) {
    const Attention *a = &b->attention;
    const int64_t rows = w->step->rows, half = w->turns.stride / 2, size = a->heads * a->dim;
    const Rows k = from_column(w->projected, size), v = from_column(k, a->kv_heads * a->dim);
    EACH_ROW(size) {
        const float *cosines = row_of(w->turns, row), *sines = cosines + half;
        for (int64_t head = 0; head < a->heads + a->kv_heads; head++) {
            float *x = row_of(w->projected, row) + head * a->dim;
            const float *norm = head < a->heads ? b->q_norm : b->k_norm;
            if (norm) rms_norm(x, x, norm, a->dim, b->epsilon);
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                const float first = x[i], second = x[half + i];
                x[i] = first * cosines[i] - second * sines[i];
                x[half + i] = second * cosines[i] + first * sines[i];
            }
        }
    }
    const int error = wt_attention(a, w->step, pools, w->projected, k, v, w->mixed);
    if (error || !b->gated) return error;
    EACH_ROW(size) {
        const float *gate = row_of(v, row) + a->kv_heads * a->dim;
        float *out = row_of(w->mixed, row);
#pragma omp simd
        for (int64_t i = 0; i < size; i++) out[i] *= sigmoid(gate[i]);
    }
    return 0;
}

/* The part of a delta block that updates state: the convolution and the scan. It replaces the logits
 * in `gates` with beta and the decay. */
static void recur(const Block *b, const Step *step, const Pool *pools, Rows qkv, Rows gates,
                  Rows inner, Rows out) {
    const Scan *s = &b->scan;
    const int64_t rows = step->rows, keys = s->key_heads * s->key_dim;
    wt_conv(&b->conv, step, pools, qkv, inner);
    EACH_ROW(b->conv.channels) {
        float *x = row_of(inner, row), *beta = row_of(gates, row), *decay = beta + s->heads;
#pragma omp simd
        for (int64_t i = 0; i < b->conv.channels; i++) x[i] = silu(x[i]);
        for (int64_t at = 0; at < 2 * keys; at += s->key_dim) {
            const float length = sum_of_squares(x + at, s->key_dim) + 1e-6f;
            const float scale = 1 / sqrtf(at < keys ? length * s->key_dim : length);
            for (int64_t i = 0; i < s->key_dim; i++) x[at + i] *= scale;
        }
        for (int64_t head = 0; head < s->heads; head++) {
            const float logit = decay[head] + b->step_bias[head];
            decay[head] = expf(b->rate[head] * (logit > 20 ? logit : log1pf(expf(logit))));
            beta[head] = sigmoid(beta[head]);
        }
    }
    wt_scan(s, step, pools + 1, inner, from_column(inner, keys), from_column(inner, 2 * keys),
            from_column(gates, s->heads), gates, out);
}

/* The middle of a delta block. If `*kept` is not NULL, it saves there the inputs that `wt_recur`
 * needs, and moves the pointer past them. */
static int delta(const Block *b, const Work *w, const Pool *pools, float **kept) {
    const int64_t rows = w->step->rows, channels = b->conv.channels, dim = b->scan.value_dim;
    const Rows gates = {w->gates.data, b->gates->outputs}, inner = {w->inner.data, channels};
    const int error = wt_linear(b->gates, w->normed.data, gates.data, rows, DTYPE_F32, NULL);
    if (error) return error;
    for (int64_t row = 0; *kept && row < rows; row++, *kept += channels + gates.stride) {
        memcpy(*kept, row_of(w->projected, row), channels * sizeof(float));
        memcpy(*kept + channels, row_of(gates, row), gates.stride * sizeof(float));
    }
    recur(b, w->step, pools, w->projected, gates, inner, w->mixed);
    EACH_ROW(w->mixed.stride) {
        const float *gate = row_of(w->projected, row) + channels;
        float *out = row_of(w->mixed, row);
        for (int64_t at = 0; at < w->mixed.stride; at += dim)
            rms_norm(out + at, out + at, b->out_norm, dim, b->epsilon);
#pragma omp simd
        for (int64_t i = 0; i < w->mixed.stride; i++) out[i] *= silu(gate[i]);
    }
    return 0;
}

static int run_block(const Block *b, Work *w, const Pool *pools, Rows hidden, float **kept) {
    const int64_t rows = w->step->rows, width = b->in->inputs;
    w->projected.stride = b->in->outputs, w->mixed.stride = b->out->inputs;
    EACH_ROW(width) rms_norm(row_of(hidden, row), row_of(w->normed, row), b->norm, width, b->epsilon);
    int error = wt_linear(b->in, w->normed.data, w->projected.data, rows, DTYPE_F32, NULL);
    if (error) return error;
    if (b->kind == FEED) feed(b, w);
    else if ((error = b->kind == ATTEND ? attend(b, w, pools) : delta(b, w, pools, kept))) return error;
    if ((error = wt_linear(b->out, w->mixed.data, w->normed.data, rows, DTYPE_F32, NULL))) return error;
    EACH_ROW(width) {
        float *restrict sum = row_of(hidden, row);
        for (int64_t i = 0; i < width; i++) sum[i] += row_of(w->normed, row)[i];
    }
    return 0;
}

/* Runs the blocks in order, adding each one's output to `hidden`. `pools` has two entries for each
 * block. If `kept` is not NULL, each delta block appends to it the rows that `wt_recur` takes.
 * Returns 0 or NO_MEMORY. */
int wt_blocks(const Block *blocks, int64_t count, const Pool *pools, const Step *step, Rows hidden,
              Rows turns, float *kept) {
    int64_t widths[5] = {blocks->in->inputs}, floats = 0;
    for (const Block *b = blocks; b < blocks + count; b++) {
        const int64_t own[] = {0, b->in->outputs, b->out->inputs, b->conv.channels, 2 * b->scan.heads};
        for (int i = 0; i < 5; i++) widths[i] = greatest(widths[i], own[i]);
    }
    for (int i = 0; i < 5; i++) floats += round_up(widths[i] * step->rows, 16);
    float *memory = new_floats(floats), *next = memory;
    if (!memory) return NO_MEMORY;
    Work w = {.step = step, .turns = turns};
    Rows *buffers[] = {&w.normed, &w.projected, &w.mixed, &w.inner, &w.gates};
    for (int i = 0; i < 5; next += round_up(widths[i++] * step->rows, 16))
        *buffers[i] = (Rows){next, widths[i]};
    int error = 0;
    for (int64_t i = 0; i < count && !error; i++)
        error = run_block(blocks + i, &w, pools + 2 * i, hidden, &kept);
    free(memory);
    return error;
}

/* Redoes a delta block's update of its state, from rows that `wt_blocks` kept. It overwrites those
 * rows. Speculation uses this to advance the state by the accepted draft tokens only. */
int wt_recur(const Block *b, const Pool *pools, const Step *step, Rows kept) {
    const int64_t channels = b->conv.channels, width = channels + b->out->inputs;
    const Rows inner = {new_floats(step->rows * width), width};
    if (!inner.data) return NO_MEMORY;
    recur(b, step, pools, kept, from_column(kept, channels), inner, from_column(inner, channels));
    free(inner.data);
    return 0;
}
