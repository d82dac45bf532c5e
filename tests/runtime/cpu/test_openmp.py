"""Threads follow OpenMP's variables, inside Python and in exported code."""

import ctypes.util
import math
import os
import shutil
import sys

import pytest

import tcsched as tc
from tcsched.hardware import host as machine
from tests.runtime.cpu.modules import run_script
from tests.targets.export.programs import build, needs_gcc, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity")

CPUS = sorted(os.sched_getaffinity(0))[:2] if sys.platform == "linux" else []
needs_places = pytest.mark.skipif(
    len(CPUS) < 2 or machine.cpu_quota() <= 1 or not ctypes.util.find_library("gomp"),
    reason="needs two CPUs and GNU OpenMP",
)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [x for x in os.environ if x.startswith(("OMP_", "GOMP_", "TCSCHED_NUM"))]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("text", "threads"),
    [
        ("1", 1),
        (" 4 , 2", 4),
        ("64", 6),
        *[(x, 6) for x in ("", "0", "-1", "2x", ",2", "9" * 99)],
    ],
    ids=lambda value: str(value)[:8],
)
def test_hazard_45_omp_num_threads_is_a_limit(monkeypatch, text, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(10, 16)))
    monkeypatch.setattr(machine, "cpu_quota", lambda: math.inf)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert machine.thread_count() == 2
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert machine.thread_count() == threads
    monkeypatch.setenv("TCSCHED_NUM_THREADS", "9")
    assert machine.thread_count() == 9


START = f"""
import ctypes, os, time
os.sched_setaffinity(0, {CPUS})
from tcsched.runtime.cpu.entry import NativeCode
from tcsched.hardware.host import host
from tests.runtime.cpu.modules import RANGES, assert_covers, thread_ids

def workers(others=thread_ids()):
    time.sleep(0.001)  # loops in quick succession share one look at the mask
    assert_covers(NativeCode(RANGES), 100)
    return [sorted(os.sched_getaffinity(thread)) for thread in thread_ids() - others]

def load(name="libgomp.so.1"):
    ctypes.CDLL(name)
    assert os.sched_getaffinity(0) == {set(CPUS[:1])}
"""


@needs_places
@pytest.mark.parametrize(
    ("steps", "variables"),
    [
        ("load()", {"OMP_PROC_BIND": "true"}),
        ("load()", {"OMP_PLACES": "threads", "TCSCHED_NUM_THREADS": "2"}),
        ("workers(); load()", {"OMP_PROC_BIND": "spread"}),
    ],
)
def test_hazard_45_a_pinned_main_thread_leaves_us_every_cpu(steps, variables):
    script = f"{START}{steps}\nprint(host().threads, workers(), os.sched_getaffinity(0))"
    variables = {"OMP_PLACES": "threads"} | variables
    assert run_script(script, **variables) == f"2 {[CPUS]} {set(CPUS[:1])}"


@needs_places
def test_hazard_45_a_second_copy_of_openmp_and_a_later_mask(tmp_path):
    script = f"""{START}
import shutil
load()
original = next(x.split()[-1] for x in open("/proc/self/maps") if "libgomp" in x)
load(shutil.copy(original, {str(tmp_path / "libgomp-1234.so")!r}))
print(host().threads, workers())
from tcsched.tune.measure.process import Worker
(worker := Worker(None, os.environ, {str(tmp_path)!r}, [])).start()
print(sorted(os.sched_getaffinity(worker._process.pid)))
worker.stop()
os.sched_setaffinity(0, {CPUS[1:]})
print(workers())"""
    assert run_script(script, OMP_PLACES="threads").split("\n") == [f"2 {[CPUS]}", f"{CPUS}", "[]"]


@needs_places
def test_a_mask_from_outside_still_holds():
    script = f"{START}os.sched_setaffinity(0, {CPUS[:1]})\nload()\nprint(host().threads, workers())"
    places = ",".join(f"{{{cpu}}}" for cpu in CPUS)
    assert run_script(script, OMP_PROC_BIND="true") == "1 []"
    script = script.replace("load()", "os.close(2); load()")  # it reports the place that it drops
    assert run_script(script, OMP_PLACES=places, TCSCHED_NUM_THREADS="2") == f"2 {[CPUS[:1]]}"


@needs_gcc
@needs_places
@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_hazard_45_in_exported_code(tmp_path):
    nest = tc.define("def f(int(N) X) -> (Y) { Y(i) = X(i) }").loop_nest((9,))
    tc.build(nest.parallel("Y.i")).export(tmp_path / "copy")
    source = """
    #include <dirent.h>
    #include <sched.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include "copy.h"
    int omp_get_num_places(void);
    int main(void) {
      int32_t x[9] = {omp_get_num_places()}, y[9];
      cpu_set_t cpus;
      if (copy(x, y)) return 1;
      DIR *folder = opendir("/proc/self/task");
      for (struct dirent *entry; (entry = readdir(folder));)
        if (atoi(entry->d_name) && !sched_getaffinity(atoi(entry->d_name), sizeof cpus, &cpus))
          printf("%d ", CPU_COUNT(&cpus));
    }"""
    main = build(tmp_path, source, "copy.o", "-fopenmp", "-ldl")

    def masks(cpus=CPUS, **variables):
        """How many CPUs each thread has."""
        command = "taskset", "-c", ",".join(map(str, cpus)), main
        return sorted(map(int, run(tmp_path, *command, **variables).split()))

    assert masks() == masks(OMP_NUM_THREADS="4,1") == [2, 2]
    assert masks(OMP_NUM_THREADS="1") == masks(OMP_NUM_THREADS="1,4") == [2]
    assert masks(OMP_NUM_THREADS="1", threads=3) == [2, 2, 2]
    assert masks(OMP_PLACES="threads") == masks(OMP_PLACES="threads", threads=2) == [1, 2]
    assert masks(CPUS[1:], OMP_PROC_BIND="true") == [1]


def test_hazard_45_the_doctor_says_what_decides():
    script = "from tcsched.cli.doctor import _threads; print(_threads())"
    said = run_script(script, OMP_NUM_THREADS="1")
    assert said.startswith("1, with ") and said.endswith("OMP_NUM_THREADS='1'")
