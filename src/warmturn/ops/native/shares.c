/* Work stealing, on top of `parallel_for`. Each thread has a share of consecutive indices, and takes
 * them from the front. When its own are gone, it takes the other shares' from the back. */
#include <stdatomic.h>

#include "threads.h"

typedef struct {
    APART _Atomic int64_t unclaimed; /* claiming comes first, so the two ends never cross */
    _Atomic int64_t end;             /* of the indices that no other thread has taken */
    int64_t first;
} Share;

typedef struct {
    Job job;
    const void *context;
    Share *shares;
    int64_t share_count;
} Work;

/* Returns whether the caller may take one more index of the share. */
static int claim(Share *share) { return share->unclaimed > 0 && share->unclaimed-- > 0; }

static void work_from_share(const void *context, int64_t number, int thread) {
    const Work *work = context;
    Share *own = work->shares + number;
    for (int64_t index = own->first; claim(own); index++) work->job(work->context, index, thread);
    for (int64_t i = 1; i < work->share_count; i++) {
        Share *other = work->shares + (number + i) % work->share_count;
        while (claim(other)) work->job(work->context, --other->end, thread);
    }
}

void parallel_in_shares(int64_t count, int shared, Job job, const void *context) {
    if (!count) return;
    const int64_t share_count = shared ? least(count, thread_count()) : 1;
    Share shares[share_count];
    for (int64_t i = 0; i < share_count; i++) {
        const int64_t first = count * i / share_count, end = count * (i + 1) / share_count;
        shares[i].first = first;
        atomic_init(&shares[i].end, end);
        atomic_init(&shares[i].unclaimed, end - first);
    }
    parallel_for(share_count, shared, work_from_share, &(Work){job, context, shares, share_count});
}
