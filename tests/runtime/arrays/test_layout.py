import numpy as np
import pytest

from tcsched.runtime.arrays.layout import addressable, allocator

FLOAT = np.dtype("float32")


def test_large_results_start_on_a_cache_line():
    arrays = [allocator("Y", (128 + n, 129), FLOAT)() for n in range(20)]
    assert {array.ctypes.data % 64 for array in arrays} == {0}
    assert all(type(a) is np.ndarray and a.flags.carray and a.dtype == FLOAT for a in arrays)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 10**9), (2, 3)])
def test_small_and_empty_results(shape):
    assert allocator("Y", shape, FLOAT)().shape == shape


@pytest.mark.parametrize("shape", [(2**58,), (2**40, 2**40), (0, 2**40, 2**40)])
def test_a_result_that_cannot_be_allocated(shape):
    with pytest.raises(MemoryError, match="'Y'"):
        allocator("Y", shape, FLOAT)()


def test_only_strides_between_elements_need_a_copy():
    field = np.zeros((3, 4), "u1,f4")["f1"]
    assert addressable(field).strides == (16, 4)
    for view in field[:1, :1], field[:0], field[:1, ::4], np.zeros((4, 4))[::-2, ::3]:
        assert addressable(view) is view
