"""The parallel loops with each kind of compiler, and the flags that a compiler is given."""

import ctypes
import multiprocessing
import platform
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compilers
import pytest
import torch

from warmturn.ops.native import compiler, library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

JOBS = """
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include "threads.h"

typedef struct { int threads; atomic_int runs[64], busy[64], faults; } Tally;

static void count(const void *context, int64_t index, int thread) {
    Tally *tally = (Tally *)context;
    if (thread >= tally->threads || tally->busy[thread]++) tally->faults++;
    if (index % 5 == 0) sched_yield();
    tally->runs[index]++;
    tally->busy[thread]--;
}

/* Counts jobs that did not run exactly once, or that had a wrong or shared thread number. */
int faults(int rounds) {
    int found = 0;
    for (int round = 0; round < rounds; round++) {
        Tally tally = {thread_count()};
        if (round % 3) parallel_for(round % 64, round % 7, count, &tally);
        else parallel_in_shares(round % 64, round % 7, count, &tally);
        for (int index = 0; index < 64; index++) found += tally.runs[index] != (index < round % 64);
        found += tally.faults;
    }
    return found;
}

static void meet(const void *context, int64_t index, int thread) {
    Tally *tally = (Tally *)context;
    const time_t deadline = time(NULL) + 20;
    tally->busy[0]++;
    while (tally->busy[0] < tally->threads && time(NULL) < deadline) sched_yield();
    tally->runs[thread] = 1;
}

/* Returns how many threads took part in jobs that wait for each other. */
int threads_at_once(void) {
    Tally tally = {thread_count()};
    parallel_for(tally.threads, 1, meet, &tally);
    int found = 0;
    for (int thread = 0; thread < 64; thread++) found += tally.runs[thread];
    return found;
}

/* The first job is held up until all the others have run, or fails after a long wait. */
static void hold_up_the_first(const void *context, int64_t index, int thread) {
    Tally *tally = (Tally *)context;
    const time_t deadline = time(NULL) + 20;
    while (index == 0 && tally->busy[0] < 63 && time(NULL) < deadline) sched_yield();
    if (index == 0) tally->runs[0] = tally->busy[0];
    tally->busy[0]++;
}

int jobs_done_while_one_waits(void) {
    Tally tally = {thread_count()};
    parallel_in_shares(64, 1, hold_up_the_first, &tally);
    return tally.runs[0];
}
"""


@pytest.fixture(
    scope="module", params=["cc", "without OpenMP", pytest.param("clang", marks=pytest.mark.slow)]
)
def jobs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    command = request.param
    if command == "without OpenMP":
        command = compilers.without_openmp(folder)
    if not shutil.which(command):
        pytest.skip(f"needs {command}")
    for name in ("common.h", "threads.h", "threads.c", "pool.c", "shares.c"):
        shutil.copy(library._SOURCES / name, folder)
    # Reading the headers of the vector instructions would take most of the time.
    target = ("-march=x86-64",) if platform.machine() == "x86_64" else None
    (folder / "jobs.c").write_text(JOBS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", command)
        patch.setattr(library, "_SOURCES", folder)
        patch.setattr(library, "user_cache_path", lambda name: folder / "cache")
        built = library.load.__wrapped__(target)
    if request.param != "cc":
        assert has_own_threads(built)
    return built


def has_own_threads(jobs):
    return hasattr(jobs, "wt_size_pool_by")


@pytest.fixture(autouse=True)
def torch_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def test_it_runs_as_many_threads_as_torch_does(jobs):
    for threads in (3, 1, 4, 2):
        torch.set_num_threads(threads)
        assert jobs.threads_at_once() == threads
        assert jobs.faults(70) == 0
        time.sleep(0.005)  # so that the workers fall asleep


def test_the_other_threads_take_over_the_share_of_one_that_is_held_up(jobs):
    for threads in (2, 3):
        torch.set_num_threads(threads)
        assert jobs.jobs_done_while_one_waits() == 63


def test_threads_may_call_it_at_once(jobs):
    def call(threads):
        torch.set_num_threads(threads)
        return jobs.faults(2000 if has_own_threads(jobs) else 70)

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(call, (2, 3, 4))) == [0, 0, 0]


def test_a_process_that_is_forked_in_a_round_gets_threads_of_its_own(jobs):
    if not has_own_threads(jobs):
        pytest.skip("GNU OpenMP does not survive a fork")
    torch.set_num_threads(3)

    def keep_busy():
        torch.set_num_threads(3)
        while not child.exitcode:
            assert jobs.faults(200) == 0

    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(jobs.threads_at_once() + jobs.faults(200)))
    assert jobs.threads_at_once() == 3
    with ThreadPoolExecutor(1) as executor:
        busy = executor.submit(keep_busy)
        child.start()
        child.join(60)
        child.kill()
        busy.result()
    assert child.exitcode == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_second_openmp_runtime_is_loaded(jobs):
    assert isinstance(jobs, ctypes.CDLL)
    files = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    runtimes = [file for file in files if file.name.startswith(("libgomp", "libomp", "libiomp"))]
    # Other tests import sentencepiece, whose wheel brings a private copy.
    assert len([file for file in runtimes if file.parent.name != "sentencepiece.libs"]) == 1


@pytest.mark.parametrize(
    ("native", "cpu_has_dot", "flag"),
    [
        ("echo '#define __ARM_FEATURE_DOTPROD 1'", True, "-mcpu=native"),
        ("true", False, "-mcpu=native"),
        ("true", True, "-march=armv8.2-a+dotprod"),
        ("false", True, "-march=armv8.2-a+dotprod"),
        ("false", False, "-march=armv8-a"),
    ],
)
def test_a_mac_gets_dot_products_and_no_openmp(monkeypatch, tmp_path, native, cpu_has_dot, flag):
    """`native` is what the compiler does when it is asked for this CPU's macros."""
    monkeypatch.setenv("CC", compilers.script(tmp_path / "cc", native))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"dot": cpu_has_dot})
    command = compiler.find_command()
    assert command[-1] == flag
    assert "-fopenmp-simd" in command
    assert "-fopenmp" not in command
