"""Targets such as "cpu:znver4"."""

import numpy as np
import pytest

import tcsched as tc
from tcsched.hardware.cpu import pinned
from tcsched.hardware.host import host
from tcsched.hardware.processors import CPUID_BITS, NAMES
from tcsched.runtime.cpu import jit
from tests.devices import machine_for

MATMUL = tc.define("def f(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }")


def test_llvm_knows_every_name_and_feature(capfd):
    for name in NAMES:
        target = machine_for(f"cpu:{name}").target
        assert "ret" in jit.assembly(pinned("define void @f() {\nret void\n}", target), target)
        assert not target.is_x86 or target.enabled <= CPUID_BITS.keys()
    assert capfd.readouterr().err == ""  # where LLVM says what it ignores


@pytest.mark.parametrize("name", ["zen4", "", "native", "znver4,+avx", "sm_80"])
def test_an_unknown_processor_is_refused(name):
    with pytest.raises(tc.ArgumentError, match="not a known processor; those are x86-64, "):
        MATMUL.compile((4, 4), (4, 4), target=f"cpu:{name}")


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("x86-64", "mulps", "vmulps"),
        ("x86-64-v3", "%ymm", "%zmm"),
        ("skylake-avx512", "%zmm23", "%ymm"),  # a tile that needs more than 16 registers
        ("neoverse-n1", "fmla", "%xmm"),
    ],
)
def test_the_schedule_and_the_code_are_for_the_named_processor(name, present, absent):
    assembly = MATMUL.compile((96, 64), (64, 192), target=f"cpu:{name}").assembly
    assert present in assembly and absent not in assembly


@pytest.mark.parametrize("name", ["x86-64", "znver5", "cortex-a72"])
def test_a_call_runs_if_this_computer_can_and_is_an_error_if_not(name):
    target, here = machine_for(f"cpu:{name}").target, host().target
    a = np.arange(36, dtype=np.float32).reshape(6, 6)
    kernel = MATMUL.compile(a, a, target=f"cpu:{name}")
    if target.is_x86 == here.is_x86 and target.enabled <= here.enabled:
        np.testing.assert_array_equal(kernel(a, a.T), a @ a.T)
        return
    for call in (kernel, kernel.profile, lambda *arrays: MATMUL(*arrays, target=f"cpu:{name}")):
        with pytest.raises(tc.BackendError, match=f"is for 'cpu:{name}', and this computer"):
            call(a, a)


def test_arm_has_dot_instructions_only_where_the_processor_does():
    op = tc.define("def f(int8(M, K) A, int8(N, K) B) -> (C) { C(m, n) +=! A(m, k) * B(n, k) }")
    for name, has in (("cortex-a72", False), ("neoverse-n1", True)):
        assert ("sdot" in op.compile((16, 64), (16, 64), target=f"cpu:{name}").assembly) == has


def test_only_a_cpu_kernel_has_assembly():
    with pytest.raises(tc.ArgumentError, match="only a CPU kernel"):
        _ = MATMUL.compile((4, 4), (4, 4), target="reference").assembly
