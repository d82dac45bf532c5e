"""Hand schedules give the right result, with the instructions that they ask for."""

import numpy as np
import pytest

import tcsched as tc

SM90 = "cuda:sm_90"
MATMUL = "def f({0}(M,K) A, {0}({1}) B) -> (C) {{ C(m,n) +=! A(m,k) * B({2}) }}"


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def body(nest):
    """The kernels' text, without the library in front of it."""
    return tc.build(nest, SM90).source.partition('extern "C"')[2]


def staged(op, a, b, *, doubled=False):
    """16 x 16 tiles, of which each of 64 threads sums 4 elements."""
    nest = op.loop_nest(a, b).tile("C.m", "C.n", 16, 16).split("C.k", 16).split("C.n_inner", 4)
    nest.reorder("C.k_outer", "C.m_inner", "C.n_inner_outer", "C.k_inner", "C.n_inner_inner")
    nest.bind("C.m_outer", "blockIdx.y").bind("C.n_outer", "blockIdx.x")
    nest.bind("C.m_inner", "threadIdx.y").bind("C.n_inner_outer", "threadIdx.x")
    nest.vectorize("C.n_inner_inner").cache_write("C", "C.n_outer")
    for tensor, row, column in ("Amk", "Bkn"):
        row, column = f"{tensor}_cache.{row}", f"{tensor}_cache.{column}"
        nest.cache_read(tensor, "C.k_outer").split(column, 4).vectorize(f"{column}_inner")
        nest.bind(row, "threadIdx.y").bind(f"{column}_outer", "threadIdx.x")
        if doubled:
            nest.double_buffer(f"{tensor}_cache")
    return nest


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("sizes", [(32, 48, 64), (33, 35, 19)])
def test_a_staged_product(gpu_target, sizes, doubled):
    m, n, k = sizes
    op, a, b = tc.define(MATMUL.format("float", "K,N", "k,n")), integers(m, k), integers(k, n)
    nest = staged(op, a, b, doubled=doubled)
    assert np.array_equal(tc.build(nest, gpu_target)(a, b), a @ b)
    text = body(nest)
    assert text.count("__syncthreads") == (1 if doubled else 2)
    assert text.count("__shared__") == 2  # the sums are in registers
    assert ("copy_async<16>" in text) == (doubled and k % 4 == 0)


def test_wide_accesses_and_registers_reach_the_machine_code():
    pytest.importorskip("cuda.bindings.nvrtc")
    op = tc.define(MATMUL.format("float", "K,N", "k,n"))
    kernel = tc.build(staged(op, (64, 64), (64, 64)), SM90)
    assert "ld.global.nc.v4" in kernel.ptx and "st.global.v4" in kernel.ptx
    assert "ld.shared.v4" in kernel.ptx and ".local" not in kernel.ptx


def test_a_transposed_tile_is_padded(gpu_target):
    op, x = tc.define("def f(float(M,N) X) -> (Y) { Y(j,i) = X(i,j) }"), integers(70, 45)
    nest = op.loop_nest(x).tile("Y.j", "Y.i", 32, 32).cache_read("X", "Y.i_outer")
    nest.bind("Y.j_outer", "blockIdx.y").bind("Y.i_outer", "blockIdx.x")
    nest.bind("Y.i_inner", "threadIdx.x").bind("X_cache.j", "threadIdx.x")
    assert np.array_equal(tc.build(nest, gpu_target)(x), x.T)
    assert f"[{32 * 33}];" in body(nest) and body(nest).count("__syncthreads") == 1


@pytest.mark.parametrize("threads", [8, 24, 96])
@pytest.mark.parametrize(("reducer", "truth"), [("+", np.sum), ("max", np.max)])
def test_threads_combine_a_row_without_atomics(gpu_target, threads, reducer, truth):
    op, x = tc.define(f"def f(float(N,K) X) -> (S) {{ S(i) {reducer}=! X(i,k) }}"), integers(7, 201)
    nest = op.loop_nest(x).split("S.i", 2).split("S.k", threads).reorder("S.k_inner", "S.k_outer")
    nest.bind("S.i_outer", "blockIdx.x").bind("S.i_inner", "threadIdx.y")
    nest.bind("S.k_inner", "threadIdx.x").rfactor("S.k_inner")
    assert np.array_equal(tc.build(nest, gpu_target)(x), truth(x, 1))
    assert "tc::reduce" in body(nest) and "atomic" not in body(nest)


