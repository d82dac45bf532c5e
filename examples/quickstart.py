"""Defines three operators, checks their results against NumPy, and times both."""

import time
import timeit

import numpy as np

import tcsched as tc

SOURCE = """
def matmul(float(M,K) A, float(K,N) B) -> (C) {
    C(m,n) +=! A(m,k) * B(k,n)
}
def softmax(float(N,D) X) -> (Y) {
    Peak(n) max=! X(n,d)
    E(n,d) = exp(X(n,d) - Peak(n))
    Total(n) +=! E(n,d)
    Y(n,d) = E(n,d) / Total(n)
}
def min_plus(float(M,K) A, float(K,N) B) -> (C) {
    C(m,n) min=! A(m,k) + B(k,n)
}
"""


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def min_plus(a, b):
    return np.array([(row[:, None] + b).min(0) for row in a])


def milliseconds(function, inputs):
    time.sleep(0.2)  # lets the threads of the previous contender fall asleep
    return 1000 * min(timeit.repeat(lambda: function(*inputs), number=1, repeat=20))


rng = np.random.default_rng(0)
print(f"{'operator':10}{'max error':>11}{'first call':>14}{'tcsched':>12}{'NumPy':>12}  speed-up")
for reference, shapes in [
    (np.matmul, [(1024, 1024), (1024, 1024)]),
    (softmax, [(4096, 1024)]),
    (min_plus, [(384, 384), (384, 384)]),
]:
    inputs = [rng.random(shape, np.float32) for shape in shapes]
    start = time.perf_counter()
    op = tc.define(SOURCE, name=reference.__name__)
    result = op(*inputs)  # schedules, proves, compiles and runs
    first = 1000 * (time.perf_counter() - start)

    error = np.max(abs(result / reference(*inputs) - 1))
    assert error < 1e-4, f"{op.name} disagrees with NumPy"
    ours, theirs = milliseconds(op, inputs), milliseconds(reference, inputs)
    times = f"{first:11.0f} ms{ours:9.2f} ms{theirs:9.2f} ms"
    print(f"{op.name:10}{error:11.1e}{times}{theirs / ours:9.2f}x")
