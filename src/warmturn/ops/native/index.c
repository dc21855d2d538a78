/* Sparse attention's index: scores each query's candidates, and chooses the best of them.
 *
 * Candidate i is the key at position (i + 1) * stride - 1. A score is one chain of multiply-adds
 * along the key and one along the heads, and ties go to the earlier candidate. So a query's choice
 * is the same in any batch and on any number of threads. */
#include "attention_task.h"
#include "threads.h"

/* About the most rows, each one head of one query, that share the cost of packing the keys. */
#define MOST_ROWS 192
/* The candidates that one job scores for a tile of queries. */
#define JOB_KEYS 1024
/* The ranks that are held at once, unless one tile has more. */
#define ROUND_RANKS (1 << 22)
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 65536
#define DIGIT_BITS 8
#define DIGITS (1 << DIGIT_BITS)

/* Consecutive queries of one span. */
typedef struct {
    Task task;
    int64_t scored; /* the last query's candidates, or 0 if it has too few to choose among */
    int64_t offset; /* of its ranks among the round's: a row of `round_up(scored, PAIR)` a query */
} Tile;

/* One round: some tiles, which are all scored before any of their queries chooses. */
typedef struct {
    Layer layer;
    Rows weights;
    int64_t stride, count;
    int32_t *chosen;
    float *scratch;
    int64_t scratch_rows;
    const Tile *tiles;
    uint32_t *ranks;
} Round;

INLINE int64_t candidates_of(const Span *span, int64_t token, int64_t stride) {
    return (span->start + token + 1) / stride;
}

INLINE int64_t rank_pitch(const Tile *tile) { return round_up(tile->scored, PAIR); }
INLINE int64_t jobs_of(const Tile *tile) { return divide_up(tile->scored, JOB_KEYS); }

/* Returns integers that have the order of the scores. Both zeros get the same one. */
INLINE Words ranks_of(Floats scores) {
    const Words sizes = (Words)scores & 0x7fffffff, signs = (Words)((Ints)scores >> 31);
    return ((sizes ^ signs) - signs) + 0x80000000u;
}

/* Writes the ranks of PAIR keys for one query, from their products with each of its heads. */
INLINE void rank_keys(const Layer *l, const float *queries, float *products, const float *weights,
                      const float *key_scales, uint32_t *ranks) {
    Floats scores[2] = {{0}};
    for (int64_t head = 0; head < l->a.heads; head++, products += PAIR) {
        if (is_integer(l->dtype))
            widen_sums(products, PAIR, queries[head * pitch_of(&l->a) + width_of(&l->a)]);
        UNROLLED for (int n = 0; n < 2; n++) {
            const Floats positive = greater_lanes(spread(0), ((const Floats *)products)[n]);
            scores[n] = fused_lanes(positive, spread(weights[head]), scores[n]);
        }
    }
    UNROLLED for (int n = 0; n < 2; n++) {
        /* A narrow key's scale is positive, so it can be applied after the ReLU. */
        if (is_narrow(l->dtype)) scores[n] *= ((const Floats *)key_scales)[n];
        const Words own = ranks_of(scores[n]);
        memcpy(ranks + n * LANES, &own, sizeof own);
    }
}

static void score_job(const void *context, int64_t job, int thread) {
    const Round *r = context;
    const Layer *l = &r->layer;
    const Attention *a = &l->a;
    const Tile *tile = r->tiles;
    while (job >= jobs_of(tile)) job -= jobs_of(tile++);
    const Task *t = &tile->task;
    const int64_t first = job * JOB_KEYS, count = least(JOB_KEYS, rank_pitch(tile) - first);

    /* The positions past the last candidate may be unwritten, so that one stands in for them. */
    const char *entries[JOB_KEYS];
    for (int64_t i = 0; i < count; i++) {
        const int64_t candidate = least(first + i, tile->scored - 1);
        entries[i] = entry_at(l, t->span, l->pools, (candidate + 1) * r->stride - 1);
    }
    const int64_t bytes = is_narrow(l->dtype) ? entry_bytes(1, a->dim) : head_bytes(l);
    Prefetch ahead = {entries + least(2 * PAIR, count), entries + count, 0, bytes};

    float *memory = r->scratch + thread * scratch_floats(a, r->scratch_rows);
    const Scratch s = scratch_at(a, r->scratch_rows, memory);
    const unsigned mode = flush_denormals();
    gather_queries(l, t, s.queries);
    Product p = {s.queries, s.scores, pitch_of(a), PAIR, rows_of(a, t), .panel = s.panel};
    p.steps = round_up(is_paired(l->dtype) ? divide_up(a->dim, 2) : a->dim, 2);
    for (int64_t key = 0; key < count; key += PAIR) {
        p.stored = (Stored){entries + key, 0, l->dtype};
        pack_keys(p.stored, a->dim, s.panel);
        multiply(&p, &ahead);
        float scales[PAIR];
        if (is_narrow(l->dtype))
            list_scales(entries + key, scale_offset(1, a->dim, 0), PAIR, result_factor(l->dtype), scales);
        for (int64_t token = 0; token < t->tokens; token++) {
            const int64_t row = token * a->heads;
            const float *weights = row_of(r->weights, t->span->row + t->first + token);
            uint32_t *ranks = r->ranks + tile->offset + token * rank_pitch(tile) + first + key;
            rank_keys(l, s.queries + row * pitch_of(a), s.scores + row * PAIR, weights, scales, ranks);
        }
    }
    restore_denormals(mode);
}

