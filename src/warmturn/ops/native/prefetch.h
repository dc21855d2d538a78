/* A cursor that goes through keys and values ahead of their use, in the order in which they are stored.
 *
 * One core reads memory at full speed only if every line is prefetched, and only if the prefetches
 * are spread through the arithmetic: a burst of them fills the CPU's queue and stalls it. */
#pragma once

#include "common.h"

#define LINE_BYTES 64

typedef struct {
    const char *const *entry, *const *end; /* the addresses of the entries that are still to come */
    int64_t offset, bytes;                 /* the part of each entry that will be read */
    const char *at, *stop;                 /* what is left of the current run of adjacent bytes */
    int64_t owed;                          /* the bytes by which the cursor lags */
} Prefetch;

/* Moves the cursor on by about `wanted` bytes. It returns how many of them, which end at `at`, the
 * caller should prefetch as it works. Any that are not adjacent to those are prefetched here. */
INLINE int64_t take_bytes(Prefetch *p, int64_t wanted) {
    p->owed += wanted;
    while (p->at != p->stop || p->entry != p->end) {
        if (p->at == p->stop) {
            p->at = p->stop = *p->entry + p->offset;
            for (; p->entry != p->end && *p->entry + p->offset == p->stop; p->entry++)
                p->stop += p->bytes;
        }
        const int64_t taken = least(p->owed, p->stop - p->at);
        p->at += taken;
        p->owed -= taken;
        if (p->owed < p->bytes) return taken;
        for (int64_t i = -taken; i < 0; i += LINE_BYTES) __builtin_prefetch(p->at + i);
    }
    return 0;
}
