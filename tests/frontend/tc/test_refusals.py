import re

import pytest

import tcsched as tc
from tests.frontend.tc.support import argument_error, source_error

IN_PLACE = "'T' is read at elements that this statement also writes; use a new tensor"
UNKNOWN = "is not an input, a builtin or a tensor defined earlier"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("O(i) = Z(i)", f"'Z' {UNKNOWN}"),
        ("O(i) = Bais(i)", f"'Bais' {UNKNOWN}; did you mean 'Bias'?"),
        ("O(i) = sqtr(X(i))", f"'sqtr' {UNKNOWN}; did you mean 'sqrt'?"),
        ("O(i) = doubel(X(i))", "did you mean 'double'?"),
        ("O(i) = T(i) T(i) = X(i)", f"'T' {UNKNOWN}"),
        ("O(i) = X(i) / s s +=! X(i)", f"'s' {UNKNOWN}"),
        ("O(i) += O(i) * X(i)", f"'O' {UNKNOWN}"),
        ("O(i) = X(i) / O.0", f"'O' {UNKNOWN}"),
        ("O(i) = X(i) where exists exp(i)", "expected a tensor but found the builtin 'exp'"),
        ("O(i) = X(i) / Lenght", "did you mean 'Length'?"),
        ("O(i) +=! X(i) / Lenght", "add a where clause; did you mean 'Length'?"),
        ("O(i) = 1 where i in 0:Lenght", "did you mean 'Length'?"),
        ("O(i) = A(i, i, i)", "'A' has 2 dimensions but is given 3 subscripts"),
        ("O(i) = X(i) + A", "'A' has 2 dimensions but is given 0 subscripts"),
        ("O(i) = X(i) O(i, j) = A(i, j)", "'O' has 1 dimension but is given 2 subscripts"),
        ("O(i) = X(i) * A.2", "'A' has 2 dimensions, so it has no dimension 2"),
        ("O(i) = pow(X(i))", "'pow' takes 2 arguments, not 1"),
        ("O(i) = max(X(i), 1, 2)", "'max' takes 2 arguments, not 3"),
        ("N(i) = X(i)", "'N' is already defined"),
        ("O(i, i) = X(i)", "'i' is already defined"),
        ("O(N) = 1", "'N' is already defined"),
        ("O(t) = X(i) where t = i + 1", "'t' is already defined"),
        ("O(i) = X(i) where N = 2", "'N' is already defined"),
        ("O(i) = X(i) where i in 0:1, i in 0:2", "'i' is already defined"),
        ("O(i) +=! X(i) * a where a = b, b = 1", "'b' is used before the clause that defines it"),
        ("O(i + 1) = X(i)", "the left side of '=' lists distinct indices"),
        ("O(I(i)) argmax=! A(i, k)", "the left side of 'argmax=!' lists distinct indices"),
        ("exp(i) = X(i)", "'exp' is a builtin"),
        ("A(i, j) = 1", "'A' is an input and is read-only"),
        ("T(i) = X(i)", "result 'O' is never written"),
        ("O(i) = A(i, k)", "'k' appears only on the right of '='; use a reduction such as '+=!'"),
        ("O(i) = X(i) where exists X(k)", "'k' appears only on the right of '='"),
        ("O(i) +=! X(i) where k in 0:2", "'k' has a range but is used nowhere"),
        ("T(i) = X(i) T(i) = T(i + 1)", IN_PLACE),
        ("T(i, j) = A(i, j) T(i, j) = T(j, i)", IN_PLACE),
        ("T(i) = X(i) T(i) += T(i) * A(i, k)", IN_PLACE),
        ("T(i) = X(i) T(i) +=! T(i)", IN_PLACE),
        ("T(i) = X(i) T(I(i)) += T(i)", IN_PLACE),
        ("T(i) = I(i) T(T(i)) += 1", IN_PLACE),
        ("O(i) = A(i, X(i))", "subscript of 'A' must be an integer, not float"),
        ("O(i) = A(i, i > 0)", "subscript of 'A' must be an integer, not bool"),
        ("O(X(i)) +=! 1", "subscript of 'O' must be an integer, not float"),
        ("O(i) = X(i) ? 1 : 0", "condition must be bool, not float"),
        ("O(i) = !I(i)", "condition must be bool, not int32"),
        ("O(i) = X(i) > 0 && i", "condition must be bool, not int32"),
        ("O(i) = uint64(I(i)) + I(i)", "uint64 and int32 have no common type; add a cast"),
        ("O(i) = I(i) O(i) = X(i)", "cannot store float in int32 tensor 'O' without a cast"),
        ("O(i) = X(i) O(i) += double(X(i))", "cannot store double in float tensor 'O'"),
        ("O(i) = byte(I(i)) O(i) = 256", "cannot store int32 in uint8 tensor 'O'"),
        ("T(i) = byte(I(i)) O(i) = T(i) O(i) += T(i)", "cannot store int32 in uint8 tensor 'O'"),
        ("O(i) = X(i) > 0 O(i) += X(i) > 1", "cannot store int32 in bool tensor 'O'"),
        ("O(i) = I(i) O(i) argmin=! A(i, k)", "cannot store int64 in int32 tensor 'O'"),
        ("O(i) = 0.5 where i in 0:N O(i) += I(i)", "cannot store float in int32 tensor 'O'"),
        ("O(i) +=! A(i, j) where j in 0:i", "the range of 'j' may not depend on 'i'"),
        ("O(i) +=! A(i, j) where j in 0:I(0)", "the range of 'j' may not depend on 'I'"),
        ("O(i) = X(i) where i in 0:2.5", "a bound of 'i' must be an integer, not float"),
        ("O(i) = X(i) where i in 0:int(erf(N))", "the range of 'i' may not use 'erf'"),
        ("O(i) max=! X(2 * i + k)", "cannot infer the range of 'i', 'k'; add a where clause"),
        ("O(i) = 1", "cannot infer the range of 'i'"),
        ("O(i) = X(i % N)", "cannot infer the range of 'i'"),
        ("O(i) = X(i * i)", "cannot infer the range of 'i'"),
        ("O(i) = X(0 * i)", "cannot infer the range of 'i'"),
        ("O(i) = X(i / -2)", "cannot infer the range of 'i'"),
        ("O(i) = X(i + I(0))", "cannot infer the range of 'i'"),
        ("O(i) = i < N ? X(i) : Bias(i - N)", "cannot infer the range of 'i'"),
        ("O(i, j) = A(i, j) where j in 0:N, i in 0:-2", "the range of 'i' is 0:-2"),
        ("O(i) = X(i + 1) where i in -1:2", "only a reduction index may start below 0"),
        ("Hist(I(n)) +=! 1", "cannot infer the size of 'Hist'; declare it in the result list"),
        ("O(i % 2) +=! X(i)", "cannot infer the size of 'O'"),
        ("O argmax=! A(i, j)", "'argmax=!' needs exactly one reduction index, not 2"),
        ("O(i) argmin=! X(i)", "'argmin=!' needs exactly one reduction index, not 0"),
    ],
)
def test_faults_in_statements(body, message):
    signature = "float(M,N) A, float(N) X, int(N) I, float(Length) Bias"
    found = source_error(f"def f({signature}) -> (O) {{\n{body}\n}}")
    assert message in found
    assert found.startswith("line ")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(float(N) N) -> O { O = 1 }", "'N' is already defined"),
        ("def f(int N, float(N) X) -> O { O = 1 }", "'N' is already defined"),
        ("def f(float a, float a) -> O { O = 1 }", "'a' is already defined"),
        ("def f() -> (O, O) { O = 1 }", "'O' is already defined"),
        ("def f(float(N) X) -> N { N = 1 }", "'N' is already defined"),
        ("def f(float a) -> (float(a) O) { O(i) = 1 }", "neither a size nor an integer scalar"),
        ("def f() -> O { O = 1 } def f() -> O { O = 2 }", "'f' is already defined"),
        ("def f(float A) -> A { A = 1 }", "'A' is an input and is read-only"),
        ("def f(float abs) -> O { O = 1 }", "'abs' is a builtin"),
        ("def f() -> Out { Otu = 1 }", "result 'Out' is never written; did you mean 'Otu'?"),
        ("def f(float a) -> (int O) { O = a }", "cannot store float in int32 tensor 'O'"),
        ("def f(float(4) X) -> (float(5) O) { O(i) = X(i) }", "declared (5) but computed as (4)"),
        ("def f(float(3) X) -> O { O = X(3) }", "'X' is read at 3 but dimension 0 has extent 3"),
    ],
)
def test_faults_in_signatures(source, message):
    assert message in source_error(source)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (5, 2)], "size 'K' is 4 in 'A' but 5 in 'B'"),
        ([(3, 4, 1), (4, 2)], "'A' needs 2 dimensions, got 3"),
        ([(3, 4)], "'f' takes 2 inputs, got 1"),
        ([(3, 4), (4, 7)], "'B' needs extent 2 in dimension 1, got 7"),
        ([(3, -4), (4, 2)], "the tuple for 'A' is not a shape"),
        ([(3, 4.0), (4, 2)], "the tuple for 'A' is not a shape"),
        ([(2**57, 1), (1, 2)], "the shape of 'A' must be a tuple of integers from 0"),
    ],
)
def test_arguments_that_do_not_fit(shapes, message):
    source = "def f(float(M,K) A, float(K,2) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"
    with pytest.raises(tc.ArgumentError, match=re.escape(message)):
        tc.define(source).loop_nest(*shapes)


