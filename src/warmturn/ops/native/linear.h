/* A packed weight matrix, and the product that other kernels may call. packing.py writes the layout
 * that is described here, and linear.py has these structures with their fields in the same order. */
#pragma once

#include "common.h"

/* Activations are quantised a block of inputs at a time. Rows are padded to whole blocks. */
#define BLOCK 32
/* Quantised weights are stored a chunk of inputs at a time. This is `SUPER_GROUP` in quantized.py. */
#define CHUNK 256

/* How weights are encoded. The first three equal the DTYPE constants. With TABLE, a 4-bit code is an
 * index in `levels`. WIDE_TABLE is the same, for levels that need all eight bits. */
enum { F32, BF16, F16, FLOAT8, INT2, INT3, INT4, INT5, INT6, INT8, TABLE, WIDE_TABLE };
/* The types of scales, besides the first four above. */
enum { TWO_LEVEL = FLOAT8 + 1 };
enum { NO_OFFSETS, MINIMUMS, ZERO_POINTS };

/* The rows of a matrix that have one format. `Format` in quantized.py says what a weight's value is.
 *
 * Weights are stored in the order in which they are read, as [expert][panel]. A panel is as many
 * outputs as two SIMD vectors have lanes, and each lane works on one output.
 *
 * A panel of floats is [input][output], except that a lane holds the bfloat16 of two inputs.
 *
 * A quantised panel is a series of chunks. Each has, where the format does, its super scales and
 * super offsets as [output], its scales and offsets as [group][output], and then its codes. Float8
 * codes are [input][output]. Integer codes are in blocks, which linear_codes.h describes. */
typedef struct {
    const char *weights;
    const float *row_scales; /* [expert][output], or NULL */
    const int32_t *columns;  /* [expert][input]: the input that each column multiplies, or NULL */
    const int64_t *targets;  /* rising: the matrix's output that each of the part's outputs is */
    int64_t outputs, panel_bytes, encoding;

    int64_t group; /* `group` is a power of two from 16 to CHUNK */
    int64_t scale_type, offsets;
    int64_t zero; /* what the products subtract from each unpacked byte */
    int64_t keeps_inputs; /* whether integer weights multiply float32 activations, and not int8 */
    int8_t levels[16];
} Part;

typedef struct {
    const Part *parts;
    const float *bias; /* [expert][output], or NULL */
    int64_t part_count, inputs, outputs, experts;
} Matrix;

/* The product out = x @ weights.T + bias. x and out are contiguous. */
typedef struct {
    const Matrix *matrix;
    const void *x;
    void *out;
    int64_t rows;
    int64_t dtype; /* of x and out: float32 or bfloat16 */
    /* Each of these has an entry for each row of the product, or is NULL. */
    const int64_t *experts; /* its expert. Rows of one expert should be adjacent. */
    const int64_t *x_rows;  /* the row of x that it reads */
    const int64_t *out_rows; /* the row of out that it goes to, which several may share */
    const float *factors;    /* what it is multiplied by */
    /* Whether to add to a float32 `out`, in the order of the rows. The last two above need this. */
    int64_t adds;
} Product;

/* A row's result does not depend on the other rows or on the number of threads.
 * Starts its own threads. Returns 0, NO_MEMORY or BAD_INDEX. */
int multiply(Product product);

/* Unpacks rows of a matrix that has one part, for an embedding. Returns 0 or BAD_INDEX. */
int wt_linear_rows(const Matrix *m, const int64_t *indices, float *out, int64_t count);