def test_blocks_add_atomically_after_a_kernel_for_the_starting_value(gpu_target):
    op, x = tc.define("def f(float(N,K) X) -> (S) { S(i) +=! X(i,k) }"), integers(5, 100)
    nest = op.loop_nest(x).split("S.k", 32).bind("S.i", "blockIdx.x")
    nest.bind("S.k_outer", "blockIdx.y").bind("S.k_inner", "threadIdx.x")
    assert np.array_equal(tc.build(nest, gpu_target)(x), x.sum(1))
    assert "kernel1" in body(nest) and "tc::atomic" in body(nest)


@pytest.mark.parametrize("kind", ["int8", "int32", "double"])
def test_a_scatter_collides(gpu_target, kind):
    op = tc.define(f"def f(int32(N) I, {kind}(N) X) -> ({kind}(5) H) {{ H(I(n)) max=! X(n) }}")
    ids, x = np.arange(300, dtype=np.int32) % 5, (np.arange(300) % 97).astype(kind)
    nest = op.loop_nest(ids, x).split("H.n", 64)
    kernel = tc.build(
        nest.bind("H.n_outer", "blockIdx.x").bind("H.n_inner", "threadIdx.x"), gpu_target
    )
    assert np.array_equal(kernel(ids, x), x.reshape(60, 5).max(0))
    ids[299] = 5
    with pytest.raises(IndexError, match="'H'"):
        kernel(ids, x)


def test_a_gather_from_an_empty_table_touches_nothing(gpu_target):
    op = tc.define("def f(float(V,D) T, int32(N) I) -> (Y) { Y(n,d) = T(I(n),d) }")
    table, ids = np.zeros((0, 512), np.float32), np.zeros(3, np.int32)
    nest = op.loop_nest(table, ids).bind("Y.d", "threadIdx.x")
    with pytest.raises(IndexError, match="'T'"):
        tc.build(nest, gpu_target)(table, ids)


def test_a_serial_loop_around_blocks_runs_on_the_host(gpu_target):
    op, x = tc.define("def f(float(K,N) X) -> (S) { S(i) +=! X(k,i) }"), integers(3, 9)
    nest = op.loop_nest(x).reorder("S.k", "S.i").bind("S.i", "blockIdx.x")
    assert np.array_equal(tc.build(nest, gpu_target)(x), x.sum(0))
    assert "for (" not in body(nest)


def test_bytes_use_dp4a(gpu_target):
    op = tc.define(MATMUL.format("int8", "N,K", "n,k"))
    a, b = integers(5, 22, dtype=np.int8) * 31, integers(9, 22, dtype=np.int8) * 31
    nest = op.loop_nest(a, b).split("C.k", 4).tensorize("C.k_inner").bind("C.n", "threadIdx.x")
    assert np.array_equal(tc.build(nest, gpu_target)(a, b), np.int32(a) @ np.int32(b).T)
    assert "tc::dp4a" in body(nest)


@pytest.mark.parametrize(("shape", "read"), [("N,K", "n,k"), ("K,N", "k,n")])
def test_tensor_cores_load_tiles_with_ldmatrix(gpu_target, shape, read):
    op = tc.define(MATMUL.format("half", shape, read))
    a, b = integers(16, 16, dtype=np.float16), integers(16, 8, dtype=np.float16)
    given = b.T.copy() if read == "n,k" else b
    nest = op.loop_nest(a, given).split("C.m", 16).bind("C.m_outer", "blockIdx.x")
    nest.tensorize("C.m_inner", "C.n", "C.k").cache_read("A", "C.m_outer")
    nest.cache_read("B", "C.m_outer")
    assert np.array_equal(tc.build(nest, gpu_target)(a, given), np.float32(a) @ np.float32(b))
    assert "load_matrices<4, false>" in body(nest)
    assert f"load_matrices<2, {str(read == 'k,n').lower()}>" in body(nest)


def test_masked_terms_of_a_matrix_instruction_leak_no_nan(gpu_target):
    op = tc.define(MATMUL.format("half", "K,N", "k,n"))
    a, b = np.full((2, 20, 20), np.nan, np.float16)
    a[:3, :5], b[:5, :7] = 1, 2
    nest = op.loop_nest(a[:3, :5], b[:5, :7]).tile("C.m", "C.n", 16, 8).split("C.k", 16)
    nest.reorder("C.k_outer", "C.m_inner", "C.n_inner")
    nest.tensorize("C.m_inner", "C.n_inner", "C.k_inner")
    assert np.array_equal(tc.build(nest, gpu_target)(a[:3, :5], b[:5, :7]), np.full((3, 7), 10))


