/* Runs under qemu. It calls the kernels for a test process, whose memory it fetches on demand.
 *
 * The arguments point into that process. Touching such an address faults here, and the handler asks
 * for the chunk around it and maps it at the same address. After the call, the chunks that were
 * written go back, and all are unmapped. emulator.py is the other end. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHUNK (1 << 16)
#define MAX_CHUNKS (1 << 15)
enum { FETCH, STORE, RETURN, UNKNOWN_NAME };

/* Arm's calling convention puts eight words in registers, and the rest on the stack. */
typedef uint64_t U;
typedef U (*Kernel)(U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U, U);
static struct { char name[64]; uint64_t threads, runs, words[24]; } call;

static struct { char *start; int written; } chunks[MAX_CHUNKS];
static int chunk_count;
static atomic_flag fetching;

static void transfer(int sending, void *data, size_t size) {
    for (char *at = data; size;) {
        const ssize_t moved = sending ? write(1, at, size) : read(0, at, size);
        if (moved <= 0) _exit(0); /* the test process has gone */
        at += moved;
        size -= moved;
    }
}

static void say(uint64_t kind, uint64_t value) { transfer(1, (uint64_t[]){kind, value}, 16); }

/* A chunk is mapped for reading at its first fault, and for writing too at its second. */
static void on_fault(int signal, siginfo_t *info, void *context) {
    char *start = (char *)((uintptr_t)info->si_addr / CHUNK * CHUNK);
    while (atomic_flag_test_and_set(&fetching)) usleep(10);
    int index = chunk_count - 1;
    while (index >= 0 && chunks[index].start != start) index--;
    if (index >= 0) {
        chunks[index].written = 1;
        mprotect(start, CHUNK, PROT_READ | PROT_WRITE);
    } else {
        if (chunk_count == MAX_CHUNKS) abort();
        /* It is filled elsewhere and then moved, so that no other thread sees it half full. */
        char *copy = mmap(NULL, CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        say(FETCH, (uintptr_t)info->si_addr);
        transfer(0, copy, CHUNK);
        mprotect(copy, CHUNK, PROT_READ);
        if (mremap(copy, CHUNK, CHUNK, MREMAP_MAYMOVE | MREMAP_FIXED, start) != start) abort();
        chunks[chunk_count].start = start;
        chunks[chunk_count++].written = 0;
    }
    atomic_flag_clear(&fetching);
}

static void return_chunks(void) {
    for (int index = 0; index < chunk_count; index++) {
        if (chunks[index].written) {
            say(STORE, (uintptr_t)chunks[index].start);
            transfer(1, chunks[index].start, CHUNK);
        }
        munmap(chunks[index].start, CHUNK);
    }
    chunk_count = 0;
}

/* Replaces the C library's, which clears memory with `dc zva`. When that instruction faults, qemu 7
 * resumes at the wrong place, and some of the memory stays as it was. */
void *memset(void *to, int value, size_t size) {
    for (size_t i = 0; i < size; i++) ((volatile char *)to)[i] = value;
    return to;
}

static int thread_count(void) { return call.threads; }

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror());
    void (*size_pool_by)(int (*)(void)) = dlsym(library, "wt_size_pool_by");
    void (*set_openmp_threads)(int) = dlsym(library, "omp_set_num_threads");
    if (size_pool_by) size_pool_by(thread_count);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    for (say(RETURN, 0);;) {
        transfer(0, &call, sizeof call);
        const Kernel kernel = dlsym(library, call.name);
        if (!kernel || !call.runs) {
            say(kernel ? RETURN : UNKNOWN_NAME, 0);
            continue;
        }
        if (set_openmp_threads) set_openmp_threads(call.threads);
        const U *w = call.words;
        const U result = kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10],
                                w[11], w[12], w[13], w[14], w[15], w[16], w[17], w[18], w[19],
                                w[20], w[21], w[22], w[23]);
        return_chunks();
        say(RETURN, result);
    }
}
