/* The threads are OpenMP's, which torch uses too, so that the two never compete for the cores.
 * pool.c takes this file's place in a build without OpenMP. */
#if defined(_OPENMP)

#include <omp.h>

#include "threads.h"

int thread_count(void) { return omp_get_max_threads(); }

void parallel_for(int64_t count, int shared, Job job, const void *context) {
    if (!shared || count < 2) {
        for (int64_t index = 0; index < count; index++) job(context, index, 0);
        return;
    }
#pragma omp parallel for schedule(dynamic)
    for (int64_t index = 0; index < count; index++) job(context, index, omp_get_thread_num());
}

#endif
