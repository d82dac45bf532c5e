"""A matrix product, from three plain loops to the speed of a BLAS. See docs/scheduling.md."""

import numpy as np
from timing import report

import tcsched as tc

matmul = tc.define("def mm(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }")

ROWS, COLUMNS = 6, 16  # twelve of AVX2's sixteen registers; for AVX-512, use 12 and 32


def steps(nest):
    yield "unscheduled"

    nest.reorder("C.k", "C.n")
    yield "1. read along rows"

    nest.vectorize("C.n")
    yield "2. vectors"

    nest.tile("C.m", "C.n", ROWS, COLUMNS)
    nest.reorder("C.m_outer", "C.n_outer", "C.k", "C.m_inner", "C.n_inner")
    nest.unroll("C.m_inner")
    yield "3. a tile in registers"

    nest.split("C.n_outer", 4)
    nest.reorder("C.n_outer_outer", "C.m_outer", "C.n_outer_inner")
    nest.cache_read("B", "C.n_outer_outer", layout="packed")
    nest.reorder("B_cache.k", "B_cache.n_outer").vectorize("B_cache.n_inner")
    yield "4. packed panels of B"

    nest.parallel("C.n_outer_outer")
    yield "5. threads"


if __name__ == "__main__":
    report(matmul, steps, np.matmul, np.random.default_rng(0).random((2, 1024, 1024), np.float32))
