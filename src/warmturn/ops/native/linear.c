/* Products of activations and packed weights: divides the work, and stores the results. The same
 * layout serves decode and prefill. */
#include "linear_inputs.h"
#include "threads.h"

/* Rows are taken in bands, which stay in a core's cache while the weights stream past them. */
#define BAND_BYTES (384 << 10)
#define BAND_ROWS 192
/* Below these sizes, another thread costs more than it saves. */
#define SHARED_INPUTS 8192
#define SHARED_PRODUCTS 32768
/* More jobs even out threads of unequal speed, but each job starts with nothing prefetched. */
#define JOBS_PER_THREAD 4
#define LEAST_JOB_PRODUCTS (1 << 20)
/* Fewer rows than this are bound by memory, so a thread that waits wastes its core's bandwidth. Their
 * jobs are smaller, and run in consecutive shares. */
#define STREAMING_ROWS 16
#define STREAMING_JOBS_PER_THREAD 32
#define LEAST_STREAMING_PRODUCTS (1 << 16)

/* The product with one part of a matrix. The panels are divided into `stripes`, and a job multiplies
 * one stripe by `bands_per_job` bands. */
typedef struct {
    const Product *product;
    const Part *part;
    int64_t blocks, panels;
    Tile *tiles;
    int64_t *bands; /* the first tile of each band, and then the number of tiles */
    int64_t band_count, bands_per_job, stripes;
} Plan;

int wt_linear_panel(void) { return PANEL; }
int wt_linear_takes_unsigned(void) { return DOT_TAKES_UNSIGNED; }

/* Splits each expert's rows into even tiles of at most `most` rows. Returns the number of tiles. */
static int64_t split_rows(const Product *p, int64_t most, Tile *tiles) {
    int64_t count = 0;
    for (int64_t first = 0; first < p->rows;) {
        const int64_t expert = p->experts ? p->experts[first] : 0;
        int64_t end = p->experts ? first : p->rows;
        while (end < p->rows && p->experts[end] == expert) end++;
        for (int64_t left = divide_up(end - first, most); left; left--) {
            tiles[count] = (Tile){first, divide_up(end - first, left), expert};
            first += tiles[count++].rows;
        }
    }
    return count;
}

/* Splits each expert's tiles into even bands of at most `most` tiles. Returns the number of bands. */
static int64_t split_tiles(const Tile *tiles, int64_t tile_count, int64_t most, int64_t *bands) {
    int64_t count = 0;
    for (int64_t first = 0; first < tile_count;) {
        int64_t end = first;
        while (end < tile_count && tiles[end].expert == tiles[first].expert) end++;
        for (int64_t left = divide_up(end - first, most); left; left--) {
            bands[count++] = first;
            first += divide_up(end - first, left);
        }
    }
    bands[count] = tile_count;
    return count;
}

/* Writes a row's sums to `count` consecutive outputs of the matrix, starting at `target`. */
INLINE void store_run(const Product *p, int64_t row, int64_t expert, int64_t target,
                      float *restrict sums, const int count) {
    const Matrix *m = p->matrix;
    if (m->bias) {
        const float *bias = m->bias + expert * m->outputs + target;
        for (int i = 0; i < count; i++) sums[i] += bias[i];
    }
    const int64_t at = (p->out_rows ? p->out_rows[row] : row) * m->outputs + target;
    /* The rows are far apart, so the CPU would not foresee the next panel's writes. */
    for (int i = 0; p->dtype == DTYPE_F32 && i < count; i += CACHE_LINE / sizeof(float))
        __builtin_prefetch((float *)p->out + at + PANEL + i, 1, 2);
    if (p->adds) {
        const float factor = p->factors ? p->factors[row] : 1;
        float *restrict to = (float *)p->out + at;
        for (int i = 0; i < count; i++) to[i] += factor * sums[i];
    } else if (p->dtype == DTYPE_F32) {
        memcpy((float *)p->out + at, sums, count * sizeof *sums);
    } else {
        uint16_t *restrict to = (uint16_t *)p->out + at;
        for (int i = 0; i < count; i++) to[i] = float_to_bf16(sums[i]);
    }
}

