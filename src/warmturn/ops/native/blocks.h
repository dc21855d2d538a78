/* The fused decoder, for kernels that run one as a part of their work. blocks.c describes it. */
#pragma once

#include "step.h"

typedef struct Decoder Decoder;

int wt_decoder(const Decoder *d, const Pool *pools, const Step *step, float *hidden,
               const int64_t *wanted, int64_t outputs, float *kept, float *embedded, float *tapped,
               char *workspace);
