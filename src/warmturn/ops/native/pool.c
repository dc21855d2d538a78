/* threads.h on POSIX threads, for a compiler that cannot share torch's OpenMP threads.
 *
 * One call of `parallel_for` is a round. The caller opens it, works in it, closes it, and waits only
 * for the workers that have entered it. So a worker that is slow to wake delays nobody. */
#if !defined(_OPENMP)

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "threads.h"

/* For how long a worker looks for the next round before it sleeps. This covers the gaps between
 * the kernels of a forward pass. */
#define SPIN_NANOSECONDS 200000
#define SPINS_BETWEEN_CHECKS 64
/* The usual size on Linux. On macOS a thread would get only 512 KiB. */
#define STACK_BYTES (8 << 20)

static struct {
    /* A caller holds `turn` for its whole round, and writes the next five fields before opening it. */
    pthread_mutex_t turn;
    Job job;
    const void *context;
    int64_t count;
    int threads; /* how many may take part, with the caller */
    int workers; /* how many have been started */

    APART atomic_uint round;     /* odd while a round is open */
    APART _Atomic int64_t next;  /* the lowest index that no thread has taken */
    APART atomic_int entered;    /* workers that may be reading the round's fields */
    APART atomic_int sleepers;
    pthread_mutex_t sleep_lock;
    pthread_cond_t opened;
} pool;

static int one_thread(void) { return 1; }
static int (*wanted_threads)(void) = one_thread;

/* Sets the function that says how many threads to use. Call this before any kernel. */
void wt_size_pool_by(int (*count)(void)) { wanted_threads = count; }

int thread_count(void) { return wanted_threads(); }

/* Makes the pool empty. A forked child needs this too: it has no workers, and may have held locks. */
static void reset(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.turn, NULL);
    pthread_mutex_init(&pool.sleep_lock, NULL);
    pthread_cond_init(&pool.opened, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* One turn of a waiting loop. Now and then it offers the core, in case threads outnumber cores. */
INLINE void relax(int64_t spins) {
    if (spins % SPINS_BETWEEN_CHECKS == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores */
#endif
}

INLINE int is_new(unsigned round, unsigned seen) { return round % 2 == 1 && round != seen; }

/* Waits until a round other than `seen` is open, and returns it. */
static unsigned await_round(unsigned seen, int64_t spin_nanoseconds) {
    const int64_t deadline = nanoseconds() + spin_nanoseconds;
    unsigned round;
    for (int64_t spins = 1; spins % SPINS_BETWEEN_CHECKS || nanoseconds() < deadline; spins++) {
        if (is_new(round = pool.round, seen)) return round;
        relax(spins);
    }
    pthread_mutex_lock(&pool.sleep_lock);
    pool.sleepers++;
    /* Any change ends the sleep, even if that round has closed since: more are likely to follow. */
    const unsigned before = pool.round;
    if (!is_new(before, seen))
        while (pool.round == before) pthread_cond_wait(&pool.opened, &pool.sleep_lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.sleep_lock);
    return pool.round;
}

static void take_jobs(int thread) {
    for (int64_t index; (index = pool.next++) < pool.count;) pool.job(pool.context, index, thread);
}

static void *work(void *number) {
    const int thread = (int)(intptr_t)number;
    int is_wanted = 1;
    for (unsigned seen = 0;;) {
        const unsigned round = await_round(seen, is_wanted ? SPIN_NANOSECONDS : 0);
        if (!is_new(round, seen)) continue;
        seen = round;
        /* Enter first and check afterwards. The caller does the reverse, so one sees the other. */
        pool.entered++;
        if (pool.round == round) {
            is_wanted = thread < pool.threads;
            if (is_wanted) take_jobs(thread);
        }
        pool.entered--;
    }
    return NULL;
}

/* Starts workers until there are `wanted`. If the system refuses one, the rest do its share. */
static void start_workers(int wanted) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    /* The workers inherit this mask, so that Ctrl-C goes to a thread that can act on it. */
    sigset_t blocked, before;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    for (pthread_t worker; pool.workers < wanted; pool.workers++)
        if (pthread_create(&worker, &attributes, work, (void *)(intptr_t)(pool.workers + 1))) break;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

void parallel_for(int64_t count, int shared, Job job, const void *context) {
    const int threads = shared && count > 1 ? thread_count() : 1;
    if (threads == 1) {
        for (int64_t index = 0; index < count; index++) job(context, index, 0);
        return;
    }
    pthread_mutex_lock(&pool.turn);
    if (pool.workers < threads - 1) start_workers(threads - 1);
    pool.job = job;
    pool.context = context;
    pool.count = count;
    pool.threads = threads;
    pool.next = 0;
    pool.round++;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.sleep_lock);
        pthread_cond_broadcast(&pool.opened);
        pthread_mutex_unlock(&pool.sleep_lock);
    }
    take_jobs(0);
    pool.round++;
    for (int64_t spins = 1; pool.entered; spins++) relax(spins);
    pthread_mutex_unlock(&pool.turn);
}

#endif
