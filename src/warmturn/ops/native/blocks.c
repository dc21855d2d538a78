/* Runs whole residual blocks, so that a step needs no Python between them. ops/blocks.py says what
 * they compute. */
#include "blocks.h"

#include "experts.h"
#include "linear.h"
#include "mixing.h"
#include "threads.h"
#include "vector.h"

/* A thread takes about this many elements at a time. */
#define JOB_ELEMENTS 16384
/* The cosine and the sine of one angle take about as long as this many elements. */
#define ANGLE_ELEMENTS 32

enum { MLP, ATTENTION, DELTA, EXPERTS };

/* `_Block` in blocks.py has the same fields in the same order. The fields that a kind of block does
 * not use are zero. */
typedef struct {
    int64_t kind;
    double epsilon;
    const float *norm;
    const Matrix *in, *out;
    const Matrix *gates; /* a delta net's gates, or the experts' router */

    Attention attention;
    const float *q_norm, *k_norm;
    int64_t norm_spans_heads, gated, slices;

    Conv conv;
    Scan scan;
    const float *decay_rate, *dt_bias, *out_norm;

    Routing routing;
    const Matrix *shared_in, *shared_out;

    const float *embedding_norm; /* only a block with a `Join` has this */
    int64_t norms_residual;
} Block;

/* `_Decoder` in blocks.py has the same fields in the same order. */
struct Decoder {
    const Block *blocks;
    int64_t count;
    /* These three are set for each call, from `Overrides` in ops/batch.py. Pointers may be NULL. */
    const float *positions, *added;
    int64_t added_layers;
    const float *norm, *frequencies;
    int64_t frequency_count;
    double rotary_scale;
    const int64_t *taps;
    int64_t tap_count, pools_per_block;
};

/* A block, and the activations of the step that it runs. Every block reuses the same buffers. */
typedef struct {
    const Block *block;
    const Step *step;
    const Pool *pools;
    int64_t rows;
    Rows hidden, turns; /* `turns` has each token's rotary cosines, then its sines */
    Rows normed, projected, mixed, convolved, gates;
    Choices by_token, by_expert;
    const Decoder *decoder;
    Rows embedded, tapped;
} Work;

typedef void (*RowFunction)(const Work *work, int64_t row);

typedef struct {
    const Work *work;
    RowFunction function;
    int64_t rows, rows_per_job;
} RowJobs;

static void row_job(const void *context, int64_t job, int thread) {
    const RowJobs *jobs = context;
    const int64_t first = job * jobs->rows_per_job, end = least(jobs->rows, first + jobs->rows_per_job);
    for (int64_t row = first; row < end; row++) jobs->function(jobs->work, row);
}

/* Calls `function` for each of some rows, whose `width` says how much work one is. */
static void each_row(const Work *w, int64_t rows, int64_t width, RowFunction function) {
    const RowJobs jobs = {w, function, rows, divide_up(JOB_ELEMENTS, width)};
    parallel_for(divide_up(rows, jobs.rows_per_job), 1, row_job, &jobs);
}

static int project(const Work *w, const Matrix *matrix, Rows x, Rows *out) {
    out->stride = matrix->outputs;
    return multiply((Product){matrix, x.data, out->data, w->rows, DTYPE_F32});
}

/* Returns the product that adds the projection of `mixed` to the hidden states. */
static Product output_product(const Work *w, const Matrix *matrix) {
    return (Product){matrix, w->mixed.data, w->hidden.data, w->rows, DTYPE_F32, .adds = 1};
}

static void norm_row(const Work *w, int64_t row) {
    const Block *b = w->block;
    rms_norm(row_of(w->hidden, row), row_of(w->normed, row), b->norm, w->normed.stride, b->epsilon);
}

/* Takes the place of `norm_row` in a block with a `Join`. */
static void join_row(const Work *w, int64_t row) {
    const Block *b = w->block;
    const int64_t width = w->hidden.stride;
    float *hidden = row_of(w->hidden, row), *normed = row_of(w->normed, row);
    rms_norm(row_of(w->embedded, row), normed, b->embedding_norm, width, b->epsilon);
    rms_norm(hidden, normed + width, b->norm, width, b->epsilon);
    if (b->norms_residual) memcpy(hidden, normed + width, width * sizeof(float));
}

