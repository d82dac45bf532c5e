"""Checks and times each step of a schedule beside NumPy. matmul.py and blur.py use it."""

import math
import time

import numpy as np

ROUNDS, TURN, TOO_SLOW = 5, 0.15, 0.1  # a count, and seconds


def report(op, steps, reference, inputs):
    """`steps(nest)` schedules the nest, and yields a label wherever it is to be timed."""
    nest, expected = op.loop_nest(*inputs), reference(*inputs)
    calls = {label: op.compile(*inputs, schedule=nest.schedule) for label in steps(nest)}
    calls["default schedule"], calls["NumPy"] = op.compile(*inputs), reference
    best = dict.fromkeys(calls, math.inf)
    # Taking turns spreads the machine's noise evenly.
    for number in range(ROUNDS):
        time.sleep(0.2)  # lets the threads of NumPy's BLAS fall asleep
        for label, call in calls.items():
            if number and best[label] > TOO_SLOW:
                continue
            end = time.perf_counter() + TURN
            while (start := time.perf_counter()) < end:
                result = call(*inputs)
                best[label] = min(best[label], time.perf_counter() - start)
            if not number:
                np.testing.assert_allclose(result, expected, rtol=1e-4)
    for label, seconds in best.items():
        print(f"{label:24}{1000 * seconds:9.2f} ms{best['NumPy'] / seconds:9.3f}x")
