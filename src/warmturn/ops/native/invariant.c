/* Activation functions and small products, in which every element takes the same instructions
 * wherever it lies. invariant.py says why torch's own do not serve. */
#include "threads.h"
#include "vector.h"

/* _Activation in invariant.py has the same numbers. */
enum { SIGMOID, SILU, GELU, GELU_TANH, SOFTPLUS };

/* Activations go in whole blocks, padded at the end, so that no loop has a scalar tail. */
#define BLOCK 64
#define JOB_ELEMENTS (256 * BLOCK)
/* As in torch: above this, softplus(x) is x to within rounding. */
#define SOFTPLUS_THRESHOLD 20

/* A product keeps the sums of TILE rows by TILE outputs in registers. */
#define TILE (LANES == 16 ? 4 : 3)
#define JOB_ROWS (8 * TILE)
#define JOB_OUTPUTS (8 * TILE)
#define MIN_SHARED_PRODUCTS (1 << 16)

INLINE int64_t element_bytes(int64_t dtype) { return dtype == DTYPE_F32 ? 4 : 2; }

typedef struct {
    const char *in;
    char *out;
    int64_t size, dtype, function;
} Activation;

/* With u for the argument of the usual form, (1 + tanh(u)) / 2 is sigmoid(2 u). */
INLINE float gelu_tanh(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
INLINE float softplus(float x) { return x > SOFTPLUS_THRESHOLD ? x : log1pf(expf(x)); }

/* `tail` is the normal distribution's mass beyond |x|. The polynomial is Abramowitz and Stegun's
 * 7.1.26 for erfc, good to 1.5e-7. Unlike with erff, loops that call it can be vectorised. */
INLINE float gelu(float x) {
    const float z = fabsf(x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
    float sum = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    sum = t * (0.254829592f + t * (-0.284496736f + t * sum));
    const float tail = 0.5f * sum * exponential(-z * z);
    return x * (x > 0 ? 1 - tail : tail);
}

static void activate_block(float x[BLOCK], int64_t function) {
    switch (function) {
    case SIGMOID:
        for (int i = 0; i < BLOCK; i++) x[i] = sigmoid(x[i]);
        break;
    case SILU:
        for (int i = 0; i < BLOCK; i++) x[i] = silu(x[i]);
        break;
    case GELU:
        for (int i = 0; i < BLOCK; i++) x[i] = gelu(x[i]);
        break;
    case GELU_TANH:
        for (int i = 0; i < BLOCK; i++) x[i] = gelu_tanh(x[i]);
        break;
    case SOFTPLUS:
        for (int i = 0; i < BLOCK; i++) x[i] = softplus(x[i]);
        break;
    }
}

static void activate_job(const void *context, int64_t job, int thread) {
    const Activation *a = context;
    const int64_t end = least(a->size, (job + 1) * JOB_ELEMENTS);
    const int64_t bytes = element_bytes(a->dtype);
    float block[BLOCK] __attribute__((aligned(64))) = {0};
    for (int64_t at = job * JOB_ELEMENTS; at < end; at += BLOCK) {
        const int64_t size = least(BLOCK, end - at);
        widen(a->in + at * bytes, block, size, a->dtype);
        activate_block(block, a->function);
        narrow(block, a->out + at * bytes, size, a->dtype);
    }
}

/* Applies `function` to `size` contiguous elements of type `dtype`. `out` may be `in`. */
void wt_activate(const char *in, char *out, int64_t size, int64_t dtype, int64_t function) {
    const Activation activation = {in, out, size, dtype, function};
    parallel_for(divide_up(size, JOB_ELEMENTS), 1, activate_job, &activation);
}

/* out[m] = x[m] @ weights[m].T for each of `matrices`. _Product in invariant.py has the same fields. */
typedef struct {
    const float *x;      /* [matrices, rows, inputs] */
    const char *weights; /* [matrices, outputs, inputs], of type `dtype` */
    float *out;          /* [matrices, rows, outputs] */
    int64_t matrices, rows, inputs, outputs, dtype;
} Product;

/* Loads `count` elements, at most LANES, and fills the other lanes with zeros. */
INLINE Floats load_padded(const void *at, const int64_t count, const int dtype) {
    char padded[4 * LANES] = {0};
    if (count < LANES) at = memcpy(padded, at, count * element_bytes(dtype));
    if (dtype == DTYPE_F32) return *(const Floats *)at;
    return dtype == DTYPE_BF16 ? load_bf16(at) : load_f16(at);
}

/* Adds the products of `count` inputs, from `at` on, to a tile's sums. */
INLINE void add_inputs(Floats sums[TILE][TILE], const float *x, const char *weights[TILE],
                       int64_t inputs, int64_t at, const int64_t count, const int rows,
                       const int dtype) {
    Floats w[TILE];
    for (int o = 0; o < TILE; o++)
        w[o] = load_padded(weights[o] + at * element_bytes(dtype), count, dtype);
    for (int r = 0; r < rows; r++) {
        const Floats row = load_padded(x + r * inputs + at, count, DTYPE_F32);
        for (int o = 0; o < TILE; o++) sums[r][o] = add_product(sums[r][o], row, w[o]);
    }
}

/* Computes `rows` rows of TILE outputs. Each result has its own sum, in the order of the inputs. */
INLINE void multiply_tile(const Product *p, int64_t matrix, int64_t row, int64_t output,
                          const int rows, const int dtype) {
    const float *x = p->x + (matrix * p->rows + row) * p->inputs;
    float *out = p->out + (matrix * p->rows + row) * p->outputs + output;
    const int64_t outputs = least(TILE, p->outputs - output);
    const char *weights[TILE];
    for (int o = 0; o < TILE; o++) { /* past the last output, repeat it */
        const int64_t weight_row = matrix * p->outputs + output + least(o, outputs - 1);
        weights[o] = p->weights + weight_row * p->inputs * element_bytes(dtype);
    }
    Floats sums[TILE][TILE] = {0};
    int64_t at = 0;
    for (; at + LANES <= p->inputs; at += LANES)
        add_inputs(sums, x, weights, p->inputs, at, LANES, rows, dtype);
    if (at < p->inputs) add_inputs(sums, x, weights, p->inputs, at, p->inputs - at, rows, dtype);
    for (int r = 0; r < rows; r++)
        for (int o = 0; o < TILE; o++)
            if (o < outputs) out[r * p->outputs + o] = total(sums[r][o]);
}

INLINE void multiply_part(const Product *p, int64_t job, const int dtype) {
    const int64_t row_jobs = divide_up(p->rows, JOB_ROWS);
    const int64_t output_jobs = divide_up(p->outputs, JOB_OUTPUTS);
    const int64_t matrix = job / (row_jobs * output_jobs);
    const int64_t first_row = job / output_jobs % row_jobs * JOB_ROWS;
    const int64_t first_output = job % output_jobs * JOB_OUTPUTS;
    const int64_t end_row = least(p->rows, first_row + JOB_ROWS);
    const int64_t end_output = least(p->outputs, first_output + JOB_OUTPUTS);
    for (int64_t output = first_output; output < end_output; output += TILE) {
        int64_t row = first_row;
        for (; row + TILE <= end_row; row += TILE) multiply_tile(p, matrix, row, output, TILE, dtype);
        for (; row < end_row; row++) multiply_tile(p, matrix, row, output, 1, dtype);
    }
}

static void multiply_job(const void *context, int64_t job, int thread) {
    const Product *p = context;
    if (p->dtype == DTYPE_F32) multiply_part(p, job, DTYPE_F32);
    else if (p->dtype == DTYPE_BF16) multiply_part(p, job, DTYPE_BF16);
    else multiply_part(p, job, DTYPE_F16);
}

/* Multiplies by weights that are not packed. It is for small ones: wt_linear is faster. */
void wt_multiply_plain(const Product *p) {
    const int64_t jobs = p->matrices * divide_up(p->rows, JOB_ROWS) * divide_up(p->outputs, JOB_OUTPUTS);
    const int64_t products = p->matrices * p->rows * p->inputs * p->outputs;
    parallel_for(jobs, products >= MIN_SHARED_PRODUCTS, multiply_job, p);
}
