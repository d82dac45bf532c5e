"""The 31 operators that tcsched is tested and timed on, each with a NumPy reference.

dense   what a BLAS or a convolution library does in one call
layers  neural-network layers, most of them several statements that can be fused
custom  what no library has as one call
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# small: odd sizes that the evaluator can run. ragged: several tiles and a remainder in most
# dimensions. full: the sizes that are timed.
SCALES = ("small", "ragged", "full")


def normal(rng, shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@dataclass(frozen=True)
class Operator:
    """`sizes` has the arguments of `shapes` for each scale, and `draw` makes inputs of those."""

    name: str
    group: str
    source: str
    reference: Callable
    shapes: Callable
    sizes: tuple[tuple[int, ...], ...]
    draw: Callable = normal

    def inputs(self, scale, seed=0):
        shapes = self.shapes(*self.sizes[SCALES.index(scale)])
        return self.draw(np.random.default_rng(seed), shapes)

    def expected(self, inputs):
        """The result, computed in float64 and int64."""
        return self.reference(*[x.astype(x.dtype.kind + "8") for x in inputs])


def doubles(rng, shapes):
    return [rng.standard_normal(shape) for shape in shapes]


def signed_bytes(rng, shapes):
    return [rng.integers(-128, 128, shape, np.int8) for shape in shapes]


def table_and_rows(rng, shapes):
    table, rows = shapes
    return [rng.standard_normal(table, np.float32), rng.integers(0, table[0], rows, np.int32)]


def einsum(formula):
    return lambda *operands: np.einsum(formula, *operands, optimize=True)


def product(name, formula, *sizes, kind="float", draw=normal):
    """A matrix product, written as for einsum. Sizes are in the order (g,) m, n, k."""
    a, b, c = formula.replace("->", ",").split(",")
    left, right, out = (",".join(letters) for letters in (a, b, c))
    source = f"""def {name}({kind}({left.upper()}) A, {kind}({right.upper()}) B) -> (C) {{
        C({out}) +=! A({left}) * B({right})
    }}"""

    def shapes(*extents):
        extent = dict(zip(c + "k", extents, strict=True))
        return [tuple(extent[letter] for letter in operand) for operand in (a, b)]

    return Operator(name, "dense", source, einsum(formula), shapes, sizes, draw)


def windows(x, shape):
    """Every window of that shape in the last dimensions of x."""
    return sliding_window_view(x, shape, axis=range(-len(shape), 0))


def relu(x):
    return np.maximum(x, 0)


def conv2d(x, w):
    return einsum("ncyxrs,fcrs->nfyx")(windows(x, w.shape[2:]), w)


def conv3d(x, w):
    return einsum("nczyxqrs,fcqrs->nfzyx")(windows(x, w.shape[2:]), w)


def group_conv(x, w, bias):
    return einsum("ngcyxrs,gfcrs->ngfyx")(windows(x, w.shape[3:]), w) + bias[..., None, None]


def separable(x, spatial, spatial_bias, mix, mix_bias):
    middle = einsum("cyxrs,crs->cyx")(windows(x, spatial.shape[1:]), spatial)
    middle = relu(middle + spatial_bias[:, None, None])
    return relu(np.tensordot(mix, middle, 1) + mix_bias[:, None, None])


def mlp(x, w1, b1, w2, b2, w3, b3):
    return relu(relu(relu(x @ w1.T + b1) @ w2.T + b2) @ w3.T + b3)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def batchnorm(x, gain, bias):
    mean, variance = (f(x, axis=(0, 2, 3), keepdims=True) for f in (np.mean, np.var))
    return (x - mean) / np.sqrt(variance + 1e-5) * gain[:, None, None] + bias[:, None, None]


def cosine(a, b):
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return (a * b).sum(1) / np.maximum(lengths, 1e-8)


def by_rows(function):
    """Takes the first operand a row at a time, which avoids a temporary of three dimensions."""
    return lambda a, *rest: np.array([function(row, *rest) for row in a])


def correlation(a, b):
    return np.einsum("cyx,cuvyx->uvyx", a, windows(b, a.shape[1:]))


# fmt: off
OPERATORS = [
    product("gemm_1024", "mk,kn->mn", (5, 7, 3), (131, 149, 257), (1024, 1024, 1024)),
    product("gemm_1024_f64", "mk,nk->mn", (7, 5, 9), (101, 67, 131), (1024, 1024, 1024),
            kind="double", draw=doubles),
    product("gemm_ragged", "mk,kn->mn", (13, 17, 5), (251, 241, 1031), (1001, 997, 1009)),
    product("gemm_64", "mk,kn->mn", (1, 9, 1), (37, 35, 33), (64, 64, 64)),
    product("gemm_skinny", "km,kn->mn", (11, 3, 11), (307, 19, 311), (1760, 32, 1760)),
    product("gemm_deep", "mk,nk->mn", (3, 3, 101), (19, 23, 9001), (64, 64, 64000)),
    product("gemm_shallow", "mk,nk->mn", (17, 19, 1), (409, 401, 7), (2048, 2048, 32)),
    product("gemm_int8", "mk,nk->mn", (5, 9, 7), (83, 107, 259), (512, 1024, 1024),
            kind="int8", draw=signed_bytes),
    product("batched", "gmk,gkn->gmn", (3, 3, 5, 7), (5, 31, 77, 53), (32, 100, 500, 400)),
    product("batched_tiny", "gmk,gnk->gmn", (5, 3, 3, 9), (67, 13, 11, 37), (500, 26, 26, 72)),
    Operator(
        "conv_resnet", "dense",
        """def conv2d(float(N,C,H,W) X, float(F,C,R,S) Wt) -> (Y) {
            Y(n,f,y,x) +=! X(n, c, y + r, x + s) * Wt(f,c,r,s)
        }""",
        conv2d, lambda n, c, f, h, w: [(n, c, h, w), (f, c, 3, 3)],
        ((1, 3, 3, 5, 7), (3, 19, 21, 23, 29), (8, 64, 64, 58, 58)),
    ),
    Operator(
        "conv_unet3d", "dense",
        """def conv3d(float(N,C,D,H,W) X, float(F,C,Q,R,S) Wt) -> (Y) {
            Y(n,f,z,y,x) +=! X(n, c, z + q, y + r, x + s) * Wt(f,c,q,r,s)
        }""",
        conv3d, lambda c, f, d, h, w: [(1, c, d, h, w), (f, c, 3, 3, 3)],
        ((2, 3, 4, 3, 5), (11, 13, 7, 15, 23), (72, 72, 9, 62, 62)),
    ),
    Operator(
        "tensordot", "layers",
        """def per_pixel(float(N,I,K,H,W) A, float(N,K,J,H,W) B) -> (C) {
            C(n,i,j,y,x) +=! A(n,i,k,y,x) * B(n,k,j,y,x)
        }""",
        einsum("nikyx,nkjyx->nijyx"), lambda n, i, k, j, w: [(n, i, k, w, w), (n, k, j, w, w)],
        ((3, 5, 3, 2, 3), (3, 37, 7, 3, 13), (32, 512, 8, 2, 28)),
    ),
    Operator(
        "conv_bias", "layers",
        """def conv_bias(float(N,C,H,W) X, float(F,C,R,S) Wt, float(F) Bias) -> (Y) {
            Y(n,f,y,x) +=! X(n, c, y + r, x + s) * Wt(f,c,r,s)
            Y(n,f,y,x) = Y(n,f,y,x) + Bias(f)
        }""",
        lambda x, w, bias: conv2d(x, w) + bias[:, None, None],
        lambda n, c, f, h, w: [(n, c, h, w), (f, c, 3, 3), (f,)],
        ((2, 1, 3, 5, 11), (5, 3, 13, 27, 37), (32, 4, 16, 56, 56)),
    ),
    Operator(
        "group_conv", "layers",
        """def group_conv(float(N,G,C,H,W) X, float(G,F,C,R,S) Wt, float(G,F) Bias) -> (Y) {
            Y(n,g,f,y,x) +=! X(n, g, c, y + r, x + s) * Wt(g,f,c,r,s)
            Y(n,g,f,y,x) = Y(n,g,f,y,x) + Bias(g,f)
        }""",
        group_conv, lambda n, g, c, f, w: [(n, g, c, w, w), (g, f, c, 3, 3), (g, f)],
        ((1, 3, 2, 3, 5), (3, 5, 3, 5, 29), (32, 32, 4, 4, 56)),
    ),
    Operator(
        "separable", "layers",
        """def separable(float(C,H,W) X, float(C,R,S) Spatial, float(C) SpatialBias,
                         float(F,C) Mix, float(F) MixBias) -> (Y) {
            T(c,y,x) +=! X(c, y + r, x + s) * Spatial(c,r,s)
            T(c,y,x) = fmax(T(c,y,x) + SpatialBias(c), 0)
            Y(f,y,x) +=! Mix(f,c) * T(c,y,x)
            Y(f,y,x) = fmax(Y(f,y,x) + MixBias(f), 0)
        }""",
        separable, lambda c, f, h, w: [(c, h, w), (c, 3, 3), (c,), (f, c), (f,)],
        ((3, 5, 5, 7), (37, 43, 15, 21), (128, 128, 16, 16)),
    ),
    Operator(
        "mlp", "layers",
        """def mlp(float(N,I) X, float(J,I) W1, float(J) B1, float(K,J) W2, float(K) B2,
                   float(L,K) W3, float(L) B3) -> (Y) {
            U(n,j) +=! X(n,i) * W1(j,i)
            U(n,j) = fmax(U(n,j) + B1(j), 0)
            V(n,k) +=! U(n,j) * W2(k,j)
            V(n,k) = fmax(V(n,k) + B2(k), 0)
            Y(n,l) +=! V(n,k) * W3(l,k)
            Y(n,l) = fmax(Y(n,l) + B3(l), 0)
        }""",
        mlp, lambda n, i, j, k, out: [(n, i), (j, i), (j,), (k, j), (k,), (out, k), (out,)],
        ((5, 7, 9, 5, 3), (71, 67, 45, 27, 3), (128, 128, 64, 32, 2)),
    ),
    Operator(
        "softmax", "layers",
        """def softmax(float(N,D) X) -> (Y) {
            Peak(n) max=! X(n,d)
            Power(n,d) = exp(X(n,d) - Peak(n))
            Total(n) +=! Power(n,d)
            Y(n,d) = Power(n,d) / Total(n)
        }""",
        softmax, lambda *shape: [shape], ((3, 19), (263, 509), (4096, 1024)),
    ),
    Operator(
        "batchnorm", "layers",
        """def batchnorm(float(N,C,H,W) X, float(C) Gain, float(C) Bias) -> (Y) {
            Mean(c) +=! X(n,c,y,x)
            Mean(c) = Mean(c) / (N * H * W)
            Squares(c) +=! d * d where d = X(n,c,y,x) - Mean(c)
            Factor(c) = Gain(c) * rsqrt(Squares(c) / (N * H * W) + 1e-5)
            Y(n,c,y,x) = (X(n,c,y,x) - Mean(c)) * Factor(c) + Bias(c)
        }""",
        batchnorm, lambda n, c, h, w: [(n, c, h, w), (c,), (c,)],
        ((3, 3, 3, 5), (13, 5, 31, 37), (32, 4, 56, 56)),
    ),
    Operator(
        "sigmoid", "layers",
        "def sigmoid(float(N,C,H,W) X) -> (Y) { Y(n,c,y,x) = 1 / (1 + exp(-X(n,c,y,x))) }",
        lambda x: 1 / (1 + np.exp(-x)), lambda *shape: [shape],
        ((1, 3, 5, 7), (7, 3, 61, 67), (32, 3, 128, 128)),
    ),
    Operator(
        "maxpool", "layers",
        """def maxpool(float(N,C,H,W) X) -> (Y) {
            Y(n,c,y,x) max=! X(n, c, 2 * y + r, 2 * x + s) where r in 0:2, s in 0:2
        }""",
        lambda x: windows(x, (2, 2))[:, :, ::2, ::2].max((-2, -1)), lambda *shape: [shape],
        ((1, 3, 7, 19), (5, 13, 43, 55), (32, 64, 56, 56)),
    ),
    Operator(
        "transpose", "layers",
        "def transpose(float(N,C,H,W) X) -> (Y) { Y(c,n,x,y) = X(n,c,y,x) }",
        lambda x: x.transpose(1, 0, 3, 2).copy(), lambda *shape: [shape],
        ((2, 3, 9, 11), (5, 11, 43, 53), (32, 128, 56, 56)),
    ),
    Operator(
        "cosine", "layers",
        """def cosine(float(N,D) A, float(N,D) B) -> (Y) {
            Dot(n) +=! A(n,d) * B(n,d)
            SquareA(n) +=! A(n,d) * A(n,d)
            SquareB(n) +=! B(n,d) * B(n,d)
            Y(n) = Dot(n) / fmax(sqrt(SquareA(n)) * sqrt(SquareB(n)), 1e-8)
        }""",
        cosine, lambda *shape: [shape, shape], ((5, 19), (263, 509), (4096, 1024)),
    ),
    Operator(
        "embedding_bag", "layers",
        """def embedding_bag(float(V,D) Table, int32(N,L) Rows) -> (Y) {
            Y(n,d) +=! Table(Rows(n,l), d)
        }""",
        lambda table, rows: table[rows].sum(1), lambda v, d, n, bag: [(v, d), (n, bag)],
        ((11, 9, 5, 3), (5003, 75, 131, 23), (100_000, 64, 1024, 50)), table_and_rows,
    ),
    Operator(
        "attention", "layers",
        """def attention(float(H,N,D) Q, float(H,M,D) K, float(H,M,D) V) -> (Y) {
            Score(h,n,m) +=! Q(h,n,d) * K(h,m,d)
            Peak(h,n) max=! Score(h,n,m)
            Weight(h,n,m) = exp((Score(h,n,m) - Peak(h,n)) * 0.125)
            Total(h,n) +=! Weight(h,n,m)
            Y(h,n,d) +=! Weight(h,n,m) * V(h,m,d)
            Y(h,n,d) = Y(h,n,d) / Total(h,n)
        }""",
        lambda q, k, v: softmax(q @ k.mT / 8) @ v,
        lambda h, n, m, d: [(h, n, d), (h, m, d), (h, m, d)],
        ((2, 5, 7, 3), (3, 83, 101, 37), (12, 512, 512, 64)),
    ),
    Operator(
        "min_plus", "custom",
        "def min_plus(float(M,K) A, float(K,N) B) -> (C) { C(m,n) min=! A(m,k) + B(k,n) }",
        by_rows(lambda row, b: (row[:, None] + b).min(0)), lambda m, n, k: [(m, k), (k, n)],
        ((5, 11, 7), (103, 91, 97), (384, 384, 384)),
    ),
    Operator(
        "l1_distance", "custom",
        "def l1(float(M,D) A, float(N,D) B) -> (C) { C(m,n) +=! fabs(A(m,d) - B(n,d)) }",
        by_rows(lambda row, b: abs(row - b).sum(1)), lambda m, n, d: [(m, d), (n, d)],
        ((5, 11, 7), (157, 139, 45), (768, 768, 128)),
    ),
    Operator(
        "gauss_sum", "custom",
        """def gauss_sum(float(M,D) P, float(N,D) Q, float(N) Mass) -> (Y) {
            Square(m,n) +=! (P(m,d) - Q(n,d)) * (P(m,d) - Q(n,d))
            Y(m) +=! exp(-Square(m,n)) * Mass(n)
        }""",
        by_rows(lambda p, q, mass: np.exp(-np.square(p - q).sum(1)) @ mass),
        lambda m, n: [(m, 3), (n, 3), (n,)], ((9, 11), (401, 523), (4096, 4096)),
    ),
    Operator(
        "blur", "custom",
        """def blur(float(H,W) X) -> (Y) {
            Row(y,x) = (X(y,x) + X(y, x + 1) + X(y, x + 2)) / 3
            Y(y,x) = (Row(y,x) + Row(y + 1, x) + Row(y + 2, x)) / 3
        }""",
        lambda x: windows(x, (3, 3)).mean((-2, -1)), lambda *shape: [shape],
        ((7, 13), (523, 601), (2050, 2050)),
    ),
    Operator(
        "correlation", "custom",
        """def correlation(float(C,H,W) A, float(C,P,Q) B) -> (Y) {
            Y(u,v,y,x) +=! A(c,y,x) * B(c, y + u, x + v) where u in 0:9, v in 0:9
        }""",
        correlation, lambda c, h, w: [(c, h, w), (c, h + 8, w + 8)],
        ((2, 1, 5), (19, 13, 37), (64, 48, 64)),
    ),
    Operator(
        "local_conv", "custom",
        """def local_conv(float(N,C,H,W) X, float(C,R,S,P,Q) Wt) -> (Y) {
            Y(n,c,y,x) +=! X(n, c, y + r, x + s) * Wt(c,r,s,y,x)
        }""",
        lambda x, w: np.einsum("ncyxrs,crsyx->ncyx", windows(x, w.shape[1:3]), w),
        lambda n, c, h, w: [(n, c, h + 4, w + 4), (c, 5, 5, h, w)],
        ((2, 3, 1, 5), (5, 7, 19, 27), (16, 32, 56, 56)),
    ),
]
# fmt: on