/* Writes the sums of the panel whose first output in its part is `first`. */
static void store(const Product *p, const Panel *panel, int64_t first) {
    const Part *part = panel->part;
    const Tile *last = panel->tiles + panel->tile_count - 1;
    const int64_t *targets = part->targets + first, count = least(PANEL, part->outputs - first);
    const int is_one_run = count == PANEL && targets[PANEL - 1] == targets[0] + PANEL - 1;
    for (int64_t row = panel->tiles->first; row < last->first + last->rows; row++) {
        float *restrict sums = panel->sums[row - panel->tiles->first];
        if (part->row_scales) {
            const float *scales = part->row_scales + last->expert * part->outputs + first;
            for (int i = 0; i < count; i++) sums[i] *= scales[i];
        }
        if (is_one_run) store_run(p, row, last->expert, *targets, sums, PANEL);
        else for (int i = 0; i < count; i++) store_run(p, row, last->expert, targets[i], sums + i, 1);
    }
}

static void prepare_job(const void *context, int64_t tile, int thread) {
    const Plan *plan = context;
    prepare(plan->product, plan->part, plan->tiles + tile);
}

static void multiply_job(const void *context, int64_t job, int thread) {
    const Plan *plan = context;
    const Part *part = plan->part;
    _Alignas(CACHE_LINE) float sums[BAND_ROWS][PANEL];
    const int64_t stripe = job % plan->stripes, first_band = job / plan->stripes * plan->bands_per_job;
    const int64_t first = plan->panels * stripe / plan->stripes;
    const int64_t end = plan->panels * (stripe + 1) / plan->stripes;
    Panel panel = {.part = part, .blocks = plan->blocks, .sums = sums};
    for (int64_t band = first_band; band < first_band + plan->bands_per_job; band++) {
        panel.tiles = plan->tiles + plan->bands[band];
        panel.tile_count = plan->bands[band + 1] - plan->bands[band];
        for (int64_t index = first; index < end; index++) {
            const int64_t in_stack = panel.tiles->expert * plan->panels + index;
            panel.weights = part->weights + in_stack * part->panel_bytes;
            __builtin_prefetch(part->targets + index * PANEL); /* `store` reads these two */
            __builtin_prefetch(part->targets + index * PANEL + PANEL - 1);
            if (is_integer(part->encoding)) multiply_integers(&panel);
            else if (part->encoding == FLOAT8) multiply_float8(&panel);
            else multiply_floats(&panel);
            store(plan->product, &panel, index * PANEL);
        }
    }
}

/* Returns into how many stripes to divide the panels, if each stripe makes `band_sets` jobs. */
static int64_t count_stripes(int64_t panels, int64_t band_sets, int64_t products, int streams) {
    const int64_t threads = thread_count();
    const int64_t most_rounds = streams ? STREAMING_JOBS_PER_THREAD : JOBS_PER_THREAD;
    const int64_t least_products = streams ? LEAST_STREAMING_PRODUCTS : LEAST_JOB_PRODUCTS;
    const int64_t rounds = least(most_rounds, 1 + products / (threads * least_products));
    int64_t stripes = least(panels, divide_up(threads * rounds, band_sets));
    /* With few jobs, their number has to be a multiple of the threads', or some would wait. */
    while (stripes < panels && stripes * band_sets % threads &&
           stripes * band_sets < 4 * JOBS_PER_THREAD * threads)
        stripes++;
    return stripes;
}

