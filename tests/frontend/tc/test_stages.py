import pytest

from tcsched.expr import arith
from tcsched.expr.nodes import Binary, Call, Cast, Checked, Const, Load, Unary, Var
from tcsched.expr.stage import initializer
from tcsched.expr.types import FLOAT32, INDEX, INT32
from tests.frontend.tc.support import program, ranges_of


def names(made):
    return [stage.name for stage in made.stages]


def test_a_reduction_and_its_epilogue():
    made = program(
        """def f(float(M,K,L) A, float(L,K,N) B) -> (C) {
            C(n, m) +=! A(m, k, l) * B(l, k, n)
            C(i, j) max= 0
            C(i, j) *=! 2
        }""",
        (2, 3, 4),
        (4, 3, 5),
    )
    assert names(made) == ["C#init", "C", "C#2", "C#3#init", "C#3"]
    start, product, clamp = made.stages[:3]
    assert start == initializer(product)
    n, m, k, last = (axis.var for axis in product.axes)
    assert [n, m, k, last] == [Var(f"C.{name}") for name in "nmkl"]
    a, b = made.inputs
    assert product.value == Binary("*", Load(a, (m, k, last)), Load(b, (last, k, n)))
    assert (product.indices, product.reducer) == ((n, m), "+")
    assert (clamp.reducer, clamp.value) == ("max", Const(0.0, FLOAT32))
    assert clamp.indices == (Var("C#2.i"), Var("C#2.j"))


def test_only_unreset_results_accumulate():
    source = "def f(float(N) X) -> (a, b) { t += X(i) a += X(i) * t b +=! X(i) }"
    assert names(program(source, (3,))) == ["t#init", "t", "a#init", "a", "b#init", "b"]
    made = program(source, (3,), accumulate=True)
    assert names(made) == ["t#init", "t", "a", "b#init", "b"]
    assert made.accumulated == made.outputs[:1]


def test_slabs_fill_what_lies_below_the_start():
    made = program("def f(float(M,N) X) -> Y { Y(i, j) = X(i - 1, j - 2) }", (3, 4))
    assert [(stage.name, ranges_of(stage)) for stage in made.stages] == [
        ("Y#pad0", {"i": (0, 1), "j": (0, 6)}),
        ("Y#pad1", {"i": (1, 4), "j": (0, 2)}),
        ("Y", {"i": (1, 4), "j": (2, 6)}),
    ]


def test_an_empty_statement_keeps_its_stage():
    empty = program("def f(float(M,N) X) -> Y { Y(i) +=! X(i, k) }", (3, 0))
    assert names(empty) == ["Y#init", "Y"]


def test_strides_reach_the_buffers():
    source = "def f(float(M,N) X) -> Y { Y(i, j) = X(j, i) }"
    made = program(source, (2, 3), strides={"X": (-1, 2), "Y": (1, 8)})
    assert made.stages[0].value.buffer.strides == (Const(-1), Const(2))
    assert made.stages[0].target.strides == (Const(1), Const(8))
    assert made.stages[0].target == made.outputs[0]


i = Var("Y.i")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "X(I(i))",
            lambda x, ids, s: Load(x, (Checked(Cast(INDEX, Load(ids, (i,))), Const(4), "X"),)),
        ),
        ("X(i % 3)", lambda x, ids, s: Load(x, (Checked(arith.mod(i, 3), Const(4), "X"),))),
        (
            "I(i) + 2 * i",
            lambda x, ids, s: Binary("+", Load(ids, (i,)), Cast(INT32, arith.mul(i, 2))),
        ),
        ("I(i) * s", lambda x, ids, s: Binary("*", Load(ids, (i,)), Load(s, ()))),
        ("N > 3 ? X(i) : X(i + 9)", lambda x, ids, s: Load(x, (i,))),
        ("X(i) * (1.0 / N)", lambda x, ids, s: Binary("*", Load(x, (i,)), Const(0.25, FLOAT32))),
        ("fabs(X(i))", lambda x, ids, s: Call("fabs", (Load(x, (i,)),))),
        ("abs(X(i))", lambda x, ids, s: Unary("abs", Load(x, (i,)))),
    ],
)
def test_the_form_of_values(text, expected):
    source = f"def f(float(N) X, int(N) I, int s) -> Y {{ Y(i) = {text} where i in 0:N }}"
    made = program(source, (4,), (4,), ())
    assert made.stages[0].value == expected(*made.inputs)


def test_helper_tensors_take_no_name_in_use():
    source = "def f(float(Y_index) Y_max) -> (Y) { Y argmax=! Y_max(k) Y_max_ = 1 }"
    made = program(source, (3,))
    helpers = {stage.target.name for stage in made.stages} - {"Y", "Y_max_"}
    assert len(helpers) == 2
    assert helpers.isdisjoint({"Y_max", "Y_index"})
    assert all(name.isidentifier() for name in helpers)
    assert len(set(names(made))) == len(made.stages)
