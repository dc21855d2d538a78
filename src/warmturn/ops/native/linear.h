/* A packed weight matrix, and the products that other kernels may call. */
#pragma once

#include "common.h"

/* The types of weights. The first three equal the DTYPE constants. */
enum { FORMAT_F32, FORMAT_BF16, FORMAT_F16, FORMAT_INT8, FORMAT_INT4 };

/* The number of inputs in a block. Quantised weights and activations have one scale for each block.
 * GROUP in ops/reference/quantized.py must be the same. */
#define BLOCK 32

/* Weights are stored in the order in which they are read: [expert][panel][block][step][output][lane].
 * A panel is as many outputs as two SIMD vectors have lanes. In each step of the inner loop, a lane
 * holds consecutive weights of one output: one float, two bfloat16, four int8 or eight int4.
 * A quantised block ends with its scales. */
typedef struct {
    const char *weights;
    const float *bias; /* [expert][output], or NULL */
    int64_t format, inputs, outputs, experts;
} Matrix;

/* Computes out = x @ weights.T + bias. x and out are contiguous, and float32 or bfloat16.
 * `experts` is NULL, or holds each row's expert. Rows of the same expert should be adjacent.
 * A row's result does not depend on the other rows or on the number of threads.
 * Starts its own threads. Returns 0, NO_MEMORY or BAD_INDEX. */
int wt_linear(const Matrix *matrix, const void *x, void *out, int64_t rows, int dtype,
              const int64_t *experts);
