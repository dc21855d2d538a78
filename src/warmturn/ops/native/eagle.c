/* An EAGLE-3 head, with one call to follow the target and one for each draft. `Eagle3` in
 * models/drafters/eagle.py says what they compute, and does the same on other back ends. */
#include "blocks.h"
#include "linear.h"
#include "vector.h"

/* `_Eagle` in eagle.py has the same fields in the same order. */
typedef struct {
    const Decoder *follow, *guess;
    const Matrix *mix, *embedding, *head;
    const float *mix_norm;     /* or NULL */
    const int64_t *target_ids; /* by the head's outputs */
    int64_t mix_norm_width, piece_width, window, norms_output;
    double epsilon;
} Eagle;

/* The input of one of the head's decoders. It has room for as many spans and rows as it was given. */
typedef struct {
    Step step;
    Span *spans;
    float *hidden, *embedded;
} Pass;

/* The decoder's layers all read their KV as a window, through the block table of the KV's class. */
static Pass new_pass(const Eagle *e, const Step *outer, int64_t spans, int64_t rows) {
    const int64_t floats = rows * e->mix->outputs;
    Pass p = {*outer, malloc(spans * sizeof(Span)), new_floats(floats), new_floats(floats)};
    p.step.spans = p.spans;
    p.step.count = p.step.rows = 0;
    if (!e->window) {
        p.step.window = outer->full;
        p.step.window_columns = outer->full_columns;
    }
    return p;
}

static int is_allocated(const Pass *p) { return p->spans && p->hidden && p->embedded; }

static void free_pass(Pass *p) {
    free(p->spans);
    free(p->hidden);
    free(p->embedded);
}

/* Adds the positions [start, end) of `outer`'s sequence, which see nothing before `first_seen`. */
static void add_span(const Eagle *e, Pass *p, const Span *outer, int64_t first_seen, int64_t start,
                     int64_t end) {
    const int64_t page = p->step.page_tokens, oldest = e->window ? outer->window_start : 0;
    Span span = {.row = p->step.rows, .start = start, .tokens = end - start};
    span.window_start = greatest(first_seen, oldest);
    span.window_row = e->window ? outer->window_row : outer->full_row;
    span.window_row += span.window_start / page - oldest / page;
    p->spans[p->step.count++] = span;
    p->step.rows += span.tokens;
}

static char *piece_at(const Step *step, const Span *span, const Pool *pool, int64_t position) {
    const int64_t page = step->page_tokens;
    const int64_t row = span->window_row + position / page - span->window_start / page;
    const int64_t page_id = step->window[row * step->window_columns + pool->column];
    return pool->data + (page_id * page + position % page) * pool->stride;
}

/* These two are `write` and `previous` in models/drafters/hidden_states.py, for one token. */
static void write_hidden(const Eagle *e, const Pool *pieces, const Step *step, const Span *span,
                         int64_t position, const float *from) {
    const int64_t width = e->mix->outputs;
    for (int64_t at = 0; at < width; at += e->piece_width, pieces++) {
        char *to = piece_at(step, span, pieces, position);
        narrow(from + at, to, least(e->piece_width, width - at), pieces->dtype);
    }
}

static void read_previous(const Eagle *e, const Pool *pieces, const Step *step, const Span *span,
                          int64_t position, float *to) {
    const int64_t width = e->mix->outputs, before = greatest(position - 1, span->window_start);
    for (int64_t at = 0; at < width; at += e->piece_width, pieces++) {
        const char *from = piece_at(step, span, pieces, before);
        widen(from, to + at, least(e->piece_width, width - at), pieces->dtype);
    }
}

/* Writes the mix of each token's tapped states to `mixed`. This overwrites `tapped`. */
static int mix(const Eagle *e, int64_t rows, float *tapped, float *mixed) {
    const int64_t inputs = e->mix->inputs, size = e->mix_norm_width;
    for (int64_t at = 0; e->mix_norm && at < rows * inputs; at += size)
        rms_norm(tapped + at, tapped + at, e->mix_norm + at % inputs, size, e->epsilon);
    return multiply((Product){e->mix, tapped, mixed, rows, DTYPE_F32});
}

/* Stores the head's state for the step's tokens. `kv` has the decoders' pools, and `pieces` those of
 * the hidden states. This overwrites `tapped`. Returns 0, NO_MEMORY or BAD_INDEX. */