/* Returns the lowest of the `*wanted` highest ranks, which it finds one digit at a time. It leaves
 * in `*wanted` how many of those equal it. */
static uint32_t find_cut(const uint32_t *ranks, int64_t count, int64_t *wanted) {
    uint32_t cut = 0, known = 0; /* `known` has the bits of `cut` that have been found */
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int32_t tally[DIGITS] = {0};
        for (int64_t i = 0; i < count; i++)
            tally[ranks[i] >> shift & (DIGITS - 1)] += (ranks[i] & known) == cut;
        uint32_t digit = DIGITS - 1;
        for (; tally[digit] < *wanted; digit--) *wanted -= tally[digit];
        cut |= digit << shift;
        known |= (DIGITS - 1u) << shift;
    }
    return cut;
}

static void choose_job(const void *context, int64_t token, int thread) {
    const Round *r = context;
    const Tile *tile = r->tiles;
    while (token >= tile->task.tokens) token -= tile++->task.tokens;
    const Task *t = &tile->task;
    const int64_t candidates = candidates_of(t->span, t->first + token, r->stride);
    int32_t *chosen = r->chosen + (t->span->row + t->first + token) * r->count;
    if (candidates <= r->count) {
        for (int64_t i = 0; i < r->count; i++) chosen[i] = i < candidates ? (i + 1) * r->stride - 1 : -1;
        return;
    }
    const uint32_t *ranks = r->ranks + tile->offset + token * rank_pitch(tile);
    int64_t ties = r->count;
    const uint32_t cut = find_cut(ranks, candidates, &ties);
    for (int64_t i = 0; i < candidates; i++)
        if (ranks[i] > cut || (ranks[i] == cut && ties-- > 0)) *chosen++ = (i + 1) * r->stride - 1;
}

/* Divides the step's queries into tiles, and returns their number. A round ends where the
 * offsets begin again at 0. `*most_ranks` gets the size of the largest round. */
static int64_t plan_tiles(const Round *r, int64_t tile_tokens, Tile *tiles, int64_t *most_ranks) {
    const Step *step = r->layer.step;
    int64_t count = 0, used = 0;
    for (const Span *span = step->spans; span < step->spans + step->count; span++)
        for (int64_t first = 0; first < span->tokens; first += tile_tokens) {
            const int64_t tokens = least(tile_tokens, span->tokens - first);
            const int64_t candidates = candidates_of(span, first + tokens - 1, r->stride);
            Tile tile = {{span, first, tokens, .kv_heads = 1}, candidates > r->count ? candidates : 0};
            const int64_t size = tokens * rank_pitch(&tile);
            tile.offset = used + size > ROUND_RANKS ? 0 : used;
            used = tile.offset + size;
            *most_ranks = greatest(*most_ranks, used);
            tiles[count++] = tile;
        }
    return count;
}

int wt_choose_positions(const Attention *a, const Step *step, const Pool *pool, Rows q, Rows weights,
                        int64_t stride, int64_t count, int32_t *chosen) {
    const int64_t tile_tokens = least(step->rows, divide_up(MOST_ROWS, a->heads));
    Round r = {{*a, pool->dtype, step, pool, q}, weights, stride, count, chosen};
    r.scratch_rows = tile_tokens * a->heads;
    Tile *tiles = malloc(step->rows * sizeof *tiles);
    if (!tiles) return NO_MEMORY;
    int64_t most_ranks = 0;
    const Tile *end = tiles + plan_tiles(&r, tile_tokens, tiles, &most_ranks);
    const int64_t scratch = thread_count() * scratch_floats(a, r.scratch_rows);
    r.scratch = new_floats(scratch + most_ranks);
    if (!r.scratch) return free(tiles), NO_MEMORY;
    r.ranks = (uint32_t *)(r.scratch + scratch);

    for (const Tile *tile = tiles; tile < end;) {
        int64_t jobs = 0, tokens = 0;
        r.tiles = tile;
        do {
            jobs += jobs_of(tile);
            tokens += tile->task.tokens;
        } while (++tile < end && (tile->offset || !jobs));
        const int64_t ranks = tile[-1].offset + tile[-1].task.tokens * rank_pitch(tile - 1);
        const int shared = ranks * a->heads * a->dim > SHARED_WORK;
        parallel_for(jobs, shared, score_job, &r);
        parallel_for(tokens, shared, choose_job, &r);
    }
    free(r.scratch);
    free(tiles);
    return 0;
}
