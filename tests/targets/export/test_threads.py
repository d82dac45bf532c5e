"""The thread pool inside C programs."""

import math
import os

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.host import cpu_quota
from tests.targets.export.programs import build, needs_gcc, run

pytestmark = needs_gcc

ROWS, COLUMNS = 64, 20000

COMMON = f"""
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "sums.h"
#include "peaks.h"

enum {{ ROWS = {ROWS}, COLUMNS = {COLUMNS} }};
int32_t x[ROWS * COLUMNS], y[ROWS];

#define CHECK(test) if (!(test)) {{ fputs(#test, stderr); _exit(1); }}

void fill(void) {{ for (int i = 0; i < ROWS * COLUMNS; i++) x[i] = i % 1009; }}

int thread_count(void) {{
  int count = 0;
  DIR *folder = opendir("/proc/self/task");
  for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
  closedir(folder);
  return count;
}}
"""
X = (np.arange(ROWS * COLUMNS) % 1009).reshape(ROWS, COLUMNS)
SUMS, PEAKS = (X + 1).sum(1).tolist(), (X + 1).max(1).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two kernels, each of whose threads takes its row of T from malloc."""
    folder = tmp_path_factory.mktemp("threads")
    for name, reducer in (("sums", "+"), ("peaks", "max")):
        op = tc.define(
            f"def f(int(M, N) X) -> (Y) {{ T(m, n) = X(m, n) + 1  Y(m) {reducer}=! T(m, n) }}"
        )
        nest = op.loop_nest((ROWS, COLUMNS)).compute_at("T", "Y.m").parallel("Y.m")
        tc.build(nest).export(folder / name)
    return folder


def printed(*arguments, **keywords):
    return [int(word) for word in run(*arguments, **keywords).split()]


def test_two_kernels_share_one_pool_whose_size_is_decided_where_it_runs(folder):
    source = """
    int main(int count, char **words) {
      cpu_set_t one;
      CPU_ZERO(&one);
      CPU_SET(sched_getcpu(), &one);
      if (count > 1) CHECK(!sched_setaffinity(0, sizeof one, &one));
      fill();
      CHECK(sums(x, y) == TCSCHED_OK);
      for (int i = 0; i < ROWS; i++) printf("%d ", y[i]);
      CHECK(peaks(x, y) == TCSCHED_OK);
      for (int i = 0; i < ROWS; i++) printf("%d ", y[i]);
      printf("%d", thread_count());
    }"""
    main = build(folder, COMMON + source, "sums.o", "peaks.o")
    *results, threads = printed(folder, main)
    cpus = len(os.sched_getaffinity(0))
    assert results == SUMS + PEAKS
    assert math.ceil(min(cpus, cpu_quota())) <= threads <= cpus
    assert printed(folder, main, threads=5) == [*results, 5]
    assert printed(folder, main, "pinned") == [*results, 1]
    for nonsense in ("", "0", "-2", "7x", "4097"):
        assert printed(folder, main, threads=nonsense)[-1] == threads


def test_workers_run_the_kernel_in_a_parent_and_in_its_child(folder):
    source = """
    pthread_barrier_t all_three;
    void *__real_malloc(size_t);
    int mallocs;
    /* The kernel calls this, and then each task. So no call returns unless it has three threads. */
    void *__wrap_malloc(size_t size) {
      if (__sync_fetch_and_add(&mallocs, 1) % 4) pthread_barrier_wait(&all_three);
      return __real_malloc(size);
    }
    int main(void) {
      int status;
      alarm(60);
      fill();
      pthread_barrier_init(&all_three, NULL, 3);
      CHECK(sums(x, y) == TCSCHED_OK);
      if (fork()) CHECK(wait(&status) > 0 && status == 0);
      alarm(60);
      memset(y, 0, sizeof y);
      pthread_barrier_init(&all_three, NULL, 3);
      CHECK(sums(x, y) == TCSCHED_OK);
      for (int i = 0; i < ROWS; i++) printf("%d ", y[i]);
    }"""
    main = build(folder, COMMON + source, "sums.o", "-Wl,--wrap=malloc")
    assert printed(folder, main, threads=3) == SUMS * 2


def test_threads_call_at_once_from_the_first_call_on(folder):
    source = """
    int32_t results[4][3][ROWS];
    void *call(void *place) {
      int32_t (*mine)[ROWS] = place;
      CHECK(!sums(x, mine[0]) && !peaks(x, mine[1]) && !sums(x, mine[2]));
      return NULL;
    }
    int main(void) {
      pthread_t threads[4];
      fill();
      for (int i = 0; i < 4; i++) CHECK(!pthread_create(threads + i, NULL, call, results[i]));
      for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
      for (int i = 0; i < 12 * ROWS; i++) printf("%d ", ((int32_t *)results)[i]);
    }"""
    main = build(folder, COMMON + source, "sums.o", "peaks.o")
    assert printed(folder, main, threads=2) == (SUMS + PEAKS + SUMS) * 4


def test_a_shared_library_outlasts_dlclose_once_it_has_workers(folder):
    run(folder, "gcc", "-shared", "sums.o", "peaks.o", "-pthread", "-o", "both.so")
    source = """
    int main(void) {
      fill();
      for (int i = 0; i < 3; i++) {
        void *library = dlopen("./both.so", RTLD_NOW);
        int (*function)(const int32_t *, int32_t *) = dlsym(library, i % 2 ? "peaks" : "sums");
        CHECK(function(x, y) == TCSCHED_OK && !dlclose(library));
        printf("%d %d ", y[1], thread_count());
      }
    }"""
    main = build(folder, COMMON + source, "-ldl")
    assert printed(folder, main, threads=2) == [SUMS[1], 2, PEAKS[1], 2, SUMS[1], 2]


def test_a_static_link_has_no_warnings(folder):
    if not run(folder, "gcc", "-print-file-name=libc.a").startswith(b"/"):
        pytest.skip("needs a static libc")
    source = 'int main(void) { fill(); sums(x, y); printf("%d %d", y[1], thread_count()); }'
    main = build(folder, COMMON + source, "sums.o", "-static")
    assert printed(folder, main, threads=2) == [SUMS[1], 2]


def test_the_object_has_one_strong_symbol_and_asks_for_no_executable_stack(folder):
    symbols = run(folder, "nm", "--extern-only", "--defined-only", "sums.o").decode().split()
    assert symbols[1::3] == ["T", "W"]
    assert symbols[2] == "sums" and symbols[5].startswith("tcsched_pool_")
    assert b".note.GNU-stack" in run(folder, "readelf", "-SW", "sums.o")