def test_indices_are_wide_only_where_they_must_be():
    op = tc.define("def f(uint8(M,N) X) -> (Y) { Y(i,j) = X(i,j) }")

    def text(rows):
        return body(op.loop_nest((rows, 1024)).bind("Y.i", "blockIdx.x").bind("Y.j", "threadIdx.x"))

    assert "long long" not in text(2**21) and "(long long)" in text(2**21 + 1)


def test_what_no_launch_can_run_is_refused():
    op = tc.define("def f(float(M,N) X) -> (Y) { T(i,j) = X(i,j) + 1  Y(i,j) = T(i,j) * T(i,0) }")
    with pytest.raises(tc.ScheduleError, match=r"use bind\('Y.i'"):
        body(op.loop_nest((4, 4)).parallel("Y.i"))
    nest = op.loop_nest((4, 64)).compute_at("T", "Y.i").bind("Y.i", "blockIdx.x")
    with pytest.raises(tc.ScheduleError, match="64 x 64 x 1 = 4096 threads"):
        body(nest.bind("T.j", "threadIdx.x").bind("Y.j", "threadIdx.y"))
    nest = op.loop_nest((4, 5000)).compute_at("T", "Y.i").bind("Y.i", "threadIdx.x")
    with pytest.raises(tc.ScheduleError, match=r"needs 20000 bytes .* 16384 are allowed"):
        body(nest)
    half = tc.define(MATMUL.format("half", "K,N", "k,n")).loop_nest((16, 16), (16, 8))
    with pytest.raises(tc.ScheduleError, match="sm_80 or later"):
        tc.build(half.tensorize("C.m", "C.n", "C.k"), "cuda:sm_75")


@pytest.mark.parametrize("width", [32, 34, 35])
def test_a_tiles_strided_reads_are_loaded_wide(gpu_target, width):
    op = tc.define(
        "def f(float(H,W) X) -> (Y) { Y(y,x) max=! X(y + r, 2 * x + s) where r in 0:2, s in 0:3 }"
    )
    x = integers(6, width)
    nest = (
        op.loop_nest(x).split("Y.x", 2).bind("Y.y", "blockIdx.x").bind("Y.x_outer", "threadIdx.x")
    )
    nest.unroll("Y.x_inner").unroll("Y.r").unroll("Y.s")
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3))[:, ::2]
    assert np.array_equal(tc.build(nest, gpu_target)(x), windows.max((2, 3)))
    assert ("move<16>" in body(nest), "move<" in body(nest)) == (width == 32, width != 35)


@pytest.mark.parametrize("kind", ["float", "double"])
def test_a_tile_that_divides_loads_first(gpu_target, kind):
    op = tc.define(f"def f({kind}(M,N) X, {kind}(M,N) Z) -> (Y) {{ Y(n) +=! X(m,n) / Z(m,n) }}")
    x = integers(8, 128, dtype=np.float32 if kind == "float" else np.float64)
    z = 2.0 ** x[::-1]
    nest = op.loop_nest(x, z).split("Y.n", 4).split("Y.m", 4)
    nest.reorder("Y.n_outer", "Y.m_outer", "Y.m_inner", "Y.n_inner")
    nest.bind("Y.n_outer", "threadIdx.x").unroll("Y.m_inner").vectorize("Y.n_inner")
    nest.cache_write("Y", "Y.n_outer")
    assert np.array_equal(tc.build(nest, gpu_target)(x, z), (x / z).sum(0))
    pytest.importorskip("cuda.bindings.nvrtc")
    before = tc.build(nest, SM90).ptx.partition("div.rn")[0]
    assert before.count("ld.global") == 2 * 4 * 4 * x.itemsize // 16


def test_more_temporaries_than_python_could_recurse_through():
    chain = "".join(f" T{n + 1}(i) = T{n}(i) + 1" for n in range(400))
    nest = tc.define(f"def f(float(N) T0) -> T400 {{{chain} }}").loop_nest((3,))
    assert tc.build(nest, "cuda:sm_90", tc.Schedule()).source.count("float* __restrict__") == 401
