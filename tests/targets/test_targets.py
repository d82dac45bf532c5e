"""A new target is one class and one entry. This one runs pointwise programs on a stack machine."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tcsched.expr.nodes import Binary, Const, Load
from tcsched.runtime.artifact import Artifact
from tcsched.runtime.executable import HostExecutable
from tcsched.targets import TARGETS, Target, target_named
from tests.helpers import is_stored, numbers

AXPY = "def f(float(M,N) X, float(M,N) Y) -> (Z) { Z(i,j) = 3 * X(i,j) + Y(i,j) }"
X, Y = numbers(4, 5), numbers(5, 4).T


class Instruction(NamedTuple):
    name: str
    operand: object = None


def postfix(value, inputs):
    match value:
        case Load(buffer):
            return [Instruction("load", inputs.index(buffer))]
        case Const(number):
            return [Instruction("push", number)]
        case Binary(op, left, right):
            return [*postfix(left, inputs), *postfix(right, inputs), Instruction(op)]


class StackMachine(Target):
    def compile(self, state, variant=None):
        (stage,) = state.program.stages
        code = postfix(stage.value, state.program.inputs)
        return Artifact.of(state, None, code, " ".join(name for name, _ in code))

    def load(self, artifact, recompile):
        def run(inputs, outputs, spans=b""):
            stack = []
            for name, operand in artifact.code:
                if name in "+*":
                    stack.append({"+": np.add, "*": np.multiply}[name](stack.pop(), stack.pop()))
                else:
                    stack.append(inputs[operand] if name == "load" else operand)
            outputs[0][...] = stack.pop()
            return True

        return HostExecutable(artifact.signature, lambda sizes, strides, safeguard: run)

    def cache_key(self):
        return (self.name,)

    def record_types(self):
        return [Instruction]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TARGETS, "stack", StackMachine)


def test_calls_builds_and_checks_take_a_new_target():
    op, out = tc.define(AXPY, dynamic="M"), np.empty_like(X)
    for _ in range(2):
        assert_array_equal(op(X, Y, target="stack"), 3 * X + Y, strict=True)
        assert_array_equal(op(X[:2].tolist(), Y[:2], target="stack"), 3 * X[:2] + Y[:2])
        assert op(X, Y, outputs=out, target="stack") is out
        assert_array_equal(out, 3 * X + Y)
    kernel = tc.build(op.loop_nest(X, Y), "stack")
    assert_array_equal(pickle.loads(pickle.dumps(kernel))(Y=Y, X=X), 3 * X + Y)
    assert sorted(kernel.source.split()) == ["*", "+", "load", "load", "push"]
    assert kernel.target == "stack" and kernel.profile(X, Y) > 0
    tc.testing.check(op, X, Y, target="stack")


def test_a_new_target_starts_from_the_cache(monkeypatch):
    source = tc.define(AXPY).compile(X, Y, target="stack").source
    with monkeypatch.context() as patch:
        patch.setattr(StackMachine, "compile", None)
        kernel = tc.define(AXPY).compile(X, Y, target="stack")
        assert_array_equal(kernel(X, Y), 3 * X + Y)
    assert is_stored(kernel) and kernel.source == source


def test_what_a_new_target_lacks_is_refused(tmp_path):
    kernel = tc.define(AXPY).compile(X, Y, target="stack")
    with pytest.raises(tc.ArgumentError, match="'stack' has no code to export"):
        kernel.export(tmp_path / "f")
    with pytest.raises(tc.ArgumentError, match="only a CUDA kernel has PTX"):
        _ = kernel.ptx
    with pytest.raises(
        tc.ArgumentError, match=r"'stack:big' is not a target.* 'stack', 'cpu:NAME'"
    ):
        target_named("stack:big")
