"""Reads and makes the capsules of DLPack, whose structures dlpack.h defines."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tcsched.errors import ArgumentError
from tcsched.expr.types import ELEMENT_TYPES
from tcsched.runtime.arrays.arguments import Array

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
LEGACY_STREAM = 1  # how DLPack and __cuda_array_interface__ write the default stream

_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_READ_ONLY = 1


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def dtype(self) -> np.dtype[Any]:
        kind = next((name for name, code in _CODES.items() if code == self.code), "")
        label = "bool" if (kind, self.bits) == ("bool", 8) else f"{kind}{self.bits}"
        if label not in ELEMENT_TYPES or self.lanes != 1:
            found = f"code {self.code}, {self.bits} bits and {self.lanes} lanes"
            raise ArgumentError(f"a device array must hold real numbers, not DLPack's {found}")
        return ELEMENT_TYPES[label].numpy


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def request(value: Any) -> Any:
    """The capsule of an array, whose contents are ready for work on the default stream."""
    try:
        try:
            return value.__dlpack__(stream=LEGACY_STREAM, max_version=(1, 0), copy=False)
        except TypeError:  # a producer from before version 1
            return value.__dlpack__(stream=LEGACY_STREAM)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"a device array cannot be read through DLPack: {error}") from None


def read(capsule: Any) -> tuple[DLTensor, bool]:
    """The tensor, and whether it may be written. It is valid while the capsule is alive.

    The capsule is left unconsumed, so its own destructor releases the tensor.
    """
    name = _name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(_pointer(capsule, name)), True
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer(capsule, name))
        if managed.major == 1:
            return managed.tensor, not managed.flags & _READ_ONLY
    raise ArgumentError("a device array gave a DLPack capsule that is used, or of a later version")


def export(bits: Array, dtype: np.dtype[Any], device: int) -> Any:
    """A capsule for device memory, from a NumPy array of unsigned integers with its layout.

    NumPy makes it, since the deleter must be C that any thread can call at any time.
    """
    capsule = bits.__dlpack__()
    tensor, _ = read(capsule)
    tensor.device_type, tensor.device_id = CUDA, device
    tensor.data = tensor.data if bits.size else 0  # as dlpack.h asks of an empty tensor
    tensor.code = _CODES[dtype.name.rstrip("0123456789")]
    return capsule