static void swiglu_row(const Work *w, int64_t row) {
    const int64_t size = w->mixed.stride;
    const float *gate = row_of(w->projected, row);
    float *out = row_of(w->mixed, row);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) out[i] = silu(gate[i]) * gate[size + i];
}

/* Fills `mixed` with the activations of an MLP, or of the experts, whose first product is `in`. */
static int activate(Work *w, Product in) {
    const int error = multiply(in);
    w->projected.stride = in.matrix->outputs;
    w->mixed.stride = in.matrix->outputs / 2;
    if (!error) each_row(w, in.rows, w->mixed.stride, swiglu_row);
    return error;
}

/* Adds an MLP's output to the hidden states. `factors` is NULL, or scales each token's. */
static int run_mlp(Work *w, const Matrix *in, const Matrix *out, const float *factors) {
    const int error = activate(w, (Product){in, w->normed.data, w->projected.data, w->rows, DTYPE_F32});
    Product product = output_product(w, out);
    product.factors = factors;
    return error ? error : multiply(product);
}

static void route_row(const Work *w, int64_t row) {
    choose_experts(&w->block->routing, w->gates, row, w->by_token);
}

static int run_experts(Work *w) {
    const Block *b = w->block;
    const int64_t pairs = w->rows * b->routing.top_k, experts = b->routing.experts;
    const Choices chosen = w->by_expert;
    int error = project(w, b->gates, w->normed, &w->gates);
    if (error) return error;
    each_row(w, w->rows, experts * b->routing.top_k, route_row);
    sort_choices(&b->routing, pairs, w->by_token, chosen);

    Product in = {b->in, w->normed.data, w->projected.data, pairs, DTYPE_F32, chosen.experts};
    in.x_rows = chosen.tokens;
    if ((error = activate(w, in))) return error;
    /* A token's experts are added in the order of their numbers, whatever else is in the batch. */
    Product out = output_product(w, b->out);
    out.rows = pairs;
    out.experts = chosen.experts;
    out.out_rows = chosen.tokens;
    out.factors = chosen.weights;
    if ((error = multiply(out)) || !b->shared_in) return error;

    float *factors = b->gates->outputs > experts ? w->by_token.weights : NULL;
    for (int64_t row = 0; factors && row < w->rows; row++)
        factors[row] = 1 / (1 + expf(-row_of(w->gates, row)[experts]));
    return run_mlp(w, b->shared_in, b->shared_out, factors);
}

/* The norms and the rotary embedding of a token's queries and keys. */
static void rotate_row(const Work *w, int64_t row) {
    const Block *b = w->block;
    const Attention *a = &b->attention;
    const int64_t half = w->turns.stride / 2;
    const float *cosines = row_of(w->turns, row), *sines = cosines + half;
    float *q = row_of(w->projected, row), *k = q + a->heads * a->dim;
    if (b->norm_spans_heads) {
        rms_norm(q, q, b->q_norm, a->heads * a->dim, b->epsilon);
        rms_norm(k, k, b->k_norm, a->kv_heads * a->dim, b->epsilon);
    }
    for (int64_t head = 0; head < a->heads + a->kv_heads; head++) {
        float *x = q + head * a->dim;
        const float *norm = head < a->heads ? b->q_norm : b->k_norm;
        if (norm && !b->norm_spans_heads) rms_norm(x, x, norm, a->dim, b->epsilon);
#pragma omp simd
        for (int64_t i = 0; i < half; i++) {
            const float first = x[i], second = x[half + i];
            x[i] = first * cosines[i] - second * sines[i];
            x[half + i] = second * cosines[i] + first * sines[i];
        }
    }
}

static void gate_attention_row(const Work *w, int64_t row) {
    const int64_t size = w->mixed.stride;
    const float *gate = row_of(w->projected, row) + w->projected.stride - size;
    float *out = row_of(w->mixed, row);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) out[i] *= sigmoid(gate[i]);
}

