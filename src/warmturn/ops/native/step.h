/* One step's spans, as ops/step.py lays them out. */
#pragma once

#include "common.h"

typedef struct {
    int64_t row, start, tokens, slot, full_kept, window_start;
    int64_t full_row, window_row, first_stop, end_stop;
} Span;

/* After so many of a span's tokens, recurrent state goes to this slot. The last is its own. */
typedef struct {
    int64_t tokens, slot;
} Stop;

typedef struct {
    const Span *spans;
    const Stop *stops;
    const int64_t *full, *window; /* page tables */
    int64_t count, rows, full_columns, window_columns, page_tokens;
} Step;

/* Activations, a row for each token. */
typedef struct {
    float *data;
    int64_t stride;
} Rows;

/* One part of a layer's state: an entry for each token of each page, or for each slot. */
typedef struct {
    char *data;
    int64_t stride, column;
} Pool;

INLINE float *row_of(Rows rows, int64_t row) { return rows.data + row * rows.stride; }
INLINE Rows from_column(Rows rows, int64_t column) { return (Rows){rows.data + column, rows.stride}; }
INLINE float *state_in(const Pool *pool, int64_t slot) {
    return (float *)(pool->data + slot * pool->stride);
}