@pytest.mark.parametrize(
    ("result", "body", "s", "message"),
    [
        (
            "Y",
            "Y(i, k) = X(i) * K(k) * X(i + k)",
            0,
            "'X' is read at 12 but dimension 0 has extent 11",
        ),
        ("Y", "Y(i) = X(i - 1) where i in 0:N", 0, "'X' is read at -1 but dimension 0"),
        ("Y", "Y(i) = 1 where i in 0:N, exists K(i)", 0, "'K' is read at 10"),
        ("Y", "Y(i) = N > 5 ? X(i + 1) : 0 where i in 0:N", 0, "'X' is read at 11"),
        ("Y", "Y(i) = K(i) Y(i) = X(i) where i in 0:N", 0, "'Y' is written at 10"),
        ("Y", "Y(i - 1) +=! X(i)", 0, "'Y' is written at -1"),
        ("float(4) Y", "Y(2 * i) +=! K(i)", 0, "'Y' is written at 4"),
        ("Y", "Y(i) = K(i + 5)", 0, "the range of 'i' is 0:-2"),
        ("Y", "Y(i) = X(s * i)", 0, "cannot infer the range of 'i'"),
        ("Y", "Y(i) = X(i / s)", -1, "cannot infer the range of 'i'"),
        ("Y", "Y(i) = i > 0 ? X(i) : K(i)", 0, "cannot infer the range of 'i'"),
        ("Y", "Y(i) = X(s * i)", None, "'s' shapes the program, so it needs an integer value"),
        ("Y", "Y(i) = X(s * i)", 2**31, "an integer value that int32 holds"),
        ("Y", "Y argmax=! X(k) where k in 0:s", 0, "'argmax=!' needs one that is not empty"),
        ("float(5) O", "O(i) = X(i + 7)", 0, "'O' is declared (5) but computed as (4)"),
        ("float(s) O", "O(i) = 1", -1, "'O' is declared with extent -1"),
        ("Y", "Y(i, j) = 1 where i in 0:s, j in 0:s", 2**30, "too many elements in 'Y'"),
    ],
)
def test_faults_that_depend_on_sizes(result, body, s, message):
    source = f"def f(float(N) X, float(R) K, int s) -> ({result}) {{\n{body}\n}}"
    found = argument_error(source, (11,), (3,), (), values={"s": s})
    assert message in found
    assert found.startswith("line ")
    assert found.endswith("^")
