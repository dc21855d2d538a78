/* Divides work among threads. No result may depend on how many there are, or on which does what. */
#pragma once

#include "common.h"

/* Fields that different threads write are this far apart. Apple's cache lines are this long. */
#define APART _Alignas(128)

/* Does one piece of work. `thread` is below `thread_count()`, and no two running jobs share one, so
 * it can select scratch memory. */
typedef void (*Job)(const void *context, int64_t index, int thread);

/* The most threads that `parallel_for` uses. */
int thread_count(void);

/* Runs `job` for each index in [0, count), and returns when all are done. Each free thread takes
 * the lowest index that is left, so a job should take at least a microsecond. If `shared` is 0,
 * because the work is too small to be worth it, this thread does it all. A job may not call this. */
void parallel_for(int64_t count, int shared, Job job, const void *context);

/* Like `parallel_for`, but each thread mostly runs consecutive indices. This suits jobs that stream
 * through memory: each reads on where the last stopped, so they can be small and end together. */
void parallel_in_shares(int64_t count, int shared, Job job, const void *context);
