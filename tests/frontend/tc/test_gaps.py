"""A stencil does not take for data an element that range inference skipped."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tcsched as tc
from tests.frontend.tc.support import source_error

FIRST = "D(i) = X(i + 1) - X(i - 1)"
X = np.arange(10, dtype="f4") ** 2
D = np.concatenate([[0], X[2:] - X[:-2]])


def source(body):
    return f"def f(float(N) X, float(3) W) -> (Y) {{ {body} }}"


def result(body, x=X, **options):
    return tc.define(source(body), **options)(x, np.ones(3, "f4"), target="reference")


def ways_out(call):
    with pytest.raises(tc.Error, match="'D' is read at elements that were never") as caught:
        call()
    return re.findall("'(where .*?)'", str(caught.value))


def test_hazard_34_the_second_difference():
    body = f"{FIRST}  Y(i) = D(i + 1) - D(i - 1)"
    assert "never computed" in source_error(source(body))
    without, whole = ways_out(lambda: result(body))
    assert result(f"{body} {without}", np.arange(10, dtype="f4")).tolist() == [0] * 8
    assert result(f"{body} {whole}", np.arange(10, dtype="f4")).tolist() == [0, 2] + [0] * 6


@pytest.mark.parametrize("dynamic", [(), ("N",)])
@pytest.mark.parametrize(
    ("reader", "formula"),
    [
        ("Y(i) +=! D(i + k) * W(k)", lambda d: d[:-2] + d[1:-1] + d[2:]),
        ("Y(i) = D(2 * i) + D(2 * i + 1)", lambda d: d[:-1:2] + d[1::2]),
        ("Y(i) = D(N - 2 - i)", lambda d: d[::-1]),
        ("Y(i) = X(i + 1) * 0 + (i >= 1 ? D(i - 1) : 0)", lambda d: np.r_[0, d[:-1]]),
        ("Y(i) = X(i + 1) * 0 + D(max(i - 1, 0))", lambda d: np.r_[d[0], d[:-1]]),
    ],
)
def test_hazard_34_any_shifted_read_is_refused_and_both_ways_out_work(reader, formula, dynamic):
    body = f"{FIRST}  {reader}"
    without, whole = ways_out(lambda: result(body, dynamic=dynamic))
    assert_array_equal(result(f"{body} {whole}", dynamic=dynamic), formula(D))
    marked, found = formula(np.r_[np.nan, D[1:]]), result(f"{body} {without}", dynamic=dynamic)
    assert_array_equal(found, np.nan_to_num(marked[: len(found)]))
    assert np.isnan(marked[len(found) :]).all()


def test_hazard_34_each_dimension_counts_on_its_own():
    def mixed(first, second):
        op = tc.define(f"def f(float(H,W) X) -> (Y) {{ D(y,x) = {first}  Y(y,x) = {second} }}")
        return op(np.outer(X, X), target="reference")

    assert_array_equal(mixed("X(y,x+1) - X(y,x-1)", "D(y+1,x) - D(y-1,x)"), np.outer(D, D))
    both = "X(y-1,x-1)", "D(y-1,x) + D(y,x-1)"
    without, _ = ways_out(lambda: mixed(*both))
    assert without == "where y in 2:H + 1, x in 2:W + 1"


def test_hazard_34_a_call_is_refused_if_its_sizes_skip_elements():
    body = "D(i) = X(i - N / 8)  Y(i) = D(i - 1)"
    op = tc.define(source(body), dynamic="N")
    assert op(X[:7], X[:3]).tolist() == [0, *X[:7]]
    with pytest.raises(tc.ArgumentError, match="never computed"):
        op(X, X[:3])


def test_hazard_34_a_reset_skips_elements_again():
    ways_out(lambda: result("D(i) = X(i)  D(i) max=! X(i - 1)  Y(i) = D(i - 1)"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{FIRST}  Y(i) = 2 * D(i)", 2 * D),
        (f"{FIRST}  Y(i) = D(i + 1)", D[1:]),
        (f"{FIRST}  Y = D(0)", 0),
        (f"{FIRST}  Y(i) = D(i) + (i >= 2 ? D(i - 1) : 0)", D + np.r_[0, D[:-1]]),
        (f"{FIRST}  Y(i) +=! D(i + k) * W(k) where i in 0:2", D[:2] + D[1:3] + D[2:4]),
        (f"{FIRST} where i in 1:N - 1  Y(i) = D(i - 1)", np.r_[0, D]),
        (f"{FIRST}  D(i) = 7 where i in 0:1  Y(i) = D(i - 1)", np.r_[0, 7, D[1:]]),
        (f"{FIRST}  D(0) += 7  Y(i) = D(i - 1)", np.r_[0, 7, D[1:]]),
        (f"D(i) = 0.0 where i in 0:N - 1  {FIRST}  Y(i) = D(i - 1)", np.r_[0, D]),
        ("D(i + 1) +=! X(i)  Y(i) = D(i - 1)", np.r_[0, 0, X]),
    ],
)
def test_reads_of_computed_elements_and_plain_reads_stay_accepted(body, expected):
    assert_array_equal(result(body), expected)
