/* The kernels that mix tokens, and so read and write state. Each starts its own threads. The methods
 * of `Backend` in ops/backend.py say what they compute. */
#pragma once

#include "step.h"

typedef struct {
    int64_t heads, kv_heads, dim, window; /* window is 0 for full attention */
    double scale;
    const float *sinks; /* or NULL */
} Attention;

typedef struct {
    int64_t width, channels;
    const float *taps, *bias; /* bias may be NULL */
} Conv;

typedef struct {
    int64_t heads, key_heads, key_dim, value_dim, by_channel;
} Scan;

/* `pools[0]` holds the keys, and `pools[1]` the values. Returns 0 or NO_MEMORY. */
int wt_attention(const Attention *attention, const Step *step, const Pool *pools, Rows q, Rows k,
                 Rows v, Rows out);

/* Only the part of `wt_attention` that writes the new keys and values to their pages. */
void store_kv(const Attention *attention, const Step *step, const Pool *pools, Rows k, Rows v);

/* In these two, `window` only says whether the pools are window KV. */
void wt_store_rows(const Attention *attention, const Step *step, const Pool *pool, Rows rows);
/* `chosen` is [rows, width]. Returns 0 or NO_MEMORY. */
int wt_sparse_attention(const Attention *attention, const Step *step, const Pool *pools, Rows q,
                        const int32_t *chosen, int64_t width, Rows out, Rows lse);

/* `index` gives the heads and their dimension. `chosen` is [rows, count]. Returns 0 or NO_MEMORY. */
int wt_choose_positions(const Attention *index, const Step *step, const Pool *pool, Rows q,
                        Rows weights, int64_t stride, int64_t count, int32_t *chosen);

void wt_conv(const Conv *conv, const Step *step, const Pool *states, Rows x, Rows out);

/* A scan's pools, in the order of `ScanBuffer` in ops/memory.py. Without a buffer, the data of all
 * but the first is NULL. */
enum { SCAN_STATES, SCAN_KEYS, SCAN_UPDATES, SCAN_DECAYS, SCAN_COUNTS, SCAN_POOLS };

/* `decay` is the factor itself, not its logarithm. `beta.data` is NULL without the delta rule. */
void wt_scan(const Scan *scan, const Step *step, const Pool *pools, Rows q, Rows k, Rows v,
             Rows decay, Rows beta, Rows out);

void wt_flush_scan(const Scan *scan, const Pool *pools, const int64_t *slots, int64_t count);