int wt_eagle_follow(const Eagle *e, const Pool *kv, const Pool *pieces, const Step *step,
                    const int64_t *tokens, float *tapped, char *workspace) {
    const int64_t width = e->mix->outputs;
    Pass p = new_pass(e, step, 2 * step->count, step->rows);
    float *mixed = new_floats(step->rows * width);
    int error = mixed && is_allocated(&p) ? mix(e, step->rows, tapped, mixed) : NO_MEMORY;
    for (const Span *span = step->spans; !error && span < step->spans + step->count; span++) {
        const int64_t end = span->start + span->tokens;
        for (int64_t i = 0; i < span->tokens; i++)
            write_hidden(e, pieces, step, span, span->start + i, mixed + (span->row + i) * width);

        /* Full KV that is cached must not be written again. */
        const int64_t start = e->window ? span->start : greatest(span->start, span->full_kept);
        if (start >= end) continue;
        const int64_t first = p.step.rows * width;
        for (int64_t at = start; at < end; at++)
            read_previous(e, pieces, step, span, at, p.hidden + first + (at - start) * width);
        const int64_t *own = tokens + span->row + start - span->start;
        error = wt_linear_rows(e->embedding, own, p.embedded + first, end - start);
        if (start == 0) add_span(e, &p, span, 0, 0, 1); /* no later position sees this one */
        if (end > 1) add_span(e, &p, span, 1, greatest(start, 1), end);
    }
    if (!error && p.step.rows)
        error = wt_decoder(e->follow, kv, &p.step, p.hidden, NULL, 0, NULL, p.embedded, NULL,
                           workspace);
    free(mixed);
    free_pass(&p);
    return error;
}

/* Returns the index of the greatest logit, and writes its probability to `confidence`. */
static int64_t choose(const float *logits, int64_t count, float *confidence) {
    const int64_t whole = count / LANES * LANES;
    Floats tops = spread(-INFINITY);
    for (int64_t i = 0; i < whole; i += LANES)
        tops = greater_lanes(*(const Floats *)(logits + i), tops);
    float top = greatest_lane(tops), sum = 0;
    for (int64_t i = whole; i < count; i++) top = logits[i] > top ? logits[i] : top;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += exponential(logits[i] - top);
    *confidence = 1 / sum;
    int64_t best = 0;
    while (best < count - 1 && logits[best] != top) best++;
    return best;
}

/* Makes one more draft for each of the step's first `count` spans, which have `made` drafts so far.
 * It replaces each span's latest token in `tokens`, and its row of `carried`, which the first draft
 * does not read. Returns 0, NO_MEMORY or BAD_INDEX. */
int wt_eagle_guess(const Eagle *e, const Pool *kv, const Pool *pieces, const Step *step, int64_t count,
                   int64_t made, int64_t *tokens, float *carried, float *logits, float *confidences,
                   char *workspace) {
    const int64_t width = e->mix->outputs, vocabulary = e->head->outputs;
    const int64_t bytes = count * width * sizeof(float);
    Pass p = new_pass(e, step, count, count);
    int error = is_allocated(&p) ? wt_linear_rows(e->embedding, tokens, p.embedded, count) : NO_MEMORY;
    for (int64_t i = 0; !error && i < count; i++) {
        const Span *span = step->spans + i;
        const int64_t start = span->start, in_window = e->window ? start - e->window + 1 : 0;
        add_span(e, &p, span, least(start, greatest(1, in_window)), start + made, start + made + 1);
        if (!made) read_previous(e, pieces, step, span, start, carried + i * width);
    }
    if (!error) {
        memcpy(p.hidden, carried, bytes);
        /* Unless the next draft takes the normed output, the decoder has a tap before that norm. */
        error = wt_decoder(e->guess, kv, &p.step, p.hidden, NULL, count, NULL, p.embedded, carried,
                           workspace);
        if (e->norms_output) memcpy(carried, p.hidden, bytes);
    }
    if (!error) error = multiply((Product){e->head, p.hidden, logits, count, DTYPE_F32});
    for (int64_t i = 0; !error && i < count; i++)
        tokens[i] = e->target_ids[choose(logits + i * vocabulary, vocabulary, confidences + i)];
    free_pass(&p);
    return error;
}