/* Runs one slice of the heads, from `projected` to `mixed`. */
static int attend(const Work *w, int64_t slice, int only_stores) {
    const Attention *whole = &w->block->attention;
    Attention a = *whole;
    a.heads /= w->block->slices;
    a.kv_heads /= w->block->slices;
    const int64_t first = slice * a.heads * a.dim;
    const Rows q = from_column(w->projected, first), out = from_column(w->mixed, first);
    const Rows k = from_column(w->projected, (whole->heads + slice * a.kv_heads) * a.dim);
    const Rows v = from_column(k, whole->kv_heads * a.dim);
    const Pool *pools = w->pools + 2 * slice;
    if (!only_stores) return wt_attention(&a, w->step, pools, q, k, v, out);
    store_kv(&a, w->step, pools, k, v);
    return 0;
}

static int run_attention(Work *w, int only_stores) {
    const Block *b = w->block;
    const Attention *a = &b->attention;
    const int64_t size = a->heads * a->dim;
    int error = project(w, b->in, w->normed, &w->projected);
    if (error) return error;
    each_row(w, w->rows, size, rotate_row);
    w->mixed.stride = size;
    for (int64_t slice = 0; slice < b->slices && !error; slice++) error = attend(w, slice, only_stores);
    if (error || only_stores) return error;
    if (b->gated) each_row(w, w->rows, size, gate_attention_row);
    return multiply(output_product(w, b->out));
}

/* Makes a token's queries, keys and values from the convolution's output, and replaces the logits in
 * `gates` with beta and the decay. */
static void prepare_scan_row(const Work *w, int64_t row) {
    const Block *b = w->block;
    const Scan *s = &b->scan;
    const int64_t keys = s->key_heads * s->key_dim;
    float *x = row_of(w->convolved, row), *beta = row_of(w->gates, row), *decay = beta + s->heads;
#pragma omp simd
    for (int64_t i = 0; i < b->conv.channels; i++) x[i] = silu(x[i]);
    for (int64_t at = 0; at < 2 * keys; at += s->key_dim) {
        const float length = sum_of_squares(x + at, s->key_dim) + 1e-6f;
        const float scale = 1 / sqrtf(at < keys ? length * s->key_dim : length);
        for (int64_t i = 0; i < s->key_dim; i++) x[at + i] *= scale;
    }
    for (int64_t head = 0; head < s->heads; head++) {
        const float logit = decay[head] + b->dt_bias[head];
        decay[head] = expf(b->decay_rate[head] * (logit > 20 ? logit : log1pf(expf(logit))));
        beta[head] = sigmoid(beta[head]);
    }
}

/* The part of a delta block that updates state: from `projected` and `gates` to `mixed`. */
static void recur(Work *w) {
    const Block *b = w->block;
    const Scan *s = &b->scan;
    const int64_t keys = s->key_heads * s->key_dim;
    w->convolved.stride = b->conv.channels;
    w->mixed.stride = b->out->inputs;
    wt_conv(&b->conv, w->step, w->pools, w->projected, w->convolved);
    each_row(w, w->rows, b->conv.channels, prepare_scan_row);
    const Rows q = w->convolved, k = from_column(q, keys), v = from_column(k, keys);
    wt_scan(s, w->step, w->pools + 1, q, k, v, from_column(w->gates, s->heads), w->gates, w->mixed);
}

static void gate_delta_row(const Work *w, int64_t row) {
    const Block *b = w->block;
    const int64_t size = w->mixed.stride, dim = b->scan.value_dim;
    const float *gate = row_of(w->projected, row) + b->conv.channels;
    float *out = row_of(w->mixed, row);
    for (int64_t at = 0; at < size; at += dim) rms_norm(out + at, out + at, b->out_norm, dim, b->epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) out[i] *= silu(gate[i]);
}

/* If `*kept` is not NULL, it saves there the inputs that `wt_recur` needs, and moves it past them. */
static int run_delta(Work *w, float **kept) {
    const Block *b = w->block;
    const int64_t channels = b->conv.channels;
    int error = project(w, b->in, w->normed, &w->projected);
    if (error || (error = project(w, b->gates, w->normed, &w->gates))) return error;
    for (int64_t row = 0; *kept && row < w->rows; row++, *kept += channels + w->gates.stride) {
        memcpy(*kept, row_of(w->projected, row), channels * sizeof(float));
        memcpy(*kept + channels, row_of(w->gates, row), w->gates.stride * sizeof(float));
    }
    recur(w);
    each_row(w, w->rows, w->mixed.stride, gate_delta_row);
    return multiply(output_product(w, b->out));
}

