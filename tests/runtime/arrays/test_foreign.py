"""DLPack capsules as a C library would make them."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest

import tcsched as tc

COPY = tc.define("def copy(float(M,N) X) -> (Y) { Y(i,j) = X(i,j) }")
READ_ONLY = 1
Deleter = ctypes.CFUNCTYPE(None, c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    _fields_ = (
        *[("data", c_void_p), ("kind", c_int32), ("device", c_int32), ("ndim", c_int32)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", c_void_p), ("strides", c_void_p), ("byte_offset", c_uint64)],
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        *[("major", c_uint32), ("minor", c_uint32), ("context", c_void_p)],
        *[("deleter", Deleter), ("flags", c_uint64), ("tensor", Tensor)],
    )


class Producer:
    """A 2x3 array that starts at element 2 of `data`. `lent` counts undeleted capsules."""

    def __init__(self, strides=None, kind=1, major=1, flags=0):
        self.data, self.lent, self.kind = np.arange(20, dtype=np.float32), 0, kind
        self.axes = (c_int64 * 2)(2, 3), strides and (c_int64 * 2)(*strides)
        axes = [x and ctypes.addressof(x) for x in self.axes]
        tensor = Tensor(self.data.ctypes.data, kind, 0, 2, 2, 32, 1, *axes, 8)
        self.managed = Versioned(major, 0, None, Deleter(self.delete), flags, tensor)

    def delete(self, _):
        self.lent -= 1

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, **_):
        self.lent += 1
        return new_capsule(ctypes.addressof(self.managed), b"dltensor_versioned", None)


@pytest.mark.parametrize("kind", [1, 3, 11])
@pytest.mark.parametrize(
    ("strides", "places"), [(None, [[2, 3, 4], [5, 6, 7]]), ((-1, 4), [[2, 6, 10], [1, 5, 9]])]
)
def test_offsets_strides_and_deleters(kind, strides, places):
    x = Producer(strides, kind)
    assert COPY(x).tolist() == places
    assert COPY(np.full((2, 3), -1, np.float32), outputs=x) is x
    assert np.flatnonzero(x.data == -1).tolist() == sorted(np.ravel(places))
    assert x.lent == 0


def test_the_read_only_flag():
    x = Producer(flags=READ_ONLY)
    with pytest.raises(tc.ArgumentError, match="'Y' is read-only"):
        COPY(COPY(x) + 1, outputs=x)
    assert x.data.tolist() == list(range(20))


def test_a_later_major_version_is_refused():
    with pytest.raises(tc.ArgumentError, match="'X' cannot be read through DLPack"):
        COPY(Producer(major=2))


class Copying(Producer):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("only a copy can be had")
        return np.ones((2, 3), np.float32).__dlpack__(**options)


class Unversioned(Producer):
    def __dlpack__(self, stream=None):
        return np.ones((2, 3), np.float32).__dlpack__()


@pytest.mark.parametrize("kind", [Copying, Unversioned])
def test_an_exporter_that_cannot_promise_its_own_memory_is_only_read(kind):
    ones = COPY(kind())
    assert ones.tolist() == [[1] * 3] * 2
    with pytest.raises(tc.ArgumentError, match="'Y' cannot be written in place"):
        COPY(ones, outputs=kind())


def test_an_exporter_that_names_no_device():
    with pytest.raises(tc.ArgumentError, match="a Producer names no device"):
        x = Producer()
        x.kind = "two of them"
        COPY(x)
