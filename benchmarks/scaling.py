"""Shows how the default schedules scale.

threads  all threads against one, on the operators that arithmetic limits
size     the time of an operation, at ten times the work
memory   the peak memory of operators that pair all with all, at ten times the length
"""

import argparse
import ctypes
import math
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import tcsched as tc
from benchmarks import harness, pages
from benchmarks.harness import Worker
from benchmarks.operators import OPERATORS
from benchmarks.pages import figure
from benchmarks.peers import mismatch
from benchmarks.work import binding, program_of, work_of
from tcsched.cli import roofline
from tcsched.hardware.host import host

BY_NAME = {operator.name: operator for operator in OPERATORS}

# Which of an operator's sizes a user would grow, by position. Most grow their batch, the first.
GROWN = {
    "gemm_1024": (0, 1, 2),
    "gemm_1024_f64": (0, 1, 2),
    "gemm_ragged": (0, 1, 2),
    "gemm_64": (0, 1, 2),
    "gemm_skinny": (0, 2),
    "gemm_deep": (2,),
    "gemm_shallow": (0, 1),
    "gemm_int8": (0, 1, 2),
    "conv_unet3d": (2, 3, 4),
    "separable": (2, 3),
    "embedding_bag": (2,),
    "attention": (1, 2),
    "min_plus": (0, 1, 2),
    "l1_distance": (0, 1),
    "gauss_sum": (0, 1),
    "blur": (0, 1),
    "correlation": (1, 2),
}
ALL_PAIRS = ("attention", "gauss_sum")

PASSES = 4


def grown_shapes(name, factor):
    """The shapes with each growing size `factor` times as large, keeping a round size round."""
    sizes = list(BY_NAME[name].sizes[-1])
    for n in GROWN.get(name, (0,)):
        step = 1 if sizes[n] % 8 else 8
        sizes[n] = round(sizes[n] * factor / step) * step
    return BY_NAME[name].shapes(*sizes)


def with_ten_times_the_work(name):
    return grown_shapes(name, 10 ** (1 / len(GROWN.get(name, (0,)))))


class QuickRandom:
    """Repeats a short run of normal numbers, since drawing a billion takes long."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.integers = self.rng.integers

    def standard_normal(self, shape, dtype=np.float64):
        return np.resize(self.rng.standard_normal(100_003, dtype), shape)


def prepare(name, shapes, check):
    """Makes that operator the current one, and returns its work."""
    operator, harness.current = BY_NAME[name], None
    inputs = operator.draw(QuickRandom(), shapes)
    harness.current = partial(tc.define(operator.source), *inputs)
    result = harness.current()
    if check and (problem := mismatch(result, inputs, operator.expected(inputs))):
        raise AssertionError(f"{name} {problem}")
    return work_of(program_of(operator.source, shapes))


def threads(names, stack, check):
    count = host().threads
    workers = {n: stack.enter_context(Worker(TCSCHED_NUM_THREADS=str(n))) for n in (1, count)}
    limits = {n: worker.run(roofline.measure) for n, worker in workers.items()}
    yield pages.heading("operator", "1 thread, ms", f"{count} threads, ms", "speed-up")
    shapes = {name: grown_shapes(name, 1) for name in names}
    works = {name: work_of(program_of(BY_NAME[name].source, shapes[name])) for name in names}
    passes = {name: [] for name in names if binding(limits[count], works[name]) == "compute"}
    # A host may put two virtual CPUs on one core for seconds, so each operator is visited again.
    for name in [*passes] * PASSES:
        for worker in workers.values():
            worker.run(prepare, name, shapes[name], check)
        passes[name].append(harness.take_turns(workers, rounds=3))
    for name, seconds in passes.items():
        one, many = (min(each[n] for each in seconds) for n in (1, count))
        yield pages.line(name, figure(1e3 * one, 3), figure(1e3 * many, 3), figure(one / many))
    peaks = [limits[n].peaks["float32"] for n in (1, count)]
    yield f"\nThe peak multiply-add rate itself grows {peaks[1] / peaks[0]:.2f} times."


def size(names, stack, check):
    workers = {scale: stack.enter_context(Worker()) for scale in ("usual", "large")}
    limits = workers["usual"].run(roofline.measure)
    titles = "ms", "large, ms", "work, times", "time of an operation, times", "limit", "share, %"
    yield pages.heading("operator", *titles)
    for name in names:
        usual = workers["usual"].run(prepare, name, grown_shapes(name, 1), check)
        large = workers["large"].run(prepare, name, with_ten_times_the_work(name), check)
        seconds = harness.take_turns(workers).values()
        growth = (
            large.operations / usual.operations if usual.operations else large.bytes / usual.bytes
        )
        before, after = seconds
        shares = 100 * limits.seconds(usual) / before, 100 * limits.seconds(large) / after
        yield pages.line(
            name,
            *[figure(1e3 * time, 3) for time in seconds],
            figure(growth, 1),
            figure(after / before / growth),
            " to ".join(dict.fromkeys(binding(limits, x) for x in (usual, large))),
            " to ".join(figure(share, 0) for share in shares),
        )
    yield f"\nMeasured limits: {limits}."


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def peak_of_a_call(name, shapes):
    """The bytes of the inputs and the output, and the most that the first call adds to those."""
    inputs = BY_NAME[name].draw(QuickRandom(), shapes)
    kernel = tc.define(BY_NAME[name].source).compile(*inputs)
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in what the compiler freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    result = kernel(*inputs)
    added = resident("VmHWM") - before - result.nbytes
    return sum(x.nbytes for x in (*inputs, result)), max(added, 0)


def memory(names, stack, check):
    titles = (
        "first input",
        "inputs and output, MB",
        "all else at the peak, MB",
        "largest tensor, MB",
    )
    yield pages.heading("operator", *titles)
    for name in names:
        for factor in 1, 10:
            shapes = grown_shapes(name, factor)
            with Worker() as worker:
                sizes = worker.run(peak_of_a_call, name, shapes)
            stages = program_of(BY_NAME[name].source, shapes).stages
            largest = max(4 * math.prod(map(int, stage.target.shape)) for stage in stages)
            megabytes = [figure(n / 1e6) for n in (*sizes, largest)]
            yield pages.line(name, "x".join(map(str, shapes[0])), *megabytes)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scaling",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    measures = {measure.__name__: measure for measure in (threads, size, memory)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("names", nargs="*", help="operators or groups")
    parser.add_argument("--check", action="store_true", help="check the timed results (slow)")
    parser.add_argument("--docs", action="store_true", help=f"put the table in {pages.PAGE.name}")
    options = parser.parse_args(arguments)
    usual = ALL_PAIRS if options.measure == "memory" else ()
    names = [each.name for each in harness.choose(parser, OPERATORS, options.names or usual)]

    lines = []
    with harness.fair_conditions(), ExitStack() as stack:
        for line in measures[options.measure](names, stack, options.check):
            print(line, flush=True)
            lines.append(line)
    if options.docs:
        pages.publish(options.measure, "\n".join(lines))


if __name__ == "__main__":
    harness.run_main(main)
