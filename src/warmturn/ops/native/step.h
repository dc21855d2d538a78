/* One step's metadata. ops/metadata.py builds it and describes the fields. */
#pragma once

#include "common.h"

/* Consecutive tokens of one sequence. This is `SpanRow` in ops/metadata.py. */
typedef struct {
    int64_t row, start, tokens, slot, full_kept, window_start;
    int64_t full_row, window_row, first_stop, end_stop;
} Span;

/* After this many of a span's tokens, its recurrent state is written to this slot. A span has a stop
 * for each capture, and a last one for its end and its own slot. */
typedef struct {
    int64_t tokens, slot;
} Stop;

typedef struct {
    const Span *spans;
    const Stop *stops;
    const int64_t *full, *window; /* the spans' block tables, concatenated */
    /* `count` is the number of spans, and `rows` the number of tokens in all of them. */
    int64_t count, rows, full_columns, window_columns, page_tokens;
} Step;

/* Activations, with one row for each token. `stride` is in floats. */
typedef struct {
    float *data;
    int64_t stride;
} Rows;

/* One part of a layer's state. KV has an entry for each token of each page, and recurrent state one
 * for each slot. `stride` is the bytes between entries. `column` is the column of the block table
 * that lists a KV part's pages. */
typedef struct {
    char *data;
    int64_t stride, column, dtype;
} Pool;

INLINE float *row_of(Rows rows, int64_t row) { return rows.data + row * rows.stride; }
INLINE Rows from_column(Rows rows, int64_t column) { return (Rows){rows.data + column, rows.stride}; }
INLINE float *state_in(const Pool *pool, int64_t slot) {
    return (float *)(pool->data + slot * pool->stride);
}
