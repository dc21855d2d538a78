/* Paged attention: stores the new KV, and divides the work into tasks. The division depends on the
 * batch and on the number of threads. The results do not: attention_task.h says why. */
#include "attention_task.h"
#include "threads.h"

/* About the least and the most rows of a KV head in one task of a prefill. They share the cost of
 * packing the keys, and their scratch should fit in the L2 cache. */
#define LEAST_ROWS 16
#define MOST_ROWS 192
/* A span with up to this many rows for each KV head has too few queries to divide among threads. So
 * each block of its keys is a task, as in flash decoding, and the partial results are folded later. */
#define SPLIT_ROWS 48
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 65536
/* The tokens whose KV one job stores. */
#define STORED_TOKENS 16

/* How one span's work is divided. Its tasks are [parts][KV heads / kv_heads]. A part is some of its
 * tokens or, if it is split, one block of its keys. */
typedef struct {
    Task whole;
    int64_t parts, tokens, kv_heads; /* `tokens` and `kv_heads` are the most in one task */
    int split;
    int64_t tasks, folds; /* the numbers of jobs in the two passes */
    float *partials;      /* [parts][the span's rows], if it is split */
} Plan;

typedef struct {
    Layer layer;
    Rows k, v; /* `v.data` is NULL if there is only one part to store */
} Store;

typedef struct {
    Layer layer;
    const Plan *plans;
    float *scratch;
    int64_t scratch_rows;
} Call;

/* Writes one token's keys or values in the pool's type. */
INLINE void write_entry(const Layer *l, const float *from, char *entry) {
    if (is_narrow(l->dtype)) round_heads(from, entry, l->a.kv_heads, l->a.dim, l->dtype);
    else narrow(from, entry, l->a.kv_heads * l->a.dim, l->dtype);
}

/* Writes some of the step's keys and values to their pages. Full KV that is cached is left alone. */
static void store(const void *context, int64_t index, int thread) {
    const Store *c = context;
    const Layer *l = &c->layer;
    const int64_t end = least((index + 1) * STORED_TOKENS, l->step->rows);
    const Span *span = l->step->spans;
    for (int64_t row = index * STORED_TOKENS; row < end; row++) {
        while (row >= span->row + span->tokens) span++;
        const int64_t position = span->start + row - span->row;
        if (!l->a.window && position < span->full_kept) continue;
        write_entry(l, row_of(c->k, row), entry_at(l, span, l->pools, position));
        if (c->v.data) write_entry(l, row_of(c->v, row), entry_at(l, span, l->pools + 1, position));
    }
}

void store_kv(const Attention *a, const Step *step, const Pool *pools, Rows k, Rows v) {
    const Store new_kv = {{*a, pools->dtype, step, pools}, k, v};
    parallel_for(divide_up(step->rows, STORED_TOKENS), 1, store, &new_kv);
}

/* Returns the task of some of a span's queries, with every head and every key that they see. */
static Task task_for(const Attention *a, const Span *span, int64_t first, int64_t tokens) {
    const int64_t position = span->start + first;
    const int64_t low = a->window ? greatest(span->window_start, position - a->window + 1) : 0;
    return (Task){span, first, tokens, 0, a->kv_heads, low, position + tokens};
}

/* `wanted` is the number of tasks that would keep the threads busy. */
static Plan plan(const Attention *a, const Span *span, int64_t wanted, int may_split) {
    const int64_t group = group_of(a), rows = span->tokens * group;
    Plan p = {task_for(a, span, 0, span->tokens), .tokens = span->tokens, .kv_heads = 1};
    if (!span->tokens) return p;
    if (may_split && (rows <= SPLIT_ROWS || span->tokens == 1)) {
        p.parts = divide_up(p.whole.end, BLOCK_KEYS) - p.whole.low / BLOCK_KEYS;
        p.split = p.parts > 1;
        p.folds = p.split ? rows_of(a, &p.whole) : 0;
        /* A key's heads are adjacent in memory, which is read fastest in order. */
        if (rows <= FEW_ROWS && p.parts >= wanted) p.kv_heads = a->kv_heads;
    } else {
        /* With a multiple of `wanted` equal tasks, the threads finish together. */
        const int64_t parts = round_up(divide_up(rows, MOST_ROWS), divide_up(wanted, a->kv_heads));
        p.tokens = greatest(divide_up(span->tokens, parts), divide_up(LEAST_ROWS, group));
        p.parts = divide_up(span->tokens, p.tokens);
    }
    p.tasks = p.parts * a->kv_heads / p.kv_heads;
    return p;
}

INLINE Scratch scratch_of(const Call *c, int thread) {
    const Attention *a = &c->layer.a;
    return scratch_at(a, c->scratch_rows, c->scratch + thread * scratch_floats(a, c->scratch_rows));
}

static void run_task(const void *context, int64_t index, int thread) {
    const Call *c = context;
    const Attention *a = &c->layer.a;
    const Plan *p = c->plans;
    while (index >= p->tasks) index -= p++->tasks;
    const int64_t across = a->kv_heads / p->kv_heads, part = index / across;
    Task t = p->whole;
    if (!p->split) { /* later queries see more keys, and the longest tasks should start first */
        const int64_t first = (p->parts - 1 - part) * p->tokens;
        t = task_for(a, t.span, first, least(p->tokens, t.tokens - first));
    }
    t.kv_head = index % across * p->kv_heads, t.kv_heads = p->kv_heads;
    const Scratch scratch = scratch_of(c, thread);
    const unsigned mode = flush_denormals();
    if (p->split) {
        gather_queries(&c->layer, &t, scratch.queries);
        float *partials = p->partials + index * rows_of(a, &t) * pitch_of(a);
        attend_block(&c->layer, &t, &scratch, t.low / BLOCK_KEYS + part, partials);
    } else {
        attend_whole(&c->layer, &t, &scratch);
    }
    restore_denormals(mode);
}

