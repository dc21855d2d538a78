/* Paged attention: stores the new KV, splits the work into tasks, and merges the tasks' results. */
#include "attention_task.h"

/* A few queries cannot keep many threads busy, so their keys are split into up to this many ranges,
 * as in flash decoding. The ranges do not depend on the number of threads, so neither does the
 * result. */
#define SPLITS 32
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 16384

/* Consecutive queries of one span. Their keys are split into `splits` ranges. There is a task for
 * each range, or with many rows for each range of each KV head. */
typedef struct {
    Task task;
    int64_t splits, tasks;
} Tile;

/* Writes the step's keys and values to their pages. Full KV that is already cached is left alone. */
static void store(const Layer *l, Rows k, Rows v) {
    const int64_t size = l->a.kv_heads * l->a.dim;
    for (const Span *span = l->step->spans; span < l->step->spans + l->step->count; span++) {
        const int64_t first = l->a.window ? 0 : greatest(0, span->full_kept - span->start);
#pragma omp for nowait
        for (int64_t token = first; token < span->tokens; token++) {
            const int64_t row = span->row + token, position = span->start + token;
            narrow(row_of(k, row), entry_at(l, span, l->pools, position), size, l->a.dtype);
            narrow(row_of(v, row), entry_at(l, span, l->pools + 1, position), size, l->a.dtype);
        }
    }
}

INLINE int64_t result_floats(const Attention *a, const Task *t) {
    return t->tokens * a->heads * (a->dim + 2);
}

/* Splits every span's queries into tiles, and returns the number of tiles. */
static int64_t plan(const Attention *a, const Step *step, Tile *tiles) {
    const int64_t group = a->heads / a->kv_heads, most = greatest(1, MANY_ROWS / group);
    int64_t count = 0;
    for (const Span *span = step->spans; span < step->spans + step->count; span++) {
        const int64_t splits = divide_up(SPLITS, divide_up(span->tokens, most) * a->kv_heads);
        /* Later queries see more keys. They go first, so that the longest tasks start earliest. */
        for (int64_t first = (span->tokens - 1) / most * most; first >= 0; first -= most) {
            Task t = {span, first, least(most, span->tokens - first)};
            t.end = span->start + first + t.tokens;
            if (a->window) t.low = greatest(span->window_start, span->start + first - a->window + 1);
            const int few = t.tokens * group <= FEW_ROWS;
            const int64_t ranges = few ? least(SPLITS, divide_up(t.end - t.low, 2 * FEW_KEYS))
                                       : least(splits, divide_up(t.end - t.low, 8 * MANY_KEYS));
            t.kv_head = few ? -1 : 0;
            tiles[count++] = (Tile){t, ranges, few ? ranges : ranges * a->kv_heads};
        }
    }
    return count;
}

/* Runs task number `index` of a tile. */
static void run(const Layer *l, const Tile *tile, int64_t index, float *scratch) {
    Task t = tile->task;
    const int64_t split = index % tile->splits;
    const int64_t size = round_up(divide_up(t.end - t.low, tile->splits), FEW_KEYS);
    t.low += split * size;
    t.end = least(t.end, t.low + size);
    t.results += split * result_floats(&l->a, &t);
    if (t.kv_head < 0) {
        attend_few(l, &t, scratch);
    } else {
        t.kv_head = index / tile->splits;
        attend_many(l, &t, scratch);
    }
}

/* Combines one row's results over all ranges of keys, and the sink if there is one, into `out`. */
static void merge(const Attention *a, const Tile *tile, int64_t row, Rows out) {
    const Task *t = &tile->task;
    const int64_t dim = a->dim, head = row % a->heads, apart = result_floats(a, t);
    const float *first = t->results + row * (dim + 2), *end = first + tile->splits * apart;
    float *restrict to = row_of(out, t->span->row + t->first + row / a->heads) + head * dim;
    float top = a->sinks ? a->sinks[head] : HIDDEN;
    for (const float *part = first; part < end; part += apart) top = part[dim] > top ? part[dim] : top;
    float sum = a->sinks ? exponential(a->sinks[head] - top) : 0;
    memset(to, 0, dim * sizeof *to);
    for (const float *part = first; part < end; part += apart) {
        const float weight = exponential(part[dim] - top);
        sum += weight * part[dim + 1];
        for (int64_t i = 0; i < dim; i++) to[i] += weight * part[i];
    }
    for (int64_t i = 0; i < dim; i++) to[i] /= sum;
}

int wt_attention(const Attention *a, const Step *step, const Pool *pools, Rows q, Rows k, Rows v,
                 Rows out) {
    const Layer l = {*a, step, pools, q};
    Tile *tiles = malloc(step->rows * sizeof *tiles);
    if (!tiles) return NO_MEMORY;
    const int64_t count = plan(a, step, tiles), threads = omp_get_max_threads();
    int64_t floats = threads * scratch_floats(a), tasks = 0, work = 0;
    for (const Tile *tile = tiles; tile < tiles + count; tile++) {
        floats += tile->splits * result_floats(a, &tile->task);
        work += (tile->task.end - tile->task.low) * result_floats(a, &tile->task);
        tasks += tile->tasks;
    }
    float *memory = new_floats(floats);
    if (!memory) return free(tiles), NO_MEMORY;
    for (int64_t i = 0, at = threads * scratch_floats(a); i < count; i++) {
        tiles[i].task.results = memory + at;
        at += tiles[i].splits * result_floats(a, &tiles[i].task);
    }
#pragma omp parallel if (work > SHARED_WORK)
    {
        store(&l, k, v);
#pragma omp barrier
        const unsigned mode = flush_denormals();
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < tasks; task++) {
            const Tile *tile = tiles;
            int64_t index = task;
            while (index >= tile->tasks) index -= tile++->tasks;
            run(&l, tile, index, memory + omp_get_thread_num() * scratch_floats(a));
        }
        restore_denormals(mode);
        for (const Tile *tile = tiles; tile < tiles + count; tile++) {
#pragma omp for nowait
            for (int64_t row = 0; row < tile->task.tokens * a->heads; row++) merge(a, tile, row, out);
        }
    }
    free(memory);
    free(tiles);
    return 0;
}
