"""Times each scheduling step of examples/matmul.py, proof included.

Every run is a new process, so no step finds its proof remembered. The figure is the median.
Loading isl, which a process does once at its first proof, has a line of its own.
"""

import importlib
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import tcsched as tc

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from matmul import matmul, steps

RUNS, SHAPE = 9, (1024, 1024)


def time_steps(text):
    nest, start = matmul.loop_nest(SHAPE, SHAPE), time.perf_counter()
    importlib.import_module("islpy")
    times = [1000 * (time.perf_counter() - start)]
    for step in tc.Schedule.from_json(text):
        start = time.perf_counter()
        nest.apply(tc.Schedule([step]))
        times.append(1000 * (time.perf_counter() - start))
    return times


def main():
    nest = matmul.loop_nest(SHAPE, SHAPE)
    list(steps(nest))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(time_steps, [nest.schedule.to_json()] * RUNS, chunksize=1)
    loading, *medians = [statistics.median(times) for times in zip(*runs, strict=True)]
    for step, median in zip(nest.schedule, medians, strict=True):
        print(f"{median:6.1f} ms  {step}")
    print(f"{max(medians):6.1f} ms  the slowest step")
    print(f"{loading:6.1f} ms  loading isl")


if __name__ == "__main__":
    main()
