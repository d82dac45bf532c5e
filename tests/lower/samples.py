"""Small scheduled programs, and their text after each pass."""

import tcsched as tc
from tcsched.codegen.cuda import emit as cuda
from tcsched.codegen.llvm import emit as llvm
from tcsched.hardware.gpu import named_gpu
from tcsched.loopnest.nest import state_of
from tests.autoschedule.machines import NEON

COPY = "def f(float(N) X) -> Y { Y(i) = X(i) }"


def nest_of(source, *shapes, dynamic=()):
    return tc.define(source, dynamic=dynamic).loop_nest(*shapes)


def on_cpu(nest):
    return llvm.dump(state_of(nest).tree, NEON)


def on_gpu(nest):
    return cuda.dump(state_of(nest).tree, named_gpu("sm_80"))


def ragged():
    return on_cpu(nest_of(COPY, (10,)).split("Y.i", 4).vectorize("Y.i_inner"))


def border():
    source = "def f(float(N) X) -> Y { Y(i) = i > 0 ? X(i - 1) : 0 where i in 0:N }"
    return on_cpu(nest_of(source, (65,)).vectorize("Y.i"))


def long_rows():
    source = "def f(float(L,M,N) X) -> Y { Y(i,j,k) = X(i,j + 1,k + 1) }"
    return on_cpu(nest_of(source, (3, 3, 3), dynamic=("M", "N")))


def long_loop():
    return on_cpu(nest_of(COPY, (1 << 24,)))


def guarded_rows():
    nest = nest_of("def f(float(M,N) X) -> Y { Y(i,j) = X(i,j) }", (10, 3))
    return on_gpu(nest.split("Y.i", 4).bind("Y.i_outer", "blockIdx.x"))


def two_kernels():
    nest = nest_of("def f(float(N) X) -> Y { T(i) = X(i)  Y(i) = T(7 - i) }", (8,))
    return on_gpu(nest.bind("T.i", "blockIdx.x").bind("Y.i", "blockIdx.x"))


def thread_tiles():
    nest = nest_of(COPY, (126,)).split("Y.i", 4).vectorize("Y.i_inner")
    return on_gpu(nest.bind("Y.i_outer", "threadIdx.x"))


def exchange(index="31 - i"):
    source = f"def f(float(B,N) X) -> Y {{ T(b,i) = X(b,i)  Y(b,i) = T(b,{index}) }}"
    nest = nest_of(source, (2, 32)).compute_at("T", "Y.b").bind("Y.b", "blockIdx.x")
    return on_gpu(nest.bind("T.i", "threadIdx.x").bind("Y.i", "threadIdx.x"))


def no_exchange():
    return exchange("i")


def transpose():
    source = "def f(float(B,N,N) X) -> Y { T(b,i,j) = X(b,i,j)  Y(b,i,j) = T(b,j,i) }"
    nest = nest_of(source, (2, 32, 32)).compute_at("T", "Y.b").bind("Y.b", "blockIdx.x")
    return on_gpu(nest.bind("T.j", "threadIdx.x").bind("Y.j", "threadIdx.x"))


def pipeline():
    source = "def f(float(K,N) X) -> Y { T(k,i) = X(k,i)  Y(k,i) = T(k,31 - i) }"
    nest = nest_of(source, (8, 32)).compute_at("T", "Y.k")
    nest.bind("T.i", "threadIdx.x").bind("Y.i", "threadIdx.x")
    return on_gpu(nest.double_buffer("T"))


def short_rows():
    nest = nest_of("def f(float(M,N) X) -> Y { Y(i) +=! X(i,j) }", (32, 4))
    return on_gpu(nest.unroll("Y.j").bind("Y.i", "threadIdx.x"))


def product():
    source = "def f(half(M,K) A, half(N,K) B) -> (float(M,N) C) { C(i,j) += A(i,k) * B(j,k) }"
    return on_gpu(nest_of(source, (16, 16), (8, 16)).tensorize("C.i", "C.j", "C.k"))


CPU = [ragged, border, long_rows, long_loop]
GPU = [guarded_rows, two_kernels, thread_tiles, exchange, no_exchange, transpose, pipeline]
GPU += [short_rows, product]
