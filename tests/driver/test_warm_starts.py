"""With a warm cache, a new process loads no part of the compiler that it can do without."""

from tests.driver.starts import cold_and_warm
from tests.targets.export.programs import needs_gcc


def test_dynamic_sizes_other_strides_and_the_precheck(tmp_path):
    job = """
    source = "def f(float(M,N) X) -> (Y) { Y(i,j) = X(i,j) + X(i + 1, j) }"
    blur = tc.define(source, dynamic=("M", "N"))
    x = np.arange(63, dtype=np.float32).reshape(7, 9)
    for view in x, x[:3, :5].copy():
        assert_array_equal(blur(view), view[:-1] + view[1:])
    assert_array_equal(blur.compile(x)(x[:, ::-1]), (x[:-1] + x[1:])[:, ::-1])
    blur.compile(x, target="cpu:haswell")

    gather = tc.define("def f(float(M,D) T, int32(N) I) -> (Y) { Y(i,d) = T(I(i), d) }")
    table, rows = np.ones((3, 64), "f4").cumsum(0), np.arange(999, dtype="i4") % 3
    out = np.zeros((999, 64), "f4")
    assert_array_equal(gather(table, rows, outputs=out), table[rows])
    try:
        gather(-table, rows + 1, outputs=out)
    except IndexError:
        assert_array_equal(out, table[rows])
    else:
        raise AssertionError
    """
    assert cold_and_warm(job, tmp_path) == [{"parse", "schedule", "prove", "emit LLVM"}, set()]


def test_a_build_needs_only_its_nest(tmp_path):
    job = """
    n = tc.Var("N")
    a = tc.Buffer("A", "float32", (3, n))
    x = np.arange(30, dtype=np.float32).reshape(3, 10)
    for steps in lambda nest: nest, lambda nest: nest.fuse("Y.i", "Y.j"):
        nest = steps(tc.LoopNest([tc.Compute("Y", (3, n), lambda i, j: a[i, j] * 2)]))
        assert_array_equal(tc.build(nest)(x), 2 * x)
    """
    assert cold_and_warm(job, tmp_path) == [{"schedule", "prove", "emit LLVM"}, {"prove"}]


@needs_gcc
def test_a_gpu_kernel(tmp_path):
    job = """
    from tcsched.targets import target_named
    op = tc.define("def f(float(M,K) X) -> (Y) { Y(m) +=! X(m,k) }", dynamic="M")
    x = np.arange(60, dtype=np.float32).reshape(12, 5)
    assert_array_equal(op(target_named("cuda-sim").place(x)).get(), x.sum(1))
    assert_array_equal(op(x[:7], target="cuda-sim"), x[:7].sum(1))
    assert "__global__" in op.compile(x, target="cuda-sim").source
    """
    assert cold_and_warm(job, tmp_path) == [{"parse", "schedule", "prove", "emit CUDA"}, set()]
