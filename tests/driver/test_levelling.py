"""Memory levels off over ever new shapes and defs. What is retained is counted, not weighed."""

import gc

import numpy as np
import pytest

import tcsched as tc
from benchmarks.endurance import heap_bytes
from tcsched.bounds import solver
from tcsched.driver.kernel import Kernel
from tcsched.expr.nodes import Var
from tcsched.expr.stage import Stage
from tests.runtime.cpu.modules import HAS_MALLINFO


def living(kind, test):
    gc.collect()
    return sum(issubclass(type(item), kind) and test(item) for item in gc.get_objects())


def test_hazard_43_old_programs_are_forgotten():
    """Each is scheduled and proved, which fills the compiler's tables."""
    op = tc.define("def f(float(N) X) -> (Forgettable) { Forgettable(i) = X(i) + 1 }")
    for size in range(1, 81):
        tc.build(op.loop_nest((size,)).split("Forgettable.i", 4), "reference")
    assert living(Stage, lambda x: x.name == "Forgettable" and int(x.axes[0].stop) < 40) == 0


@pytest.mark.parametrize("kind", ["einsum", "ops"])
def test_hazard_43_generated_operators_share_one_limit(kind, monkeypatch):
    monkeypatch.setattr("tcsched.ops.generated.MOST_KERNELS", 8)
    before = living(Kernel, bool)
    for n in range(24):
        x = np.ones((1, 1, 2 + n), np.float32)
        if kind == "einsum":
            assert tc.einsum(f"ab{'cdefgh'[n // 4]}->", x, target="reference") == 2 + n
        else:
            assert tc.ops.pool(x, 2, stride=1 + n // 4, target="reference").all()
    assert living(Kernel, bool) - before <= 8 + 4


@pytest.mark.skipif(not HAS_MALLINFO, reason="asks glibc")
def test_hazard_43_questions_to_isl_leave_no_context():
    def ask(numbers):
        for n in numbers:
            matrix = solver._Matrix(f"1 3\n0 1 {-n}", 3, 1, 1)
            assert solver._sample.__wrapped__(matrix, 1) == (n,)

    ask(range(10))
    before = heap_bytes()
    ask(range(1000))
    assert heap_bytes() - before < 400_000  # a context takes 1,500 bytes


def test_hazard_43_a_name_is_kept_only_while_it_is_in_use():
    kept = tc.Var("passing kept")
    for n in range(100):
        assert tc.Var(f"passing {n}").node.variables
    assert living(tc.Var, lambda var: var.name.startswith("passing")) == 1
    assert living(Var, lambda var: var.name.startswith("passing")) == 1
    assert tc.Var("passing kept") is kept
