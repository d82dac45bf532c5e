"""The programs and machines whose records are in formats/, as release 1 wrote them.

Nothing here or there may change: those files stand for the ones that users have.
"""

import numpy as np

import tcsched as tc
from tcsched.hardware.cpu import Processor
from tcsched.hardware.gpu import named_gpu
from tcsched.hardware.host import Machine

CPU = Machine(
    Processor("x86_64-unknown-linux-gnu", "znver3", "+sse2,+avx,+avx2,+fma"),
    *(2, 32 << 10, 512 << 10, 32 << 20, 64),
)
GPU = named_gpu("sm_80")


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype(dtype)


def whole(limit, *shape, dtype="int32"):
    return np.random.default_rng(shape).integers(0, limit, shape).astype(dtype)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def windows(x, *sides):
    return np.lib.stride_tricks.sliding_window_view(x, sides, range(-len(sides), 0))


def from_tc(text, inputs, truth, **named):
    return lambda: tc.define(f"def f{text}", **named).loop_nest(*inputs), inputs, truth


def built():
    image = tc.Buffer("image", "float32", (9, 20))
    square = tc.Compute("square", (9, 20), lambda y, x: image[y, x] * image[y, x])
    return tc.LoopNest([tc.Compute("out", (8, 20), lambda y, x: square[y, x] - square[y + 1, x])])


def ready(operator, inputs, truth, **named):
    def nest():
        op, arguments = getattr(tc.ops, operator).bind(*inputs, **named)
        return op.loop_nest(*arguments)

    return nest, inputs, truth


PRODUCT = "(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }"
# A function that gives the nest, the inputs, and the same computation in NumPy.
PROGRAMS = {
    "product": from_tc(PRODUCT, [floats(40, 50), floats(50, 60)], np.matmul),
    "views": from_tc(PRODUCT, [floats(9, 8).T, floats(9, 20)[::-1, ::2]], np.matmul),
    "dynamic": from_tc(PRODUCT, [floats(12, 8), floats(8, 16)], np.matmul, dynamic=["M"]),
    "int8": from_tc(
        "(int8(M,K) A, int8(N,K) B) -> (C) { C(m,n) +=! int32(A(m,k)) * int32(B(n,k)) }",
        [whole(99, 8, 32, dtype="int8"), whole(99, 16, 32, dtype="int8")],
        lambda a, b: a.astype(int) @ b.T,
    ),
    "softmax": from_tc(
        """(float(M,N) X) -> (Y) {
            top(m) max=! X(m,n)  E(m,n) = exp(X(m,n) - top(m))
            total(m) +=! E(m,n)  Y(m,n) = E(m,n) / total(m)
        }""",
        [floats(6, 40)],
        softmax,
    ),
    "layer": from_tc(
        """(double(M,K) X, double(N,K) W, double(N) B) -> (Y) {
            Y(m,n) +=! X(m,k) * W(n,k) / K  Y(m,n) += B(n)
            Y(m,n) = fmax(Y(m,n) - 2, 0.1)
        }""",
        [floats(*shape, dtype="float64") for shape in [(5, 7), (9, 7), (9,)]],
        lambda x, w, b: np.maximum(x @ w.T / 7 + b - 2, 0.1),
    ),
    "strided": from_tc(
        "(int s, float(N) X, float(R) F) -> (Y) { Y(i) +=! X(s * i + r + 1) * F(R - 1 - r) }",
        [2, floats(42), floats(3)],
        lambda s, x, f: np.convolve(x[1:], f, "valid")[::s],
    ),
    "branches": from_tc(
        """(float a, half(N) X) -> (Y) {
            Y(i) = i > 0 && !(X(i) < 1) ? -a * X(i / 2) : abs(X(i % 3)) where i in 0:N
        }""",
        [np.float32(3), floats(30, dtype="float16")],
        lambda a, x: [-a * x[i // 2] if i and x[i] >= 1 else x[i % 3] for i in range(30)],
    ),
    "gather": from_tc(
        "(float(V,D) T, int64(N) I) -> (Y) { Y(n,d) = T(I(n), d) }",
        [floats(7, 16), whole(7, 5, dtype="int64")],
        lambda t, i: t[i],
    ),
    "scatter": from_tc(
        "(int(N) I, float(N) W) -> (float(6) H) { H(I(n)) +=! W(n) }",
        [whole(6, 50), floats(50)],
        np.bincount,
    ),
    "built": (built, [floats(9, 20)], lambda x: x[:-1] ** 2 - x[1:] ** 2),
    "gemm": ready("gemm", [floats(8, 12), floats(16, 12)], lambda a, b: a @ b.T, layout="NT"),
    "conv": ready(
        "conv",
        [floats(1, 2, 6, 6), floats(4, 2, 3, 3)],
        lambda x, f: np.einsum(
            "nchwrs,kcrs->nkhw", windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, 3), f
        ),
        padding=1,
    ),
    "pool": ready(
        "pool",
        [floats(1, 2, 8, 8)],
        lambda x: windows(x, 2, 2)[:, :, ::2, ::2].max((4, 5)),
        kernel_size=2,
        stride=2,
    ),
    "backward": (
        lambda: tc.define(
            "def f(float(M,N) X) -> (Y) { Y(m) +=! X(m,n) * sin(X(m,n)) }", training=True
        ).backward_nest((6, 20)),
        [floats(6, 20), floats(6)],
        lambda x, grad: grad[:, None] * (np.sin(x) + x * np.cos(x)),
    ),
}
ON_GPU = ("product", "softmax", "conv")
SIZES = {tc.Var("M").node: 12}
