/* Chooses each token's experts. `Routing` in ops/blocks.py says how. */
#pragma once

#include "step.h"

/* `_Routing` in blocks.py has the same fields in the same order. */
typedef struct {
    int64_t experts, top_k, uses_sigmoid, normalises, groups, top_groups;
    double scale;
    const float *bias; /* or NULL */
} Routing;

/* The pairs of a token and one of its experts. Each array has `top_k` entries for each token. */
typedef struct {
    int64_t *tokens, *experts;
    float *weights;
} Choices;

/* Writes one token's choices. It overwrites that token's logits of the experts. */
void choose_experts(const Routing *routing, Rows logits, int64_t token, Choices choices);

/* Writes the choices in the order of their experts, keeping that of each expert's tokens. */
void sort_choices(const Routing *routing, int64_t count, Choices from, Choices to);
