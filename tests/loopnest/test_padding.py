"""`cache_read(..., padded=True)`, and guarded reads under any schedule."""

import numpy as np
import pytest

import tcsched as tc
from tests.helpers import assert_prints, numbers, refusal, run
from tests.loopnest.programs import Example
from tests.loopnest.random_padded import check_seed

X, K = numbers(11), numbers(3)
INSIDE = "i + k >= 1 && i + k <= N"


def filtering(term, reference=lambda x, k: np.correlate(x, k, "same"), assign="+=!", count="N"):
    body = f"Y(i) {assign} {term} where i in 0:{count}, k in 0:3"
    return Example(f"(float(N) X, float(3) K) -> Y {{ {body} }}", [X, K], reference)


def storages(padded, step=1):
    return np.lib.stride_tricks.sliding_window_view(padded, 2 * step + 1)[:, ::step]


def reader(nest):
    return next(line for line in reversed(str(nest).splitlines()) if "Y[" in line)


def test_the_copy_takes_over_the_condition():
    text = """
        for (int i_outer = 0; i_outer < 2; i_outer++) {
          float X_cache[6];
          for (int i = 0; i < 6; i++) {
            X_cache[i] = i_outer * 4 + i >= 1 ? X[i_outer * 4 + i - 1] : 0.0f;
          }
          for (int i_inner = 0; i_inner < 4; i_inner++) {
            Y[i_outer * 4 + i_inner] = 0.0f;
            for (int k = 0; k < 3; k++) {
              Y[i_outer * 4 + i_inner] += X_cache[i_inner + k] * K[k];
            }
          }
        }
    """
    example = filtering(
        f"({INSIDE} ? X(i + k - 1) : 0) * K(k)",
        lambda x, k: np.correlate(x, k, "same")[:8],
        count=8,
    )
    nest = example.check('split("Y.i", 4).cache_read("X", "Y.i_outer", padded=True)')
    assert_prints(nest, text)
    assert "padded=True" in str(nest.schedule)
    assert tc.Schedule.from_json(nest.schedule.to_json()) == nest.schedule


