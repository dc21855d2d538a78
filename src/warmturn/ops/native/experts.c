/* The router of a mixture of experts. */
#include "experts.h"

#include "vector.h"

/* Returns the index of the first of the greatest values. It is in range even if they are NaN. */
INLINE int64_t index_of_greatest(const float *values, int64_t count) {
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < count; i++) top = values[i] > top ? values[i] : top;
    int32_t first = count - 1;
#pragma omp simd reduction(min : first)
    for (int32_t i = 0; i < count; i++) {
        const int32_t candidate = values[i] == top ? i : INT32_MAX;
        first = candidate < first ? candidate : first;
    }
    return first;
}

static void softmax(float *values, int64_t count) {
    const float top = values[index_of_greatest(values, count)];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += values[i] = exponential(values[i] - top);
    for (int64_t i = 0; i < count; i++) values[i] /= sum;
}

/* Rules out the experts of all but the best groups. A group's score is the sum of its best two. */
static void keep_best_groups(const Routing *r, float *ranks) {
    const int64_t size = r->experts / r->groups;
    float scores[r->groups], kept[r->experts];
    for (int64_t group = 0; group < r->groups; group++) {
        float *own = memcpy(kept, ranks + group * size, size * sizeof *kept);
        const int64_t best = index_of_greatest(own, size);
        scores[group] = own[best];
        own[best] = -INFINITY;
        scores[group] += own[index_of_greatest(own, size)];
    }
    for (int64_t i = 0; i < r->experts; i++) kept[i] = -INFINITY;
    for (int64_t i = 0; i < r->top_groups; i++) {
        const int64_t group = index_of_greatest(scores, r->groups);
        scores[group] = -INFINITY;
        memcpy(kept + group * size, ranks + group * size, size * sizeof *kept);
    }
    memcpy(ranks, kept, sizeof kept);
}

void choose_experts(const Routing *r, Rows logits, int64_t token, Choices choices) {
    float *scores = row_of(logits, token), ranks[r->experts], sum = 1e-20f;
    if (r->uses_sigmoid) for (int64_t i = 0; i < r->experts; i++) scores[i] = sigmoid(scores[i]);
    else softmax(scores, r->experts);
    for (int64_t i = 0; i < r->experts; i++) ranks[i] = scores[i] + (r->bias ? r->bias[i] : 0);
    if (r->top_groups < r->groups) keep_best_groups(r, ranks);
    const int64_t first = token * r->top_k, end = first + r->top_k;
    for (int64_t at = first; at < end; at++) {
        const int64_t expert = index_of_greatest(ranks, r->experts);
        ranks[expert] = -INFINITY;
        choices.tokens[at] = token;
        choices.experts[at] = expert;
        choices.weights[at] = scores[expert];
        sum += scores[expert];
    }
    const float factor = r->normalises ? r->scale / sum : r->scale;
    for (int64_t at = first; at < end; at++) choices.weights[at] *= factor;
}

void sort_choices(const Routing *r, int64_t count, Choices from, Choices to) {
    int64_t next[r->experts + 1]; /* where each expert's next choice goes */
    memset(next, 0, sizeof next);
    for (int64_t i = 0; i < count; i++) next[from.experts[i] + 1]++;
    for (int64_t expert = 0; expert < r->experts; expert++) next[expert + 1] += next[expert];
    for (int64_t i = 0; i < count; i++) {
        const int64_t at = next[from.experts[i]]++;
        to.tokens[at] = from.tokens[i];
        to.experts[at] = from.experts[i];
        to.weights[at] = from.weights[i];
    }
}