/* Returns the next `bytes` of a workspace, and counts them in `used`. */
static void *take(uintptr_t workspace, int64_t *used, int64_t bytes) {
    const uintptr_t taken = workspace + *used;
    *used += round_up(bytes, 64);
    return (void *)taken;
}

/* Points the buffers of `w` into a workspace, with room for any of the blocks. Returns their bytes. */
static int64_t place_buffers(Work *w, const Block *blocks, int64_t count, uintptr_t workspace) {
    int64_t normed = 0, projected = 0, mixed = 0, convolved = 0, gates = 0, top_k = 0, used = 0;
    for (const Block *b = blocks; b < blocks + count; b++) {
        const int64_t copies = b->kind == EXPERTS ? b->routing.top_k : 1;
        normed = greatest(normed, b->in->inputs);
        projected = greatest(projected, copies * b->in->outputs);
        mixed = greatest(mixed, copies * b->out->inputs);
        if (b->shared_in) {
            projected = greatest(projected, b->shared_in->outputs);
            mixed = greatest(mixed, b->shared_out->inputs);
        }
        if (b->gates) gates = greatest(gates, b->gates->outputs);
        convolved = greatest(convolved, b->conv.channels);
        top_k = greatest(top_k, b->routing.top_k);
    }
    const int64_t column_bytes = w->rows * sizeof(float), pairs = w->rows * top_k;
    w->turns.data = take(workspace, &used, column_bytes * w->turns.stride);
    w->normed.data = take(workspace, &used, column_bytes * normed);
    w->projected.data = take(workspace, &used, column_bytes * projected);
    w->mixed.data = take(workspace, &used, column_bytes * mixed);
    w->convolved.data = take(workspace, &used, column_bytes * convolved);
    w->gates.data = take(workspace, &used, column_bytes * gates);
    Choices *both[] = {&w->by_token, &w->by_expert};
    for (int i = 0; i < 2; i++) {
        both[i]->tokens = take(workspace, &used, pairs * sizeof(int64_t));
        both[i]->experts = take(workspace, &used, pairs * sizeof(int64_t));
        both[i]->weights = take(workspace, &used, pairs * sizeof(float));
    }
    return used;
}

static void turn_row(const Work *w, int64_t row) {
    const Decoder *d = w->decoder;
    const Span *span = w->step->spans;
    while (row >= span->row + span->tokens) span++;
    const float position = span->start + row - span->row, scale = d->rotary_scale;
    float *cosines = row_of(w->turns, row), *sines = cosines + d->frequency_count;
    for (int64_t i = 0; i < d->frequency_count; i++) {
        const float at = d->positions ? d->positions[row * d->frequency_count + i] : position;
        const float angle = at * d->frequencies[i];
        cosines[i] = cosf(angle) * scale;
        sines[i] = sinf(angle) * scale;
    }
}

/* Adds to the output of a layer, whose second block has just run. */
static void add_to_layer_row(const Work *w, int64_t row) {
    const int64_t width = w->hidden.stride, layer = (w->block - w->decoder->blocks) / 2;
    const float *added = w->decoder->added + (layer * w->rows + row) * width;
    float *hidden = row_of(w->hidden, row);
    for (int64_t i = 0; i < width; i++) hidden[i] += added[i];
}

static void last_norm_row(const Work *w, int64_t row) {
    float *hidden = row_of(w->hidden, row);
    rms_norm(hidden, hidden, w->decoder->norm, w->hidden.stride, w->block->epsilon);
}

/* Moves the `wanted` rows of the hidden states to the front, and drops the others. */
static void keep_rows(Work *w, const int64_t *wanted, int64_t count) {
    const int64_t bytes = w->hidden.stride * sizeof(float);
    for (int64_t i = 0; wanted && i < count; i++)
        memmove(row_of(w->hidden, i), row_of(w->hidden, wanted[i]), bytes);
    w->rows = count;
}