EXAMPLES = {
    "fill first": filtering("K(k) * (i + k < 1 || i + k > N ? 0 : X(i + k - 1))"),
    "nested": filtering("K(k) * (i + k <= N ? (i + k >= 1 ? X(i + k - 1) : 0) : 0)"),
    "equalities": filtering("K(k) * (i + k == 0 || i + k == N + 1 ? 0 : X(i + k - 1))"),
    "stride": filtering(
        "K(k) * (2 * i + k >= 1 && 2 * i + k <= N ? X(2 * i + k - 1) : 0)",
        lambda x, k: np.correlate(x, k, "same")[::2],
        count=6,
    ),
    "dilation": filtering(
        "K(k) * (i + 2 * k >= 2 && i + 2 * k < N + 2 ? X(i + 2 * k - 2) : 0)",
        lambda x, k: storages(np.pad(x, 2), 2) @ k,
    ),
    "pooling": filtering(
        f"{INSIDE} ? X(i + k - 1) : -1.0 / 0.0",
        lambda x, _: storages(np.pad(x, 1, constant_values=-np.inf)).max(1),
        "max=!",
    ),
    "a formula": filtering(
        f"K(k) * ({INSIDE} ? fmax(X(i + k - 1), 0) : 2)",
        lambda x, k: storages(np.pad(x.clip(0), 1, constant_values=2)) @ k,
    ),
    "clamped": filtering(
        "K(k) * X(min(max(i + k - 1, 0), N - 1))", lambda x, k: storages(np.pad(x, 1, "edge")) @ k
    ),
    "gradient": filtering(
        "K(k) * (i - k >= 0 && (i - k) % 2 == 0 && (i - k) / 2 < N ? X((i - k) / 2) : 0)",
        lambda x, k: np.convolve(np.kron(x, [1, 0])[:-1], k),
        count="2 * N + 1",
    ),
    "several reads": Example(
        "(float(N) X) -> Y { Y(i) = (i > 0 ? X(i - 1) : 0) + X(i) + (i < N - 1 ? X(i + 1) : 0) }",
        [X],
        lambda x: storages(np.pad(x, 1)).sum(1),
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_reader_is_left_with_plain_reads(name):
    nest = EXAMPLES[name].check('split("Y.i", 4).cache_read("X", "Y.i_outer", padded=True)')
    assert "?" not in reader(nest) and "X[" not in reader(nest)


@pytest.mark.parametrize(
    "steps",
    [
        "",
        '.unroll("Y.k")',
        '.vectorize("Y.k")',
        '.split("Y.i", 8).reorder("Y.k", "Y.i_inner").vectorize("Y.i_inner")',
    ],
)
@pytest.mark.parametrize("weight", [2, np.inf, np.nan])
def test_a_term_that_is_left_out_leaks_no_nan(steps, weight):
    nest = filtering(f"{INSIDE} ? X(i + k - 1) * K(k) : 0").nest(
        f'cache_read("X", padded=True){steps}'
    )
    x, k = np.arange(1, 12, dtype="f4"), np.float32([weight, 1, 1])
    expected = [x[0] + x[1], *(x[:-1] * weight + x[1:] + np.pad(x[2:], (0, 1)))]
    for target in ("reference", "cpu"):
        np.testing.assert_array_equal(run(nest, target, x, k), expected)


def test_a_nan_in_one_lane_does_not_change_how_the_others_round():
    steps = 'split("Y.i", 16).reorder("Y.k", "Y.i_inner").vectorize("Y.i_inner")'
    nest = filtering(f"{INSIDE} ? X(i + k - 1) * K(k) : 0").nest(steps)
    kernel = tc.build(nest.cache_read("X", padded=True))
    x, k = (np.random.default_rng(n).standard_normal(n, np.float32) for n in (11, 3))
    clean = kernel(x, k)
    x[0] = np.nan
    np.testing.assert_array_equal(kernel(x, k)[2:], clean[2:])


def test_a_condition_on_other_indices_stays_with_the_reader():
    example = filtering(
        f"K(k) * ({INSIDE} && k != 1 ? X(i + k - 1) : 0)",
        lambda x, k: np.correlate(x, k * [1, 0, 1], "same"),
    )
    assert "k != 1 ? X_cache[i + k] : 0" in reader(example.check('cache_read("X", padded=True)'))


def test_each_fill_value_gets_a_copy_of_its_own():
    example = filtering(
        f"({INSIDE} ? X(i + k - 1) : 0) * ({INSIDE} ? X(i + k - 1) : 1)",
        lambda x, _: storages(np.pad(x * x, 1)).sum(1),
    )
    nest = example.check('cache_read("X", padded=True).cache_read("X", consumer="Y", padded=True)')
    assert "X_cache[i + k] * X_cache_[i + k]" in reader(nest)


@pytest.mark.parametrize(("fill", "dtype"), [(0, "uint8"), (-1, "int32")])
def test_the_copy_is_only_as_wide_as_the_fill_needs(fill, dtype):
    body = f"Y(i) +=! {INSIDE} ? X(i + k - 1) : {fill} where i in 0:N, k in 0:3"
    example = Example(
        f"(uint8(N) X) -> Y {{ {body} }}",
        [np.arange(245, 256, dtype="u1")],
        lambda x: storages(np.pad(x.astype(int), 1, constant_values=fill)).sum(1),
    )
    assert f"{dtype} X_cache[13]" in str(example.check('cache_read("X", padded=True)'))


def test_symbolic_sizes():
    n = tc.Var("N")
    x = tc.Buffer("X", "float", (n,))

    def term(i, k):
        return tc.where((i + k >= 1) & (i + k <= n), x[i + k - 1], 0)

    nest = tc.LoopNest([tc.Reduce("Y", (n,), tc.Sum, term, (3,))])
    kernel = tc.build(nest.split("Y.i", 4).cache_read("X", "Y.i_outer", padded=True))
    assert kernel(X[:0]).shape == (0,)
    for size in (1, 4, 11):
        np.testing.assert_array_equal(kernel(X[:size]), storages(np.pad(X[:size], 1)).sum(1))


@pytest.mark.parametrize(
    "term", ["X(i) * K(k)", "K(k) * (i + k >= 1 ? X(i + k - 1) : 0)", "K(k) > 0 ? X(i) : 0"]
)
def test_a_read_that_no_condition_keeps_in_bounds_is_refused(term):
    message = refusal(filtering(term).nest(), 'cache_read("X", padded=True)')
    assert "no read of 'X' here has a condition" in message


def test_random_guarded_reads():
    schedules = [str(check_seed(seed)) for seed in range(16)]
    assert sum("padded=True" in text for text in schedules) >= 6
