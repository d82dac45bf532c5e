import numpy as np
import pytest

from benchmarks import speed
from benchmarks.operators import OPERATORS
from benchmarks.peers import mismatch, numpy_spellings, torch_spellings


@pytest.mark.parametrize("name", numpy_spellings())
def test_numpy_spellings(name):
    operator = speed.BY_NAME[name]
    inputs = operator.inputs("small")
    expected = operator.expected(inputs)
    assert mismatch(numpy_spellings()[name](*inputs), inputs, expected) is None
    np.testing.assert_equal(inputs, operator.inputs("small"))


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_torch_spellings(operator):
    torch = pytest.importorskip("torch")
    inputs = operator.inputs("small")
    expected = operator.expected(inputs)
    found = torch_spellings()[operator.name](*map(torch.from_numpy, inputs))
    assert mismatch(found.numpy(), inputs, expected) is None
    np.testing.assert_equal(inputs, operator.inputs("small"))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("gemm_1024", lambda c: c * 1.001, "is off by"),
        ("gemm_1024", lambda c: np.where(c == c.max(), np.nan, c), "is off by nan"),
        ("gemm_1024", lambda c: c[:1], "gave float32(1, 7)"),
        ("gemm_1024", np.asfortranarray, "not contiguous"),
        ("gemm_1024_f64", np.float32, "gave float32"),
        ("gemm_1024_f64", lambda c: c + 1e-9, "is off by"),
        ("gemm_int8", lambda c: c + 1, "is off by 1,"),
    ],
)
def test_a_wrong_result_is_a_mismatch(name, spoil, message):
    operator = speed.BY_NAME[name]
    inputs = operator.inputs("small")
    found = spoil(numpy_spellings()[name](*inputs))
    assert message in mismatch(found, inputs, operator.expected(inputs))


def test_groups_are_rated_against_the_fastest_peer(capsys):
    seconds = {
        "gemm_64": {speed.OURS: 2, speed.NUMPY: 1, speed.EAGER: 9},
        "batched": {speed.OURS: 1, speed.NUMPY: 9, speed.EAGER: 8},
        "conv_resnet": {speed.OURS: 1},
    }
    speed.print_groups([speed.Row(speed.BY_NAME[name], seconds[name]) for name in seconds])
    assert capsys.readouterr().out.splitlines()[2:] == ["| dense | 2 | 2.00 | 0.50 (gemm_64) |"]


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        speed.main(["blur", "blurr"])
    assert "unknown: blurr." in capsys.readouterr().err