/* Copies the hidden states to the columns of each tap that is before block `index`. */
static void tap(const Work *w, int64_t index) {
    const Decoder *d = w->decoder;
    const int64_t width = w->hidden.stride;
    for (int64_t i = 0; i < d->tap_count; i++)
        for (int64_t row = 0; d->taps[i] == index && row < w->rows; row++)
            memcpy(row_of(w->tapped, row) + i * width, row_of(w->hidden, row), width * sizeof(float));
}

/* Returns how many of the blocks must run for every row. No state depends on the last block, so it
 * can leave out the rows that are not wanted, unless a tap follows it. */
static int64_t blocks_for_all_rows(const Decoder *d) {
    int64_t count = d->count - 1;
    for (int64_t i = 0; i < d->tap_count; i++) count = greatest(count, d->taps[i]);
    return count;
}

/* Returns whether nothing reads the output of block `index`, if no row is wanted. */
static int is_output_unread(const Decoder *d, int64_t index) {
    for (int64_t i = 0; i < d->tap_count; i++)
        if (d->taps[i] > index) return 0;
    return index == d->count - 2;
}

/* Returns the bytes of the workspace that `wt_decoder` needs for this many rows. */
int64_t wt_decoder_workspace(const Decoder *d, int64_t rows) {
    Work w = {.rows = rows, .turns.stride = 2 * d->frequency_count};
    return place_buffers(&w, d->blocks, d->count, 0);
}

/* Turns the embeddings in `hidden`, which is contiguous, into the decoder's output. Only the
 * `outputs` rising rows in `wanted` are finished, and they end up first. NULL stands for all rows.
 *
 * `pools` has `pools_per_block` entries for each block. If `kept` is not NULL, each delta block appends
 * to it the rows that `wt_recur` takes. A block with a `Join` reads `embedded`, and the taps fill
 * `tapped`. Returns 0 or NO_MEMORY. */
int wt_decoder(const Decoder *d, const Pool *pools, const Step *step, float *hidden,
               const int64_t *wanted, int64_t outputs, float *kept, float *embedded, float *tapped,
               char *workspace) {
    Work w = {.decoder = d, .step = step, .rows = step->rows};
    const int64_t width = d->blocks->out->outputs, for_all_rows = blocks_for_all_rows(d);
    w.hidden = (Rows){hidden, width};
    w.embedded = (Rows){embedded, width};
    w.tapped = (Rows){tapped, d->tap_count * width};
    w.turns.stride = 2 * d->frequency_count;
    place_buffers(&w, d->blocks, d->count, (uintptr_t)workspace);
    each_row(&w, w.rows, 1 + ANGLE_ELEMENTS * d->frequency_count, turn_row);
    int error = 0;
    for (int64_t i = 0; !error; i++) {
        tap(&w, i);
        if (i == for_all_rows) keep_rows(&w, wanted, outputs);
        if (!w.rows) return 0;
        if (i == d->count) break;
        const Block *b = w.block = d->blocks + i;
        w.pools = pools + d->pools_per_block * i;
        w.normed.stride = b->in->inputs;
        each_row(&w, w.rows, w.normed.stride, b->embedding_norm ? join_row : norm_row);
        if (b->kind == MLP) error = run_mlp(&w, b->in, b->out, NULL);
        else if (b->kind == EXPERTS) error = run_experts(&w);
        else if (b->kind == ATTENTION) error = run_attention(&w, !outputs && is_output_unread(d, i));
        else error = run_delta(&w, &kept);
        if (i % 2 && i / 2 < d->added_layers) each_row(&w, w.rows, w.hidden.stride, add_to_layer_row);
    }
    if (!error) each_row(&w, w.rows, w.hidden.stride, last_norm_row);
    return error;
}

/* Redoes a delta block's update of its state, from rows that `wt_decoder` kept. It overwrites
 * those rows. Speculation uses this to advance the state by the accepted draft tokens only. */
void wt_recur(const Block *b, const Pool *pools, const Step *step, Rows kept, char *workspace) {
    Work w = {b, step, pools, step->rows};
    place_buffers(&w, b, 1, (uintptr_t)workspace);
    w.projected = kept;
    w.gates = from_column(kept, b->conv.channels);
    recur(&w);
}