static int multiply_part(const Product *p, const Part *part) {
    const int64_t inputs = p->matrix->inputs, most = tile_rows(input_encoding(part));
    Plan plan = {p, part, divide_up(inputs, BLOCK), divide_up(part->outputs, PANEL)};
    int64_t row_bytes = plan.blocks * input_block_bytes(input_encoding(part));
    if (widens_weights(part, p->rows)) row_bytes += plan.blocks * sizeof(WidenedInputs);
    const int64_t index_bytes = round_up((p->rows + 1) * (sizeof(Tile) + sizeof(int64_t)), CACHE_LINE);
    char *memory = aligned_alloc(CACHE_LINE, index_bytes + round_up(p->rows * row_bytes, CACHE_LINE));
    if (!memory) return NO_MEMORY;
    plan.tiles = (Tile *)memory;
    plan.bands = (int64_t *)(plan.tiles + p->rows);

    const int64_t tile_count = split_rows(p, most, plan.tiles);
    for (Tile *tile = plan.tiles; tile < plan.tiles + tile_count; tile++)
        tile->inputs = memory + index_bytes + tile->first * row_bytes;
    parallel_for(tile_count, p->rows * inputs > SHARED_INPUTS, prepare_job, &plan);

    const int64_t band_tiles = least(BAND_ROWS / most, 1 + BAND_BYTES / (row_bytes * most));
    plan.band_count = split_tiles(plan.tiles, tile_count, band_tiles, plan.bands);
    /* Rows that add to one row of `out` must do so in order, so each job then takes all the bands. */
    plan.bands_per_job = p->out_rows ? plan.band_count : 1;
    const int64_t band_sets = plan.band_count / plan.bands_per_job;
    const int64_t products = p->rows * inputs * part->outputs;
    const int streams = p->rows < STREAMING_ROWS, shared = products > SHARED_PRODUCTS;
    plan.stripes = count_stripes(plan.panels, band_sets, products, streams);
    if (streams) parallel_in_shares(plan.stripes * band_sets, shared, multiply_job, &plan);
    else parallel_for(plan.stripes * band_sets, shared, multiply_job, &plan);
    free(memory);
    return 0;
}

int multiply(Product p) {
    for (int64_t row = 0; p.experts && row < p.rows; row++)
        if (p.experts[row] < 0 || p.experts[row] >= p.matrix->experts) return BAD_INDEX;
    int error = 0;
    for (int64_t i = 0; p.rows && !error && i < p.matrix->part_count; i++)
        error = multiply_part(&p, p.matrix->parts + i);
    return error;
}

/* `multiply`, for Python. `experts` may be NULL. */
int wt_linear(const Matrix *m, const void *x, void *out, int64_t rows, int dtype,
              const int64_t *experts) {
    return multiply((Product){m, x, out, rows, dtype, experts});
}

typedef struct {
    const Matrix *matrix;
    const int64_t *indices;
    float *out;
} Lookup;

static void lookup_job(const void *context, int64_t row, int thread) {
    const Lookup *lookup = context;
    const Part *part = lookup->matrix->parts;
    const int64_t index = lookup->indices[row], inputs = lookup->matrix->inputs;
    const char *weights = part->weights + index / PANEL * part->panel_bytes;
    const Panel panel = {part, weights, divide_up(inputs, BLOCK)};
    float values[panel.blocks * BLOCK];
    if (is_integer(part->encoding)) integer_row(&panel, index % PANEL, values);
    else if (part->encoding == FLOAT8) float8_row(&panel, index % PANEL, values);
    else float_row(&panel, index % PANEL, values);
    const float scale = part->row_scales ? part->row_scales[index] : 1;
    float *out = lookup->out + row * inputs;
    for (int64_t i = 0; i < inputs; i++) out[part->columns ? part->columns[i] : i] = values[i] * scale;
}

int wt_linear_rows(const Matrix *m, const int64_t *indices, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= m->parts->outputs) return BAD_INDEX;
    parallel_for(count, count * m->inputs > SHARED_INPUTS, lookup_job, &(Lookup){m, indices, out});
    return 0;
}