/* Folds the partial results of one row of a split span, and writes its output. */
static void fold_row(const void *context, int64_t row, int thread) {
    const Call *c = context;
    const Attention *a = &c->layer.a;
    const Plan *p = c->plans;
    while (row >= p->folds) row -= p++->folds;
    float *total = scratch_of(c, thread).totals;
    const unsigned mode = flush_denormals();
    start_total(a, head_of(a, &p->whole, row), total);
    for (int64_t part = 0; part < p->parts; part++)
        fold(total, p->partials + (part * p->folds + row) * pitch_of(a), width_of(a));
    finish(&c->layer, &p->whole, row, total);
    restore_denormals(mode);
}

/* Attends over pools that hold the step's KV already. */
static int attend(const Layer *l, int may_split) {
    const Attention *a = &l->a;
    const Step *step = l->step;
    Plan *plans = malloc(step->count * sizeof *plans);
    if (!plans) return NO_MEMORY;
    const int64_t threads = thread_count();
    const int64_t wanted = threads == 1 ? 1 : divide_up(2 * threads, step->count);
    int64_t rows = 0, tasks = 0, folds = 0, partial_floats = 0, work = 0;
    int is_prefill = 0;
    for (int64_t i = 0; i < step->count; i++) {
        const Plan p = plans[i] = plan(a, step->spans + i, wanted, may_split);
        rows = greatest(rows, p.kv_heads * p.tokens * group_of(a));
        is_prefill |= p.parts > 1 && !p.split;
        tasks += p.tasks;
        folds += p.folds;
        partial_floats += p.parts * p.folds * pitch_of(a);
        work += (p.whole.end - p.whole.low) * rows_of(a, &p.whole) * a->dim;
    }
    float *memory = new_floats(threads * scratch_floats(a, rows) + partial_floats);
    if (!memory) return free(plans), NO_MEMORY;
    float *next = memory + threads * scratch_floats(a, rows);
    for (Plan *p = plans; p < plans + step->count; p++) {
        p->partials = next;
        next += p->parts * p->folds * pitch_of(a);
    }
    const Call call = {*l, plans, memory, rows};
    /* A task of narrow KV prefetches the whole of the next block's keys, so in a decode the same
     * thread should go on to that block. */
    const int in_shares = is_narrow(l->dtype) && !is_prefill;
    (in_shares ? parallel_in_shares : parallel_for)(tasks, work > SHARED_WORK, run_task, &call);
    parallel_for(folds, partial_floats > SHARED_WORK / 2, fold_row, &call);
    free(memory);
    free(plans);
    return 0;
}

int wt_attention(const Attention *a, const Step *step, const Pool *pools, Rows q, Rows k, Rows v,
                 Rows out) {
    store_kv(a, step, pools, k, v);
    return attend(&(Layer){*a, pools->dtype, step, pools, q, out}, 1);
}

void wt_store_rows(const Attention *a, const Step *step, const Pool *pool, Rows rows) {
    store_kv(a, step, pool, rows, (Rows){0});
}

/* Makes a span of one query, which follows its chosen positions as a decode follows its history.
 * It copies them to `listed` without their padding. With none, the span has no token. */
static Span span_of_query(const Step *step, const Span *span, int64_t row, const int32_t *chosen,
                          int64_t width, int32_t *listed) {
    int64_t count = 0;
    for (int64_t i = 0; i < width; i++)
        if (chosen[i] >= 0) listed[count++] = chosen[i];
    /* With a `window_start` of 0, the window's table must seem to begin at position 0. */
    const int64_t window_row = span->window_row - span->window_start / step->page_tokens;
    return (Span){row, count - 1, count > 0, .full_row = span->full_row, .window_row = window_row};
}

int wt_sparse_attention(const Attention *a, const Step *step, const Pool *pools, Rows q,
                        const int32_t *chosen, int64_t width, Rows out, Rows lse) {
    Span *queries = malloc(step->rows * (sizeof *queries + width * sizeof *chosen));
    if (!queries) return NO_MEMORY;
    int32_t *listed = (int32_t *)(queries + step->rows);
    for (const Span *span = step->spans; span < step->spans + step->count; span++)
        for (int64_t row = span->row; row < span->row + span->tokens; row++) {
            const int64_t at = row * width;
            queries[row] = span_of_query(step, span, row, chosen + at, width, listed + at);
            if (queries[row].tokens) continue;
            memset(row_of(out, row), 0, a->heads * a->dim * sizeof *out.data);
            for (int64_t head = 0; head < a->heads; head++) row_of(lse, row)[head] = -INFINITY;
        }
    Step by_query = *step;
    by_query.spans = queries;
    by_query.count = step->rows;
    Layer layer = {*a, pools->dtype, &by_query, pools, q, out, listed, width, lse};
    if (a->window) layer.a.window = INT32_MAX; /* it picks the block table, and must hide no key */
    /* Many queries keep the threads busy by themselves, and their partial results would be large. */
    const int status = attend(&layer, step->rows < 4 * thread_count());
    free(queries);
    return status;
}
