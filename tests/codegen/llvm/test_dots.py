"""Dot instructions of CPUs that may not be at hand, with plain IR standing in for each."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tcsched as tc
from tcsched.codegen.llvm.emit import emit
from tcsched.hardware.host import host
from tcsched.runtime.cpu import jit
from tests.autoschedule.machines import AVX2, AVX512, MACHINES, NEON
from tests.codegen.llvm.emitting import emit_for
from tests.helpers import default_nest

ARM = replace(NEON, features="+neon,+dotprod,+i8mm")
VNNI = replace(AVX2, features=f"{AVX2.features},+avxvnni")
VNNI_512 = replace(AVX512, features=f"{AVX512.features},+avx512vnni")
# How each instruction extends its two factors, by the Arm and Intel manuals.
EXTENDS = {"sdot": "ss", "udot": "zz", "usdot": "zs", "vpdpbusd": "zs"}
CASES = [
    (ARM, "int8", "int8", "sdot"),
    (ARM, "uint8", "uint8", "udot"),
    (ARM, "int8", "uint8", "usdot"),
    (VNNI, "uint8", "int8", "vpdpbusd"),
]


def stand_in(match):
    lanes, name = int(match[1]), match[2]
    sums, small, wide = f"<{lanes} x i32>", f"<{4 * lanes} x i8>", f"<{4 * lanes} x i32>"
    a, b = EXTENDS[next(part for part in name.split(".") if part in EXTENDS)]
    lines = [f"%x = {a}ext {small} %a to {wide}", f"%y = {b}ext {small} %b to {wide}"]
    lines.append(f"%p = mul {wide} %x, %y")
    for n in range(4):
        picks = ", ".join(f"i32 {4 * lane + n}" for lane in range(lanes))
        lines.append(f"%q{n} = shufflevector {wide} %p, {wide} poison, {sums} <{picks}>")
        lines.append(f"%s{n + 1} = add {sums} %s{n}, %q{n}")
    head = f"define internal {sums} @{name}({sums} %s0, {small} %a, {small} %b) {{"
    return "\n".join([head, *lines, f"ret {sums} %s4", "}"])


def product(a, b, read):
    head = f"def f({a}(M,K) A, {b}({read.upper()}) B) -> C"
    return tc.define(f"{head} {{ C(m,n) +=! A(m,k) * B({read}) }}")


@pytest.mark.parametrize(("target", "a", "b", "name"), CASES, ids=[case[-1] for case in CASES])
def test_bytes_are_multiplied_four_at_a_time(target, a, b, name, monkeypatch):
    def portable(text, target, compiled=jit.object_code):
        text = re.sub(r"@llvm\.((?:aarch64\.neon|x86\.avx512)\.)", r"@\1", text)
        declaration = r"declare <(\d+) x i32> @((?:aarch64|x86)\.[\w.]+)\(.*"
        return compiled(re.sub(declaration, stand_in, text), host().target)

    machine = emit_for(target, monkeypatch)
    monkeypatch.setattr(jit, "object_code", portable)
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 256, (n, 131)).astype(t) for n, t in ((50, a), (77, b)))
    for read, other in (("n,k", y), ("k,n", y.T.copy())):
        kernel = tc.build(default_nest(product(a, b, read).loop_nest(x, other), machine))
        assert name in kernel.source
        np.testing.assert_array_equal(kernel(x, other), x.astype("i4") @ y.astype("i4").T)


@pytest.mark.parametrize(
    ("target", "a", "b", "name"), [*CASES[1:], (VNNI_512, "int8", "uint8", "vpdpbusd")]
)
def test_llvm_knows_the_instruction(target, a, b, name):
    machine = replace(MACHINES["neon"], target=target)
    nest = default_nest(product(a, b, "k,n").loop_nest((48, 64), (64, 64)), machine)
    assert re.search(
        rf"\b{name}\b", jit.assembly(emit(nest.prepare_for_codegen(), target).text, target)
    )
