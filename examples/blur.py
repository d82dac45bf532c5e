"""A 3x3 blur, from two passes over the image to one sliding window. See docs/scheduling.md."""

import numpy as np
from timing import report

import tcsched as tc

blur = tc.define("""
def blur(float(H,W) X) -> (Y) {
    Row(y,x) = (X(y,x) + X(y,x+1) + X(y,x+2)) / 3
    Y(y,x) = (Row(y,x) + Row(y+1,x) + Row(y+2,x)) / 3
}""")


def steps(nest):
    yield "unscheduled"

    nest.vectorize("Row.x").vectorize("Y.x")
    yield "1. vectors"

    nest.split("Y.y", 128)
    nest.compute_at("Row", "Y.y_inner")
    yield "2. one pass"

    nest.store_at("Row", "Y.y_outer")
    yield "3. a sliding window"

    nest.parallel("Y.y_outer")
    yield "4. threads"


def numpy_blur(x):
    row = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (row[:-2] + row[1:-1] + row[2:]) / 3


if __name__ == "__main__":
    report(blur, steps, numpy_blur, [np.random.default_rng(0).random((2050, 2050), np.float32)])
