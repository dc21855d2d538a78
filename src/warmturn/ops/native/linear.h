/* A packed weight matrix, and the products that other kernels may call. */
#pragma once

#include "common.h"

/* The first three are the DTYPE constants. */
enum { FORMAT_F32, FORMAT_BF16, FORMAT_F16, FORMAT_INT8, FORMAT_INT4 };

/* Inputs in a block. Quantised weights and activations have one scale for each. */
#define BLOCK 32

/* Weights lie in the order in which they are read: [expert][panel][block][step][output][lane].
 * A panel is two vectors' worth of outputs. A lane holds one output's consecutive weights: one
 * float, two bfloat16, four int8 or eight int4. A quantised block ends with its scales. */
typedef struct {
    const char *weights;
    const float *bias; /* [expert][output], or NULL */
    int64_t format, inputs, outputs, experts;
} Matrix;

/* out = x @ weights.T + bias, where x and out are contiguous, and float32 or bfloat16.
 * `experts` is NULL, or holds each row's matrix in a stack; equal ones should be adjacent.
 * A row's result does not depend on the other rows or on the threads.
 * Starts its own threads. Returns 0, or one of the errors. */
int wt_linear(const Matrix *matrix, const void *x, void *out, int64_t rows, int dtype,
              const int64_t *experts);
